// The fused optimizer steps: project, apply a rule to r numbers, back-project into the parameters.
// subgd_fast/reference/ops.py gives the equations.
#pragma once

#include "cpu/passes.h"

namespace subgd {

// One parameter group's settings and state. Arrays have length rank.
struct SubGDGroup {
  double lr, momentum, weight_decay;
  bool nesterov;
  float* coefficients;
  float* velocity;  // used only with momentum
};

struct SubAdamGroup {
  AdamSettings adam;
  double weight_decay;
  float* coefficients;
  float* mean;
  float* square;
  float* count;  // one number: steps taken
};

// Both return false, having changed nothing, when the projected gradient is not finite.
bool subgd_step(const Context& context, const Basis& basis, const float* weights,
                const Segments& grads, const Segments& params,
                const std::vector<SubGDGroup>& groups);
bool subadam_step(const Context& context, const Basis& basis, const float* weights,
                  const Segments& grads, const Segments& params,
                  const std::vector<SubAdamGroup>& groups);

AdamFactors adam_factors(const AdamSettings& settings, double count);

}  // namespace subgd
