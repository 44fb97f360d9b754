#include "cpu/recurrent.h"

namespace subgd {
namespace {

// h[t - 1] and x[t] lie side by side, and so do their weights, for one product in each pass.
class Lstm : public Layer {
 public:
  explicit Lstm(const LayerSpec& spec)
      : Layer(spec), gates_(4 * spec.outputs), joined_features_(spec.outputs + spec.inputs) {}

  Slices connect(Pass& pass, Slices input, bool) override {
    x_ = input;
    state_values_ = spec.outputs * pass.width;
    activated_ = pass.kept(buffers_.gates, gates_);
    c_ = pass.kept(buffers_.c, spec.outputs);
    tanh_c_ = pass.kept(buffers_.tanh_c, spec.outputs);
    joined_ = pass.kept(buffers_.joined, joined_features_);
    std::fill_n(c_.at(-1), state_values_, 0.f);
    std::fill_n(joined_.at(-1), state_values_, 0.f);
    if (pass.first_row == 0) join_weights(pass);
    return joined_;
  }

  Slices connect_back(Pass& pass, Slices delta, int64_t wanted) override {
    d_y_ = delta;
    wanted_ = wanted;
    d_gates_ = pass.block(buffers_.d_gates, gates_);
    d_joined_ = buffers_.d_joined.zeros(joined_.stride);
    d_c_ = buffers_.d_c.zeros(state_values_);
    d_W_ = buffers_.d_W.zeros(gates_ * (joined_features_ + 1) + kMaxLanes);
    return d_x_ = pass.block(buffers_.d_x, wanted);
  }

  void forward(Pass& pass, Range range) override {
    for (int64_t t = range.begin; t < range.end; ++t) {
      std::copy_n(x_.at(t), spec.inputs * pass.width, joined_.at(t - 1) + state_values_);
      pass.apply(W_, gates_, joined_features_, joined_.at(t - 1), bias_in(W_), activated_.at(t));
      pass.kernels.lstm_cell(step(t), joined_.at(t));
    }
  }

  void propagate(Pass& pass, Range range) override {
    for (int64_t t = range.end - 1; t >= range.begin; --t) {
      pass.kernels.add_scaled(d_joined_, 1, d_y_.at(t), state_values_, d_joined_);
      pass.kernels.lstm_cell_backward(step(t), d_joined_, d_c_, d_gates_.at(t));
      pass.apply_transposed(W_, gates_, joined_features_, d_gates_.at(t), spec.outputs + wanted_,
                            d_joined_);
      std::copy_n(d_joined_ + state_values_, d_x_.stride, d_x_.at(t));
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
    const Slices x = {h.data + state_values_, h.stride, h.wrap};
    uses.push_back({spec.hidden_weight, gates_, spec.outputs, d_gates_, h});
    uses.push_back({spec.weight, gates_, spec.inputs, d_gates_, x});
    uses.push_back({spec.bias, gates_, 1, d_gates_, {}});
    uses.push_back({spec.hidden_bias, gates_, 1, d_gates_, {}});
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
    Buffer gates, c, tanh_c, joined, W, d_gates, d_joined, d_c, d_x, d_W;
  } buffers_;
  Slices x_, activated_, c_, tanh_c_, joined_, d_x_, d_y_, d_gates_;  // joined[t] is h[t], x[t + 1]
  float *W_ = nullptr, *d_W_ = nullptr, *d_joined_ = nullptr, *d_c_ = nullptr;
  int64_t state_values_ = 0, wanted_ = 0;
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

  void list_weights(std::vector<WeightUse>& uses) const override {
    for (const auto& layer : dynamics_) layer->list_weights(uses);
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
