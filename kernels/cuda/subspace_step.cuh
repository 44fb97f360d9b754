// The subspace step of a block's tasks, taken together so that each load of the basis serves all.
// A task's sums have the same order however many tasks there are.
#pragma once

#include "cuda/tiles.cuh"

namespace subgd::cuda {

// Leaves in lanes 2 i and 2 i + 1 the warp's sum of x[i], in a fifth of the shuffles of sixteen
// sums.
__device__ __forceinline__ float sum_lanes_of_sixteen(float (&x)[16]) {
#pragma unroll
  for (int half = 8; half > 0; half /= 2) {
    const bool upper = threadIdx.x & (2 * half);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (i >= half) continue;
      const float kept = upper ? x[half + i] : x[i], sent = upper ? x[i] : x[half + i];
      x[i] = kept + __shfl_xor_sync(0xffffffff, sent, 2 * half);
    }
  }
  return sum_lanes<2>(x[0]);
}

// Leaves kParts partial sums of V^T g with each task. A warp takes four directions of one part.
template <class Value>
__device__ __forceinline__ void project(const Basis& basis, const Program& p) {
  static_assert(kMostTasks == 4);
  using Values = Packet<Value, 4>;
  constexpr int kPerTile = kTile / 4, kWarps = kDescentThreads / kWarp;
  const Values* V = static_cast<const Values*>(basis.values);
  const int rank = int(basis.rank), tasks = blockDim.y, lane = threadIdx.x % kWarp;

#pragma unroll 1
  for (int part = threadIdx.y; part < kParts; part += tasks) {
#pragma unroll 1
    for (int first = threadIdx.x / kWarp * 4; first < rank; first += kWarps * 4) {
      float sums[16] = {};  // [task][direction]
#pragma unroll 1
      for (unsigned i = part * kWarp + lane; 4 * i < unsigned(p.size); i += kParts * kWarp) {
        Four v[4];
#pragma unroll
        for (int k = 0; k < 4; ++k) {
          const unsigned row = i / kPerTile * rank + min(first + k, rank - 1);
          const Values stored = V[row * kPerTile + i % kPerTile];
          const float scale = block_scale<Value>(basis, row);
          v[k] = {scale * stored[0], scale * stored[1], scale * stored[2], scale * stored[3]};
        }
#pragma unroll
        for (int task = 0; task < kMostTasks; ++task) {
          if (task >= tasks) break;
          const Four g = four_at(p.gradient + 4 * i, task);
#pragma unroll
          for (int j = 0; j < 16; ++j)
            sums[4 * task + j / 4] += v[j / 4].values[j % 4] * g.values[j % 4];
        }
      }
      const float sum = sum_lanes_of_sixteen(sums);
      const int task = lane / 8, k = first + lane / 2 % 4;
      if (lane % 2 == 0 && task < tasks && k < rank) at(p.parts, task)[k * kParts + part] = sum;
    }
  }
}

// theta += V step, for the steps [rank][kMostTasks] that lie with the first task.
template <class Value>
__device__ __forceinline__ void back_project(const Basis& basis, const Program& p) {
  using Values = Packet<Value, 4>;
  constexpr int kPerTile = kTile / 4;
  const int rank = int(basis.rank), tasks = blockDim.y;
#pragma unroll 1
  for (unsigned i = threadIdx.y * kDescentThreads + threadIdx.x; 4 * i < unsigned(p.size);
       i += tasks * kDescentThreads) {
    const unsigned row = i / kPerTile * rank;
    const Values* column = static_cast<const Values*>(basis.values) + row * kPerTile + i % kPerTile;
    Four changes[kMostTasks] = {};
#pragma unroll 4
    for (int k = 0; k < rank; ++k) {
      const Values v = column[k * kPerTile];
      const Four steps = four_at(p.steps + kMostTasks * k, 0);
      const float scale = block_scale<Value>(basis, int64_t(row) + k);
#pragma unroll
      for (int task = 0; task < kMostTasks; ++task) {
        add_product(changes[task], scale * steps.values[task], {v[0], v[1], v[2], v[3]});
      }
    }
#pragma unroll
    for (int task = 0; task < kMostTasks; ++task) {
      if (task >= tasks) break;
      Four theta = four_at(p.weights + 4 * i, task);
#pragma unroll
      for (int c = 0; c < 4; ++c) {  // frozen values follow theta
        if (int(4 * i) + c < p.size) theta.values[c] += changes[task].values[c];
      }
      four_at(p.weights + 4 * i, task) = theta;
    }
  }
}

// All threads of the block call it, after a barrier. A task with rate 0 stays, whatever its
// gradient.
template <class Value>
__device__ __forceinline__ void subgd_step(const Basis& basis, const Program& p, float rate) {
  project<Value>(basis, p);
  __syncthreads();
#pragma unroll 1
  for (int k = threadIdx.x; k < basis.rank; k += kDescentThreads) {
    const float* parts = at(p.parts) + k * kParts;
    const float projection = basis.unit * ((parts[0] + parts[1]) + (parts[2] + parts[3]));
    const float change = rate == 0 ? 0 : -rate * basis.weights[k] * projection;
    at(p.coefficients)[k] += change;
    at(p.steps, 0)[kMostTasks * k + threadIdx.y] = change * basis.unit;
  }
  __syncthreads();
  back_project<Value>(basis, p);
  __syncthreads();
}

}  // namespace subgd::cuda
