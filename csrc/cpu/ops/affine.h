// y[i] = x[i] w[table[2 i]] + w[table[2 i + 1]]: a norm's own weights, or a fixed scaling.
#pragma once

#include "cpu/layers.h"

namespace subgd::ops {

class Affine : public Layer {
 public:
  explicit Affine(const LayerSpec& spec)
      : Layer(spec), pairs_(spec.table_size), sums_(spec.table_size) {}

  bool gives_y_away() const override { return true; }

  void connect(Pass& pass) override {
    Layer::connect(pass);
    width_ = pass.width;
    if (pass.first_row > 0) return;
    trains_ = false;
    for (int64_t i = 0; i < spec.table_size; ++i) {
      pairs_[i] = spec.table[i] == kAbsent ? float(i % 2 == 0) : *pass.weights(spec.table[i]);
      trains_ |= pass.trains(spec.table[i]);
    }
  }

  void forward(Pass& pass, Range range) override {
    for (int64_t t = range.begin; t < range.end; ++t) {
      pass.kernels.affine(x.at(t), pairs_.data(), true, spec.outputs, pass.width, y.at(t));
    }
  }

  void propagate(Pass& pass, Range range) override {
    for (int64_t t = range.begin; wanted && t < range.end; ++t) {
      pass.kernels.affine(d_y.at(t), pairs_.data(), false, spec.outputs, pass.width, d_x.at(t));
    }
  }

  void accumulate(Pass& pass, Range range) override {
    for (int64_t t = range.begin; trains_ && t < range.end; ++t) {
      pass.kernels.affine_sums(d_y.at(t), x.at(t), spec.outputs, pass.width, sums_.data());
      for (int64_t i = 0; i < spec.table_size; ++i) {
        if (pass.trains(spec.table[i])) pass.gradient[spec.table[i]] += sums_[i];
      }
    }
  }

  void list_weights(std::vector<WeightUse>& uses) const override {
    for (int64_t i = 0; trains_ && i < spec.outputs; ++i) {
      const Slices delta = {d_y.data + i * width_, d_y.stride, d_y.wrap};
      uses.push_back({spec.table[2 * i], 1, 1, delta, {x.data + i * width_, x.stride, x.wrap}});
      uses.push_back({spec.table[2 * i + 1], 1, 1, delta, {}});
    }
  }

  void carry(const Tangents& tangents, Range range) override {
    for (int64_t t = range.begin; t < range.end; ++t) {
      tangents.scale(pairs_.data(), 2, t_x.at(t), spec.outputs, t_y.at(t));
      for (int64_t i = 0; trains_ && i < spec.table_size; ++i) {
        const float factor = i % 2 ? 1 : tangents.values(x).at(t)[i / 2 * width_];
        if (const float* directions = tangents.directions_of(spec.table[i])) {
          tangents.scale(&factor, 0, directions, 1, t_y.at(t) + i / 2 * tangents.width, true);
        }
      }
    }
  }

 private:
  std::vector<float> pairs_, sums_;  // the table's weights, and their gradients
  int64_t width_ = 0;
  bool trains_ = false;
};

}  // namespace subgd::ops
