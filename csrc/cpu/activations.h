// Activations on vectors. Part of kernels.cpp, and under its rules. Each passes NaN on.
// The coefficients are minimax fits of the relative error; docs/engines.md gives the bounds.
#pragma once

#include "cpu/simd.h"

namespace subgd::SUBGD_ISA {
namespace {

// c0 + c1 x + c2 x^2 + ...
inline Floats polynomial(Floats, float c0) { return splat(c0); }
template <class... Rest>
inline Floats polynomial(Floats x, float c0, Rest... rest) {
  return fma(polynomial(x, rest...), x, splat(c0));
}

inline Floats clamp(Floats x, float limit) { return at_most(at_least(x, -limit), limit); }

inline Floats tanh(Floats x) {
  x = clamp(x, 10);  // there the fit is just above 1, so the result saturates exactly
  const Floats u = x * x;
  const Floats p = polynomial(u, 1, .134158596f, .00353707885f, 2.12993873e-5f, 1.4333029e-8f);
  const Floats q = polynomial(u, 1, .467491865f, .0260344911f, .000335377263f, 8.17189004e-7f);
  return clamp(x * p / q, 1);
}

// 2^n e^r with |r| <= ln(2) / 2. It is 0 below -87.7 and infinite above 88.4.
inline Floats exp(Floats x) {
  x = at_most(at_least(x, -88), 89);
  constexpr float kRounder = 0x1.8p23f + 127;  // leaves the biased n in the sum's last bits
  const Floats rounded = fma(x, splat(1.44269504f), splat(kRounder)), n = rounded - kRounder;
  const Floats r = fma(n, splat(-1.42860682e-6f), fma(n, splat(-0x1.62e4p-1f), x));
  return Floats(Words(rounded) << 23) *
         polynomial(r, 1, .999999702f, .499991506f, .166676372f, .0418979749f, .00829030667f);
}

inline Floats sigmoid(Floats x) { return 1 / (1 + exp(-x)); }

struct ValueAndSlope {
  Floats value, slope;
};

// x Phi(x), with the tail Phi(-|x|) as exp(-x^2 / 2) times a polynomial in 1 / (1 + 0.3 |x|).
inline ValueAndSlope gelu(Floats x) {
  const Floats t = 1 / fma(Floats(Words(x) & 0x7fffffff), splat(.3f), splat(1));
  const Floats bell = exp(-.5f * x * x);
  const Floats tail = bell * t *
                      polynomial(t, .119629301f, .120753951f, .0999135152f, .128561556f,
                                 -.0536835156f, .206353366f, -.157203004f, .0356747545f);
  const Floats cdf = x < 0 ? tail : 1 - tail;
  return {x * cdf, fma(x * .39894228f, bell, cdf)};
}

// x sigmoid(u), where u is x for SiLU and a cubic for GELU's tanh form. `du` is its slope.
inline ValueAndSlope gated(Floats x, Floats u, Floats du) {
  const Floats small = exp(Floats(Words(u) | 0x80000000)), large = 1 / (1 + small);
  const Floats gate = u < 0 ? small * large : large;
  return {x * gate, fma(x * (small * large * large), du, gate)};
}

inline ValueAndSlope silu(Floats x) { return gated(x, x, splat(1)); }

inline ValueAndSlope gelu_tanh(Floats x) {
  constexpr float kLinear = 1.59576912f, kCubic = kLinear * .044715f;  // 2 sqrt(2 / pi)
  const Floats square = at_most(x * x, 1e6f);
  return gated(x, x * polynomial(square, kLinear, kCubic), polynomial(square, kLinear, 3 * kCubic));
}

}  // namespace
}  // namespace subgd::SUBGD_ISA
