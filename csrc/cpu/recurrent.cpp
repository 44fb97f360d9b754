#include "cpu/recurrent.h"

namespace subgd {
namespace {

class Lstm : public Layer {
 public:
  using Layer::Layer;

  Slices connect(Pass& pass, Slices input, bool) override {
    x_ = input;
    gates_ = pass.kept(buffers_.gates, gates());
    c_ = pass.kept(buffers_.c, spec.outputs);
    tanh_c_ = pass.kept(buffers_.tanh_c, spec.outputs);
    h_ = pass.kept(buffers_.h, spec.outputs);
    std::fill_n(c_.at(-1), c_.stride, 0.f);
    std::fill_n(h_.at(-1), h_.stride, 0.f);
    bias_ = buffers_.bias.zeros(gates());
    for (const float* part : {pass.weights(spec.bias), pass.weights(spec.hidden_bias)}) {
      for (int64_t i = 0; part && i < gates(); ++i) bias_[i] += part[i];
    }
    return h_;
  }

  Slices connect_back(Pass& pass, Slices delta, int64_t wanted) override {
    d_y_ = delta;
    wanted_ = wanted;
    d_gates_ = pass.block(buffers_.d_gates, gates());
    d_h_ = buffers_.d_h.zeros(h_.stride);
    d_c_ = buffers_.d_c.zeros(h_.stride);
    return d_x_ = pass.block(buffers_.d_x, wanted);
  }

  void forward(Pass& pass, Range range) override {
    const float *W = pass.weights(spec.weight), *U = pass.weights(spec.hidden_weight);
    for (int64_t t = range.begin; t < range.end; ++t) {
      pass.apply(W, gates(), spec.inputs, x_.at(t), bias_, false, gates_.at(t));
      pass.apply(U, gates(), spec.outputs, h_.at(t - 1), nullptr, true, gates_.at(t));
      pass.kernels.lstm_cell(step(t), h_.at(t));
    }
  }

  void propagate(Pass& pass, Range range) override {
    const float *W = pass.weights(spec.weight), *U = pass.weights(spec.hidden_weight);
    for (int64_t t = range.end - 1; t >= range.begin; --t) {
      float* d_gates = d_gates_.at(t);
      pass.kernels.add_scaled(d_h_, 1, d_y_.at(t), h_.stride, d_h_);
      pass.kernels.lstm_cell_backward(step(t), d_h_, d_c_, d_gates);
      pass.apply_transposed(U, gates(), spec.outputs, d_gates, spec.outputs, d_h_);
      if (wanted_) pass.apply_transposed(W, gates(), spec.inputs, d_gates, wanted_, d_x_.at(t));
    }
  }

  void accumulate(Pass& pass, Range range) override {
    pass.add_gradient(spec.weight, spec.bias, gates(), spec.inputs, d_gates_, x_, range);
    pass.add_gradient(spec.hidden_weight, spec.hidden_bias, gates(), spec.outputs, d_gates_, h_,
                      range, -1);
  }

 private:
  int64_t gates() const { return 4 * spec.outputs; }
  LstmStep step(int64_t t) const {
    return {h_.stride, gates_.at(t), c_.at(t - 1), c_.at(t), tanh_c_.at(t)};
  }

  struct {
    Buffer gates, c, tanh_c, h, bias, d_gates, d_h, d_c, d_x;
  } buffers_;
  Slices x_, gates_, c_, tanh_c_, h_, d_x_, d_y_, d_gates_;
  float *bias_ = nullptr, *d_h_ = nullptr, *d_c_ = nullptr;
  int64_t wanted_ = 0;
};

// x[t + 1] = x[t] + dt f(x[t], u[t]), and y[t] is the first features of x[t + 1].
class Euler : public Layer {
 public:
  explicit Euler(const LayerSpec& spec)
      : Layer(spec),
        dynamics_(make_layers(&spec + 1, spec.inner)),
        controls_(spec.inputs - (spec.initial_state ? spec.states : 0)) {}

