#include "cpu/step.h"

#include <cmath>

namespace subgd {
namespace {

// rule(group, p, step) turns the projection p into the group's step, which starts as zeros.
template <class Group, class Rule>
bool fused_step(const Context& context, const Basis& basis, const Segments& grads,
                const Segments& params, const std::vector<Group>& groups, Rule rule) {
  const std::vector<double> sums = project(context, basis, grads);
  const std::vector<float> p(sums.begin(), sums.end());
  if (!std::all_of(p.begin(), p.end(), [](float x) { return std::isfinite(x); })) return false;

  std::vector<float> steps(groups.size() * basis.rank);
  float* step = steps.data();
  for (const Group& group : groups) {
    rule(group, p.data(), step);
    for (int64_t k = 0; k < basis.rank; ++k) group.coefficients[k] += step[k];
    step += basis.rank;
  }
  back_project(context, basis, std::move(steps), params);
  return true;
}

}  // namespace

AdamFactors adam_factors(const AdamSettings& s, double count) {
  return {float(s.beta1),
          float(1 - s.beta1),
          float(s.beta2),
          float(1 - s.beta2),
          float(s.lr / (1 - std::pow(s.beta1, count))),
          float(1 / std::sqrt(1 - std::pow(s.beta2, count))),
          float(s.eps)};
}

bool subgd_step(const Context& context, const Basis& basis, const float* weights,
                const Segments& grads, const Segments& params,
                const std::vector<SubGDGroup>& groups) {
  const auto rule = [&](const SubGDGroup& group, const float* p, float* step) {
    for (int64_t k = 0; k < basis.rank; ++k) {
      double direction = p[k] + group.weight_decay * group.coefficients[k];
      if (group.momentum != 0) {
        const double velocity = group.momentum * group.velocity[k] + direction;
        group.velocity[k] = float(velocity);
        direction = group.nesterov ? direction + group.momentum * velocity : velocity;
      }
      step[k] = float(-group.lr * weights[k] * direction);
    }
  };
  return fused_step(context, basis, grads, params, groups, rule);
}

bool subadam_step(const Context& context, const Basis& basis, const float* weights,
                  const Segments& grads, const Segments& params,
                  const std::vector<SubAdamGroup>& groups) {
  const auto rule = [&](const SubAdamGroup& group, const float* p, float* step) {
    const AdamFactors factors = adam_factors(group.adam, *group.count += 1);
    context.kernels.adam(factors, p, basis.rank, group.mean, group.square, step);
    const double decay = group.adam.lr * group.weight_decay;
    for (int64_t k = 0; k < basis.rank; ++k) {
      step[k] = float(weights[k] * step[k] - decay * group.coefficients[k]);
    }
  };
  return fused_step(context, basis, grads, params, groups, rule);
}

}  // namespace subgd
