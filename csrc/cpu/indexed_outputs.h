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

// The directions in the two layouts that the kernels take.
class Directions {
 public:
  Directions(const Kernels& kernels, const Network& network, const Subspace& subspace);

  const float* const base;
  const int64_t rank, width;  // the rank in whole vectors
  const float* padded;        // [size][width]
  Basis tiles;

 private:
  Buffer for_padded_, for_tiles_;
};

// One thread's. A few tasks at a time share each load of the directions, and their weights are
// still in the cache when they are used.
class GroupWeights {
 public:
  GroupWeights(const Kernels& kernels, const Directions& directions);

  static int64_t tasks_in_a_group(const Team& team, const Network& network, int64_t tasks);

  template <class Number>
  void set(int64_t member, const Number* z) {
    std::copy_n(z, directions_.rank, &z_[member * directions_.rank]);
  }
  // Of the first members.
  void compute(int64_t count);
  const float* theta(int64_t member) const { return theta_ + member * stride_; }

 private:
  static constexpr int64_t kMost = 2 * kMaxGroup;

  const Kernels& kernels_;
  const Directions& directions_;
  const int64_t stride_;
  std::vector<float> z_;
  Buffer buffer_;
  float* theta_ = nullptr;
};

// Calls make_body()(task, theta), with one body on each thread. `z` is [tasks][rank].
template <class MakeBody>
void for_each_task_at(const Kernels& kernels, Team& team, const Network& network,
                      const Directions& directions, const float* z, int64_t tasks,
                      const MakeBody& make_body) {
  const int64_t group = GroupWeights::tasks_in_a_group(team, network, tasks);
  team.run((tasks + group - 1) / group, [&] {
    GroupWeights weights(kernels, directions);
    auto body = make_body();
    for (int64_t item; (item = team.next()) >= 0;) {
      const int64_t first = item * group, count = std::min(group, tasks - first);
      for (int64_t i = 0; i < count; ++i) weights.set(i, z + (first + i) * directions.rank);
      weights.compute(count);
      for (int64_t i = 0; i < count; ++i) body(first + i, weights.theta(i));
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
