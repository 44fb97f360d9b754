// The products of differences with a few dozen directions, which lie along the lanes. Part of
// kernels.cpp, and under its rules.
#pragma once

#include "cpu/matmul_kernels.h"
#include "cpu/product_kernels.h"

namespace subgd::SUBGD_ISA {
namespace {

constexpr int kThinRows = kLanes == 16 ? 8 : 4;
static_assert(kChunk % kThinRows == 0 && kThinTasks % kThinRows == 0 &&
              kThinPanel % kThinRows == 0);

// Rows of a chunk that products fetch on the side, a little with each term. They lie far apart, and
// are too many for the hardware's prefetcher. Going row by row spreads the misses of the TLB.
struct Ahead {
  static constexpr uintptr_t kSteps = 10;  // to a row, from its first value to its last

  Ahead(const Differences& d, int64_t column, int64_t first_row, int64_t rows) : rows(rows) {
    const uintptr_t size = d.dtype == Dtype::kFloat32 ? 4 : 2;
    step = (kChunk * size - 1) / (kSteps - 1);
    jump = d.stride * size - kSteps * step;
    next = reinterpret_cast<uintptr_t>(d.values) + (first_row * d.stride + column) * size;
  }

  SUBGD_INLINE void fetch() {
    __builtin_prefetch(reinterpret_cast<const void*>(next), 0, 2);
    next += step;
    if (__builtin_expect(--left > 0, 1)) return;
    next += jump, left = kSteps;
    if (--rows <= 0) step = jump = 0;
  }

