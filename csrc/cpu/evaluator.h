// Forward and backward passes of one task at a time. How a batch is cut into chunks, and so every
// rounding, depends on that batch alone.
#pragma once

#include <optional>

#include "cpu/graph.h"
#include "cpu/team.h"

namespace subgd {

// `count` samples of a task: those that `indices` lists, or the first ones if it is null.
struct Batch {
  const Task& task;
  const uint32_t* indices;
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

  static constexpr int64_t kMostRows = 64;
  // A row is a sequence, or, where steps do not interact, one step of one.
  int64_t chunk_rows() const {
    return pass_.network.recurrent || has_groups_ ? 2 * pass_.kernels.lanes : kMostRows;
  }
  // Takes one chunk of any rows through their first `steps`, in eval mode. Returns its width.
  int64_t keep_forward(const float* theta, const Samples& inputs, const int64_t* rows,
                       int64_t count, int64_t steps);
  // A backward pass through the first `steps` of that chunk, of which there may be many. In place
  // of a gradient, `visit` gets each use of trained weights, for one block of steps after another.
  void backward_again(int64_t steps, const std::function<void(int64_t, float*)>& fill_delta,
                      const std::function<void(const WeightUse&, Range)>& visit);
  // Tangents through that chunk, along `directions` [size][width]. `wanted(lane)` says through how
  // many steps. Calls visit(lane, step, the outputs' tangents).
  void carry(const float* directions, int64_t width, const std::function<int64_t(int64_t)>& wanted,
             const std::function<void(int64_t, int64_t, const float*)>& visit);

 private:
  // Calls at_output(outputs, targets' offset, delta or null) for each chunk and step of output.
  template <class AtOutput>
  void run(const float* theta, const Batch& batch, DropoutKey key, float* gradient,
           AtOutput at_output);
  // fill(block) writes the outputs' deltas. `then` is as in Graph::backward.
  template <class Fill, class Then>
  void backward_blocks(int64_t steps, Slices d_y, const Fill& fill, const Then& then);
  void locate_rows(const Batch& batch);
  void gather(const Samples& inputs, Range range, Slices x) const;
  Range output_steps(Range block) const;
  void forward_block(const Samples& inputs, Range block, Slices x);

  Team& team_;
  Pass pass_;
  Graph graph_;
  const bool has_groups_;  // a row then has so many values that fewer rows fill the cache
  Buffer inputs_, delta_;
  std::vector<WeightUse> uses_;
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
