// One task's loss and gradient, by one block. Every function here is called by all its threads,
// finds shared memory settled, and leaves it so.
#pragma once

#include <cmath>

#include "cuda/device.cuh"
#include "cuda/program.h"

namespace subgd::cuda {

// Calls body(i) for i < count, a thread to each, and waits for all.
template <class Body>
__device__ __forceinline__ void together(int count, Body body) {
  for (int i = threadIdx.x; i < count; i += kDescentThreads) body(i);
  __syncthreads();
}

__device__ __forceinline__ float sigmoid(float x) { return 1 / (1 + expf(-x)); }

struct ValueAndSlope {
  float value, slope;
};

__device__ __forceinline__ ValueAndSlope activate(Activation kind, float x) {
  if (kind == Activation::kRelu) return {x < 0 ? 0 : x, x <= 0 ? 0.f : 1.f};
  if (kind == Activation::kTanh) {
    const float y = tanhf(x);
    return {y, 1 - y * y};
  }
  if (kind == Activation::kGelu) {
    const float cdf = erfcf(-.70710678f * x) / 2;
    return {x * cdf, cdf + x * .39894228f * expf(-x * x / 2)};
  }
  // The rest are sigmoid(u), or x times that.
  constexpr float kLinear = 1.59576912f, kCubic = kLinear * .044715f;
  const bool cubic = kind == Activation::kGeluTanh;
  const float square = fminf(x * x, 1e6f), du = cubic ? kLinear + 3 * kCubic * square : 1;
  const float gate = sigmoid(cubic ? x * (kLinear + kCubic * square) : x);
  if (kind == Activation::kSigmoid) return {gate, gate * (1 - gate)};
  return {x * gate, gate + x * (gate * (1 - gate)) * du};
}

// `count` samples of a task: those that `picks` lists, or the first ones if it is null.
struct Batch {
  const Task* task;
  const uint32_t* picks;
  int64_t count;

  __device__ int64_t sample(int64_t i) const { return picks ? picks[i] : i; }
};

class Passes {
 public:
  // `states` is this block's own [steps + 1][states][rows] in global memory.
  __device__ Passes(const Program& program, const Loss& loss, float* states)
      : p_(program), loss_(loss), states_(states) {}

  __device__ static Scratch& scratch() { return *static_cast<Scratch*>(shared_memory()); }
  __device__ static float* at(int place) { return static_cast<float*>(shared_memory()) + place; }

  // Every thread gets the same sum.
  __device__ static float sum_threads(float x) {
    x = sum_lanes(x);
    if (threadIdx.x % kWarp == 0) scratch().warp_sums[threadIdx.x / kWarp] = x;
    __syncthreads();
    float sum = 0;
    for (int warp = 0; warp < kDescentThreads / kWarp; ++warp) sum += scratch().warp_sums[warp];
    __syncthreads();
    return sum;
  }

  __device__ __forceinline__ float loss(const Batch& batch, bool with_gradient) {
    const Task& task = *batch.task;
    const int64_t per_sample = p_.states ? 1 : task.inputs.steps, rows = batch.count * per_sample;
    const int64_t steps = p_.states ? task.inputs.steps : 1;
    factor_ = loss_.scale / count_terms(batch);
    if (with_gradient) together(p_.size, [&](int i) { at(p_.gradient)[i] = 0; });

    float sum = 0;
    for (int64_t first = 0; first < rows; first += p_.rows) {
      rows_ = int(rows - first < p_.rows ? rows - first : p_.rows);
      together(rows_, [&](int row) {
        const int64_t index = per_sample == 1 ? first + row : (first + row) / per_sample;
        const int64_t sample = batch.sample(index), step = first + row - index * per_sample;
        const Samples &x = task.inputs, &y = task.targets;
        scratch().input_offsets[row] = sample * x.sample_stride + step * x.step_stride;
        scratch().target_offsets[row] = sample * y.sample_stride + step * y.step_stride;
      });
      if (p_.states) integrate(task.inputs);
      // An Euler network keeps only its states, and evaluates each step again on the way back.
      for (int64_t t = steps - 1; t >= 0; --t) {
        if (p_.states) load_states(t + 1);
        if (!p_.states) gather(task.inputs, 0, 0, p_.stages[0].inputs, p_.stages[0].x), forward();
        sum += sum_terms(task.targets, t, p_.states ? p_.stages[0].x : p_.stages[p_.count - 1].y);
        if (with_gradient) p_.states ? step_back(task.inputs, t) : void(backward());
      }
    }
    return factor_ * sum_threads(sum);
  }

