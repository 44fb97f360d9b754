// The float32 products of the approximate decompositions. Part of kernels.cpp, and under its rules.
// One side of each product is a few dozen directions, which lie along the lanes.
#pragma once

#include "cpu/matmul_kernels.h"
#include "cpu/product_kernels.h"

namespace subgd::SUBGD_ISA {
namespace {

constexpr int kThinRows = kLanes == 16 ? 8 : 4;
static_assert(kChunk % kThinRows == 0 && kThinTasks % kThinRows == 0 &&
              kThinPanel % kThinRows == 0);

// Memory that a product fetches on the side, a line with each term. Rows of differences lie far
// apart, and are too many for the hardware's prefetcher to follow.
struct Ahead {
  uintptr_t first, last, step;
};

// The line that holds this column, in `count` rows.
inline Ahead column_of(const Differences& d, int64_t column, int64_t first_row, int64_t count) {
  const uintptr_t size = d.dtype == Dtype::kFloat32 ? 4 : 2, step = d.stride * size;
  const uintptr_t first = reinterpret_cast<uintptr_t>(d.values) + first_row * step + column * size;
  return {first, first + (count - 1) * step, step};
}

// Block `index` of `blocks` fetches this column of a chunk, so that together they fetch all of it.
inline int64_t column_for(int64_t index, int64_t blocks) {
  return index * (kChunk - 1) / (blocks > 1 ? blocks - 1 : 1);
}

// c[i][j] += sum over t of a[i * kRow + t * kTerm] * b[t][j], for kThinRows of i.
template <int kRow, int kTerm, int kVectors>
void thin_block(const float* a, const float* b, int64_t b_step, int64_t terms, float* c,
                int64_t c_step, Ahead ahead) {
  Floats sums[kThinRows][kVectors] = {};
  for (uintptr_t next = ahead.first; terms > 0; --terms, a += kTerm, b += b_step) {
    __builtin_prefetch(reinterpret_cast<const void*>(next), 0, 2);
    if (next < ahead.last) next += ahead.step;
    Floats bs[kVectors];
    SUBGD_UNROLL for (int j = 0; j < kVectors; ++j) bs[j] = in_register(load(b + j * kLanes));
    SUBGD_UNROLL for (int i = 0; i < kThinRows; ++i) {
      const Floats factor = splat(a[i * kRow]);
      SUBGD_UNROLL for (int j = 0; j < kVectors; ++j) sums[i][j] = fma(factor, bs[j], sums[i][j]);
    }
  }
  SUBGD_UNROLL for (int i = 0; i < kThinRows; ++i) {
    SUBGD_UNROLL for (int j = 0; j < kVectors; ++j) {
      float* out = c + i * c_step + j * kLanes;
      store(out, load(out) + sums[i][j]);
    }
  }
}

// The same for `width` of j, a whole number of vectors. Rows of b and c have that length.
template <int kRow, int kTerm>
void thin_rows(const float* a, const float* b, int64_t terms, int64_t width, float* c,
               Ahead ahead) {
  for (int64_t j = 0; j < width;) {
    const int64_t left = (width - j) / kLanes, vectors = left == 4 ? 2 : lesser(left, 3);
    const auto block = vectors == 3   ? thin_block<kRow, kTerm, 3>
                       : vectors == 2 ? thin_block<kRow, kTerm, 2>
                                      : thin_block<kRow, kTerm, 1>;
    block(a, b + j, width, terms, c + j, width, ahead);
    j += vectors * kLanes;
  }
}

// Z = X^T Q, where X is the chunk. `each` sees every row of X in its place in `packed`.
template <bool kKeepsAll, class Each>
inline void project_chunk(const Differences& d, int64_t begin, int64_t count, const float* Q,
                          int64_t width, float* packed, float* Z, const Each& each) {
  const ChunkReader reader(d, begin, count, 0);
  for (int64_t i = 0; i < kChunk * width; i += kLanes) store(Z + i, Floats{});
  for (int64_t first = 0; first < d.tasks; first += kThinTasks) {
    const int64_t tasks = lesser(kThinTasks, d.tasks - first);
    float* X = kKeepsAll ? packed + first * kChunk : packed;
    for (int64_t task = 0; task < tasks; ++task) {
      reader.read(first + task, X + task * kChunk);
      each(first + task, X + task * kChunk);
    }
    // The next rows to be read: of this chunk, or after its last, of the one that follows.
    const int64_t next = first + tasks < d.tasks ? first + tasks : 0;
    for (int64_t c = 0; c < count; c += kThinRows) {
      const int64_t column = (next ? 0 : kChunk) + column_for(c / kThinRows, kChunk / kThinRows);
      thin_rows<1, kChunk>(X + c, Q + first * width, tasks, width, Z + c * width,
                           column_of(d, begin + column, next, lesser(kThinTasks, d.tasks - next)));
    }
  }
}

void combine_floats(const Differences& d, int64_t begin, int64_t count, const float* mixing,
                    int64_t width, float* packed, float* Z, float* mean) {
  double total[kChunk] = {};
  float recent[kChunk] = {};
  project_chunk<false>(d, begin, count, mixing, width, packed, Z, [&](int64_t task, float* x) {
    for (int64_t c = 0; c < kChunk; c += kLanes) store(recent + c, load(recent + c) + load(x + c));
    if (task % 16 < 15 && task + 1 < d.tasks) return;
    for (int64_t c = 0; c < kChunk; ++c) total[c] += recent[c], recent[c] = 0;
  });
  for (int64_t c = 0; c < count; ++c) mean[c] = float(total[c] / d.tasks);
}

void sketch(const Differences& d, int64_t begin, int64_t count, const float* Q, int64_t width,
            float* packed, float* Z, float* Y, float* squares) {
  project_chunk<true>(d, begin, count, Q, width, packed, Z, [&](int64_t task, float* x) {
    Floats sum = {};
    for (int64_t c = 0; c < kChunk; c += kLanes) sum = fma(load(x + c), load(x + c), sum);
    store(squares + task * kLanes, load(squares + task * kLanes) + sum);
  });
  // Last to first, since those rows are the nearest in the cache.
  for (int64_t task = (d.tasks - 1) / kThinRows * kThinRows; task >= 0; task -= kThinRows) {
    const auto next = reinterpret_cast<uintptr_t>(packed + task * kChunk) - 4 * kThinRows * kChunk;
    thin_rows<kChunk, 1>(packed + task * kChunk, Z, count, width, Y + task * width,
                         {next, UINTPTR_MAX, 4 * kThinRows});
  }
}

void fold(const Fold& f, int64_t begin, int64_t count, float* scratch, float* cross) {
  const Differences &old = f.old_rows, &d = f.new_rows;
  const int64_t rows = f.kept + d.tasks, width = (d.tasks + kLanes - 1) / kLanes * kLanes;
  float *B = scratch, *turned = B + old.tasks * kChunk, *S = turned + width * kChunk;
  float* X = S + f.kept * kChunk;
  const ChunkReader old_reader(old, begin, count, 0), reader(d, begin, count, 0);
  for (int64_t row = 0; row < old.tasks; ++row) old_reader.read(row, B + row * kChunk);

  const int64_t kept_blocks = (f.kept + kThinRows - 1) / kThinRows;
  for (int64_t i = 0; i < kept_blocks * kThinRows * kChunk; i += kLanes) store(S + i, Floats{});
  for (int64_t block = 0, i = 0; i < f.kept; ++block, i += kThinRows) {
    const float* U = f.rotation + i / kThinPanel * kThinPanel * old.tasks + i % kThinPanel;
    const int64_t column = begin + kChunk + column_for(block, kept_blocks);
    thin_rows<1, kThinPanel>(U, B, old.tasks, kChunk, S + i * kChunk,
                             column_of(old, column, 0, old.tasks));
  }

  double total[kChunk] = {};
  for (int64_t task = 0; task < d.tasks; ++task) {
    reader.read(task, X + task * kChunk);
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
  const int64_t blocks = (rows + kThinRows - 1) / kThinRows;
  for (int64_t block = 0, i = 0; i < rows; ++block, i += kThinRows) {
    thin_rows<kChunk, 1>(S + i * kChunk, turned, count, width, cross + i * width,
                         column_of(d, begin + kChunk + column_for(block, blocks), 0, d.tasks));
  }
}

}  // namespace
}  // namespace subgd::SUBGD_ISA
