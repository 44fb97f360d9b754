// Chosen outputs of each task's network, whose weights are base + directions z. In eval mode.
#pragma once

#include "cpu/evaluator.h"

namespace subgd {

struct Subspace {
  const float* base;        // [size]
  const float* directions;  // [size][rank]
  int64_t rank;
};

// Of one task. The indices go into its flattened outputs, and are all in range.
struct IndexedOutputs {
  Samples inputs;
  std::vector<int64_t> indices;
};

// One thread's. A few tasks at a time share each load of the directions, one in each lane, and
// their weights are still in the cache when they are used.
class GroupWeights {
 public:
  GroupWeights(const Kernels& kernels, const Network& network, const Subspace& subspace);

  static int64_t tasks_in_a_group(const Kernels& kernels, const Team& team, const Network& network,
                                  int64_t tasks);

  template <class Number>
  void set(int64_t lane, const Number* z) {
    for (int64_t k = 0; k < subspace_.rank; ++k) z_[k * kernels_.lanes + lane] = float(z[k]);
  }
  // Returns theta [count][size] of the first lanes.
  const float* compute(int64_t count);

 private:
  const Kernels& kernels_;
  const Subspace& subspace_;
  const int64_t size_;
  Buffer for_z_, for_theta_;
  float* const z_;
};

// Calls make_body()(task, theta), with one body on each thread. `z` is [tasks][rank].
template <class MakeBody>
void for_each_task_at(const Kernels& kernels, Team& team, const Network& network,
                      const Subspace& subspace, const float* z, int64_t tasks,
                      const MakeBody& make_body) {
  const int64_t group = GroupWeights::tasks_in_a_group(kernels, team, network, tasks);
  team.run((tasks + group - 1) / group, [&] {
    GroupWeights weights(kernels, network, subspace);
    auto body = make_body();
    for (int64_t item; (item = team.next()) >= 0;) {
      const int64_t first = item * group, count = std::min(group, tasks - first);
      for (int64_t lane = 0; lane < count; ++lane)
        weights.set(lane, z + (first + lane) * subspace.rank);
      const float* theta = weights.compute(count);
      for (int64_t lane = 0; lane < count; ++lane) body(first + lane, theta + lane * network.size);
    }
  });
}

// One thread's.
class OutputPicker {
 public:
  OutputPicker(const Kernels& kernels, const Network& network, Team& team)
      : network_(network), evaluator_(kernels, network, team) {}

  void run(const float* theta, const IndexedOutputs& task, float* outputs);

 private:
  const Network& network_;
  Evaluator evaluator_;
  Buffer all_;
};

// The tasks have equally many indices. `outputs` is [tasks][that many].
void fleet_indexed_outputs(const Kernels& kernels, Team& team, const Network& network,
                           const Subspace& subspace, const std::vector<IndexedOutputs>& tasks,
                           const float* z, float* outputs);

}  // namespace subgd
