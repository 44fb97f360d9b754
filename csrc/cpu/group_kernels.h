// The two passes over the basis for a group of tasks at once, which share each load of it. Part of
// kernels.cpp, and under its rules. No task's arithmetic depends on its place in the group.
#pragma once

#include "cpu/kernels.h"
#include "cpu/shuffles.h"

namespace subgd::SUBGD_ISA {
namespace {

// Each task takes four registers. AVX-512 has enough for a second group.
constexpr int kSmallGroup = 3, kLargeGroup = kLanes == 16 ? kMaxGroup : kSmallGroup;

template <class Value>
constexpr bool kBlockScaled = sizeof(Value) == 1;

// A vector of row `row` of the tiles, which is tile * rank + direction.
template <class Value>
inline Floats load_basis(const Basis& basis, int64_t row, int64_t offset) {
  const Floats values = load(static_cast<const Value*>(basis.values) + row * kTile + offset);
  return in_register(kBlockScaled<Value> ? values * basis.scales[row] : values);
}

// Each call fetches the next of so many equal shares.
class Fetcher {
 public:
  Fetcher(const Upcoming& upcoming, int64_t shares) : upcoming_(upcoming) {
    for (int i = 0; i < upcoming.count; ++i)
      lines_[i] = (upcoming.parts[i].lines + shares - 1) / (shares ? shares : 1);
  }

  SUBGD_INLINE void operator()() {
    for (int i = 0; i < upcoming_.count; ++i) {
      const int64_t end = lesser((done_ + 1) * lines_[i], upcoming_.parts[i].lines);
      for (int64_t line = done_ * lines_[i]; line < end; ++line)
        prefetch(upcoming_.parts[i].first, 64 * line);
    }
    ++done_;
  }

 private:
  const Upcoming& upcoming_;
  int64_t lines_[kMaxGroup + 1], done_ = 0;
};

template <class Value, int kGroup>
void project_group_as(const Basis basis, int64_t first, int64_t count, const float* const* x,
                      double* sums, const Upcoming& upcoming) {
  Fetcher fetch(upcoming, (basis.rank + 3) / 4);
  for (int64_t k = 0; k < basis.rank; k += 4) {
    fetch();
    int64_t rows[4];  // past the rank, the last direction is repeated and its sum dropped
    for (int j = 0; j < 4; ++j) rows[j] = first * basis.rank + lesser(k + j, basis.rank - 1);
    Floats dots[kGroup][4] = {};
    for (int64_t tile = 0; tile < count; ++tile) {
#pragma GCC unroll 1
      for (int64_t offset = 0; offset < kTile; offset += kLanes) {
        Floats xs[kGroup];
        SUBGD_UNROLL for (int t = 0; t < kGroup; ++t) xs[t] = load(x[t] + tile * kTile + offset);
        SUBGD_UNROLL for (int j = 0; j < 4; ++j) {
          const Floats v = load_basis<Value>(basis, rows[j] + tile * basis.rank, offset);
          SUBGD_UNROLL for (int t = 0; t < kGroup; ++t) dots[t][j] = fma(v, xs[t], dots[t][j]);
        }
      }
    }
    SUBGD_UNROLL for (int t = 0; t < kGroup; ++t) {
      const Four totals = sum_lanes(dots[t][0], dots[t][1], dots[t][2], dots[t][3]);
      for (int j = 0; j < lesser(4, basis.rank - k); ++j) sums[t * basis.rank + k + j] += totals[j];
    }
  }
}

template <class Value, int kGroup>
void back_project_group_as(const Basis basis, int64_t first, int64_t count, const float* steps,
                           int64_t tasks, float* const* x, const Upcoming& upcoming) {
  Fetcher fetch(upcoming, count);
  for (int64_t tile = count - 1; tile >= 0; --tile) {
    fetch();
    for (int64_t offset = 0; offset < kTile; offset += 4 * kLanes) {
      Floats changes[kGroup][4] = {};
      for (int64_t k = 0; k < basis.rank; ++k) {
        Floats factors[kGroup];
        SUBGD_UNROLL for (int t = 0; t < kGroup; ++t) factors[t] = splat(steps[t * basis.rank + k]);
        SUBGD_UNROLL for (int j = 0; j < 4; ++j) {
          const int64_t row = (first + tile) * basis.rank + k;
          const Floats v = load_basis<Value>(basis, row, offset + j * kLanes);
          SUBGD_UNROLL for (int t = 0; t < kGroup; ++t) {
            changes[t][j] = fma(v, factors[t], changes[t][j]);
          }
        }
      }
      SUBGD_UNROLL for (int t = 0; t < kGroup; ++t) {
        if (t >= tasks) continue;
        float* out = x[t] + tile * kTile + offset;
        SUBGD_UNROLL for (int j = 0; j < 4; ++j, out += kLanes) {
          store(out, load(out) + changes[t][j]);
        }
      }
    }
  }
}

}  // namespace
}  // namespace subgd::SUBGD_ISA