 private:
  // Calls body(feature, row, place within a layer's values).
  template <class Body>
  __device__ __forceinline__ void for_each_value(int features, Body body) const {
    together(features * rows_, [&](int i) {
      const int feature = i / rows_, row = i - feature * rows_;
      body(feature, row, feature * p_.pitch + row);
    });
  }

  __device__ __forceinline__ float count_terms(const Batch& batch) const {
    const Samples& y = batch.task->targets;
    if (loss_.kind != LossKind::kCrossEntropy) return float(batch.count * y.steps * y.features);
    float count = 0;
    for (int64_t i = threadIdx.x; i < batch.count; i += kDescentThreads) {
      const int64_t* labels = static_cast<int64_t*>(y.data) + batch.sample(i) * y.sample_stride;
      for (int64_t t = 0; t < y.steps; ++t) count += labels[t * y.step_stride] != loss_.ignored;
    }
    return sum_threads(count);
  }

  __device__ __forceinline__ void gather(const Samples& x, int64_t t, int first, int features,
                                         int to) const {
    const float* step = static_cast<float*>(x.data) + t * x.step_stride;
    for_each_value(features, [&](int feature, int row, int place) {
      at(to)[place] = step[scratch().input_offsets[row] + (first + feature) * x.feature_stride];
    });
  }

  __device__ __forceinline__ void forward() const {
    for (int index = 0; index < p_.count; ++index) {
      const Stage& s = p_.stages[index];
      for_each_value(s.outputs, [&](int output, int row, int place) {
        if (s.weight == kAbsent)
          return void(at(s.y)[place] = activate(s.activation, at(s.x)[place]).value);
        const float *W = at(p_.weights + s.weight) + output * s.inputs, *x = at(s.x) + row;
        float sum = s.bias == kAbsent ? 0 : at(p_.weights + s.bias)[output];
        for (int i = 0; i < s.inputs; ++i) sum += W[i] * x[i * p_.pitch];
        at(s.y)[place] = sum;
      });
    }
  }

  // From the outputs' delta in deltas[0]. Returns where the inputs' is, if there are states.
  __device__ __forceinline__ int backward() const {
    int delta = p_.deltas[0], spare = p_.deltas[1];
    for (int index = p_.count - 1; index >= 0; --index) {
      const Stage& s = p_.stages[index];
      if (s.weight == kAbsent) {
        for_each_value(s.outputs, [&](int, int, int place) {
          at(delta)[place] *= activate(s.activation, at(s.x)[place]).slope;
        });
        continue;
      }
      accumulate(s, at(delta));
      for_each_value(index ? s.inputs : p_.states, [&](int input, int row, int place) {
        const float *W = at(p_.weights + s.weight) + input, *d = at(delta) + row;
        float sum = 0;
        for (int o = 0; o < s.outputs; ++o) sum += W[o * s.inputs] * d[o * p_.pitch];
        at(spare)[place] = sum;
      });
      const int next = spare;
      spare = delta;
      delta = next;
    }
    return delta;
  }

  // It does not wait: only the gradient changes, and each entry by one thread.
  __device__ __forceinline__ void accumulate(const Stage& s, const float* delta) const {
    const int weights = s.weight < p_.size ? s.outputs * s.inputs : 0;
    for (int i = threadIdx.x; i < weights; i += kDescentThreads) {
      const int output = i / s.inputs;
      const float *d = delta + output * p_.pitch, *x = at(s.x) + (i - output * s.inputs) * p_.pitch;
      float sum = 0;
      for (int row = 0; row < rows_; ++row) sum += d[row] * x[row];
      at(p_.gradient + s.weight)[i] += sum;
    }
    const int biases = s.bias != kAbsent && s.bias < p_.size ? s.outputs : 0;
    for (int output = threadIdx.x; output < biases; output += kDescentThreads) {
      float sum = 0;
      for (int row = 0; row < rows_; ++row) sum += delta[output * p_.pitch + row];
      at(p_.gradient + s.bias)[output] += sum;
    }
  }

