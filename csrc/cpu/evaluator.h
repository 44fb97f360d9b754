// Forward and backward passes of one task at a time. How a batch is cut into chunks, and so every
// rounding, depends on that batch alone.
#pragma once

#include <optional>

#include "cpu/layers.h"
#include "cpu/team.h"

namespace subgd {

// `count` samples of a task: those that `picks` lists, or the first ones if it is null.
struct Batch {
  const Task& task;
  const uint32_t* picks;
  int64_t count;
};

using DropoutKey = std::optional<uint64_t>;  // none in eval mode

// Floats in a gradient that an Evaluator may write: a vector can reach past the last weight.
int64_t gradient_capacity(const Network& network);

// One thread's.
class Evaluator {
 public:
  Evaluator(const Kernels& kernels, const Network& network, Team& team);

  // Writes the outputs into the task's targets.
  void forward(const float* theta, const Batch& batch, DropoutKey key);
  // Reads the outputs' delta from the task's targets.
  void backward(const float* theta, const Batch& batch, DropoutKey key, float* gradient);
  // `gradient` may be null.
  float loss(const Loss& loss, const float* theta, const Batch& batch, DropoutKey key,
             float* gradient);

 private:
  // Calls at_output(outputs, targets' offset, delta or null) for each chunk and step of output.
  template <class AtOutput>
  void run(const float* theta, const Batch& batch, DropoutKey key, float* gradient,
           AtOutput at_output);
  void locate_rows(const Batch& batch);
  void gather(const Samples& inputs, Range range, Slices x) const;
  Range steps_of(size_t layer, Range block) const;

  static constexpr int64_t kMostRows = 64;

  Team& team_;
  Pass pass_;
  const Layers layers_;
  size_t first_trained_ = 0;  // no delta is needed before this layer
  size_t first_on_last_step_ = SIZE_MAX;
  Buffer inputs_, delta_;
  int64_t input_offsets_[kMostRows], target_offsets_[kMostRows];
};

// The ops for any loss. `theta` and `gradients` are [tasks][size]; `keys` is null in eval mode.
void fleet_forward(const Kernels& kernels, Team& team, const Network& network,
                   const std::vector<Task>& tasks, const float* theta, const int64_t* keys);
void fleet_backward(const Kernels& kernels, Team& team, const Network& network,
                    const std::vector<Task>& tasks, const float* theta, const int64_t* keys,
                    float* gradients);
// With a native loss. `gradients` may be null.
void fleet_loss(const Kernels& kernels, Team& team, const Network& network, const Loss& loss,
                const std::vector<Task>& tasks, const float* theta, const int64_t* keys,
                float* losses, float* gradients);

}  // namespace subgd
