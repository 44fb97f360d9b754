// Compiled once per instruction set. It must use no inline code from outside its own namespace,
// the standard library's included: see kernels.h.
#include "cpu/kernels.h"

#include "cpu/simd.h"

namespace subgd::SUBGD_ISA {
namespace {

constexpr int kVectors = kTile / kLanes;  // per row of a tile
constexpr int kCacheLine = 64;
constexpr intptr_t kPrefetchBytes = 2048;

template <class Value>
constexpr bool kBlockScaled = sizeof(Value) == 1;

// The hardware's prefetcher stops at every page and keeps too few lines in flight.
template <class Value>
inline void prefetch_row(const Value* row, intptr_t ahead) {
  for (unsigned byte = 0; byte < kTile * sizeof(Value); byte += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<intptr_t>(row) + ahead + byte));
  }
}

template <class Value>
void project_as(const Basis& basis, int64_t first, int64_t count, const float* x, float* sums) {
  const int64_t rank = basis.rank;
  const Value* const values = static_cast<const Value*>(basis.values);
  const float* const scales = basis.scales;
  for (int64_t tile = first; tile < first + count; ++tile, x += kTile) {
    Floats xs[kVectors];
    for (int j = 0; j < kVectors; ++j) xs[j] = load(x + j * kLanes);
    prefetch_row(x, 1024);
    for (int64_t k = 0; k < rank; ++k) {
      const Value* row = values + (tile * rank + k) * kTile;
      prefetch_row(row, kPrefetchBytes);
      Floats dot = load(row) * xs[0];
      for (int j = 1; j < kVectors; ++j) dot = fma(load(row + j * kLanes), xs[j], dot);
      float* sum = sums + k * kLanes;
      if constexpr (kBlockScaled<Value>) {
        store(sum, fma(dot, splat(scales[tile * rank + k]), load(sum)));
      } else {
        store(sum, dot + load(sum));
      }
    }
  }
}

template <class Value>
void back_project_as(const Basis& basis, int64_t first, int64_t count, const float* step,
                     float* x) {
  const int64_t rank = basis.rank;
  const Value* const values = static_cast<const Value*>(basis.values);
  const float* const scales = basis.scales;
  for (int64_t tile = first + count - 1; tile >= first; --tile) {
    float* out = x + (tile - first) * kTile;
    prefetch_row(out, -1024);
    // Summed from zero, not from x, so that small terms are not rounded away one by one.
    Floats change[kVectors] = {};
    for (int64_t k = rank - 1; k >= 0; --k) {
      const Value* row = values + (tile * rank + k) * kTile;
      prefetch_row(row, -kPrefetchBytes);
      Floats factor = splat(step[k]);
      if constexpr (kBlockScaled<Value>) factor *= splat(scales[tile * rank + k]);
      for (int j = 0; j < kVectors; ++j) change[j] = fma(load(row + j * kLanes), factor, change[j]);
    }
    for (int j = 0; j < kVectors; ++j) store(out + j * kLanes, load(out + j * kLanes) + change[j]);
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

}  // namespace

#define SUBGD_QUOTE(text) #text
#define SUBGD_NAME(isa) SUBGD_QUOTE(isa)

extern const Kernels kKernels = {SUBGD_NAME(SUBGD_ISA), kLanes, project, back_project, widen,
                                 add_rounded,           adam};

}  // namespace subgd::SUBGD_ISA
