// The noise of each task, as subgd_fast/posterior/noise.py and correlation.py estimate it.
#pragma once

#include "cpu/indexed_outputs.h"
#include "cpu/systems.h"
#include "cpu/team.h"

namespace subgd {

// What a task has observed. Each array has an entry for each index.
struct Observations : IndexedOutputs {
  const double *targets, *weights;  // a weight of 0 marks an output as unobserved
  double* outputs;                  // at the task's z, and 0 at weight 0
  int64_t channels;
  double observed;  // how many weights are above 0
};

// The standard deviation of an output of task t is levels[t] scales[t][its channel].
struct NoiseArrays {
  int64_t tasks, channels;
  double *scales, *levels, *lengths;

  // If it is estimated:
  int64_t grid_size = 0;
  const double* grid = nullptr;                      // log sigma, evenly spaced
  float *log_priors = nullptr, *evidence = nullptr;  // [tasks][grid_size]
  double* doubts = nullptr;

  // If the tasks learn it from each other:
  int64_t family_count = 0;
  const float* families = nullptr;  // [family_count][grid_size]
  const double* belief = nullptr;   // [family_count], before any data
  const double* guess = nullptr;    // [channels]
};

class Noise {
 public:
  Noise(const Kernels& kernels, const NoiseArrays& arrays);

  double variance(int64_t task) const {
    return a_.levels[task] * a_.levels[task] * a_.lengths[task];
  }
  std::vector<double> precisions(int64_t task, const Observations& seen) const;
  // `system` has the whitened residuals as y, and -z as its center. Threads may observe other
  // tasks.
  void observe(int64_t task, const Observations& seen, const std::vector<double>& precisions,
               const System& system);
  // Lets the tasks learn from each other. Returns the largest change in the log of a channel's
  // scale.
  double pool(Team& team);

 private:
  static constexpr int64_t kChunk = 16;  // tasks, the product of whose marginals fits a double

  void estimate(int64_t task);
  void count_by_channel(int64_t task, const Observations& seen, const System& system);
  // [tasks][width]: the probability of their data in each family of `by_level` [grid_size][width].
  const float* marginals(Range tasks, const float* by_level, int64_t width, Buffer& buffer) const;
  std::vector<double> log_posterior(Team& team) const;
  double rescale_channels();

  const Kernels& kernels_;
  const NoiseArrays& a_;
  std::vector<double> variances_, floors_, squares_, freedom_;
  std::vector<float> probabilities_;  // of the evidence, if pooled
  std::vector<float> by_level_;       // the families, transposed and in whole vectors
};

}  // namespace subgd
