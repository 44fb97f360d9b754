// y = (x - mean) / sqrt(variance + eps) in each group of features; RMSNorm takes no mean off.
#pragma once

#include "cpu/layers.h"

namespace subgd::ops {

class Normalize : public InPlace {
 public:
  using InPlace::InPlace;

  void connect(Pass& pass) override {
    owns_x ? void(y = x) : Layer::connect(pass);
    factors_ = pass.kept(kept_factors_, spec.groups);
  }

  void forward(Pass& pass, Range range) override {
    for (int64_t t = range.begin; t < range.end; ++t) pass.kernels.normalize(at(pass, t), x.at(t));
  }

  void propagate(Pass& pass, Range range) override {
    for (int64_t t = range.begin; wanted && t < range.end; ++t) {
      pass.kernels.normalize_backward(at(pass, t), d_y.at(t));
    }
  }

  // The Jacobian is symmetric, so this is the backward pass, with one lane's values in every lane.
  void carry(const Tangents& tangents, Range range) override {
    const int64_t width = tangents.width;
    float* spread = spread_.reserve((spec.outputs + spec.groups) * width);
    for (int64_t t = range.begin; t < range.end; ++t) {
      Normalized n = at(tangents.pass, t);
      n.width = width, n.y = spread, n.factors = spread + spec.outputs * width;
      const float *values = tangents.values(y).at(t), *factors = tangents.values(factors_).at(t);
      for (int64_t i = 0; i < spec.outputs; ++i)
        std::fill_n(n.y + i * width, width, values[i * tangents.pass.width]);
      for (int64_t i = 0; i < spec.groups; ++i)
        std::fill_n(n.factors + i * width, width, factors[i * tangents.pass.width]);
      std::copy_n(t_x.at(t), t_y.stride, t_y.at(t));
      tangents.pass.kernels.normalize_backward(n, t_y.at(t));
    }
  }

 private:
  Normalized at(const Pass& pass, int64_t t) const {
    return {spec.groups,    spec.outputs / spec.groups,
            pass.width,     spec.centered,
            spec.parameter, y.at(t),
            factors_.at(t)};
  }

  Buffer kept_factors_, spread_;
  Slices factors_;
};

}  // namespace subgd::ops
