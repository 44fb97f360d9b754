// The native networks' loops over single values. Part of kernels.cpp, and under its rules.
#pragma once

#include "cpu/activations.h"
#include "cpu/kernels.h"

namespace subgd::SUBGD_ISA {
namespace {

template <class Body>
inline void for_each_vector(int64_t count, Body body) {
#pragma GCC unroll 2
  for (int64_t i = 0; i < count; i += kLanes) body(i);
}

template <int N = 3, class Function>
SUBGD_INLINE void map_in_lockstep(const float* x, int64_t count, float* y, Function function) {
  for (; count >= N * kLanes; count -= N * kLanes, x += N * kLanes, y += N * kLanes) {
    const Lockstep<N> result = function(SUBGD_EACH(load(x + i * kLanes)));
    SUBGD_UNROLL for (int i = 0; i < N; ++i) store(y + i * kLanes, result[i]);
  }
  if constexpr (N > 1) map_in_lockstep<1>(x, count, y, function);
}

void activate(Activation kind, float parameter, const float* x, int64_t count, float* y,
              float* slopes) {
  const auto with_slope = [=](auto function) {
    for_each_vector(count, [=](int64_t i) {
      const ValueAndSlope result = function(load(x + i));
      store(y + i, result.value);
      store(slopes + i, result.slope);
    });
  };
  switch (kind) {
    case Activation::kRelu:
      return for_each_vector(count, [=](int64_t i) { store(y + i, at_least(load(x + i), 0)); });
    case Activation::kTanh:
      return map_in_lockstep(x, count, y, [](const auto& v) { return tanh(v); });
    case Activation::kSigmoid:
      return map_in_lockstep(x, count, y, [](const auto& v) { return sigmoid(v); });
    case Activation::kGelu:
      return with_slope([](Floats v) { return gelu(v); });
    case Activation::kGeluTanh:
      return with_slope([](Floats v) { return gelu_tanh(v); });
    case Activation::kSilu:
      return with_slope([](Floats v) { return silu(v); });
    case Activation::kElu:
      return with_slope([=](Floats v) { return elu(v, parameter); });
    case Activation::kLeakyRelu:
      return with_slope([=](Floats v) {
        const Floats slope = v > 0 ? splat(1) : splat(parameter);
        return ValueAndSlope{v * slope, slope};
      });
    case Activation::kSoftplus:
      return with_slope([=](Floats v) { return softplus(v, parameter); });
    case Activation::kExp:
      return with_slope([](Floats v) { return ValueAndSlope{exp_minus(-v), exp_minus(-v)}; });
  }
}

inline Floats tanh_slope(Floats y) { return fma(-y, y, splat(1)); }
inline Floats sigmoid_slope(Floats y) { return fma(-y, y, y); }

void times_slope(Activation kind, const float* kept, int64_t count, float* delta) {
  const auto apply = [=](auto function) {
    for_each_vector(
        count, [=](int64_t i) { store(delta + i, function(load(kept + i), load(delta + i))); });
  };
  switch (kind) {
    case Activation::kRelu:
      return apply([](Floats y, Floats d) { return y <= 0 ? Floats{} : d; });
    case Activation::kTanh:
      return apply([](Floats y, Floats d) { return d * tanh_slope(y); });
    case Activation::kSigmoid:
      return apply([](Floats y, Floats d) { return d * sigmoid_slope(y); });
    default:
      return apply([](Floats slope, Floats d) { return d * slope; });
  }
}

void add_scaled(const float* a, float scale, const float* b, int64_t count, float* out) {
  for_each_vector(count, [=](int64_t i) {
    store(out + i, fma(splat(scale), load(b + i), a ? load(a + i) : Floats{}));
  });
}

void multiply_values(const float* a, const float* b, int64_t count, float* out) {
  for_each_vector(count, [=](int64_t i) { store(out + i, load(a + i) * load(b + i)); });
}

void gru_cell(const GruStep& step, const float* of_input, const float* of_state, float* h) {
  const GruStep s = step;
  const int64_t n = s.count;
  float *const r = s.gates, *const z = r + n, *const g = z + n;
  add_scaled(of_input, 1, of_state, 2 * n, r);
  activate(Activation::kSigmoid, 0, r, 2 * n, r, nullptr);
  for_each_vector(n, [=](int64_t at) {
    const Floats candidate = load(of_state + 2 * n + at);
    store(s.candidate + at, candidate);
    store(g + at, fma(load(r + at), candidate, load(of_input + 2 * n + at)));
  });
  activate(Activation::kTanh, 0, g, n, g, nullptr);
  for_each_vector(n, [=](int64_t at) {
    store(h + at, fma(load(z + at), load(s.h_before + at) - load(g + at), load(g + at)));
  });
}

void gru_cell_backward(const GruStep& step, const float* d_y, float* d_h, float* d_of_input,
                       float* d_of_state) {
  const GruStep s = step;
  const int64_t n = s.count;
  for_each_vector(n, [=](int64_t at) {
    const float* gate = s.gates + at;
    SUBGD_UNROLL for (int j = 1; j <= 3; ++j) prefetch(gate, -j * n * intptr_t(sizeof(float)));
    prefetch(s.candidate + at, -n * intptr_t(sizeof(float)));
    prefetch(s.h_before + at, -n * intptr_t(sizeof(float)));
    const Floats r = load(gate), z = load(gate + n), g = load(gate + 2 * n);
    const Floats dh = load(d_y + at) + (load(d_h + at) + load(d_h + n + at));
    const Floats dg = dh * (1 - z) * tanh_slope(g),
                 dr = dg * load(s.candidate + at) * sigmoid_slope(r);
    const Floats dz = dh * (load(s.h_before + at) - g) * sigmoid_slope(z);
    store(d_of_input + at, dr), store(d_of_input + n + at, dz), store(d_of_input + 2 * n + at, dg);
    store(d_of_state + at, dr), store(d_of_state + n + at, dz),
        store(d_of_state + 2 * n + at, dg * r);
    store(d_h + at, dh * z);
  });
}

void lstm_cell(const LstmStep& s, float* h) {
  const int64_t n = s.count;
  float *const i = s.gates, *const f = i + n, *const g = f + n, *const o = g + n;
  float *const c = s.c, *const tanh_c = s.tanh_c;
  const float* const c_before = s.c_before;
  activate(Activation::kSigmoid, 0, i, 2 * n, i, nullptr);
  activate(Activation::kTanh, 0, g, n, g, nullptr);
  activate(Activation::kSigmoid, 0, o, n, o, nullptr);
  for_each_vector(n, [=](int64_t at) {
    store(c + at, fma(load(f + at), load(c_before + at), load(i + at) * load(g + at)));
  });
  activate(Activation::kTanh, 0, c, n, tanh_c, nullptr);
  for_each_vector(n, [=](int64_t at) { store(h + at, load(o + at) * load(tanh_c + at)); });
}

void lstm_cell_backward(const LstmStep& step, const float* d_h, float* d_c, float* d_gates) {
  const LstmStep s = step;
  const int64_t n = s.count;
  for_each_vector(n, [=](int64_t at) {
    const float* gate = s.gates + at;
    // The step before this one is next, and has long left the cache.
    SUBGD_UNROLL for (int j = 1; j <= 4; ++j) prefetch(gate, -j * n * intptr_t(sizeof(float)));
    prefetch(s.tanh_c + at, -n * intptr_t(sizeof(float)));
    prefetch(s.c_before + at, -n * intptr_t(sizeof(float)));
    const Floats i = load(gate), f = load(gate + n), g = load(gate + 2 * n), o = load(gate + 3 * n);
    const Floats tanh_c = load(s.tanh_c + at), dh = load(d_h + at);
    const Floats dc = fma(dh * o, tanh_slope(tanh_c), load(d_c + at));
    store(d_gates + at, dc * g * sigmoid_slope(i));
    store(d_gates + at + n, dc * load(s.c_before + at) * sigmoid_slope(f));
    store(d_gates + at + 2 * n, dc * i * tanh_slope(g));
    store(d_gates + at + 3 * n, dh * tanh_c * sigmoid_slope(o));
    store(d_c + at, dc * f);
  });
}

}  // namespace
}  // namespace subgd::SUBGD_ISA
