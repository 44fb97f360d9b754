// Activations on vectors. Part of kernels.cpp, and under its rules. Each passes NaN on.
// The coefficients are minimax fits of the relative error; docs/engines.md gives the bounds.
#pragma once

#include "cpu/simd.h"

namespace subgd::SUBGD_ISA {
namespace {

// N vectors that take each operation together. An activation is one long chain of dependent
// operations, and a processor does not look far enough ahead to overlap several on its own.
template <int N>
struct Lockstep {
  Floats parts[N];

  template <class Function>
  static SUBGD_INLINE Lockstep of(Function part) {
    Lockstep result;
    SUBGD_UNROLL for (int i = 0; i < N; ++i) result.parts[i] = part(i);
    return result;
  }
  SUBGD_INLINE Floats operator[](int i) const { return parts[i]; }
};

#define SUBGD_EACH(expression) Lockstep<N>::of([&]([[maybe_unused]] int i) { return expression; })

// c0 + c1 x + c2 x^2 + ...
template <int N, class... Rest>
SUBGD_INLINE Lockstep<N> polynomial(const Lockstep<N>& x, float c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return SUBGD_EACH(splat(c0));
  } else {
    const auto higher = polynomial(x, rest...);
    return SUBGD_EACH(fma(higher[i], x[i], splat(c0)));
  }
}

template <int N>
SUBGD_INLINE Lockstep<N> tanh(const Lockstep<N>& any) {
  // At 10 the fit is just above 1, so the result saturates exactly.
  const auto x = SUBGD_EACH(at_most(at_least(any[i], -10), 10)), u = SUBGD_EACH(x[i] * x[i]);
  const auto p = polynomial(u, 1, .134158596f, .00353707885f, 2.12993873e-5f, 1.4333029e-8f);
  const auto above = SUBGD_EACH(x[i] * p[i]);
  const auto below = polynomial(u, 1, .467491865f, .0260344911f, .000335377263f, 8.17189004e-7f);
  return SUBGD_EACH(at_most(at_least(above[i] / below[i], -1), 1));
}

// e^-x as 2^n e^-r with |r| <= ln(2) / 2. It is 0 above 87.7 and infinite below -88.4.
template <int N>
SUBGD_INLINE Lockstep<N> exp_minus(const Lockstep<N>& any) {
  constexpr float kRounder = 0x1.8p23f + 127;  // leaves the biased n in the sum's last bits
  const auto x = SUBGD_EACH(at_most(at_least(any[i], -89), 88));
  const auto rounded = SUBGD_EACH(fma(x[i], splat(-1.44269504f), splat(kRounder)));
  const auto n = SUBGD_EACH(rounded[i] - kRounder);
  const auto coarse = SUBGD_EACH(fma(n[i], splat(0x1.62e4p-1f), x[i]));
  const auto r = SUBGD_EACH(fma(n[i], splat(1.42860682e-6f), coarse[i]));
  const auto p =
      polynomial(r, 1, -.999999702f, .499991506f, -.166676372f, .0418979749f, -.00829030667f);
  return SUBGD_EACH(Floats(Words(rounded[i]) << 23) * p[i]);
}

template <int N>
SUBGD_INLINE Lockstep<N> sigmoid(const Lockstep<N>& x) {
  const auto odds_against = exp_minus(x);
  return SUBGD_EACH(1 / (1 + odds_against[i]));
}

inline Floats exp_minus(Floats x) { return exp_minus(Lockstep<1>{{x}})[0]; }
inline Floats magnitude(Floats x) { return Floats(Words(x) & 0x7fffffff); }

struct ValueAndSlope {
  Floats value, slope;
};

// x Phi(x), with the tail Phi(-|x|) as exp(-x^2 / 2) times a polynomial in 1 / (1 + 0.3 |x|).
inline ValueAndSlope gelu(Floats x) {
  const Floats t = 1 / fma(magnitude(x), splat(.3f), splat(1));
  const Floats bell = exp_minus(.5f * x * x);
  const Floats tail =
      bell * t *
      polynomial(Lockstep<1>{{t}}, .119629301f, .120753951f, .0999135152f, .128561556f,
                 -.0536835156f, .206353366f, -.157203004f, .0356747545f)[0];
  const Floats cdf = x < 0 ? tail : 1 - tail;
  return {x * cdf, fma(x * .39894228f, bell, cdf)};
}

// x sigmoid(u), where u is x for SiLU and a cubic for GELU's tanh form. `du` is its slope.
inline ValueAndSlope gated(Floats x, Floats u, Floats du) {
  const Floats small = exp_minus(magnitude(u)), large = 1 / (1 + small);
  const Floats gate = u < 0 ? small * large : large;
  return {x * gate, fma(x * (small * large * large), du, gate)};
}

inline ValueAndSlope silu(Floats x) { return gated(x, x, splat(1)); }

inline ValueAndSlope gelu_tanh(Floats x) {
  constexpr float kLinear = 1.59576912f, kCubic = kLinear * .044715f;  // 2 sqrt(2 / pi)
  const Floats square = at_most(x * x, 1e6f);
  return gated(x, x * (kLinear + kCubic * square), kLinear + 3 * kCubic * square);
}

inline ValueAndSlope elu(Floats x, float alpha) {
  const Floats e = exp_minus(magnitude(x));
  // Near 0, e^x - 1 by its series, since the difference would cancel.
  const Floats series = x * polynomial(Lockstep<1>{{x}}, 1, 1 / 2.f, 1 / 6.f, 1 / 24.f, 1 / 120.f,
                                       1 / 720.f, 1 / 5040.f)[0];
  return {x > 0 ? x : alpha * (x > -.4f ? series : e - 1), x > 0 ? splat(1) : alpha * e};
}

// log(1 + e^u) / beta with u = beta x. The logarithm is 2 atanh(z), for z up to 1 / 3.
inline ValueAndSlope softplus(Floats x, float beta) {
  const Floats u = beta * x, small = exp_minus(magnitude(u)), z = small / (2 + small);
  const Floats series = polynomial(Lockstep<1>{{z * z}}, 2, 2 / 3.f, 2 / 5.f, 2 / 7.f, 2 / 9.f,
                                   2 / 11.f, 2 / 13.f)[0];
  return {fma(z, series, at_least(u, 0)) / beta, (u < 0 ? small : splat(1)) / (1 + small)};
}

}  // namespace
}  // namespace subgd::SUBGD_ISA
