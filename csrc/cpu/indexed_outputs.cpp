#include "cpu/indexed_outputs.h"

namespace subgd {

WeightsOnDemand::WeightsOnDemand(const Kernels& kernels, const Team& team, const Network& network,
                                 const IndexedOutputs& request)
    : kernels_(kernels),
      request_(request),
      size_(network.size),
      tasks_(request.inputs.size()),
      group_(std::clamp<int64_t>(tasks_ / team.threads() / (network.recurrent ? 16 : 1), 1,
                                 kernels.lanes)) {}

void WeightsOnDemand::for_each_task(Team& team,
                                    const std::function<void(int64_t, const float*)>& body) const {
  constexpr int64_t kRows = 128;  // of the weights, which are turned around in the first cache
  const int64_t lanes = kernels_.lanes, rank = request_.rank;
  Buffer buffer;
  float *z = buffer.zeros((rank + 2 * kRows) * lanes + group_ * size_), *by_lane = z + rank * lanes;
  float *by_task = by_lane + kRows * lanes, *theta = by_task + kRows * lanes;
  for (int64_t item; (item = team.next()) >= 0;) {
    const int64_t first = item * group_, count = std::min(group_, tasks_ - first);
    for (int64_t lane = 0; lane < count; ++lane) {
      for (int64_t k = 0; k < rank; ++k)
        z[k * lanes + lane] = request_.z[(first + lane) * rank + k];
    }
    for (int64_t row = 0; row < size_; row += kRows) {
      const int64_t rows = std::min(kRows, size_ - row);
      kernels_.matmul({request_.directions + row * rank, rank, 1, z, lanes, by_lane, lanes, rows,
                       rank, lanes, nullptr, false});
      kernels_.turn(by_lane, kRows, lanes, by_task);
      for (int64_t lane = 0; lane < count; ++lane) {
        const float* change = by_task + lane * kRows;
        std::transform(change, change + rows, request_.base + row, theta + lane * size_ + row,
                       std::plus<float>());
      }
    }
    for (int64_t lane = 0; lane < count; ++lane) body(first + lane, theta + lane * size_);
  }
}

void fleet_indexed_outputs(const Kernels& kernels, Team& team, const Network& network,
                           const IndexedOutputs& request, float* outputs) {
  const WeightsOnDemand weights(kernels, team, network, request);
  team.run(weights.items(), [&] {
    Evaluator evaluator(kernels, network, team);
    Buffer buffer;
    weights.for_each_task(team, [&](int64_t t, const float* theta) {
      const Samples& x = request.inputs[t];
      const int64_t steps = network.last_step_only ? 1 : x.steps, width = network.outputs;
      float* all = buffer.reserve(x.count * steps * width);
      const Task task = {x, {all, x.count, steps, width, steps * width, width, 1}};
      evaluator.forward(theta, {task, nullptr, x.count}, std::nullopt);
      for (int64_t i = t * request.count; i < (t + 1) * request.count; ++i) {
        outputs[i] = all[request.output_indices[i]];
      }
    });
  });
}

}  // namespace subgd
