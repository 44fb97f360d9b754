// The two passes of the decomposition over a block of differences D [tasks][columns], in float64.
#pragma once

#include "cpu/passes.h"

namespace subgd {

// sums [tasks][tasks] += D D^T, by working out one triangle. Each thread holds a copy of it.
void gram(const Context& context, const Differences& d, double* sums);

// out [columns][rank] = D^T mixing, with mixing [tasks][rank]; mean [columns] = the mean row of D.
void combine(const Context& context, const Differences& d, const double* mixing, int64_t rank,
             float* out, float* mean);

}  // namespace subgd
