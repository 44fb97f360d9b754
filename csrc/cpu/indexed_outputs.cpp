#include "cpu/indexed_outputs.h"

namespace subgd {

Directions::Directions(const Kernels& kernels, const Network& network, const Subspace& subspace)
    : base(subspace.base), rank(subspace.rank), width(round_up(rank, kernels.lanes)) {
  const int64_t size = network.size;
  padded = width > rank ? for_padded_.padded(subspace.directions, size, rank, width)
                        : subspace.directions;
  float* values = for_tiles_.reserve(round_up(size, kTile) * rank + kTile * width);
  Buffer last;
  // Each tile overwrites the padding of the one before.
  for (int64_t row = 0; row < size; row += kTile) {
    const float* rows = padded + row * width;
    if (size - row < kTile) rows = last.padded(rows, 1, (size - row) * width, kTile * width);
    kernels.turn(rows, kTile, width, values + row * rank);
  }
  tiles = {values, nullptr, Dtype::kFloat32, 1, size, rank};
}

GroupWeights::GroupWeights(const Kernels& kernels, const Directions& directions)
    : kernels_(kernels),
      directions_(directions),
      stride_(round_up(directions.tiles.size, kTile)),
      z_(kMost * directions.rank) {}

int64_t GroupWeights::tasks_in_a_group(const Team& team, const Network& network, int64_t tasks) {
  return std::clamp<int64_t>(tasks / team.threads() / (network.recurrent ? 16 : 1), 1, kMost);
}

void GroupWeights::compute(int64_t count) {
  constexpr int64_t kCachedRows = 64;  // of tiles, which stay in the first cache for all members
  const int64_t size = directions_.tiles.size, tiles = stride_ / kTile, rank = directions_.rank;
  theta_ = buffer_.reserve(count * stride_);
  for (float* theta = theta_; theta < theta_ + count * stride_; theta += stride_) {
    std::fill_n(std::copy_n(directions_.base, size, theta), stride_ - size, 0.f);
  }
  const int64_t slab = std::max<int64_t>(kCachedRows / rank, 1);
  for (int64_t tile = 0; tile < tiles; tile += slab) {
    for (int64_t first = 0; first < count; first += kernels_.group) {
      const int64_t members = std::min<int64_t>(kernels_.group, count - first);
      float* rows[kMaxGroup] = {};
      for (int64_t i = 0; i < members; ++i) rows[i] = theta_ + (first + i) * stride_ + tile * kTile;
      kernels_.back_project_group(directions_.tiles, tile, std::min(slab, tiles - tile),
                                  &z_[first * rank], members, rows, {});
    }
  }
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
  for_each_task_at(kernels, team, network, Directions(kernels, network, subspace), z, tasks.size(),
                   [&] {
                     return [&, picker = OutputPicker(kernels, network, team)](
                                int64_t t, const float* theta) mutable {
                       picker.run(theta, tasks[t], outputs + t * tasks[t].indices.size());
                     };
                   });
}

}  // namespace subgd
