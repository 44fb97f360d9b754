// Compiled once per instruction set. It must use no inline code from outside its own namespace,
// the standard library's included: see kernels.h.
#include "cpu/kernels.h"

#include "cpu/feature_kernels.h"
#include "cpu/group_kernels.h"
#include "cpu/jacobian_kernels.h"
#include "cpu/layer_kernels.h"
#include "cpu/matmul_kernels.h"
#include "cpu/product_kernels.h"
#include "cpu/simd.h"
#include "cpu/system_kernels.h"
#include "cpu/thin_kernels.h"

namespace subgd::SUBGD_ISA {
namespace {

constexpr int kVectors = kTile / kLanes;  // per row of a tile

// A core reads two distant streams faster than one, and faster than with software prefetch. So a
// run of tiles is cut into parts that advance in turns. Decoding int8 keeps the core too busy to
// run ahead of its loads; there one stream with software prefetch wins.
template <class Value>
constexpr int kStreams = kBlockScaled<Value> ? 1 : 2;
template <class Value>
constexpr int64_t kRowsPerTurn = kBlockScaled<Value> ? INT32_MAX : 8;
constexpr intptr_t kPrefetchBytes = 2048;

// On a Xeon with AVX-512, the two streams of 16-bit values need it too. On Zen 3 they do not.
template <class Value>
inline void prefetch_row(const Value* row, intptr_t ahead) {
  constexpr int kLines = kBlockScaled<Value> ? 1 : sizeof(Value) == 2 && kLanes == 16 ? 2 : 0;
  for (int line = 0; line < kLines; ++line) prefetch(row, ahead + 64 * line);
}

// Tiles per stream. A basis that stays in the second-level cache is faster read straight through.
template <class Value>
inline int64_t stream_length(const Basis& basis, int64_t count) {
  constexpr int64_t kCachedBytes = 256 << 10;
  return basis.size * basis.rank * int64_t(sizeof(Value)) < kCachedBytes ? 0
                                                                         : count / kStreams<Value>;
}

inline void prefetch_tile(const float* x, intptr_t tiles_ahead) {
  constexpr intptr_t kBytes = kTile * sizeof(float), kCacheLine = 64;
  for (intptr_t byte = 0; byte < kBytes; byte += kCacheLine)
    prefetch(x, tiles_ahead * kBytes + byte);
}

// Rows [begin, end) of one tile.
template <class Value>
inline void project_rows(const Basis& basis, int64_t tile, int64_t begin, int64_t end,
                         const float* x, float* sums) {
  Floats xs[kVectors];
  for (int j = 0; j < kVectors; ++j) xs[j] = load(x + j * kLanes);
  for (int64_t k = begin; k < end; ++k) {
    const int64_t at = tile * basis.rank + k;
    const Value* row = static_cast<const Value*>(basis.values) + at * kTile;
    Floats dot = load(row) * xs[0];
    for (int j = 1; j < kVectors; ++j) dot = fma(load(row + j * kLanes), xs[j], dot);
    float* sum = sums + k * kLanes;
    prefetch_row(row, kPrefetchBytes);
    if constexpr (kBlockScaled<Value>) {
      store(sum, fma(dot, splat(basis.scales[at]), load(sum)));
    } else {
      store(sum, dot + load(sum));
    }
  }
}

template <class Value>
void project_as(const Basis basis, int64_t first, int64_t count, const float* x, float* sums) {
  const int64_t length = stream_length<Value>(basis, count);
  for (int64_t i = 0; i < length; ++i) {
    for (int s = 0; s < kStreams<Value>; ++s) prefetch_tile(x + (i + s * length) * kTile, 2);
    for (int64_t begin = 0; begin < basis.rank; begin += kRowsPerTurn<Value>) {
      const int64_t end = lesser(begin + kRowsPerTurn<Value>, basis.rank);
      for (int64_t tile = i; tile < kStreams<Value> * length; tile += length) {
        project_rows<Value>(basis, first + tile, begin, end, x + tile * kTile, sums);
      }
    }
  }
  for (int64_t tile = kStreams<Value> * length; tile < count; ++tile) {
    project_rows<Value>(basis, first + tile, 0, basis.rank, x + tile * kTile, sums);
  }
}

// A tile's change is summed from zero, not from x, so that no small term is rounded away.
struct Change {
  Floats parts[kVectors];

