// fleet_descent: the whole loop of a stack or an Euler network in one launch. A row of a block
// takes one task from its first step to its last, with the weights in shared memory.
// csrc/cpu/descent.cpp is the same loop.
#include <algorithm>
#include <cfloat>
#include <utility>

#include "cuda/passes.cuh"
#include "cuda/subspace_step.cuh"

namespace subgd::cuda {
namespace {

constexpr int64_t kMostSharedOrder = 8192;  // samples

struct Arguments {
  Descent descent;
  Program program;
};

// This row's place among all that run at once.
__device__ __forceinline__ unsigned slot() { return blockIdx.x * blockDim.y + threadIdx.y; }

// Each epoch is a new shuffle, less the samples that fill no batch.
struct Minibatches {
  int used;

  __device__ __forceinline__ Batch next(const Descent& d, const Program& p, const Task& task) {
    const int64_t count = task.inputs.count, size = d.schedule.batch_size;
    if (size == 0 || size >= count) return {&task, nullptr, int(count)};
    uint32_t* order =
        d.order ? d.order + slot() * d.most_samples : reinterpret_cast<uint32_t*>(at(p.floats));
    if (used + size > count) {
      together(1, [&](int) { Passes::scratch().generator.permute(order, uint32_t(count)); });
      used = 0;
    }
    used += int(size);
    return {&task, order + used - size, int(size)};
  }
};

// `step` counts from 1.
__device__ __forceinline__ void plain_step(const Descent& d, const Program& p, float rate,
                                           int64_t step) {
  float *theta = at(p.weights), *g = at(p.gradient);
  if (d.rule == Rule::kSgd) return together(p.size, [&](int i) { theta[i] -= rate * g[i]; });
  const float rest1 = float(1 - d.schedule.beta1), rest2 = float(1 - d.schedule.beta2);
  const float step_size = rate / -expm1f(step * log1pf(-rest1));
  const float root_scale = 1 / sqrtf(-expm1f(step * log1pf(-rest2)));
  together(p.size, [&](int i) {
    float &m = at(p.mean)[i], &v = at(p.square)[i];
    m = float(d.schedule.beta1) * m + rest1 * g[i];
    v = float(d.schedule.beta2) * v + rest2 * g[i] * g[i];
    theta[i] -= step_size * m / (sqrtf(v) * root_scale + float(d.schedule.eps));
  });
}

__device__ __forceinline__ void subspace_step(const Basis& basis, const Program& p, float rate) {
  if (basis.storage == Storage::kFloat32) subgd_step<float>(basis, p, rate);
  if (basis.storage == Storage::kBFloat16) subgd_step<BFloat16>(basis, p, rate);
  if (basis.storage == Storage::kFloat16) subgd_step<Float16>(basis, p, rate);
  if (basis.storage == Storage::kInt8) subgd_step<int8_t>(basis, p, rate);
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
  if (threadIdx.x == 0) {
    d.runs.diverged[run] = false;
    if (d.runs.shuffles) Passes::scratch().generator.start(d.runs.shuffles + 4 * run);
  }
  keep(d, p, run, 0);
}

// A run's threads see the same losses, and so take the same branches.
struct Run {
  int index;
  Minibatches batches;
  float first = 0, lowest = INFINITY;
  int misses = 0, scored = 0, recorded = 0;

