// Chosen outputs of each task's network, whose weights are base + directions z. In eval mode.
#pragma once

#include "cpu/evaluator.h"

namespace subgd {

struct IndexedOutputs {
  const float* base;        // [size]
  const float* directions;  // [size][rank]
  int64_t rank;
  const float* z;  // [tasks][rank]
  std::vector<Samples> inputs;
  std::vector<int64_t> output_indices;  // [tasks][count], into flattened outputs, all in range
  int64_t count;
};

// A few tasks at a time share each load of the directions, one in each lane. Their weights are
// still in the thread's cache when they are used.
class WeightsOnDemand {
 public:
  WeightsOnDemand(const Kernels& kernels, const Team& team, const Network& network,
                  const IndexedOutputs& request);

  int64_t items() const { return (tasks_ + group_ - 1) / group_; }
  // Calls body(task, theta) for the tasks of the items that this thread draws.
  void for_each_task(Team& team, const std::function<void(int64_t, const float*)>& body) const;

 private:
  const Kernels& kernels_;
  const IndexedOutputs& request_;
  const int64_t size_, tasks_, group_;
};

// `outputs` is [tasks][count].
void fleet_indexed_outputs(const Kernels& kernels, Team& team, const Network& network,
                           const IndexedOutputs& request, float* outputs);

}  // namespace subgd
