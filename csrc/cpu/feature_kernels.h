// The native networks' loops over features, each of which is `width` values. Part of kernels.cpp,
// and under its rules.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd.h"

namespace subgd::SUBGD_ISA {
namespace {

void move_features(const Move* moves, int64_t count, float scale, const float* x, int64_t width,
                   float* y) {
  for (const Move* move = moves; move < moves + count; ++move) {
    const float* from = x + move->from * width;
    float *to = y + move->to * width, *const end = to + move->count * width;
    const auto each = [&](auto value) {
#pragma GCC unroll 1
      for (; to < end; to += kLanes, from += kLanes) store(to, value());
    };
    if (move->kind == Move::kCopy) {
      each([&] { return scale * load(from); });
    } else if (move->kind == Move::kAdd) {
      each([&] { return load(to) + scale * load(from); });
    } else {
      each([] { return Floats{}; });
    }
  }
}

void scale_features(const float* factors, int64_t stride, const float* x, int64_t features,
                    int64_t width, float* y, bool add) {
  for (int64_t i = 0; i < features; ++i) {
    const Floats factor = splat(factors[i * stride]);
    for (int64_t at = i * width; at < (i + 1) * width; at += kLanes)
      store(y + at, fma(load(x + at), factor, add ? load(y + at) : Floats{}));
  }
}

void affine(const float* x, const float* pairs, bool shifts, int64_t features, int64_t width,
            float* y) {
  for (int64_t i = 0; i < features; ++i) {
    const Floats scale = splat(pairs[2 * i]), shift = splat(shifts ? pairs[2 * i + 1] : 0);
    for (int64_t at = i * width; at < (i + 1) * width; at += kLanes)
      store(y + at, fma(load(x + at), scale, shift));
  }
}

inline float sum_in_halves(Floats x) {
  Four fours[kLanes / 4];
  __builtin_memcpy(fours, &x, sizeof x);
  SUBGD_UNROLL for (int i = 1; i < kLanes / 4; ++i) fours[0] += fours[i];
  return (fours[0][0] + fours[0][2]) + (fours[0][1] + fours[0][3]);
}

void affine_sums(const float* delta, const float* x, int64_t features, int64_t width, float* sums) {
  for (int64_t i = 0; i < features; ++i) {
    Floats of_scale = {}, of_shift = {};
    for (int64_t at = i * width; at < (i + 1) * width; at += kLanes) {
      of_scale = fma(load(delta + at), load(x + at), of_scale), of_shift += load(delta + at);
    }
    sums[2 * i] = sum_in_halves(of_scale), sums[2 * i + 1] = sum_in_halves(of_shift);
  }
}

// The mean over a group's features of term(offset). Four sums hide the latency of one.
template <class Term>
SUBGD_INLINE Floats mean_of(const Normalized& n, int64_t first, const Term& term) {
  Floats sums[4] = {};
  int64_t i = 0;
  for (; i + 4 <= n.features; i += 4) {
    SUBGD_UNROLL for (int j = 0; j < 4; ++j) sums[j] += term(first + (i + j) * n.width);
  }
  for (; i < n.features; ++i) sums[0] += term(first + i * n.width);
  return ((sums[0] + sums[1]) + (sums[2] + sums[3])) / float(n.features);
}

// Calls body(the offset of a group's first feature, and that of its factor) for each vector.
template <class Body>
SUBGD_INLINE void for_each_column(const Normalized& n, const Body& body) {
  for (int64_t group = 0; group < n.groups; ++group) {
    for (int64_t lane = 0; lane < n.width; lane += kLanes)
      body(group * n.features * n.width + lane, group * n.width + lane);
  }
}

void normalize(const Normalized& given, const float* x) {
  const Normalized n = given;
  for_each_column(n, [&](int64_t first, int64_t own) {
    const Floats mean =
        n.centered ? mean_of(n, first, [&](int64_t at) { return load(x + at); }) : Floats{};
    const auto square = [&](int64_t at) { return (load(x + at) - mean) * (load(x + at) - mean); };
    store(n.factors + own, mean_of(n, first, square) + n.eps);
    for (int i = 0; i < kLanes; ++i) n.factors[own + i] = 1 / __builtin_sqrtf(n.factors[own + i]);
    const Floats factor = load(n.factors + own);
    for (int64_t at = first; at < first + n.features * n.width; at += n.width)
      store(n.y + at, (load(x + at) - mean) * factor);
  });
}

void normalize_backward(const Normalized& given, float* delta) {
  const Normalized n = given;
  for_each_column(n, [&](int64_t first, int64_t own) {
    const Floats mean =
        n.centered ? mean_of(n, first, [&](int64_t at) { return load(delta + at); }) : Floats{};
    const Floats along =
        mean_of(n, first, [&](int64_t at) { return load(delta + at) * load(n.y + at); });
    const Floats factor = load(n.factors + own);
    for (int64_t at = first; at < first + n.features * n.width; at += n.width) {
      store(delta + at, factor * fma(-along, load(n.y + at), load(delta + at) - mean));
    }
  });
}

}  // namespace
}  // namespace subgd::SUBGD_ISA
