// From all steps of a sequence to one value. The layers after these run on the last step alone.
#pragma once

#include "cpu/layers.h"

namespace subgd::ops {

class LastStep : public InPlace {
 public:
  using InPlace::InPlace;

  void connect(Pass&) override { y = x; }
  void forward(Pass&, Range) override {}

  void propagate(Pass& pass, Range range) override {
    for (int64_t t = range.begin; t < std::min(range.end, pass.steps - 1); ++t) {
      std::fill_n(d_y.at(t), wanted * pass.width, 0.f);
    }
  }

  void connect_tangents(const Tangents&) override { t_y = t_x; }
  void carry(const Tangents&, Range) override {}
};

class MeanStep : public InPlace {
 public:
  using InPlace::InPlace;

  void connect(Pass& pass) override {
    count_ = spec.outputs * pass.width;
    y = {mean_.zeros(count_), count_, 0};
  }

  void forward(Pass& pass, Range range) override {
    for (int64_t t = range.begin; t < range.end; ++t) {
      pass.kernels.add_scaled(y.data, 1.f / pass.steps, x.at(t), count_, y.data);
    }
  }

  void propagate(Pass& pass, Range range) override {
    float* each = each_.reserve(count_);
    if (range.end == pass.steps) {
      pass.kernels.add_scaled(nullptr, 1.f / pass.steps, d_y.at(pass.steps - 1), count_, each);
    }
    for (int64_t t = range.begin; t < range.end; ++t) std::copy_n(each, count_, d_y.at(t));
  }

  void carry(const Tangents& tangents, Range range) override {
    const Pass& pass = tangents.pass;
    float* mean = t_y.at(pass.steps - 1);
    for (int64_t t = range.begin; t < range.end; ++t) {
      pass.kernels.add_scaled(t ? mean : nullptr, 1.f / pass.steps, t_x.at(t), t_y.stride, mean);
    }
  }

 private:
  Buffer mean_, each_;
  int64_t count_ = 0;
};

}  // namespace subgd::ops