  // All but the update: scores, records and the gradient. Returns whether the run goes on.
  __device__ __forceinline__ bool goes_on(const Descent& d, const Program& p, int64_t step) {
    const Schedule& s = d.schedule;
    const bool last = step == s.steps;
    if (s.record_every && step > 0 && (step == (recorded + 1) * s.record_every || last)) {
      float* record = d.runs.path + (index * d.runs.records + recorded++) * p.size;
      together(p.size, [&](int i) { record[i] = at(p.weights)[i]; });
    }

    // The held-out loss if it is due, then the next batch's: one call, so one copy of its code.
    Passes passes(p, d.loss, d.states + slot() * (d.most_steps + 1) * p.states * p.rows);
    const bool validating = s.validate_every && (step == scored * s.validate_every || last);
    float score = 0, loss = 0;
    for (bool held_out = validating;; held_out = false) {
      const Batch batch = held_out ? Batch{d.runs.held_out + index, nullptr,
                                           int(d.runs.held_out[index].inputs.count)}
                                   : batches.next(d, p, d.runs.tasks[index]);
      loss = passes.loss(batch, !held_out && !last);
      if (!held_out) break;
      score = loss;
      ++scored;
      if (s.patience && score < lowest) {
        lowest = score, misses = 0;
        keep(d, p, index, step);
      } else if (s.patience && step > 0 && ++misses >= s.patience) {
        return false;
      }
    }

    if (first == 0) first = loss;  // a batch without labels says nothing of the scale
    if (threadIdx.x == 0) {
      float* seen = d.runs.losses + int64_t(3) * index;
      seen[0] = first, seen[1] = step ? fmaxf(seen[1], loss) : loss, seen[2] = loss;
    }
    bool broken = !(fabsf(loss) <= fminf(FLT_MAX, s.divergence_factor * (1 + fabsf(first))));
    if (last) {
      together(p.size, [&](int i) { broken |= !(fabsf(at(p.weights)[i]) < INFINITY); });
      broken = Passes::sum_threads(broken) > 0;
    }
    if (broken) {
      if (threadIdx.x == 0) d.runs.diverged[index] = true;
      return false;
    }
    if (validating && !s.patience && threadIdx.x == 0) {
      d.runs.scores[index * d.runs.score_count + scored - 1] =
          fabsf(score) < INFINITY ? score : INFINITY;
    }
    if (last && !s.patience) keep(d, p, index, s.steps);
    return !last;
  }
};

// A row of threads whose run has ended, or that has none, still helps with the others' steps.
__device__ __forceinline__ void descend(const Descent& d, const Program& p, int index) {
  bool running = index < d.runs.count;
  if (running) start(d, p, index);
  Run run = {index, {running ? int(d.runs.tasks[index].inputs.count) : 0}};
  for (int64_t step = 0;; ++step) {
    running = running && run.goes_on(d, p, step);
    if (!__syncthreads_or(running)) return;
    const float rate = running ? d.runs.rates[index] : 0;
    if (d.rule == Rule::kSubgd) {
      subspace_step(d.basis, p, rate);
    } else if (rate != 0) {
      plain_step(d, p, rate, step + 1);
    }
  }
}

// With more threads on a processor, the registers spill.
__global__ void __launch_bounds__(kMostTasks* kDescentThreads, 1)
    descent_kernel(const __grid_constant__ Arguments a) {
  for (int index = slot(); index - threadIdx.y < a.descent.runs.count;
       index += gridDim.x * blockDim.y) {
    descend(a.descent, a.program, index);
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
  p.parts = take(kParts * d.basis.rank);
  p.steps = take(kMostTasks * d.basis.rank);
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
      std::all_of(network.layers + euler, network.layers + network.count, [](const LayerSpec& s) {
        return s.kind <= LayerKind::kActivation && s.activation <= Activation::kSilu &&
               s.source == 1 && s.groups == 1;
      });
  if (!plain || network.layers[0].stages > 1 ||
      (euler && network.layers[0].inner + 1 < network.count)) {
    return "the CUDA kernel takes only a plain stack without dropout, or an Euler network on its "
           "own";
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
  const size_t with_order = bytes(rows) + (d.most_samples + 3) / 4 * 4 * sizeof(uint32_t);
  const bool shares_order = d.most_samples <= kMostSharedOrder && with_order <= limit;
  const size_t needed = shares_order ? with_order : bytes(rows);
  // Tasks in a subspace share a block, once there are more of them than processors.
  const int64_t processors = attribute(cudaDevAttrMultiProcessorCount, device);
  int tasks = d.rule == Rule::kSubgd ? kMostTasks : 1;
  while (tasks > 1 && (tasks * needed > limit || d.runs.count <= tasks / 2 * processors))
    tasks /= 2;
  const int64_t resident =
      resident_blocks(descent_kernel, device, tasks * kDescentThreads, tasks * needed);
  const int64_t blocks = std::min((d.runs.count + tasks - 1) / tasks, resident);
  return {rows, blocks, tasks, tasks * needed, shares_order};
}

void fleet_descent(const Queue& queue, const Descent& descent, DescentShape shape) {
  check(cudaSetDevice(queue.device), "select the device");
  Arguments a = {descent, make_program(descent, int(shape.rows))};
  void* arguments[] = {&a};
  check(cudaLaunchKernel(descent_kernel, dim3(unsigned(shape.blocks)),
                         dim3(kDescentThreads, unsigned(shape.tasks)), arguments, shape.bytes,
                         static_cast<cudaStream_t>(queue.stream)),
        "launch fleet_descent");
}

}  // namespace subgd::cuda
