// fleet_descent: the whole loop of a stack or an Euler network in one launch. A block takes one
// task at a time from its first step to its last, with the weights in shared memory.
// csrc/cpu/descent.cpp is the same loop.
#include <algorithm>
#include <cfloat>

#include "common/random.h"
#include "cuda/passes.cuh"

namespace subgd::cuda {
namespace {

struct Arguments {
  Descent descent;
  Program program;
};

// Each epoch is a new shuffle, less the samples that fill no batch.
struct Minibatches {
  int64_t used;  // every thread's; the generator is that of the first

  __device__ __forceinline__ Batch next(const Descent& d, const Task& task, Pcg64& generator) {
    const int64_t count = task.inputs.count, size = d.schedule.batch_size;
    if (size == 0 || size >= count) return {&task, nullptr, count};
    uint32_t* order = d.order + blockIdx.x * d.most_samples;
    if (used + size > count) {
      together(1, [&](int) { generator.permute(order, uint32_t(count)); });
      used = 0;
    }
    used += size;
    return {&task, order + used - size, size};
  }
};

template <class Value>
__device__ __forceinline__ void subgd_step(const Basis& basis, const Program& p, float rate) {
  const Value* V = static_cast<const Value*>(basis.values);
  const int rank = int(basis.rank), lane = threadIdx.x % kWarp;
  float* step = Passes::at(p.step);
  for (int k = threadIdx.x / kWarp; k < rank; k += kDescentThreads / kWarp) {
    float sum = 0;
#pragma unroll 4
    for (int i = lane; i < p.size; i += kWarp) {
      const int64_t row = int64_t(i / kTile) * rank + k;
      sum += widen(V[row * kTile + i % kTile]) * block_scale<Value>(basis, row) *
             Passes::at(p.gradient)[i];
    }
    const float change = -rate * basis.weights[k] * (basis.unit * sum_lanes(sum));
    if (lane == 0) Passes::at(p.coefficients)[k] += change, step[k] = change * basis.unit;
  }
  __syncthreads();
  together(p.size, [&](int i) {
    float change = 0;
#pragma unroll 4
    for (int k = 0; k < rank; ++k) {
      const int64_t row = int64_t(i / kTile) * rank + k;
      change += widen(V[row * kTile + i % kTile]) * block_scale<Value>(basis, row) * step[k];
    }
    Passes::at(p.weights)[i] += change;
  });
}

// `step` counts from 1.
__device__ __forceinline__ void update(const Descent& d, const Program& p, float rate,
                                       int64_t step) {
  float *theta = Passes::at(p.weights), *g = Passes::at(p.gradient);
  if (d.rule == Rule::kSgd) return together(p.size, [&](int i) { theta[i] -= rate * g[i]; });
  if (d.rule == Rule::kAdam) {
    const float rest1 = float(1 - d.schedule.beta1), rest2 = float(1 - d.schedule.beta2);
    const float step_size = rate / -expm1f(step * log1pf(-rest1));
    const float root_scale = 1 / sqrtf(-expm1f(step * log1pf(-rest2)));
    return together(p.size, [&](int i) {
      float &m = Passes::at(p.mean)[i], &v = Passes::at(p.square)[i];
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
  together(p.size, [&](int i) { d.runs.theta[run * p.size + i] = Passes::at(p.weights)[i]; });
  together(int(d.basis.rank), [&](int k) {
    d.runs.coefficients[run * d.basis.rank + k] = Passes::at(p.coefficients)[k];
  });
}

__device__ __forceinline__ void start(const Descent& d, const Program& p, int64_t run) {
  for (int64_t i = threadIdx.x; i < d.runs.score_count; i += kDescentThreads) {
    d.runs.scores[run * d.runs.score_count + i] = INFINITY;
  }
  together(p.floats - p.weights, [&](int i) {
    const int frozen = i - p.size;
    Passes::at(p.weights)[i] = frozen < 0                ? d.base[i]
                               : frozen < d.frozen_count ? d.network.frozen[frozen]
                                                         : 0;
  });
  keep(d, p, run, 0);
}

// Returns whether the run diverged. All threads see the same losses, and so take the same branches.
__device__ __forceinline__ bool descend(const Descent& d, const Program& p, int64_t run) {
  const Schedule& s = d.schedule;
  Passes passes(p, d.loss, d.states + blockIdx.x * (d.most_steps + 1) * p.states * p.rows);
  Minibatches batches = {d.runs.tasks[run].inputs.count};
  Pcg64 generator = {};
  if (d.runs.shuffles) generator.start(d.runs.shuffles + 4 * run);
  float limit = FLT_MAX, lowest = INFINITY;
  int64_t misses = 0, scored = 0, recorded = 0, next_record = s.record_every, next_validation = 0;

  for (int64_t step = 0;; ++step) {
    const bool last = step == s.steps;
    if (s.record_every && step > 0 && (step == next_record || last)) {
      float* record = d.runs.path + (run * d.runs.records + recorded++) * p.size;
      together(p.size, [&](int i) { record[i] = Passes::at(p.weights)[i]; });
      next_record += s.record_every;
    }

    // The held-out loss if it is due, then the next batch's: one call, so one copy of its code.
    const bool validating = s.validate_every && (step == next_validation || last);
    float score = 0, loss = 0;
    for (bool held_out = validating;; held_out = false) {
      const Batch batch =
          held_out ? Batch{d.runs.held_out + run, nullptr, d.runs.held_out[run].inputs.count}
                   : batches.next(d, d.runs.tasks[run], generator);
      loss = passes.loss(batch, !held_out && !last);
      if (!held_out) break;
      score = loss;
      next_validation += s.validate_every;
      if (s.patience && score < lowest) {
        lowest = score, misses = 0;
        keep(d, p, run, step);
      } else if (s.patience && step > 0 && ++misses >= s.patience) {
        return false;
      }
    }

    if (step == 0 && !last) limit = fminf(limit, s.divergence_factor * (1 + fabsf(loss)));
    bool broken = !(fabsf(loss) <= limit);
    if (last) {
      together(p.size, [&](int i) { broken |= !(fabsf(Passes::at(p.weights)[i]) < INFINITY); });
      broken = __syncthreads_or(broken);
    }
    if (broken) return true;
    if (validating && !s.patience && threadIdx.x == 0) {
      d.runs.scores[run * d.runs.score_count + scored++] =
          fabsf(score) < INFINITY ? score : INFINITY;
    }
    if (last) break;
    if (d.runs.rates[run] != 0) update(d, p, d.runs.rates[run], step + 1);
  }
  if (!s.patience) keep(d, p, run, s.steps);
  return false;
}

__global__ void __launch_bounds__(kDescentThreads, 3)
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
  p.rows = rows, p.pitch = rows | 1, p.outputs = int(network.outputs), p.size = int(network.size);
  if (euler) {
    p.states = int(first.states), p.dt = first.dt, p.initial_state = first.initial_state;
    p.controls = int(first.inputs) - (first.initial_state ? p.states : 0);
  }

  int64_t used = sizeof(Scratch) / sizeof(float);
  const auto take = [&](int64_t floats) { return int((used += floats) - floats); };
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
    const int y = take(s.outputs * p.pitch);
    p.stages[p.count++] = {int(s.inputs),
                           int(s.outputs),
                           int(linear ? s.weight : kAbsent),
                           int(s.bias),
                           s.activation,
                           x,
                           y};
    widest = std::max(widest, s.outputs);
    x = y;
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
  if (rows == 0) return {0, 0};
  // Less room than a chunk changes no task's sums, and lets more blocks share a processor.
  rows = int(std::clamp<int64_t>(d.most_rows, 1, rows));
  check(
      cudaFuncSetAttribute(descent_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, int(limit)),
      "reserve shared memory");
  return {rows, std::min(d.runs.count,
                         resident_blocks(descent_kernel, device, kDescentThreads, bytes(rows)))};
}

void fleet_descent(const Queue& queue, const Descent& descent, DescentShape shape) {
  check(cudaSetDevice(queue.device), "select the device");
  Arguments a = {descent, make_program(descent, int(shape.rows))};
  void* arguments[] = {&a};
  check(cudaLaunchKernel(descent_kernel, dim3(unsigned(shape.blocks)), dim3(kDescentThreads),
                         arguments, a.program.floats * sizeof(float),
                         static_cast<cudaStream_t>(queue.stream)),
        "launch fleet_descent");
}

}  // namespace subgd::cuda
