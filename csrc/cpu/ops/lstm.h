// One layer of torch's LSTM, from a state of zeros.
#pragma once

#include "cpu/layers.h"

namespace subgd::ops {

// h[t - 1] and x[t] lie side by side, and so do their weights, for one product in each pass.
class Lstm : public Layer {
 public:
  explicit Lstm(const LayerSpec& spec)
      : Layer(spec), gates_(4 * spec.outputs), joined_features_(spec.outputs + spec.inputs) {}

  void connect(Pass& pass) override {
    state_values_ = spec.outputs * pass.width;
    activated_ = pass.kept(buffers_.gates, gates_);
    c_ = pass.kept(buffers_.c, spec.outputs);
    tanh_c_ = pass.kept(buffers_.tanh_c, spec.outputs);
    joined_ = pass.kept(buffers_.joined, joined_features_);
    std::fill_n(c_.at(-1), state_values_, 0.f);
    std::fill_n(joined_.at(-1), state_values_, 0.f);
    if (pass.first_row == 0) join_weights(pass);
    y = joined_;
  }

  void connect_back(Pass& pass) override {
    Layer::connect_back(pass);
    d_gates_ = pass.block(buffers_.d_gates, gates_);
    d_joined_ = buffers_.d_joined.zeros(joined_.stride);
    d_c_ = buffers_.d_c.zeros(state_values_);
    d_W_ = buffers_.d_W.zeros(gates_ * (joined_features_ + 1) + kMaxLanes);
  }

  void forward(Pass& pass, Range range) override {
    for (int64_t t = range.begin; t < range.end; ++t) {
      std::copy_n(x.at(t), spec.inputs * pass.width, joined_.at(t - 1) + state_values_);
      pass.apply(W_, gates_, joined_features_, joined_.at(t - 1), bias_in(W_), activated_.at(t));
      pass.kernels.lstm_cell(step(t), joined_.at(t));
    }
  }

  void propagate(Pass& pass, Range range) override {
    for (int64_t t = range.end - 1; t >= range.begin; --t) {
      pass.kernels.add_scaled(d_joined_, 1, d_y.at(t), state_values_, d_joined_);
      pass.kernels.lstm_cell_backward(step(t), d_joined_, d_c_, d_gates_.at(t));
      pass.apply_transposed(W_, gates_, joined_features_, d_gates_.at(t), spec.outputs + wanted,
                            d_joined_);
      std::copy_n(d_joined_ + state_values_, d_x.stride, d_x.at(t));
    }
  }

  void accumulate(Pass& pass, Range range) override {
    const Slices before = {joined_.at(-1), joined_.stride, joined_.wrap};
    pass.add_gradient(d_W_, bias_in(d_W_), gates_, joined_features_, d_gates_, before, range);
    if (range.begin > 0) return;
    for_each_part([&](int64_t place, int64_t offset, int64_t rows, int64_t columns) {
      float* gradient = pass.gradient_of(place);
      for (int64_t row = 0; gradient && row < rows; ++row) {
        const float* part = d_W_ + offset + row * joined_features_;
        for (int64_t i = 0; i < columns; ++i) *gradient++ += part[i];
      }
    });
  }

  void list_weights(std::vector<WeightUse>& uses) const override {
    const Slices h = {joined_.at(-1), joined_.stride, joined_.wrap};
    const Slices inputs = {h.data + state_values_, h.stride, h.wrap};
    uses.push_back({spec.hidden_weight, gates_, spec.outputs, d_gates_, h});
    uses.push_back({spec.weight, gates_, spec.inputs, d_gates_, inputs});
    uses.push_back({spec.bias, gates_, 1, d_gates_, {}});
    uses.push_back({spec.hidden_bias, gates_, 1, d_gates_, {}});
  }

  void connect_tangents(const Tangents& tangents) override {
    Layer::connect_tangents(tangents);
    t_gates_ = tangents.block(buffers_.t_gates, gates_);
  }

