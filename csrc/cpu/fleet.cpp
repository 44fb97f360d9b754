#include "cpu/fleet.h"

namespace subgd {
namespace {

Segment row_of(const float* matrix, int64_t task, int64_t size) {
  return {{0, size}, const_cast<float*>(matrix) + task * size, Dtype::kFloat32, 0, {}, {}, {}, 0};
}

// Dealt out in turn, because stopped tasks tend to be neighbours.
template <class Body>
void for_each_task(const Fleet& fleet, int part, int parts, const Body& body) {
  for (int64_t task = part; task < fleet.tasks; task += parts) {
    if (fleet.rates[task] != 0) body(task);
  }
}

}  // namespace

void fleet_subgd_step(const Context& context, const Basis& basis, const float* weights,
                      const Fleet& fleet, float* coefficients) {
  const int64_t rank = basis.rank, size = basis.size;
  // All tasks pass over one slab of the basis while it is in the second-level cache.
  constexpr int64_t kSlabBytes = 128 << 10;
  const int64_t slab = kTile * (1 + kSlabBytes / (kTile * rank * element_size(basis.dtype)));
  const int parts = count_parts(fleet.tasks * size * rank, context.threads);
  std::vector<Projector> projectors(parts, Projector(context.kernels, basis));
  std::vector<double> p(fleet.tasks * rank);
  std::vector<float> steps(fleet.tasks * rank);

  for_each_part(parts, [&](int part) {
    for (int64_t begin = 0; begin < size; begin += slab) {
      for_each_task(fleet, part, parts, [&](int64_t task) {
        projectors[part].add(row_of(fleet.grads, task, size), {begin, begin + slab});
        projectors[part].drain(&p[task * rank]);
      });
    }
    for_each_task(fleet, part, parts, [&](int64_t task) {
      for (int64_t k = 0, i = task * rank; k < rank; ++k, ++i) {
        const float step = float(-p[i] * fleet.rates[task] * weights[k]);
        coefficients[i] += step;
        steps[i] = step * basis.unit;
      }
    });
    for (int64_t begin = 0; begin < size; begin += slab) {
      for_each_task(fleet, part, parts, [&](int64_t task) {
        back_project_segment(context.kernels, basis, &steps[task * rank],
                             row_of(fleet.theta, task, size), {begin, begin + slab});
      });
    }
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
