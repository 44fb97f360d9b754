// Matrix products in shared memory, by one task's threads. A thread works on four samples at a
// time.
#pragma once

#include "cuda/device.cuh"
#include "cuda/program.h"

namespace subgd::cuda {

using Four = Quad<float>;

// A block has a row of threads for each of its 1, 2 or 4 tasks, which share its memory out evenly.
__device__ __forceinline__ float* at(int place, unsigned task = threadIdx.y) {
  const unsigned floats_each = shared_bytes() >> (2 + blockDim.y / 2);
  return static_cast<float*>(shared_memory()) + task * floats_each + place;
}

__device__ __forceinline__ Four& four_at(int place, unsigned task = threadIdx.y) {
  return *reinterpret_cast<Four*>(at(place, task));
}

// Waits for this task's threads alone. Barrier 0 is that of __syncthreads. A computed number would
// reserve all sixteen, and so limit the blocks of a processor.
__device__ __forceinline__ void sync_task() {
#pragma unroll
  for (unsigned task = 0; task < kMostTasks; ++task) {
    if (task == threadIdx.y) __barrier_sync_count(1 + task, kDescentThreads);
  }
}

__device__ __forceinline__ void add_product(Four& sum, float factor, const Four x) {
#pragma unroll
  for (int i = 0; i < 4; ++i) sum.values[i] += factor * x.values[i];
}

// A matrix in shared memory, whose entry (m, k) is at place + m * down + k * across.
struct Matrix {
  int place, height, depth, down, across;
};

// How the values [feature][sample] of a chunk are dealt out. Nothing here waits for other threads.
class Tiles {
 public:
  __device__ Tiles(int rows, int pitch)
      : quads_((rows + 3) / 4), shift_((quads_ > 1) + (quads_ > 2) + (quads_ > 4)), pitch_(pitch) {
    static_assert(kMostRows <= 32);
  }

  __device__ int padded_rows() const { return 4 * quads_; }

  // Calls body(feature, row, place within a layer's values).
  template <class Body>
  __device__ __forceinline__ void for_each_value(int features, Body body) const {
    const int row = threadIdx.x & ((4 << shift_) - 1);
    if (row >= padded_rows()) return;
#pragma unroll 1
    for (int f = threadIdx.x >> (shift_ + 2); f < features; f += kDescentThreads >> (shift_ + 2)) {
      body(f, row, f * pitch_ + row);
    }
  }

  // Calls body(feature, place) for the fours that `multiply` has this thread write.
  template <class Body>
  __device__ __forceinline__ void for_each_four(int features, Body body) const {
    if (quad() >= quads_) return;
#pragma unroll 1
    for (int f = first(); f < features; f += stride()) body(f, f * pitch_ + 4 * quad());
  }

  // y = A x. `kAligned` promises that A's rows are contiguous fours. No sum's order depends on it.
  template <bool kAligned>
  __device__ __forceinline__ void multiply(const Matrix& A, int x, int y) const {
    if (quad() >= quads_) return;
    x += 4 * quad(), y += 4 * quad();
    if (A.height > 3 * stride()) return multiply_rows<4, kAligned>(A, x, y);
    if (A.height > 2 * stride()) return multiply_rows<3, kAligned>(A, x, y);
    if (A.height > stride()) return multiply_rows<2, kAligned>(A, x, y);
    multiply_rows<1, kAligned>(A, x, y);
  }

  // G += delta x^T, for G [outputs][inputs].
  __device__ __forceinline__ void add_outer(int G, int outputs, int inputs, int delta,
                                            int x) const {
    const int down = kDescentThreads / inputs, across = kDescentThreads - down * inputs;
    int o = threadIdx.x / inputs, i = threadIdx.x - o * inputs;
#pragma unroll 1
    for (o *= 4; o < outputs;) {
      float sums[4] = {};
#pragma unroll 2
      for (int row = 0; row < padded_rows(); row += 4) {
        const Four input = four_at(x + i * pitch_ + row);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const Four d = four_at(delta + min(o + j, outputs - 1) * pitch_ + row);
#pragma unroll
          for (int r = 0; r < 4; ++r) sums[j] += d.values[r] * input.values[r];
        }
      }
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        if (o + j < outputs) at(G)[(o + j) * inputs + i] += sums[j];
      }
      o += 4 * down, i += across;
      if (i >= inputs) o += 4, i -= inputs;
    }
  }

  // The last threads take this, since the others have more of `add_outer`.
  __device__ __forceinline__ void add_row_sums(int sums, int outputs, int delta) const {
#pragma unroll 1
    for (int o = kDescentThreads - 1 - threadIdx.x; o < outputs; o += kDescentThreads) {
      float sum = 0;
#pragma unroll 2
      for (int row = 0; row < padded_rows(); row += 4) {
        const Four d = four_at(delta + o * pitch_ + row);
        sum += (d.values[0] + d.values[1]) + (d.values[2] + d.values[3]);
      }
      at(sums)[o] += sum;
    }
  }

 private:
  __device__ int quad() const { return threadIdx.x & ((1 << shift_) - 1); }
  __device__ int first() const { return threadIdx.x >> shift_; }
  __device__ int stride() const { return kDescentThreads >> shift_; }

  template <int kRows, bool kAligned>
  __device__ __forceinline__ void multiply_rows(const Matrix& A, int x, int y) const {
#pragma unroll 1
    for (int m = first(); m < A.height; m += kRows * stride()) {
      Four sums[kRows] = {};
      int rows[kRows];
#pragma unroll
      for (int j = 0; j < kRows; ++j)
        rows[j] = A.place + min(m + j * stride(), A.height - 1) * A.down;
      if constexpr (kAligned) {
#pragma unroll(kRows == 1 ? 2 : 1)
        for (int k = 0; k < A.depth; k += 4) {
          Four a[kRows];
#pragma unroll
          for (int j = 0; j < kRows; ++j) a[j] = four_at(rows[j] + k);
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const Four input = four_at(x + (k + i) * pitch_);
#pragma unroll
            for (int j = 0; j < kRows; ++j) add_product(sums[j], a[j].values[i], input);
          }
        }
      } else {
#pragma unroll(kRows == 1 ? 8 : 2)
        for (int k = 0; k < A.depth; ++k) {
          const Four input = four_at(x + k * pitch_);
#pragma unroll
          for (int j = 0; j < kRows; ++j) add_product(sums[j], *at(rows[j] + k * A.across), input);
        }
      }
#pragma unroll
      for (int j = 0; j < kRows; ++j) {
        if (m + j * stride() < A.height) four_at(y + (m + j * stride()) * pitch_) = sums[j];
      }
    }
  }

  int quads_, shift_, pitch_;  // 2^shift_ is the least power of two that is quads_ or more
};

}  // namespace subgd::cuda