  void carry(const Tangents& tangents, Range range) override {
    const Pass& pass = tangents.pass;
    const int64_t H = spec.outputs, count = t_y.stride;
    float *t_c = buffers_.t_c.reserve(count), *slopes = buffers_.slopes.reserve(5 * H);
    if (range.begin == 0) std::fill_n(t_c, count, 0.f), std::fill_n(t_y.at(-1), count, 0.f);
    const Slices h = tangents.values({joined_.at(-1), joined_.stride, joined_.wrap});
    tangents.drive(spec.weight, spec.bias, gates_, spec.inputs,
                   {h.data + state_values_, h.stride, h.wrap}, range, t_gates_);
    tangents.drive(spec.hidden_weight, spec.hidden_bias, gates_, H, h, range, t_gates_, true);
    for (int64_t t = range.begin; t < range.end; ++t) {
      float* t_gates = t_gates_.at(t);
      tangents.carry(pass.weights(spec.hidden_weight), gates_, H, t_y.at(t - 1), t_gates);
      if (x_moves)
        tangents.carry(pass.weights(spec.weight), gates_, spec.inputs, t_x.at(t), t_gates);
      const float *gates = tangents.values(activated_).at(t), *c = tangents.values(c_).at(t - 1);
      for (int64_t j = 0, at = 0; j < H; ++j, at += pass.width) {
        const auto gate = [&](int which) { return gates[which * state_values_ + at]; };
        const float i = gate(0), f = gate(1), g = gate(2), o = gate(3),
                    tanh_c = tangents.values(tanh_c_).at(t)[at];
        // Of c by the first three gates, and of h by the last and by c.
        slopes[j] = g * i * (1 - i), slopes[H + j] = c[at] * f * (1 - f),
        slopes[2 * H + j] = i * (1 - g * g);
        slopes[3 * H + j] = tanh_c * o * (1 - o), slopes[4 * H + j] = o * (1 - tanh_c * tanh_c);
      }
      tangents.scale(gates + state_values_, pass.width, t_c, H, t_c);
      for (int k = 0; k < 3; ++k)
        tangents.scale(slopes + k * H, 1, t_gates + k * count, H, t_c, true);
      tangents.scale(slopes + 3 * H, 1, t_gates + 3 * count, H, t_y.at(t));
      tangents.scale(slopes + 4 * H, 1, t_c, H, t_y.at(t), true);
    }
  }

 private:
  float* bias_in(float* joined) const { return joined + gates_ * joined_features_; }

  // Calls visit(place, offset in the joined weights, rows, columns) for each of torch's tensors.
  template <class Visit>
  void for_each_part(Visit visit) const {
    visit(spec.hidden_weight, 0, gates_, spec.outputs);
    visit(spec.weight, spec.outputs, gates_, spec.inputs);
    visit(spec.bias, gates_ * joined_features_, 1, gates_);
    visit(spec.hidden_bias, gates_ * joined_features_, 1, gates_);
  }

  void join_weights(const Pass& pass) {
    W_ = buffers_.W.zeros(gates_ * (joined_features_ + 1));
    for_each_part([&](int64_t place, int64_t offset, int64_t rows, int64_t columns) {
      const float* weights = pass.weights(place);
      for (int64_t row = 0; weights && row < rows; ++row) {
        float* part = W_ + offset + row * joined_features_;
        for (int64_t i = 0; i < columns; ++i) part[i] += *weights++;
      }
    });
  }

  LstmStep step(int64_t t) const {
    return {state_values_, activated_.at(t), c_.at(t - 1), c_.at(t), tanh_c_.at(t)};
  }

  const int64_t gates_, joined_features_;
  struct {
    Buffer gates, c, tanh_c, joined, W, d_gates, d_joined, d_c, d_W, t_gates, t_c, slopes;
  } buffers_;
  Slices activated_, c_, tanh_c_, joined_, d_gates_, t_gates_;  // joined[t] is h[t], x[t + 1]
  float *W_ = nullptr, *d_W_ = nullptr, *d_joined_ = nullptr, *d_c_ = nullptr;
  int64_t state_values_ = 0;
};

}  // namespace subgd::ops
