#include "cpu/passes.h"

namespace subgd {
namespace {

int parts_for(const Context& context, const Basis& basis) {
  return count_parts(basis.size * basis.rank, context.threads);
}

// A thread owns the same tiles in both passes and walks them backwards in the second, so that
// each pass starts on what the one before left in its cache.
Range rows_of(const Basis& basis, int part, int parts) {
  const Range tiles = share((basis.size + kTile - 1) / kTile, part, parts);
  return {tiles.begin * kTile, tiles.end * kTile};
}

}  // namespace

std::vector<double> project(const Context& context, const Basis& basis, const Segments& x) {
  const int parts = parts_for(context, basis);
  std::vector<Projector> projectors;
  projectors.reserve(parts);
  for (int part = 0; part < parts; ++part) projectors.emplace_back(context.kernels, basis);
  for_each_part(parts, [&](int part) {
    const Range rows = rows_of(basis, part, parts);
    for (const Segment& segment : x) projectors[part].add(segment, rows);
  });
  std::vector<double> sums(basis.rank);
  for (Projector& projector : projectors) projector.drain(sums.data());
  return sums;
}

void back_project(const Context& context, const Basis& basis, std::vector<float> steps,
                  const Segments& x) {
  for (float& step : steps) step *= basis.unit;
  const int parts = parts_for(context, basis);
  for_each_part(parts, [&](int part) {
    const Range rows = rows_of(basis, part, parts);
    for (auto segment = x.rbegin(); segment != x.rend(); ++segment) {
      const float* step = steps.data() + segment->group * basis.rank;
      back_project_segment(context.kernels, basis, step, *segment, rows);
    }
  });
}

}  // namespace subgd
