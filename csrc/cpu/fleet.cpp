#include "cpu/fleet.h"

namespace subgd {
namespace {

// Dealt out in turn, because stopped tasks tend to be neighbours.
template <class Body>
void for_each_task(const Fleet& fleet, int part, int parts, const Body& body) {
  for (int64_t task = part; task < fleet.tasks; task += parts) {
    if (fleet.rates[task] != 0) body(task);
  }
}

}  // namespace

SubspaceStep::SubspaceStep(const Kernels& kernels, const Basis& basis, const float* weights,
                           int64_t most)
    : kernels_(kernels),
      basis_(basis),
      weights_(weights),
      sums_((most + kMaxGroup) * basis.rank),
      steps_(sums_.size()) {}

// The last tile may reach past the end of a task's row, so it passes through a copy.
void SubspaceStep::project(const Mover* group, int64_t tasks, Range tiles, double* sums,
                           const Upcoming& upcoming) const {
  const int64_t whole = std::min(tiles.end, basis_.size / kTile);
  const float* x[kMaxGroup];
  for (int t = 0; t < kMaxGroup; ++t) x[t] = group[t < tasks ? t : 0].grad + tiles.begin * kTile;
  kernels_.project_group(basis_, tiles.begin, whole - tiles.begin, tasks, x, sums, upcoming);
  if (whole == tiles.end) return;
  alignas(64) float ends[kMaxGroup][kTile] = {};
  for (int t = 0; t < kMaxGroup; ++t) {
    if (t < tasks) std::copy_n(group[t].grad + whole * kTile, basis_.size % kTile, ends[t]);
    x[t] = ends[t];
  }
  kernels_.project_group(basis_, whole, 1, tasks, x, sums, {});
}

void SubspaceStep::back_project(const Mover* group, int64_t tasks, Range tiles, const float* steps,
                                const Upcoming& upcoming) const {
  const int64_t whole = std::min(tiles.end, basis_.size / kTile);
  float* x[kMaxGroup] = {};
  if (whole < tiles.end) {
    alignas(64) float ends[kMaxGroup][kTile] = {};
    for (int t = 0; t < tasks; ++t) x[t] = ends[t];
    kernels_.back_project_group(basis_, whole, 1, steps, tasks, x, {});
    for (int t = 0; t < tasks; ++t) {
      float* end = group[t].theta + whole * kTile;
      for (int64_t i = 0; i < basis_.size % kTile; ++i) end[i] += ends[t][i];
    }
  }
  for (int t = 0; t < tasks; ++t) x[t] = group[t].theta + tiles.begin * kTile;
  kernels_.back_project_group(basis_, tiles.begin, whole - tiles.begin, steps, tasks, x, upcoming);
}

void SubspaceStep::operator()(const Mover* movers, int64_t count) {
  // All tasks pass over one slab of the basis while it is in the second-level cache, and a group's
  // part of the gradients stays in the first.
  constexpr int64_t kSlabBytes = 128 << 10, kTilesInCache = 96;
  const int64_t group = kernels_.group, rank = basis_.rank,
                tiles = (basis_.size + kTile - 1) / kTile;
  const int64_t slab =
      std::min(kTilesInCache / group, 1 + kSlabBytes / (kTile * rank * element_size(basis_.dtype)));
  const auto for_each_group = [&](int64_t begin, auto pass) {
    for (int64_t t = 0; t < count; t += group) {
      pass(t, std::min(group, count - t), Range{begin, std::min(begin + slab, tiles)});
    }
  };

  // The streams are too short for the processor to see them: the next group's rows, and this
  // group's share of the next slab. One group alone finds all that in the cache.
  const auto after = [&](int64_t t, int64_t begin, int64_t next_slab, auto rows) {
    Upcoming upcoming;
    if (count <= group) return upcoming;
    const auto tiles_from = [&](int64_t first) {
      return first < 0 ? 0 : std::clamp<int64_t>(tiles - first, 0, slab);
    };
    const int64_t next = t + group < count ? t + group : 0, first = next ? begin : next_slab;
    for (int64_t i = next; tiles_from(first) && i < std::min(next + group, count); ++i) {
      upcoming.parts[upcoming.count++] = {movers[i].*rows + first * kTile, tiles_from(first) * 4};
    }
    if (const int64_t lines = rank * element_size(basis_.dtype); tiles_from(next_slab)) {
      const Range own =
          share(tiles_from(next_slab) * lines, t / group, (count + group - 1) / group);
      upcoming.parts[upcoming.count++] = {
          static_cast<const char*>(basis_.values) + 64 * (next_slab * lines + own.begin),
          own.end - own.begin};
    }
    return upcoming;
  };

  std::fill(sums_.begin(), sums_.end(), 0.0);
  for (int64_t begin = 0; begin < tiles; begin += slab) {
    for_each_group(begin, [&](int64_t t, int64_t tasks, Range range) {
      project(movers + t, tasks, range, &sums_[t * rank],
              after(t, begin, begin + slab, &Mover::grad));
    });
  }
  for (int64_t t = 0; t < count; ++t) {
    for (int64_t k = 0, i = t * rank; k < rank; ++k, ++i) {
      const float step = float(-sums_[i] * basis_.unit * movers[t].rate * weights_[k]);
      movers[t].coefficients[k] += step;
      steps_[i] = step * basis_.unit;
    }
  }
  for (int64_t begin = (tiles - 1) / slab * slab; tiles && begin >= 0; begin -= slab) {
    for_each_group(begin, [&](int64_t t, int64_t tasks, Range range) {
      back_project(movers + t, tasks, range, &steps_[t * rank],
                   after(t, begin, begin - slab, &Mover::theta));
    });
  }
}

void fleet_subgd_step(const Context& context, const Basis& basis, const float* weights,
                      const Fleet& fleet, float* coefficients) {
  std::vector<Mover> movers;
  for_each_task(fleet, 0, 1, [&](int64_t task) {
    movers.push_back({fleet.rates[task], fleet.grads + task * fleet.size,
                      fleet.theta + task * fleet.size, coefficients + task * basis.rank});
  });
  const int64_t count = movers.size();
  const int parts = count_parts(count * basis.size * basis.rank, context.threads);
  std::vector<SubspaceStep> steps(parts, {context.kernels, basis, weights, count / parts + 1});
  for_each_part(parts, [&](int part) {
    const Range own = share(count, part, parts);
    steps[part](movers.data() + own.begin, own.end - own.begin);
  });
}

void fleet_adam_step(const Context& context, const AdamSettings& settings, int64_t count,
                     const Fleet& fleet, float* mean, float* square) {
  const AdamFactors shared = adam_factors(settings, double(count));
  const int parts = count_parts(fleet.tasks * fleet.size, context.threads);
  for_each_part(parts, [&](int part) {
    for_each_task(fleet, part, parts, [&](int64_t task) {
      AdamFactors factors = shared;
      factors.step_size *= fleet.rates[task];
      const int64_t at = task * fleet.size;
      context.kernels.adam(factors, fleet.grads + at, fleet.size, mean + at, square + at,
                           fleet.theta + at);
    });
  });
}

}  // namespace subgd
