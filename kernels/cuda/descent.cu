// fleet_descent: the whole loop of a stack or an Euler network in one launch. A block takes one
// task at a time from its first step to its last, with the weights in shared memory.
// csrc/cpu/descent.cpp is the same loop.
#include <algorithm>
#include <cfloat>
#include <utility>

#include "cuda/passes.cuh"

namespace subgd::cuda {
namespace {

constexpr int kBlocksPerProcessor = 4;      // with more, the registers spill
constexpr int64_t kMostSharedOrder = 8192;  // samples

struct Arguments {
  Descent descent;
  Program program;
};

// Each epoch is a new shuffle, less the samples that fill no batch.
struct Minibatches {
  int used;

  __device__ __forceinline__ Batch next(const Descent& d, const Program& p, const Task& task) {
    const int64_t count = task.inputs.count, size = d.schedule.batch_size;
    if (size == 0 || size >= count) return {&task, nullptr, int(count)};
    uint32_t* order =
        d.order ? d.order + blockIdx.x * d.most_samples : reinterpret_cast<uint32_t*>(at(p.floats));
    if (used + size > count) {
      together(1, [&](int) { Passes::scratch().generator.permute(order, uint32_t(count)); });
      used = 0;
    }
    used += int(size);
    return {&task, order + used - size, int(size)};
  }
};

// The basis comes through the cache, which the blocks of a processor share.
template <class Value>
__device__ __forceinline__ void subgd_step(const Basis& basis, const Program& p, float rate) {
  constexpr int kPerTile = kTile / 4, kTogether = 4;  // directions that share a load of g
  using Values = Packet<Value, 4>;
  const Values* V = static_cast<const Values*>(basis.values);
  const int rank = int(basis.rank), fours = (p.size + 3) / 4, lane = threadIdx.x % kWarp;

  for (int first = threadIdx.x / kWarp * kTogether; first < rank;
       first += kDescentThreads / kWarp * kTogether) {
    float sums[kTogether] = {};
#pragma unroll 2
    for (unsigned i = lane; i < unsigned(fours); i += kWarp) {
      const Four g = four_at(p.gradient + 4 * i);
#pragma unroll
      for (int j = 0; j < kTogether; ++j) {
        const unsigned row = i / kPerTile * rank + min(first + j, rank - 1);
        const Values v = V[row * kPerTile + i % kPerTile];
        float dot = sizeof(Value) == 1 ? 0 : sums[j];
#pragma unroll
        for (int c = 0; c < 4; ++c) dot += v[c] * g.values[c];
        sums[j] = sizeof(Value) == 1 ? sums[j] + dot * basis.scales[row] : dot;
      }
    }
    float own = 0;
#pragma unroll
    for (int j = 0; j < kTogether; ++j) {
      const float sum = sum_lanes(sums[j]);
      if (j == lane) own = sum;
    }
    if (const int k = first + lane; lane < kTogether && k < rank) {
      const float change = -rate * basis.weights[k] * (basis.unit * own);
      at(p.coefficients)[k] += change, at(p.step)[k] = change * basis.unit;
    }
  }
  __syncthreads();

  together(fours, [&](unsigned i) {
    const unsigned row = i / kPerTile * rank;
    const Values* column = V + row * kPerTile + i % kPerTile;
    Four change = {}, theta = four_at(p.weights + 4 * i);
#pragma unroll 8
    for (int k = 0; k < rank; ++k) {
      const Values v = column[k * kPerTile];
      const float factor = at(p.step)[k] * block_scale<Value>(basis, int64_t(row) + k);
      add_product(change, factor, {v[0], v[1], v[2], v[3]});
    }
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      if (int(4 * i) + c < p.size) theta.values[c] += change.values[c];  // frozen values follow
    }
    four_at(p.weights + 4 * i) = theta;
  });
}

// `step` counts from 1.
__device__ __forceinline__ void update(const Descent& d, const Program& p, float rate,
                                       int64_t step) {
  float *theta = at(p.weights), *g = at(p.gradient);
  if (d.rule == Rule::kSgd) return together(p.size, [&](int i) { theta[i] -= rate * g[i]; });
  if (d.rule == Rule::kAdam) {
    const float rest1 = float(1 - d.schedule.beta1), rest2 = float(1 - d.schedule.beta2);
    const float step_size = rate / -expm1f(step * log1pf(-rest1));
    const float root_scale = 1 / sqrtf(-expm1f(step * log1pf(-rest2)));
    return together(p.size, [&](int i) {
      float &m = at(p.mean)[i], &v = at(p.square)[i];
      m = float(d.schedule.beta1) * m + rest1 * g[i];
      v = float(d.schedule.beta2) * v + rest2 * g[i] * g[i];
      theta[i] -= step_size * m / (sqrtf(v) * root_scale + float(d.schedule.eps));
    });
  }
  if (d.basis.storage == Storage::kFloat32) subgd_step<float>(d.basis, p, rate);
  if (d.basis.storage == Storage::kBFloat16) subgd_step<BFloat16>(d.basis, p, rate);
  if (d.basis.storage == Storage::kFloat16) subgd_step<Float16>(d.basis, p, rate);
  if (d.basis.storage == Storage::kInt8) subgd_step<int8_t>(d.basis, p, rate);
}

// Makes the present weights the result.
__device__ __forceinline__ void keep(const Descent& d, const Program& p, int64_t run,
                                     int64_t step) {
  if (threadIdx.x == 0) d.runs.steps[run] = step;
  together(p.size, [&](int i) { d.runs.theta[run * p.size + i] = at(p.weights)[i]; });
  together(int(d.basis.rank),
           [&](int k) { d.runs.coefficients[run * d.basis.rank + k] = at(p.coefficients)[k]; });
}

__device__ __forceinline__ void start(const Descent& d, const Program& p, int64_t run) {
  for (int64_t i = threadIdx.x; i < d.runs.score_count; i += kDescentThreads) {
    d.runs.scores[run * d.runs.score_count + i] = INFINITY;
  }
  together(p.floats - p.weights, [&](int i) {
    const int frozen = i - p.size;
    at(p.weights)[i] = frozen < 0                ? d.base[i]
                       : frozen < d.frozen_count ? d.network.frozen[frozen]
                                                 : 0;
  });
  keep(d, p, run, 0);
}

// Returns whether the run diverged. All threads see the same losses, and so take the same branches.
__device__ __forceinline__ bool descend(const Descent& d, const Program& p, int64_t run) {
  const Schedule& s = d.schedule;
  Passes passes(p, d.loss, d.states + blockIdx.x * (d.most_steps + 1) * p.states * p.rows);
  Minibatches batches = {int(d.runs.tasks[run].inputs.count)};
  if (d.runs.shuffles && threadIdx.x == 0)
    Passes::scratch().generator.start(d.runs.shuffles + 4 * run);
  float first = 0, lowest = INFINITY;
  int misses = 0, scored = 0, recorded = 0;

  for (int64_t step = 0;; ++step) {
    const bool last = step == s.steps;
    if (s.record_every && step > 0 && (step == (recorded + 1) * s.record_every || last)) {
      float* record = d.runs.path + (run * d.runs.records + recorded++) * p.size;
      together(p.size, [&](int i) { record[i] = at(p.weights)[i]; });
    }

    // The held-out loss if it is due, then the next batch's: one call, so one copy of its code.
    const bool validating = s.validate_every && (step == scored * s.validate_every || last);
    float score = 0, loss = 0;
    for (bool held_out = validating;; held_out = false) {
      const Batch batch =
          held_out ? Batch{d.runs.held_out + run, nullptr, int(d.runs.held_out[run].inputs.count)}
                   : batches.next(d, p, d.runs.tasks[run]);
      loss = passes.loss(batch, !held_out && !last);
      if (!held_out) break;
      score = loss;
      ++scored;
      if (s.patience && score < lowest) {
        lowest = score, misses = 0;
        keep(d, p, run, step);
      } else if (s.patience && step > 0 && ++misses >= s.patience) {
        return false;
      }
    }

    if (first == 0) first = loss;  // a batch without labels says nothing of the scale
    if (threadIdx.x == 0) {
      float* seen = d.runs.losses + 3 * run;
      seen[0] = first, seen[1] = step ? fmaxf(seen[1], loss) : loss, seen[2] = loss;
    }
    bool broken = !(fabsf(loss) <= fminf(FLT_MAX, s.divergence_factor * (1 + fabsf(first))));
    if (last) {
      together(p.size, [&](int i) { broken |= !(fabsf(at(p.weights)[i]) < INFINITY); });
      broken = __syncthreads_or(broken);
    }
    if (broken) return true;
    if (validating && !s.patience && threadIdx.x == 0) {
      d.runs.scores[run * d.runs.score_count + scored - 1] =
          fabsf(score) < INFINITY ? score : INFINITY;
    }
    if (last) break;
    if (d.runs.rates[run] != 0) update(d, p, d.runs.rates[run], step + 1);
  }
  if (!s.patience) keep(d, p, run, s.steps);
  return false;
}

__global__ void __launch_bounds__(kDescentThreads, kBlocksPerProcessor)
    descent_kernel(const __grid_constant__ Arguments a) {
  for (int64_t run = blockIdx.x; run < a.descent.runs.count; run += gridDim.x) {
    start(a.descent, a.program, run);
    const bool diverged = descend(a.descent, a.program, run);
    together(1, [&](int) { a.descent.runs.diverged[run] = diverged; });
  }
}

Program make_program(const Descent& d, int rows) {
  const Network& network = d.network;
  const LayerSpec& first = network.layers[0];
  const bool euler = first.kind == LayerKind::kEuler;
  Program p = {};
  p.rows = (rows + 3) / 4 * 4, p.pitch = p.rows | 4, p.outputs = int(network.outputs),
  p.size = int(network.size);
  if (euler) {
    p.states = int(first.states), p.dt = first.dt, p.initial_state = first.initial_state;
    p.controls = int(first.inputs) - (first.initial_state ? p.states : 0);
  }

  int64_t used = sizeof(Scratch) / sizeof(float);
  const auto take = [&](int64_t floats) {
    return int(std::exchange(used, used + (floats + 3) / 4 * 4));
  };
  p.weights = take(network.size + d.frozen_count);
  p.gradient = take(network.size);
  p.mean = take(d.rule == Rule::kAdam ? network.size : 0);
  p.square = take(d.rule == Rule::kAdam ? network.size : 0);
  p.coefficients = take(d.basis.rank);
  p.step = take(d.basis.rank);
  int64_t widest = network.layers[euler].inputs;
  int x = take(widest * p.pitch);
  for (int64_t i = euler; i < network.count; ++i) {
    const LayerSpec& s = network.layers[i];
    const bool linear = s.kind == LayerKind::kLinear;
    if (linear || p.count == 0 || p.stages[p.count - 1].slope != kAbsent) {
      const int y = take(s.outputs * p.pitch), weight = int(linear ? s.weight : kAbsent);
      p.stages[p.count++] = {int(s.inputs), int(s.outputs), weight, int(s.bias), {}, x, y, kAbsent};
      x = y;
    }
    if (Stage& stage = p.stages[p.count - 1]; !linear) {
      stage.activation = s.activation, stage.slope = take(s.outputs * p.pitch);
    }
    widest = std::max(widest, s.outputs);
  }
  for (int& place : p.deltas) place = take(widest * p.pitch);
  p.adjoint = take(int64_t(p.states) * p.pitch);
  p.floats = int(std::min<int64_t>(used, INT32_MAX));
  return p;
}

}  // namespace

