// y = x times 0 or 1 / (1 - rate), by the masks of subgd_fast/reference/randomness.py.
#pragma once

#include <cmath>

#include "common/random.h"
#include "cpu/layers.h"

namespace subgd::ops {

class Dropout : public InPlace {
 public:
  using InPlace::InPlace;

  void connect(Pass& pass) override {
    if (!pass.dropout) return void(y = x);
    Layer::connect(pass);
    factors_ = pass.kept(kept_factors_, spec.outputs);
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
          factors_.at(t)[i * pass.width + lane] =
              factors[(mix(key, first + i) & 0xFFFFFF) >= threshold];
        }
      }
      pass.kernels.multiply(x.at(t), factors_.at(t), y.stride, y.at(t));
    }
  }

  void propagate(Pass& pass, Range range) override {
    for (int64_t t = range.begin; pass.dropout && t < range.end; ++t) {
      pass.kernels.multiply(d_y.at(t), factors_.at(t), wanted * pass.width, d_y.at(t));
    }
  }

  // Jacobians are taken in eval mode.
  void connect_tangents(const Tangents&) override { t_y = t_x; }
  void carry(const Tangents&, Range) override {}

 private:
  Buffer kept_factors_;
  Slices factors_;
};

}  // namespace subgd::ops
