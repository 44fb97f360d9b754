// One layer of torch's GRU, from a state of zeros. x is the inputs' share of its three gates.
#pragma once

#include "cpu/layers.h"

namespace subgd::ops {

class Gru : public Layer {
 public:
  using Layer::Layer;

  void connect(Pass& pass) override {
    Layer::connect(pass);
    gates_ = owns_x ? x : pass.kept(buffers_.gates, spec.inputs);
    candidate_ = pass.kept(buffers_.candidate, spec.outputs);
    hidden_ = buffers_.hidden.reserve(gates_.stride);
    std::fill_n(y.at(-1), y.stride, 0.f);
  }

  void connect_back(Pass& pass) override {
    d_x = pass.block(buffers_.d_x, spec.inputs);
    d_hidden_ = pass.block(buffers_.d_hidden, spec.inputs);
    d_h_ = buffers_.d_h.zeros(2 * y.stride);
  }

  void forward(Pass& pass, Range range) override {
    const float *U = pass.weights(spec.hidden_weight), *bias = pass.weights(spec.hidden_bias);
    for (int64_t t = range.begin; t < range.end; ++t) {
      pass.apply(U, spec.inputs, spec.outputs, y.at(t - 1), bias, hidden_);
      pass.kernels.gru_cell(step(t), x.at(t), hidden_, y.at(t));
    }
  }

  void propagate(Pass& pass, Range range) override {
    const float* U = pass.weights(spec.hidden_weight);
    for (int64_t t = range.end - 1; t >= range.begin; --t) {
      pass.kernels.gru_cell_backward(step(t), d_y.at(t), d_h_, d_x.at(t), d_hidden_.at(t));
      pass.apply_transposed(U, spec.inputs, spec.outputs, d_hidden_.at(t), spec.outputs,
                            d_h_ + y.stride);
    }
  }

  void accumulate(Pass& pass, Range range) override {
    pass.add_gradient(pass.gradient_of(spec.hidden_weight), pass.gradient_of(spec.hidden_bias),
                      spec.inputs, spec.outputs, d_hidden_, before(), range);
  }

  void list_weights(std::vector<WeightUse>& uses) const override {
    uses.push_back({spec.hidden_weight, spec.inputs, spec.outputs, d_hidden_, before()});
    uses.push_back({spec.hidden_bias, spec.inputs, 1, d_hidden_, {}});
  }

  void connect_tangents(const Tangents& tangents) override {
    Layer::connect_tangents(tangents);
    t_hidden_ = tangents.block(buffers_.t_hidden, spec.inputs);
  }

  void carry(const Tangents& tangents, Range range) override {
    const Pass& pass = tangents.pass;
    const int64_t H = spec.outputs, count = t_y.stride;
    float* slopes = buffers_.slopes.reserve(4 * H);
    if (range.begin == 0) std::fill_n(t_y.at(-1), count, 0.f);
    tangents.drive(spec.hidden_weight, spec.hidden_bias, spec.inputs, H, tangents.values(before()),
                   range, t_hidden_);
    for (int64_t t = range.begin; t < range.end; ++t) {
      tangents.carry(pass.weights(spec.hidden_weight), spec.inputs, H, t_y.at(t - 1),
                     t_hidden_.at(t));
      const float *gates = tangents.values(gates_).at(t), *h = tangents.values(y).at(t - 1);
      for (int64_t j = 0, at = 0; j < H; ++j, at += pass.width) {
        const float r = gates[at], z = gates[y.stride + at], n = gates[2 * y.stride + at];
        // Of h by the three gates, and by the state's share of the last.
        const float by_n = (1 - z) * (1 - n * n), candidate = tangents.values(candidate_).at(t)[at];
        slopes[j] = by_n * candidate * r * (1 - r), slopes[H + j] = (h[at] - n) * z * (1 - z);
        slopes[2 * H + j] = by_n, slopes[3 * H + j] = by_n * r;
      }
      tangents.scale(gates + y.stride, pass.width, t_y.at(t - 1), H, t_y.at(t));
      for (int k = 0; k < 3; ++k) {
        tangents.scale(slopes + k * H, 1, t_x.at(t) + k * count, H, t_y.at(t), true);
        tangents.scale(slopes + (k + k / 2) * H, 1, t_hidden_.at(t) + k * count, H, t_y.at(t),
                       true);
      }
    }
  }

 private:
  Slices before() const { return {y.at(-1), y.stride, y.wrap}; }
  GruStep step(int64_t t) const { return {y.stride, gates_.at(t), candidate_.at(t), y.at(t - 1)}; }

  struct {
    Buffer gates, candidate, hidden, d_x, d_hidden, d_h, t_hidden, slopes;
  } buffers_;
  Slices gates_, candidate_, d_hidden_, t_hidden_;
  float *hidden_ = nullptr, *d_h_ = nullptr;
};

}  // namespace subgd::ops
