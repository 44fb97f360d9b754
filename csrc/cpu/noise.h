// One task's noise, as subgd_fast/posterior/noise.py and correlation.py estimate it.
#pragma once

#include "cpu/systems.h"

namespace subgd {

struct NoiseModel {
  int64_t levels;           // on the grid; 0 if the noise is given
  const double* grid;       // [levels]: log sigma, evenly spaced
  const float* log_priors;  // [tasks][levels]
  const double* floors;     // [tasks]: the least level
  int64_t stride;           // between the residuals of one output
};

struct Noise {
  double level = 1, doubt = 1, length = 1;

  double variance() const { return level * level * length; }
};

// `system` has the whitened residuals as y, and -z as its center. `observed` of them count.
Noise estimate_noise(const Kernels& kernels, const System& system, double observed,
                     const NoiseModel& model, int64_t task);

}  // namespace subgd
