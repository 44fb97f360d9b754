#include "cpu/layers.h"

namespace subgd {

float* Buffer::reserve(int64_t count) {
  constexpr uintptr_t kLine = 64;
  if (count > capacity_ || !values_) {
    values_.reset();
    values_.reset(new float[count + kLine / sizeof(float)]);
    capacity_ = count;
  }
  return values_.get() + -reinterpret_cast<uintptr_t>(values_.get()) % kLine / sizeof(float);
}

float* Buffer::padded(const float* matrix, int64_t rows, int64_t columns, int64_t width) {
  float* copy = zeros(rows * width);
  for (int64_t i = 0; i < rows; ++i) std::copy_n(matrix + i * columns, columns, copy + i * width);
  return copy;
}

const float* Pass::weights(int64_t place) const {
  if (place == kAbsent) return nullptr;
  return place < network.size ? theta + place : network.frozen + (place - network.size);
}

Slices Pass::block(Buffer& buffer, int64_t features) const {
  const int64_t slots = network.recurrent ? kBlockSteps : 1;
  return {buffer.reserve(slots * features * width), features * width, slots - 1};
}

Slices Pass::kept(Buffer& buffer, int64_t features) const {
  if (!gradient || !network.recurrent) return block(buffer, features);
  const int64_t stride = features * width;
  return {buffer.reserve((steps + 2) * stride) + stride, stride, -1};
}

void Pass::apply(const float* W, int64_t outputs, int64_t inputs, const float* x, const float* bias,
                 float* y) const {
  kernels.matmul({W, inputs, 1, x, width, y, width, outputs, inputs, width, bias, false,
                  upper_half(UpperHalf::kRepeats)});
}

void Pass::apply_transposed(const float* W, int64_t outputs, int64_t inputs, const float* delta,
                            int64_t count, float* d_x) const {
  // A column of a wide W touches one cache line per row, so it is walked a part at a time.
  constexpr int64_t kTerms = 128;
  for (int64_t done = 0; done < outputs; done += kTerms) {
    kernels.matmul({W + done * inputs, 1, inputs, delta + done * width, width, d_x, width, count,
                    std::min(kTerms, outputs - done), width, nullptr, done > 0,
                    upper_half(UpperHalf::kZeros)});
  }
}

void Pass::add_gradient(float* d_W, float* d_bias, int64_t outputs, int64_t inputs, Slices delta,
                        Slices x, Range range) {
  constexpr int64_t kCostOfASum = 3;  // across lanes, in multiply-adds
  const float *left = delta.at(range.begin), *right = x.at(range.begin);
  const int64_t count = range.end - range.begin, lanes = kernels.lanes;
  const int64_t padded = round_up(inputs, lanes);
  // Turning x around puts the inputs along the lanes, so that nothing is summed across them.
  const bool turn = count == 1 && outputs >= lanes && inputs >= lanes &&
                    rows * padded < inputs * (width + kCostOfASum * lanes);
  const int64_t columns = d_W && !turn ? inputs : 0;
  if (columns || d_bias) {
    kernels.outer(
        {left, delta.stride, outputs, right, x.stride, columns, count, width, d_W, d_bias});
  }
  if (!d_W || !turn) return;
  float* turned = scratch.reserve(width * padded);
  kernels.turn(right, inputs, width, turned);
  kernels.matmul(
      {left, width, 1, turned, padded, d_W, inputs, outputs, rows, padded, nullptr, true});
}

void Tangents::drive(int64_t weight, int64_t bias, int64_t outputs, int64_t inputs, Slices x,
                     Range range, Slices t_y, bool add) const {
  const float *d_W = directions_of(weight), *d_bias = directions_of(bias);
  for (int64_t t = range.begin; t < range.end; ++t) {
    if (d_bias)
      pass.kernels.add_scaled(add ? t_y.at(t) : nullptr, 1, d_bias, outputs * width, t_y.at(t));
    if (!d_bias && !add) std::fill_n(t_y.at(t), outputs * width, 0.f);
  }
  // All steps share each load of the directions.
  for (int64_t i = 0; d_W && i < outputs; ++i) {
    pass.kernels.matmul({x.at(range.begin), x.stride, pass.width, d_W + i * inputs * width, width,
                         t_y.at(range.begin) + i * width, t_y.stride, range.end - range.begin,
                         inputs, width, nullptr, true});
  }
}

}  // namespace subgd
