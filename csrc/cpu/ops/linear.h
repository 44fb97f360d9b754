// y = W x + b, for each group of the features. A convolution has a group for each position.
#pragma once

#include "cpu/layers.h"

namespace subgd::ops {

class Linear : public Layer {
 public:
  explicit Linear(const LayerSpec& spec)
      : Layer(spec), inputs_(spec.inputs / spec.groups), outputs_(spec.outputs / spec.groups) {}

  bool gives_y_away() const override { return true; }

  void forward(Pass& pass, Range range) override {
    const float *W = pass.weights(spec.weight), *bias = pass.weights(spec.bias);
    for_each_group(pass, range, [&](int64_t t, int64_t in, int64_t out) {
      pass.apply(W, outputs_, inputs_, x.at(t) + in, bias, y.at(t) + out);
    });
  }

  void propagate(Pass& pass, Range range) override {
    if (!wanted) return;
    const float* W = pass.weights(spec.weight);
    for_each_group(pass, range, [&](int64_t t, int64_t in, int64_t out) {
      const int64_t count = std::min(wanted, inputs_);
      pass.apply_transposed(W, outputs_, inputs_, d_y.at(t) + out, count, d_x.at(t) + in);
    });
  }

  void accumulate(Pass& pass, Range range) override {
    float *d_W = pass.gradient_of(spec.weight), *d_bias = pass.gradient_of(spec.bias);
    if (spec.groups == 1) return pass.add_gradient(d_W, d_bias, outputs_, inputs_, d_y, x, range);
    for (int64_t t = range.begin; t < range.end; ++t) {  // the groups stand in for steps
      const Slices deltas = {d_y.at(t), outputs_ * pass.width, -1};
      const Slices values = {x.at(t), inputs_ * pass.width, -1};
      pass.add_gradient(d_W, d_bias, outputs_, inputs_, deltas, values, {0, spec.groups});
    }
  }

  void list_weights(std::vector<WeightUse>& uses) const override {
    uses.push_back({spec.weight, outputs_, inputs_, d_y, x, spec.groups});
    uses.push_back({spec.bias, outputs_, 1, d_y, {}, spec.groups});
  }

  void carry(const Tangents& tangents, Range range) override {
    const Slices values = tangents.values(x);
    const int64_t in = inputs_ * tangents.width, out = outputs_ * tangents.width;
    if (spec.groups == 1)
      tangents.drive(spec.weight, spec.bias, outputs_, inputs_, values, range, t_y);
    for (int64_t t = range.begin; t < range.end; ++t) {
      if (spec.groups > 1) {
        const Slices groups = {values.at(t), inputs_ * tangents.pass.width, -1};
        tangents.drive(spec.weight, spec.bias, outputs_, inputs_, groups, {0, spec.groups},
                       {t_y.at(t), out, -1});
      }
      for (int64_t group = 0; x_moves && group < spec.groups; ++group) {
        tangents.carry(tangents.pass.weights(spec.weight), outputs_, inputs_,
                       t_x.at(t) + group * in, t_y.at(t) + group * out);
      }
    }
  }

 private:
  // Calls body(step, the group's offset in x, and in y).
  template <class Body>
  void for_each_group(const Pass& pass, Range range, Body body) const {
    for (int64_t t = range.begin; t < range.end; ++t) {
      for (int64_t group = 0; group < spec.groups; ++group) {
        body(t, group * inputs_ * pass.width, group * outputs_ * pass.width);
      }
    }
  }

  const int64_t inputs_, outputs_;  // of a group
};

}  // namespace subgd::ops
