// The whole loop of subgd_fast/posterior/gauss_newton.py, which is its reference.
#pragma once

#include "cpu/likelihoods.h"
#include "cpu/noise.h"

namespace subgd {

// Each array has one entry or row for each task.
struct GaussNewton {
  Subspace subspace;
  LikelihoodKind likelihood;
  std::vector<Observations> tasks;
  NoiseArrays noise;
  double typical_level;  // NaN for the median
  int64_t max_steps;
  double tolerance;

  double* z;  // [rank]: the start, and then the result
  double *spreads, *narrowing;
  int64_t *steps, *diverged, *moving;
};

// The team advances by one for each step.
void fleet_gauss_newton(const Kernels& kernels, Team& team, const Network& network,
                        const GaussNewton& job);

}  // namespace subgd
