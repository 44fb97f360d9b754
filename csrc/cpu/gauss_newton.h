// The whole loop of subgd_fast/posterior/gauss_newton.py, which is its reference, for squared
// errors and tasks that do not learn their noise from each other.
#pragma once

#include "cpu/indexed_outputs.h"
#include "cpu/noise.h"

namespace subgd {

// Each array has one entry or row for each task. `request.z` is not read.
struct GaussNewton {
  IndexedOutputs request;
  const double *targets, *precisions;  // [count]. A precision of 0 marks an output as unobserved
  NoiseModel noise;
  double typical_level;
  int64_t max_steps;
  double tolerance;

  double *z, *outputs;  // [rank] and [count]: the start, and then the result
  double *levels, *doubts, *lengths, *spreads;
  int64_t *steps, *diverged, *moving;
};

void fleet_gauss_newton(const Kernels& kernels, Team& team, const Network& network,
                        const GaussNewton& job);

}  // namespace subgd