  // This thread's part of the terms at step t. Leaves their slopes in deltas[0].
  __device__ __forceinline__ float sum_terms(const Samples& y, int64_t t, int outputs) const {
    const float* out = at(outputs);
    float *delta = at(p_.deltas[0]), sum = 0;
    if (loss_.kind != LossKind::kCrossEntropy) {
      const float* targets = static_cast<float*>(y.data) + t * y.step_stride;
      for_each_value(p_.outputs, [&](int feature, int row, int place) {
        const float r =
            out[place] - targets[scratch().target_offsets[row] + feature * y.feature_stride];
        float slope = 2 * r, term = r * r;
        if (loss_.kind == LossKind::kAbsolute) slope = (r > 0) - (r < 0), term = fabsf(r);
        if (loss_.kind == LossKind::kHuber) {
          slope = fminf(fmaxf(r, -loss_.delta), loss_.delta), term = slope * (r - slope / 2);
        }
        delta[place] = factor_ * slope;
        sum += term;
      });
      return sum;
    }
    together(rows_, [&](int row) {
      const int64_t label =
          static_cast<int64_t*>(y.data)[scratch().target_offsets[row] + t * y.step_stride];
      const bool counts = label != loss_.ignored;
      float top = out[row], total = 0, chosen = NAN;
      for (int k = 1; k < p_.outputs; ++k) top = fmaxf(top, out[k * p_.pitch + row]);
      for (int k = 0; k < p_.outputs; ++k) total += expf(out[k * p_.pitch + row] - top);
      for (int k = 0; k < p_.outputs; ++k) {
        const float logit = out[k * p_.pitch + row] - top;
        if (k == label) chosen = logit;
        delta[k * p_.pitch + row] = counts ? factor_ * (expf(logit) / total - (k == label)) : 0;
      }
      if (counts) sum += logf(total) - chosen;
    });
    return sum;
  }

  __device__ float& state(int64_t t, int feature, int row) const {
    return states_[(t * p_.states + feature) * p_.rows + row];
  }

  __device__ __forceinline__ void load_states(int64_t t) const {
    for_each_value(p_.states, [&](int feature, int row, int place) {
      at(p_.stages[0].x)[place] = state(t, feature, row);
    });
  }

  __device__ __forceinline__ void evaluate_dynamics(const Samples& inputs, int64_t t) const {
    gather(inputs, t, 0, p_.controls, p_.stages[0].x + p_.states * p_.pitch);
    forward();
  }

  __device__ __forceinline__ void integrate(const Samples& inputs) const {
    float* x = at(p_.stages[0].x);
    if (p_.initial_state) gather(inputs, 0, p_.controls, p_.states, p_.stages[0].x);
    for_each_value(p_.states, [&](int feature, int row, int place) {
      state(0, feature, row) = x[place] = p_.initial_state ? x[place] : 0;
      at(p_.adjoint)[place] = 0;
    });
    for (int64_t t = 0; t < inputs.steps; ++t) {
      evaluate_dynamics(inputs, t);
      for_each_value(p_.states, [&](int feature, int row, int place) {
        state(t + 1, feature, row) = x[place] += p_.dt * at(p_.stages[p_.count - 1].y)[place];
      });
    }
  }

  // Takes the adjoint, the loss's gradient with respect to the state, from t + 1 to t.
  __device__ __forceinline__ void step_back(const Samples& inputs, int64_t t) const {
    float *adjoint = at(p_.adjoint), *delta = at(p_.deltas[0]);
    for_each_value(p_.states, [&](int feature, int, int place) {
      if (feature < p_.outputs) adjoint[place] += delta[place];
      delta[place] = p_.dt * adjoint[place];
    });
    load_states(t);
    evaluate_dynamics(inputs, t);
    const float* through_f = at(backward());
    for_each_value(p_.states, [&](int, int, int place) { adjoint[place] += through_f[place]; });
  }

  const Program& p_;
  const Loss& loss_;
  float* const states_;
  int rows_ = 0;  // of the chunk at work
  float factor_ = 0;
};

}  // namespace subgd::cuda
