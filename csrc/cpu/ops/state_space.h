// A state that forward Euler or Runge-Kutta 4 advances by dt f(state, u[t]). y[t] is the first
// features of the state after step t.
#pragma once

#include "cpu/graph.h"

namespace subgd::ops {

class StateSpace : public Layer {
 public:
  StateSpace(const LayerSpec& spec, int64_t size)
      : Layer(spec), controls_(spec.inputs - (spec.initial_state ? spec.states : 0)) {
    constexpr float kLeads[] = {0, .5f, .5f, 1}, kShares[] = {1 / 6.f, 1 / 3.f, 1 / 3.f, 1 / 6.f};
    for (int64_t s = 0; s < spec.stages; ++s) {
      const float share = spec.stages == 1 ? 1 : kShares[s];
      stages_.push_back(
          {Graph(&spec + 1, spec.inner, size, true), spec.dt * kLeads[s], spec.dt * share});
    }
  }

  void connect(Pass& pass) override {
    Layer::connect(pass);
    state_values_ = spec.states * pass.width;
    control_values_ = controls_ * pass.width;
    for (Stage& s : stages_) {
      s.values.joined = pass.kept(s.kept_joined, spec.states + controls_);
      s.values.slope = s.f.connect(pass, s.values.joined, false);
    }
  }

  void connect_back(Pass& pass) override {
    Layer::connect_back(pass);
    d_state_ = kept_d_state_.zeros(state_values_);
    for (Stage& s : stages_) {
      s.deltas.slope = pass.block(s.kept_d_slope, spec.states);
      s.deltas.joined =
          s.f.connect_back(pass, s.deltas.slope, spec.states + (wanted ? controls_ : 0));
    }
  }

  void forward(Pass& pass, Range range) override {
    integrate(pass, range, pass.width, x, y, &Stage::values,
              [&](Graph& f, Range step) { f.forward(pass, step); });
  }

  void propagate(Pass& pass, Range range) override {
    const auto add_scaled = pass.kernels.add_scaled;
    for (int64_t t = range.end - 1; t >= range.begin; --t) {
      add_scaled(d_state_, 1, d_y.at(t), y.stride, d_state_);
      const Stage* after = nullptr;
      for (auto s = stages_.rbegin(); s != stages_.rend(); after = &*s++) {
        float* d_slope = s->deltas.slope.at(t);
        add_scaled(nullptr, s->share, d_state_, state_values_, d_slope);
        if (after)
          add_scaled(d_slope, after->lead, after->deltas.joined.at(t), state_values_, d_slope);
        s->f.backward(pass, {t, t + 1}, [](Layer&, Range) {});
      }
      for (const Stage& s : stages_) {
        const float* d_joined = s.deltas.joined.at(t);
        add_scaled(d_state_, 1, d_joined, state_values_, d_state_);
        if (!wanted) continue;
        const float* so_far = &s == &stages_[0] ? nullptr : d_x.at(t);
        add_scaled(so_far, 1, d_joined + state_values_, control_values_, d_x.at(t));
      }
      if (wanted && spec.initial_state) {
        add_scaled(nullptr, t == 0, d_state_, state_values_, d_x.at(t) + control_values_);
      }
    }
  }

  void accumulate(Pass& pass, Range range) override {
    for (Stage& s : stages_) s.f.for_each([&](Layer& layer) { layer.accumulate(pass, range); });
  }

  void list_weights(std::vector<WeightUse>& uses) const override {
    for (const Stage& s : stages_) s.f.for_each([&](Layer& layer) { layer.list_weights(uses); });
  }

  void connect_tangents(const Tangents& tangents) override {
    Layer::connect_tangents(tangents);
    for (Stage& s : stages_) {
      s.tangents.joined = tangents.block(s.kept_tangents, spec.states + controls_);
      s.tangents.slope = s.f.connect_tangents(tangents, s.tangents.joined);
    }
  }

  // The scheme is linear in the slopes, so the tangents follow the same one.
  void carry(const Tangents& tangents, Range range) override {
    integrate(tangents.pass, range, tangents.width, t_x, t_y, &Stage::tangents,
              [&](Graph& f, Range step) { f.carry(tangents, step); });
  }

 private:
  struct Ends {
    Slices joined, slope;  // of f. `joined` is the state, then u
  };

  // One evaluation of f, at the state plus `lead` times the slope of the stage before.
  struct Stage {
    Graph f;
    float lead, share;
    Ends values = {}, deltas = {}, tangents = {};
    Buffer kept_joined = {}, kept_d_slope = {}, kept_tangents = {};
  };

  template <class Evaluate>
  void integrate(const Pass& pass, Range range, int64_t width, Slices in, Slices out,
                 Ends Stage::* ends, Evaluate evaluate) {
    const auto add_scaled = pass.kernels.add_scaled;
    const int64_t states = spec.states * width, controls = controls_ * width;
    const Slices state = (stages_[0].*ends).joined;
    if (range.begin == 0 && spec.initial_state) {
      std::copy_n(in.at(0) + controls, states, state.at(0));
    } else if (range.begin == 0) {
      std::fill_n(state.at(0), states, 0.f);
    }
    for (int64_t t = range.begin; t < range.end; ++t) {
      const Ends* before = nullptr;
      for (Stage& s : stages_) {
        const Ends& own = s.*ends;
        if (before) add_scaled(state.at(t), s.lead, before->slope.at(t), states, own.joined.at(t));
        std::copy_n(in.at(t), controls, own.joined.at(t) + states);
        evaluate(s.f, Range{t, t + 1});
        add_scaled(state.at(before ? t + 1 : t), s.share, own.slope.at(t), states, state.at(t + 1));
        before = &own;
      }
      std::copy_n(state.at(t + 1), out.stride, out.at(t));
    }
  }

  const int64_t controls_;
  std::vector<Stage> stages_;
  Buffer kept_d_state_;
  float* d_state_ = nullptr;
  int64_t state_values_ = 0, control_values_ = 0;
};

}  // namespace subgd::ops
