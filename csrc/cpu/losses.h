// The losses that the native loop knows, on one step of one chunk.
#pragma once

#include "common/network.h"

namespace subgd {

// Whether the targets are int64.
inline bool takes_labels(const Loss& loss) {
  return loss.kind == LossKind::kCrossEntropy && !loss.weighted;
}

// Outputs and deltas are [features][width]. Row i's targets start at targets + offsets[i].
struct LossOperands {
  const float* outputs;
  int64_t features, rows, width;
  const void* targets;
  const int64_t* offsets;
  int64_t feature_stride;
};

// Returns the sum of the terms. Unless `delta` is null, fills its rows with `factor` times their
// slopes. A label that is neither a class nor ignored gives NaN.
double sum_loss(const Loss& loss, const LossOperands& operands, float factor, float* delta);

}  // namespace subgd
