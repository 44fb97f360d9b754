// One task's loss and gradient, by its row of a block. Every function here is called by all its
// threads, finds shared memory settled, and leaves it so.
#pragma once

#include <cmath>

#include "cuda/tiles.cuh"

namespace subgd::cuda {

// Calls body(i) for i < count, a thread to each, and waits for all.
template <class Body>
__device__ __forceinline__ void together(int count, Body body) {
#pragma unroll 1
  for (int i = threadIdx.x; i < count; i += kDescentThreads) body(i);
  sync_task();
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

// Each kind has a branch of its own, so that its four values are worked on side by side.
__device__ __forceinline__ void activate(Activation kind, Four& y, Four& slope) {
  const auto apply = [&](Activation known) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const ValueAndSlope result = activate(known, y.values[i]);
      y.values[i] = result.value, slope.values[i] = result.slope;
    }
  };
  if (kind == Activation::kRelu) return apply(Activation::kRelu);
  if (kind == Activation::kTanh) return apply(Activation::kTanh);
  if (kind == Activation::kGelu) return apply(Activation::kGelu);
  apply(kind);
}

// `count` samples of a task: those that `picks` lists, or the first ones if it is null.
struct Batch {
  const Task* task;
  const uint32_t* picks;
  int count;

  __device__ int64_t sample(int i) const { return picks ? picks[i] : i; }
};

class Passes {
 public:
  // `states` is this task's own [steps + 1][states][rows] in global memory.
  __device__ Passes(const Program& program, const Loss& loss, float* states)
      : p_(program), loss_(loss), states_(states) {}

  __device__ static Scratch& scratch() { return *reinterpret_cast<Scratch*>(at(0)); }

  // Every thread gets the same sum.
  __device__ static float sum_threads(float x) {
    x = sum_lanes(x);
    if (threadIdx.x % kWarp == 0) scratch().warp_sums[threadIdx.x / kWarp] = x;
    sync_task();
    float sum = 0;
    for (int warp = 0; warp < kDescentThreads / kWarp; ++warp) sum += scratch().warp_sums[warp];
    sync_task();
    return sum;
  }

  __device__ __forceinline__ float loss(const Batch& batch, bool with_gradient) {
    const Task& task = *batch.task;
    const int per_sample = p_.states ? 1 : int(task.inputs.steps), rows = batch.count * per_sample;
    const int steps = p_.states ? int(task.inputs.steps) : 1;
    factor_ = loss_.scale / fmaxf(count_terms(batch), 1);
    if (with_gradient)
      together((p_.size + 3) / 4, [&](int i) { four_at(p_.gradient + 4 * i) = {}; });

    float sum = 0;
    for (int first = 0; first < rows; first += p_.rows) {
      rows_ = min(rows - first, p_.rows);
      // The last row stands in for the padding, which is then finite wherever the batch is.
      together(tiles().padded_rows(), [&](int row) {
        const int real = first + min(row, rows_ - 1);
        const int index = per_sample == 1 ? real : real / per_sample;
        const int64_t sample = batch.sample(index), step = real - index * per_sample;
        const Samples &x = task.inputs, &y = task.targets;
        scratch().input_offsets[row] = sample * x.sample_stride + step * x.step_stride;
        scratch().target_offsets[row] = sample * y.sample_stride + step * y.step_stride;
      });
      if (p_.states) integrate(task.inputs);
      // An Euler network keeps only its states, and evaluates each step again on the way back.
      for (int t = steps - 1; t >= 0; --t) {
        if (p_.states) load_states(t + 1);
        if (!p_.states) gather(task.inputs, 0, 0, p_.stages[0].inputs, p_.stages[0].x), forward();
        sum += sum_terms(task.targets, t, p_.states ? p_.stages[0].x : p_.stages[p_.count - 1].y);
        if (with_gradient) p_.states ? step_back(task.inputs, t) : void(backward());
      }
    }
    return factor_ * sum_threads(sum);
  }

 private:
  __device__ Tiles tiles() const { return {rows_, p_.pitch}; }

  template <class Body>
  __device__ __forceinline__ void for_each_value(int features, Body body) const {
    tiles().for_each_value(features, body);
    sync_task();
  }

  __device__ __forceinline__ float count_terms(const Batch& batch) const {
    const Samples& y = batch.task->targets;
    if (loss_.kind != LossKind::kCrossEntropy) return float(batch.count * y.steps * y.features);
    float count = 0;
    for (int i = threadIdx.x; i < batch.count; i += kDescentThreads) {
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
      const bool linear = s.weight != kAbsent;
      const Matrix W = {p_.weights + s.weight, s.outputs, s.inputs, s.inputs, 1};
      if (linear && (s.weight | s.inputs) % 4 == 0) {
        tiles().multiply<true>(W, s.x, s.y);
      } else if (linear) {
        tiles().multiply<false>(W, s.x, s.y);
      }
      tiles().for_each_four(s.outputs, [&](int output, int place) {
        Four y = four_at((linear ? s.y : s.x) + place), slope;
        if (s.bias != kAbsent) add_product(y, at(p_.weights + s.bias)[output], {1, 1, 1, 1});
        if (s.slope != kAbsent) activate(s.activation, y, slope), four_at(s.slope + place) = slope;
        four_at(s.y + place) = y;
      });
      sync_task();
    }
  }

  // Takes `delta` back through the stage's activation. It does not wait.
  __device__ __forceinline__ void apply_slope(const Stage& s, int delta) const {
    if (s.slope == kAbsent) return;
    tiles().for_each_four(s.outputs, [&](int, int place) {
      Four d = four_at(delta + place);
      const Four slope = four_at(s.slope + place);
#pragma unroll
      for (int i = 0; i < 4; ++i) d.values[i] *= slope.values[i];
      four_at(delta + place) = d;
    });
  }

  // From the outputs' delta in deltas[0]. Returns where the inputs' is, if there are states.
  __device__ __forceinline__ int backward() const {
    int delta = p_.deltas[0];
    if (const Stage& last = p_.stages[p_.count - 1]; last.slope != kAbsent) {
      apply_slope(last, delta);
      sync_task();
    }
    for (int index = p_.count - 1; index >= 0; --index) {
      const Stage& s = p_.stages[index];
      if (s.weight != kAbsent) {
        if (s.weight < p_.size) {
          tiles().add_outer(p_.gradient + s.weight, s.outputs, s.inputs, delta, s.x);
        }
        if (s.bias != kAbsent && s.bias < p_.size) {
          tiles().add_row_sums(p_.gradient + s.bias, s.outputs, delta);
        }
        const int inputs = index ? s.inputs : p_.states, spare = p_.deltas[delta == p_.deltas[0]];
        tiles().multiply<false>({p_.weights + s.weight, inputs, s.outputs, 1, s.inputs}, delta,
                                spare);
        delta = spare;
      }
      if (index) apply_slope(p_.stages[index - 1], delta);
      sync_task();
    }
    return delta;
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
        delta[place] = row < rows_ ? factor_ * slope : 0;
        if (row < rows_) sum += term;
      });
      return sum;
    }
    together(tiles().padded_rows(), [&](int row) {
      const int64_t label =
          static_cast<int64_t*>(y.data)[scratch().target_offsets[row] + t * y.step_stride];
      const bool counts = label != loss_.ignored && row < rows_;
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
    for (int t = 0; t < inputs.steps; ++t) {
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