  void add_to(float* x) const {
    for (int j = 0; j < kVectors; ++j) store(x + j * kLanes, load(x + j * kLanes) + parts[j]);
  }
};

// Rows [begin, end) of one tile, last to first.
template <class Value>
inline void back_project_rows(const Basis& basis, int64_t tile, int64_t begin, int64_t end,
                              const float* step, Change& change) {
  Floats sums[kVectors];
  for (int j = 0; j < kVectors; ++j) sums[j] = end == basis.rank ? Floats{} : change.parts[j];
  for (int64_t k = end - 1; k >= begin; --k) {
    const int64_t at = tile * basis.rank + k;
    const Value* row = static_cast<const Value*>(basis.values) + at * kTile;
    Floats factor = splat(step[k]);
    prefetch_row(row, -kPrefetchBytes);
    if constexpr (kBlockScaled<Value>) factor *= splat(basis.scales[at]);
    for (int j = kVectors - 1; j >= 0; --j) sums[j] = fma(load(row + j * kLanes), factor, sums[j]);
  }
  for (int j = 0; j < kVectors; ++j) change.parts[j] = sums[j];
}

template <class Value>
void back_project_as(const Basis basis, int64_t first, int64_t count, const float* step, float* x) {
  const int64_t length = stream_length<Value>(basis, count);
  Change changes[kStreams<Value>] = {};
  for (int64_t tile = count - 1; tile >= kStreams<Value> * length; --tile) {
    back_project_rows<Value>(basis, first + tile, 0, basis.rank, step, changes[0]);
    changes[0].add_to(x + tile * kTile);
  }
  for (int64_t i = length - 1; i >= 0; --i) {
    for (int s = 0; s < kStreams<Value>; ++s) prefetch_tile(x + (i + s * length) * kTile, -2);
    for (int64_t end = basis.rank; end > 0; end -= kRowsPerTurn<Value>) {
      const int64_t begin = end - lesser(kRowsPerTurn<Value>, end);
      for (int s = 0; s < kStreams<Value>; ++s) {
        back_project_rows<Value>(basis, first + i + s * length, begin, end, step, changes[s]);
      }
    }
    for (int s = 0; s < kStreams<Value>; ++s) changes[s].add_to(x + (i + s * length) * kTile);
  }
}

// Calls `kernel` with a value of the type in which the basis is stored.
template <class Kernel>
inline void with_storage(const Basis& basis, Kernel kernel) {
  switch (basis.dtype) {
    case Dtype::kBFloat16:
      return kernel(BFloat16{});
    case Dtype::kFloat16:
      return kernel(Float16{});
    case Dtype::kInt8:
      return kernel(int8_t{});
    default:
      return kernel(float{});
  }
}

void project(const Basis& basis, int64_t first, int64_t count, const float* x, float* sums) {
  with_storage(basis, [&](auto v) { project_as<decltype(v)>(basis, first, count, x, sums); });
}

void back_project(const Basis& basis, int64_t first, int64_t count, const float* step, float* x) {
  with_storage(basis, [&](auto v) { back_project_as<decltype(v)>(basis, first, count, step, x); });
}

void project_group(const Basis& basis, int64_t first, int64_t count, int64_t tasks,
                   const float* const* x, double* sums, const Upcoming& upcoming) {
  with_storage(basis, [&](auto v) {
    const auto pass = tasks > kSmallGroup ? project_group_as<decltype(v), kLargeGroup>
                                          : project_group_as<decltype(v), kSmallGroup>;
    pass(basis, first, count, x, sums, upcoming);
  });
}

void back_project_group(const Basis& basis, int64_t first, int64_t count, const float* steps,
                        int64_t tasks, float* const* x, const Upcoming& upcoming) {
  with_storage(basis, [&](auto v) {
    const auto pass = tasks > kSmallGroup ? back_project_group_as<decltype(v), kLargeGroup>
                                          : back_project_group_as<decltype(v), kSmallGroup>;
    pass(basis, first, count, steps, tasks, x, upcoming);
  });
}

template <class Half>
void widen_halves(const Half* values, int64_t count, float* out) {
  for (int64_t i = 0; i < count; i += kLanes) store(out + i, load(values + i));
}

void widen(Dtype dtype, const void* values, int64_t count, float* out) {
  if (dtype == Dtype::kBFloat16) {
    widen_halves(static_cast<const BFloat16*>(values), count, out);
  } else if (dtype == Dtype::kFloat16) {
    widen_halves(static_cast<const Float16*>(values), count, out);
  } else {
    for (int64_t i = 0; i < count; ++i) out[i] = float(static_cast<const double*>(values)[i]);
  }
}

template <class Half>
void add_to_halves(Half* values, int64_t count, float* change) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats before = load(values + i), wanted = load(change + i);
    store(values + i, before + wanted);
    store(change + i, wanted - (load(values + i) - before));
  }
}

