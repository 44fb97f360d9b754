// Moving values between the lanes of vectors. Part of kernels.cpp, and under its rules.
#pragma once

#include <utility>

#include "cpu/simd.h"

namespace subgd::SUBGD_ISA {
namespace {

template <int (*kSource)(int), int... kLane>
SUBGD_INLINE Floats shuffle(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kSource(kLane)...);
#else
  constexpr Ints kSources = {kSource(kLane)...};
  return __builtin_shuffle(a, b, kSources);
#endif
}

// Lane i of the result is lane kSource(i) of a followed by b.
template <int (*kSource)(int)>
SUBGD_INLINE Floats shuffle(Floats a, Floats b) {
  return shuffle<kSource>(a, b, std::make_integer_sequence<int, kLanes>());
}

inline Ints lane_numbers() {
  Ints numbers;
  SUBGD_UNROLL for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

constexpr int interleaved(int i) { return i / 2 + i % 2 * kLanes; }
constexpr int evens(int i) { return 2 * i; }
constexpr int odds(int i) { return 2 * i + 1; }
template <int kBit>
constexpr int bit_clear(int i) {
  return i & kBit ? kLanes + (i ^ kBit) : i;
}
template <int kBit>
constexpr int bit_set(int i) {
  return bit_clear<kBit>(i) + kBit;
}

// Adds lanes that differ in kBit. Those of a land where it is clear, and those of b where it is
// set.
template <int kBit>
SUBGD_INLINE Floats add_across(Floats a, Floats b) {
  return shuffle<bit_clear<kBit>>(a, b) + shuffle<bit_set<kBit>>(a, b);
}

// Lane i is the total of v[i].
template <int kBit = kLanes / 2>
SUBGD_INLINE Floats sum_lanes(Floats (&v)[kLanes]) {
  SUBGD_UNROLL for (int i = 0; i < kBit; ++i) v[i] = add_across<kBit>(v[i], v[i + kBit]);
  if constexpr (kBit > 1) return sum_lanes<kBit / 2>(v);
  return v[0];
}

template <int kBit>
constexpr int flipped(int i) {
  return (i ^ kBit) % kLanes;
}

// Each argument's total.
SUBGD_INLINE Four sum_lanes(Floats a, Floats b, Floats c, Floats d) {
  Floats x = add_across<1>(add_across<2>(a, c), add_across<2>(b, d));
  if (kLanes > 8) x += shuffle<flipped<8>>(x, x);
  if (kLanes > 4) x += shuffle<flipped<4>>(x, x);
  return Four{x[0], x[1], x[2], x[3]};
}

// Lane j of v[i] changes places with lane i of v[j], within each run of N lanes.
template <int N, int kBit = N / 2>
SUBGD_INLINE void transpose(Floats (&v)[N]) {
  SUBGD_UNROLL for (int i = 0; i < N; ++i) {
    if (i & kBit) continue;
    const Floats a = v[i], b = v[i | kBit];
    v[i] = shuffle<bit_clear<kBit>>(a, b);
    v[i | kBit] = shuffle<bit_set<kBit>>(a, b);
  }
  if constexpr (kBit > 1) transpose<N, kBit / 2>(v);
}

}  // namespace
}  // namespace subgd::SUBGD_ISA
