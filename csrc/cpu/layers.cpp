// What all layers share, and those that treat each step alone.
#include "cpu/layers.h"

#include <cmath>

#include "common/random.h"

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

Slices connect(const Layers& layers, Pass& pass, Slices input, bool disposable) {
  for (const auto& layer : layers) {
    input = layer->connect(pass, input, disposable);
    disposable = layer->spec.kind == LayerKind::kLinear;  // the others need their outputs again
  }
  return input;
}

namespace {

class Linear : public Layer {
 public:
  using Layer::Layer;

  Slices connect(Pass& pass, Slices input, bool) override {
    x_ = input;
    W_ = pass.weights(spec.weight);
    bias_ = pass.weights(spec.bias);
    return y_ = pass.kept(output_, spec.outputs);
  }

  Slices connect_back(Pass& pass, Slices delta, int64_t wanted) override {
    d_y_ = delta;
    wanted_ = wanted;
    return d_x_ = pass.block(input_delta_, wanted);
  }

  void forward(Pass& pass, Range range) override {
    for (int64_t t = range.begin; t < range.end; ++t) {
      pass.apply(W_, spec.outputs, spec.inputs, x_.at(t), bias_, y_.at(t));
    }
  }

  void propagate(Pass& pass, Range range) override {
    for (int64_t t = range.begin; wanted_ && t < range.end; ++t) {
      pass.apply_transposed(W_, spec.outputs, spec.inputs, d_y_.at(t), wanted_, d_x_.at(t));
    }
  }

  void accumulate(Pass& pass, Range range) override {
    pass.add_gradient(pass.gradient_of(spec.weight), pass.gradient_of(spec.bias), spec.outputs,
                      spec.inputs, d_y_, x_, range);
  }

  void list_weights(std::vector<WeightUse>& uses) const override {
    uses.push_back({spec.weight, spec.outputs, spec.inputs, d_y_, x_});
    uses.push_back({spec.bias, spec.outputs, 1, d_y_, {}});
  }

 private:
  const float *W_ = nullptr, *bias_ = nullptr;
  int64_t wanted_ = 0;
  Buffer output_, input_delta_;
  Slices x_, y_, d_x_, d_y_;
};

// A layer whose backward pass changes the delta where it lies.
class Elementwise : public Layer {
 public:
  using Layer::Layer;

  Slices connect_back(Pass& pass, Slices delta, int64_t wanted) override {
    wanted_values_ = wanted * pass.width;
    return delta_ = delta;
  }

 protected:
  int64_t wanted_values_ = 0;
  Slices delta_;
};

class ActivationLayer : public Elementwise {
 public:
  using Elementwise::Elementwise;

  Slices connect(Pass& pass, Slices input, bool disposable) override {
    x_ = input;
    y_ = disposable ? input : pass.kept(output_, spec.outputs);
    slopes_ = spec.activation < Activation::kGelu ? y_ : pass.kept(kept_slopes_, spec.outputs);
    return y_;
  }

  void forward(Pass& pass, Range range) override {
    for (int64_t t = range.begin; t < range.end; ++t) {
      pass.kernels.activate(spec.activation, x_.at(t), y_.stride, y_.at(t), slopes_.at(t));
    }
  }

  void propagate(Pass& pass, Range range) override {
    for (int64_t t = range.begin; t < range.end; ++t) {
      pass.kernels.times_slope(spec.activation, slopes_.at(t), wanted_values_, delta_.at(t));
    }
  }

 private:
  Buffer output_, kept_slopes_;
  Slices x_, y_, slopes_;
};

class Dropout : public Elementwise {
 public:
  using Elementwise::Elementwise;

  Slices connect(Pass& pass, Slices input, bool) override {
    x_ = input;
    if (!pass.dropout) return input;
    factors_ = pass.kept(kept_factors_, spec.outputs);
    return y_ = pass.kept(output_, spec.outputs);
  }

  void forward(Pass& pass, Range range) override {
    if (!pass.dropout) return;
    const uint64_t key = mix(pass.key, spec.draw);
    const uint64_t threshold = uint64_t(std::nearbyint(spec.rate * 0x1p24));
    const float factors[] = {0, spec.rate < 1 ? float(1 / (1 - spec.rate)) : 0};
    for (int64_t t = range.begin; t < range.end; ++t) {
      for (int64_t lane = 0; lane < pass.width; ++lane) {
        const int64_t sample = pass.first_row + std::min(lane, pass.rows - 1);
        const int64_t first = (spec.every_step ? sample * pass.steps + t : sample) * spec.outputs;
        for (int64_t i = 0; i < spec.outputs; ++i) {
          const int64_t at = i * pass.width + lane;
          const float factor = factors[(mix(key, first + i) & 0xFFFFFF) >= threshold];
          factors_.at(t)[at] = factor;
          y_.at(t)[at] = factor * x_.at(t)[at];
        }
      }
    }
  }

  void propagate(Pass& pass, Range range) override {
    for (int64_t t = range.begin; pass.dropout && t < range.end; ++t) {
      float *delta = delta_.at(t), *factor = factors_.at(t);
      for (int64_t i = 0; i < wanted_values_; ++i) delta[i] *= factor[i];
    }
  }

 private:
  Buffer output_, kept_factors_;
  Slices x_, y_, factors_;
};

// The layers after this one run on the last step alone.
class LastStep : public Elementwise {
 public:
  using Elementwise::Elementwise;

  Slices connect(Pass&, Slices input, bool) override { return input; }
  void forward(Pass&, Range) override {}

  void propagate(Pass& pass, Range range) override {
    for (int64_t t = range.begin; t < std::min(range.end, pass.steps - 1); ++t) {
      std::fill_n(delta_.at(t), wanted_values_, 0.f);
    }
  }
};

}  // namespace

std::unique_ptr<Layer> make_pointwise_layer(const LayerSpec& spec) {
  switch (spec.kind) {
    case LayerKind::kLinear:
      return std::make_unique<Linear>(spec);
    case LayerKind::kActivation:
      return std::make_unique<ActivationLayer>(spec);
    case LayerKind::kDropout:
      return std::make_unique<Dropout>(spec);
    default:
      return std::make_unique<LastStep>(spec);
  }
}

}  // namespace subgd