void add_rounded(Dtype dtype, void* values, int64_t count, float* change) {
  if (dtype == Dtype::kBFloat16) {
    add_to_halves(static_cast<BFloat16*>(values), count, change);
  } else if (dtype == Dtype::kFloat16) {
    add_to_halves(static_cast<Float16*>(values), count, change);
  } else {
    for (int64_t i = 0; i < count; ++i) static_cast<double*>(values)[i] += change[i];
  }
}

void adam(const AdamFactors& factors, const float* __restrict grad, int64_t count,
          float* __restrict mean, float* __restrict square, float* __restrict theta) {
  const AdamFactors f = factors;
  for (int64_t i = 0; i < count; ++i) {
    mean[i] = f.beta1 * mean[i] + f.one_minus_beta1 * grad[i];
    square[i] = f.beta2 * square[i] + f.one_minus_beta2 * grad[i] * grad[i];
    theta[i] -= f.step_size * mean[i] / (__builtin_sqrtf(square[i]) * f.root_scale + f.eps);
  }
}

#define SUBGD_QUOTE(text) #text
#define SUBGD_NAME(isa) SUBGD_QUOTE(isa)

// C++17 has no designated initializers. A member left out here stays null, which the native test
// reports.
constexpr Kernels make_table() {
  Kernels table{};
  table.name = SUBGD_NAME(SUBGD_ISA);
  table.lanes = kLanes;
  table.panel = kPanel;
  table.group = kLargeGroup;
  table.project = project;
  table.back_project = back_project;
  table.widen = widen;
  table.add_rounded = add_rounded;
  table.adam = adam;
  table.gram = gram;
  table.combine = combine<double>;
  table.combine_floats = combine<float>;
  table.sketch = sketch;
  table.fold = fold;
  table.project_group = project_group;
  table.back_project_group = back_project_group;
  table.eigen = eigen;
  table.ridge = ridge;
  table.evidence = evidence;
  table.turn = turn;
  table.matmul = matmul;
  table.outer = outer;
  table.outer_by_lane = outer_by_lane;
  table.activate = activate;
  table.times_slope = times_slope;
  table.add_scaled = add_scaled;
  table.multiply = multiply_values;
  table.scale_features = scale_features;
  table.move = move_features;
  table.affine = affine;
  table.affine_sums = affine_sums;
  table.normalize = normalize;
  table.normalize_backward = normalize_backward;
  table.gru_cell = gru_cell;
  table.gru_cell_backward = gru_cell_backward;
  table.lstm_cell = lstm_cell;
  table.lstm_cell_backward = lstm_cell_backward;
  return table;
}

}  // namespace

// constexpr, or loading the library could run code of an instruction set that the processor lacks.
extern constexpr Kernels kKernels = make_table();

}  // namespace subgd::SUBGD_ISA
