// The derivatives of chosen outputs along directions of the weights.
//
// Each lane backpropagates one output, and the lanes' gradients are kept apart instead of summed.
// A sequence with several chosen outputs takes several lanes, or several passes in one lane.
#pragma once

#include "cpu/evaluator.h"

namespace subgd {

struct Jacobians {
  const float* theta;       // [tasks][size]
  const float* directions;  // [size][rank]
  int64_t rank;
  const int64_t* picks;  // [tasks][count]: places among a task's flattened outputs, all in range
  int64_t count;
  float* rows;  // [tasks][count][rank]
};

// In eval mode.
void fleet_jacobians(const Kernels& kernels, Team& team, const Network& network,
                     const std::vector<Samples>& inputs, const Jacobians& jacobians);

}  // namespace subgd
