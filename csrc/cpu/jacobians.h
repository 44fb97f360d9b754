// The derivatives of chosen outputs with respect to z.
//
// Each lane backpropagates one output, and the lanes' gradients are kept apart instead of summed.
// A sequence with several chosen outputs takes several lanes, or several passes in one lane.
#pragma once

#include "cpu/indexed_outputs.h"

namespace subgd {

// `rows` is [tasks][count][rank].
void fleet_jacobians(const Kernels& kernels, Team& team, const Network& network,
                     const IndexedOutputs& request, float* rows);

}  // namespace subgd