  Slices connect(Pass& pass, Slices input, bool) override {
    input_ = input;
    state_values_ = spec.states * pass.width;
    control_values_ = controls_ * pass.width;
    joined_ = pass.kept(buffers_.joined, spec.states + controls_);
    f_ = subgd::connect(dynamics_, pass, joined_, false);
    return y_ = pass.kept(buffers_.y, spec.outputs);
  }

  Slices connect_back(Pass& pass, Slices delta, int64_t wanted) override {
    d_y_ = delta;
    d_state_ = buffers_.d_state.zeros(state_values_);
    d_joined_ = d_f_ = pass.block(buffers_.d_f, spec.states);
    for (size_t i = dynamics_.size(); i-- > 0;) {
      Layer& layer = *dynamics_[i];
      const int64_t features = i || wanted ? layer.spec.inputs : spec.states;
      d_joined_ = layer.connect_back(pass, d_joined_, features);
    }
    return d_input_ = pass.block(buffers_.d_input, wanted ? spec.inputs : 0);
  }

  void forward(Pass& pass, Range range) override {
    if (range.begin == 0 && spec.initial_state) {
      std::copy_n(input_.at(0) + control_values_, state_values_, joined_.at(0));
    } else if (range.begin == 0) {
      std::fill_n(joined_.at(0), state_values_, 0.f);
    }
    for (int64_t t = range.begin; t < range.end; ++t) {
      std::copy_n(input_.at(t), control_values_, joined_.at(t) + state_values_);
      for (const auto& layer : dynamics_) layer->forward(pass, {t, t + 1});
      pass.kernels.add_scaled(joined_.at(t), spec.dt, f_.at(t), state_values_, joined_.at(t + 1));
      std::copy_n(joined_.at(t + 1), y_.stride, y_.at(t));
    }
  }

  void propagate(Pass& pass, Range range) override {
    const auto add_scaled = pass.kernels.add_scaled;
    for (int64_t t = range.end - 1; t >= range.begin; --t) {
      add_scaled(d_state_, 1, d_y_.at(t), y_.stride, d_state_);
      add_scaled(nullptr, spec.dt, d_state_, state_values_, d_f_.at(t));
      for (size_t i = dynamics_.size(); i-- > 0;) dynamics_[i]->propagate(pass, {t, t + 1});
      add_scaled(d_state_, 1, d_joined_.at(t), state_values_, d_state_);
      if (!d_input_.stride) continue;
      float* d_start =
          std::copy_n(d_joined_.at(t) + state_values_, control_values_, d_input_.at(t));
      if (spec.initial_state) add_scaled(nullptr, t == 0, d_state_, state_values_, d_start);
    }
  }

  void accumulate(Pass& pass, Range range) override {
    for (const auto& layer : dynamics_) layer->accumulate(pass, range);
  }

 private:
  const Layers dynamics_;
  const int64_t controls_;
  struct {
    Buffer joined, y, d_state, d_f, d_input;
  } buffers_;
  Slices input_, joined_, f_, y_, d_input_, d_joined_, d_f_, d_y_;  // joined is x, then u
  float* d_state_ = nullptr;
  int64_t state_values_ = 0, control_values_ = 0;
};

}  // namespace

Layers make_layers(const LayerSpec* specs, int64_t count) {
  Layers layers;
  for (const LayerSpec* spec = specs; spec < specs + count; spec += 1 + spec->inner) {
    if (spec->kind == LayerKind::kLstm) {
      layers.push_back(std::make_unique<Lstm>(*spec));
    } else if (spec->kind == LayerKind::kEuler) {
      layers.push_back(std::make_unique<Euler>(*spec));
    } else {
      layers.push_back(make_pointwise_layer(*spec));
    }
  }
  return layers;
}

}  // namespace subgd