  uintptr_t next, step, jump;
  int64_t rows, left = kSteps;
};

inline Floats vector_at(const float* p) { return load(p); }
inline Doubles vector_at(const double* p) { return read<Doubles>(p); }

template <class Real>
constexpr int kLanesOf = sizeof(Floats) / sizeof(Real);

// A stride that the compiler knows.
template <int64_t kStride>
struct Fixed {
  constexpr operator int64_t() const { return kStride; }
};

// c[i][j] += sum over t of a[i * a_row + t * kTerm] * b[t][j], for kThinRows of i. Rows of b and c
// have `width` values.
template <int kTerm, int kVectors, class Real, class Stride>
void thin_block(const Real* a, Stride a_row, const Real* b, int64_t terms, int64_t width, Real* c,
                Ahead& shared) {
  Ahead ahead = shared;  // which stays in registers
  using Vector = decltype(vector_at(b));
  Vector sums[kThinRows][kVectors] = {};
  for (; terms > 0; --terms, a += kTerm, b += width) {
    ahead.fetch();
    Vector bs[kVectors];
    SUBGD_UNROLL for (int j = 0; j < kVectors; ++j) {
      bs[j] = Vector(in_register(Floats(vector_at(b + j * kLanesOf<Real>))));
    }
    SUBGD_UNROLL for (int i = 0; i < kThinRows; ++i) {
      SUBGD_UNROLL for (int j = 0; j < kVectors; ++j) sums[i][j] += a[i * a_row] * bs[j];
    }
  }
  shared = ahead;
  SUBGD_UNROLL for (int i = 0; i < kThinRows; ++i) {
    SUBGD_UNROLL for (int j = 0; j < kVectors; ++j) {
      Real* out = c + i * width + j * kLanesOf<Real>;
      write(out, vector_at(out) + sums[i][j]);
    }
  }
}

// The same for the `needed` first j, or all. That and `width` are whole numbers of vectors.
template <int kTerm, class Real, class Stride>
void thin_rows(const Real* a, Stride a_row, const Real* b, int64_t terms, int64_t width, Real* c,
               Ahead& ahead, int64_t needed = 0) {
  if (needed == 0) needed = width;
  for (int64_t j = 0; j < needed;) {
    const int64_t left = (needed - j) / kLanesOf<Real>, vectors = left == 4 ? 2 : lesser(left, 3);
    if (vectors == 3) thin_block<kTerm, 3>(a, a_row, b + j, terms, width, c + j, ahead);
    if (vectors == 2) thin_block<kTerm, 2>(a, a_row, b + j, terms, width, c + j, ahead);
    if (vectors == 1) thin_block<kTerm, 1>(a, a_row, b + j, terms, width, c + j, ahead);
    j += vectors * kLanesOf<Real>;
  }
}

// Packs `count` columns into X, kThinTasks rows of a chunk at a time, and calls
// each(first task, tasks, first column, columns, the block to fetch meanwhile). It goes along the
// rows: going down a chunk of thousands of them would miss the TLB at every row.
template <class Real, class Each>
inline void for_each_block(const Differences& d, int64_t begin, int64_t count, int64_t then,
                           Real* X, const Each& each) {
  for (int64_t first = 0; first < d.tasks; first += kThinTasks) {
    const int64_t tasks = lesser(kThinTasks, d.tasks - first);
    for (int64_t c = 0; c < count; c += kChunk) {
      const int64_t columns = lesser(kChunk, count - c);
      const ChunkReader reader(d, begin + c, columns);
      for (int64_t task = 0; task < tasks; ++task) reader.read(first + task, X + task * kChunk);
      int64_t row = first, column = begin + c + kChunk;
      if (c + kChunk >= count) row += tasks, column = begin;
      if (row == d.tasks) row = 0, column = then;
      Ahead ahead(d, column, row, lesser(kThinTasks, d.tasks - row));
      each(first, tasks, c, columns, ahead);
    }
  }
}

// Z = D^T Q for these columns. `each` sees every block in X. Column `then` is read next.
template <class Real, class Each>
inline void project_span(const Differences& d, int64_t begin, int64_t count, int64_t then,
                         const Real* Q, int64_t width, Real* X, Real* Z, const Each& each) {
  const int64_t filled = (count + kThinRows - 1) / kThinRows * kThinRows;
  for (int64_t i = 0; i < filled * width; i += kLanesOf<Real>) write(Z + i, Floats{});
  const auto add = [&](int64_t first, int64_t tasks, int64_t c, int64_t columns, Ahead& ahead) {
    each(first, tasks, c);
    for (int64_t i = 0; i < columns; i += kThinRows) {
      thin_rows<kChunk>(X + i, Fixed<1>(), Q + first * width, tasks, width, Z + (c + i) * width,
                        ahead);
    }
  };
  for_each_block(d, begin, count, then, X, add);
}

// total[c] += the sum of X[task][c].
template <class Real>
inline void add_rows(const Real* X, int64_t tasks, double* total) {
  constexpr int kVectors = kChunk / kLanesOf<Real> > 12 ? 12 : kChunk / kLanesOf<Real>;
  for (int64_t c = 0; c < kChunk; c += kVectors * kLanesOf<Real>) {
    decltype(vector_at(X)) sums[kVectors] = {};
    for (const Real* x = X + c; x < X + tasks * kChunk; x += kChunk) {
      SUBGD_UNROLL for (int j = 0; j < kVectors; ++j) sums[j] += vector_at(x + j * kLanesOf<Real>);
    }
    Real flat[kVectors * kLanesOf<Real>];
    SUBGD_UNROLL for (int j = 0; j < kVectors; ++j) write(flat + j * kLanesOf<Real>, sums[j]);
    for (int i = 0; i < kVectors * kLanesOf<Real>; ++i) total[c + i] += flat[i];
  }
}

template <class Real>
void combine(const Differences& d, int64_t begin, int64_t count, const Real* mixing, int64_t rank,
             Real* scratch, float* out, float* mean) {
  const int64_t width = (rank + kLanesOf<Real> - 1) / kLanesOf<Real> * kLanesOf<Real>;
  Real* Z = scratch + kThinTasks * kChunk;
  double total[kSpan];
  for (int64_t c = 0; c < (count + kChunk - 1) / kChunk * kChunk; ++c) total[c] = 0;
  for (int64_t i = 0; i < lesser(count, kChunk) * rank; i += 16)
    prefetch(out + begin * rank, 4 * i);
  project_span(d, begin, count, begin + count, mixing, width, scratch, Z,
               [&](int64_t, int64_t tasks, int64_t c) { add_rows(scratch, tasks, total + c); });
  const bool flat = width == rank;
  for (int64_t c = 0; c < (flat ? 1 : count); ++c) {
    float* __restrict row = out + (begin + c) * rank;
    for (int64_t k = 0; k < (flat ? count * rank : rank); ++k) row[k] = float(Z[c * width + k]);
  }
  for (int64_t c = 0; c < count; ++c) mean[begin + c] = float(total[c] / d.tasks);
}

void sketch(const Differences& d, int64_t begin, int64_t count, const float* Q, int64_t width,
            float* scratch, float* Y, float* squares) {
  float *X = scratch, *Z = X + kThinTasks * kChunk;
  const auto add_squares = [&](int64_t first, int64_t tasks, int64_t) {
    const float* x = X;
    for (int64_t task = first; task < first + tasks; ++task, x += kChunk) {
      Floats sum = {};
      for (int64_t c = 0; c < kChunk; c += kLanes) sum = fma(load(x + c), load(x + c), sum);
      store(squares + task * kLanes, load(squares + task * kLanes) + sum);
    }
  };
  project_span(d, begin, count, begin, Q, width, X, Z, add_squares);

  // Whole blocks of plain float32 rows are multiplied where they lie, and the rest is packed again.
  Differences rest = d;
  for (; d.dtype == Dtype::kFloat32 && !d.base && rest.tasks > kThinRows; rest.tasks -= kThinRows) {
    const float* rows = static_cast<const float*>(rest.values);
    for (int64_t c = 0; c < count; c += kChunk) {
      Ahead ahead(rest, begin + c, kThinRows, kThinRows);
      const int64_t columns = lesser(kChunk, count - c);
      thin_rows<1>(rows + begin + c, d.stride, Z + c * width, columns, width, Y, ahead);
    }
    rest.values = rows + kThinRows * d.stride, Y += kThinRows * width;
  }
  const auto add = [&](int64_t first, int64_t tasks, int64_t c, int64_t columns, Ahead& ahead) {
    for (int64_t i = 0; i < tasks; i += kThinRows) {
      float* y = Y + (first + i) * width;
      thin_rows<1>(X + i * kChunk, Fixed<kChunk>(), Z + c * width, columns, width, y, ahead);
    }
  };
  for_each_block(rest, begin, count, begin + count, X, add);
}

void fold(const Fold& f, int64_t begin, int64_t count, float* scratch, float* cross) {
  const Differences &old = f.old_rows, &d = f.new_rows;
  const int64_t rows = f.kept + d.tasks, width = (d.tasks + kLanes - 1) / kLanes * kLanes;
  float *B = scratch, *turned = B + old.tasks * kChunk, *S = turned + width * kChunk;
  float* X = S + f.kept * kChunk;
  const ChunkReader old_reader(old, begin, count), reader(d, begin, count);
  for (int64_t row = 0; row < old.tasks; ++row) old_reader.read(row, B + row * kChunk);

  const int64_t kept_blocks = (f.kept + kThinRows - 1) / kThinRows;
  for (int64_t i = 0; i < kept_blocks * kThinRows * kChunk; i += kLanes) store(S + i, Floats{});
  Ahead old_ahead(old, begin + kChunk, 0, old.tasks), ahead(d, begin + kChunk, 0, d.tasks);
  for (int64_t c = 0; c < kChunk; c += 3 * kLanes) {  // so much of B stays in the nearest cache
    for (int64_t i = 0; i < f.kept; i += kThinRows) {
      const float* U = f.rotation + i / kThinPanel * kThinPanel * old.tasks + i % kThinPanel;
      thin_block<kThinPanel, 3>(U, Fixed<1>(), B + c, old.tasks, kChunk, S + i * kChunk + c,
                                old_ahead);
    }
  }

  for (int64_t task = 0; task < d.tasks; ++task) reader.read(task, X + task * kChunk);
  double total[kChunk] = {};
  for (int64_t task = 0; task < d.tasks; ++task) {  // in float64, since tasks may cancel
    for (int64_t c = 0; c < kChunk; ++c) total[c] += X[task * kChunk + c];
  }
  for (int64_t c = 0; c < count; ++c) f.total[begin + c] += total[c];
  for (int64_t row = 0; row < rows; ++row) {
    const float* from = S + row * kChunk;
    float* to = f.rows + row * old.stride + begin;
    int64_t c = 0;
    for (; c + kLanes <= count; c += kLanes) store(to + c, load(from + c));
    for (; c < count; ++c) to[c] = from[c];
  }

  turn(X, d.tasks, kChunk, turned);
  for (int64_t i = 0; i < rows; i += kThinRows) {
    // D D^T is symmetric, so a row of D meets only the rows up to its own.
    const int64_t end = i + kThinRows - f.kept;
    const int64_t needed = i < f.kept ? width : lesser(width, (end + kLanes - 1) / kLanes * kLanes);
    thin_rows<1>(S + i * kChunk, Fixed<kChunk>(), turned, count, width, cross + i * width, ahead,
                 needed);
  }
}

}  // namespace
}  // namespace subgd::SUBGD_ISA
