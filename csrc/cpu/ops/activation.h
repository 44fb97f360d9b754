// y = f(x), value by value.
#pragma once

#include "cpu/layers.h"

namespace subgd::ops {

class Activate : public InPlace {
 public:
  using InPlace::InPlace;

  void connect(Pass& pass) override {
    owns_x ? void(y = x) : Layer::connect(pass);
    slopes_ = spec.activation < Activation::kGelu ? y : pass.kept(kept_slopes_, spec.outputs);
  }

  void forward(Pass& pass, Range range) override {
    for (int64_t t = range.begin; t < range.end; ++t) {
      pass.kernels.activate(spec.activation, spec.parameter, x.at(t), y.stride, y.at(t),
                            slopes_.at(t));
    }
  }

  void propagate(Pass& pass, Range range) override {
    for (int64_t t = range.begin; t < range.end; ++t) {
      pass.kernels.times_slope(spec.activation, slopes_.at(t), wanted * pass.width, d_y.at(t));
    }
  }

  void carry(const Tangents& tangents, Range range) override {
    const int64_t padded = round_up(spec.outputs, tangents.pass.kernels.lanes);
    float *kept = of_lane_.zeros(2 * padded), *slopes = kept + padded;
    for (int64_t t = range.begin; t < range.end; ++t) {
      const float* values = tangents.values(slopes_).at(t);
      for (int64_t i = 0; i < spec.outputs; ++i)
        kept[i] = values[i * tangents.pass.width], slopes[i] = 1;
      tangents.pass.kernels.times_slope(spec.activation, kept, padded, slopes);
      tangents.scale(slopes, 1, t_x.at(t), spec.outputs, t_y.at(t));
    }
  }

 private:
  Buffer kept_slopes_, of_lane_;
  Slices slopes_;
};

}  // namespace subgd::ops