const char* why_unsupported(const Network& network) {
  const bool euler = network.layers[0].kind == LayerKind::kEuler;
  const bool plain =
      std::all_of(network.layers + euler, network.layers + network.count,
                  [](const LayerSpec& s) { return s.kind <= LayerKind::kActivation; });
  if (!plain || (euler && network.layers[0].inner + 1 < network.count)) {
    return "the CUDA kernel takes only a stack without dropout, or an Euler network on its own";
  }
  return network.count - euler > kMostStages ? "the CUDA kernel takes at most 32 layers" : nullptr;
}

DescentShape descent_shape(int device, const Descent& d) {
  check(cudaSetDevice(device), "select the device");
  const size_t limit = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
  const auto bytes = [&](int rows) { return make_program(d, rows).floats * sizeof(float); };
  int rows = kMostRows;
  while (rows > 0 && bytes(rows) > limit) rows /= 2;
  if (rows == 0) return {};
  // Less room than a chunk changes no task's sums, and lets more blocks share a processor.
  rows = make_program(d, int(std::clamp<int64_t>(d.most_rows, 1, rows))).rows;
  check(
      cudaFuncSetAttribute(descent_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, int(limit)),
      "reserve shared memory");
  // One thread shuffles, and waits for each swap. That takes far longer in global memory.
  const size_t with_order = bytes(rows) + d.most_samples * sizeof(uint32_t);
  const bool shares_order = d.most_samples <= kMostSharedOrder && with_order <= limit;
  const size_t needed = shares_order ? with_order : bytes(rows);
  const int64_t blocks = resident_blocks(descent_kernel, device, kDescentThreads, needed);
  return {rows, std::min(d.runs.count, blocks), needed, shares_order};
}

void fleet_descent(const Queue& queue, const Descent& descent, DescentShape shape) {
  check(cudaSetDevice(queue.device), "select the device");
  Arguments a = {descent, make_program(descent, int(shape.rows))};
  void* arguments[] = {&a};
  check(cudaLaunchKernel(descent_kernel, dim3(unsigned(shape.blocks)), dim3(kDescentThreads),
                         arguments, shape.bytes, static_cast<cudaStream_t>(queue.stream)),
        "launch fleet_descent");
}

}  // namespace subgd::cuda
