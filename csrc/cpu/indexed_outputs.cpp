#include "cpu/indexed_outputs.h"

namespace subgd {
namespace {

constexpr int64_t kRows = 128;  // of the weights, which are turned around in the first cache

}  // namespace

GroupWeights::GroupWeights(const Kernels& kernels, const Network& network, const Subspace& subspace)
    : kernels_(kernels),
      subspace_(subspace),
      size_(network.size),
      z_(for_z_.zeros((subspace.rank + 2 * kRows) * kernels.lanes)) {}

int64_t GroupWeights::tasks_in_a_group(const Kernels& kernels, const Team& team,
                                       const Network& network, int64_t tasks) {
  return std::clamp<int64_t>(tasks / team.threads() / (network.recurrent ? 16 : 1), 1,
                             kernels.lanes);
}

const float* GroupWeights::compute(int64_t count) {
  const int64_t lanes = kernels_.lanes, rank = subspace_.rank;
  float *by_lane = z_ + rank * lanes, *by_task = by_lane + kRows * lanes,
        *theta = for_theta_.reserve(count * size_);
  for (int64_t row = 0; row < size_; row += kRows) {
    const int64_t rows = std::min(kRows, size_ - row);
    kernels_.matmul({subspace_.directions + row * rank, rank, 1, z_, lanes, by_lane, lanes, rows,
                     rank, lanes, nullptr, false});
    kernels_.turn(by_lane, kRows, lanes, by_task);
    for (int64_t lane = 0; lane < count; ++lane) {
      const float* change = by_task + lane * kRows;
      std::transform(change, change + rows, subspace_.base + row, theta + lane * size_ + row,
                     std::plus<float>());
    }
  }
  return theta;
}

void OutputPicker::run(const float* theta, const IndexedOutputs& task, float* outputs) {
  const Samples& x = task.inputs;
  const int64_t steps = network_.last_step_only ? 1 : x.steps, width = network_.outputs;
  float* all = all_.reserve(x.count * steps * width);
  const Task whole = {x, {all, x.count, steps, width, steps * width, width, 1}};
  evaluator_.forward(theta, {whole, nullptr, x.count}, std::nullopt);
  for (const int64_t index : task.indices) *outputs++ = all[index];
}

void fleet_indexed_outputs(const Kernels& kernels, Team& team, const Network& network,
                           const Subspace& subspace, const std::vector<IndexedOutputs>& tasks,
                           const float* z, float* outputs) {
  for_each_task_at(kernels, team, network, subspace, z, tasks.size(), [&] {
    return
        [&, picker = OutputPicker(kernels, network, team)](int64_t t, const float* theta) mutable {
          picker.run(theta, tasks[t], outputs + t * tasks[t].indices.size());
        };
  });
}

}  // namespace subgd
