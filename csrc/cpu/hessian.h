// Hessian products of a plain regression network (Pearlmutter, 1994).
#pragma once

#include "cpu/evaluator.h"

namespace subgd {

// A chain of linear layers, ReLU and tanh, under a squared loss without weights.
bool has_hessian_products(const Network& network, const Loss& loss);

// Each task's Hessian times its row of `vectors`. All three are [tasks][size].
void fleet_hessian_products(const Kernels& kernels, Team& team, const Network& network,
                            const Loss& loss, const std::vector<Task>& tasks, const float* theta,
                            const float* vectors, float* products);

}  // namespace subgd
