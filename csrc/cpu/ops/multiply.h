// y = x times the other operand, value by value.
#pragma once

#include "cpu/layers.h"

namespace subgd::ops {

class Multiply : public Layer {
 public:
  using Layer::Layer;

  bool gives_y_away() const override { return true; }

  void forward(Pass& pass, Range range) override {
    for (int64_t t = range.begin; t < range.end; ++t) {
      pass.kernels.multiply(x.at(t), other.at(t), y.stride, y.at(t));
    }
  }

  void propagate(Pass& pass, Range range) override {
    for (int64_t t = range.begin; t < range.end; ++t) {
      if (wanted) pass.kernels.multiply(d_y.at(t), other.at(t), y.stride, d_x.at(t));
      if (other_wanted) pass.kernels.multiply(d_y.at(t), x.at(t), y.stride, d_other.at(t));
    }
  }

  void carry(const Tangents& tangents, Range range) override {
    const int64_t stride = tangents.pass.width;
    for (int64_t t = range.begin; t < range.end; ++t) {
      tangents.scale(tangents.values(other).at(t), stride, t_x.at(t), spec.outputs, t_y.at(t));
      tangents.scale(tangents.values(x).at(t), stride, t_other.at(t), spec.outputs, t_y.at(t),
                     true);
    }
  }
};

}  // namespace subgd::ops
