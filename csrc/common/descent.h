// The arguments of fleet_descent, on any device.
#pragma once

#include "common/network.h"

namespace subgd {

enum class Rule : int32_t { kSgd, kAdam, kSubgd };

struct Schedule {
  int64_t steps;
  int64_t batch_size;      // 0 for whole tasks
  int64_t validate_every;  // 0 without held-out data
  int64_t patience;        // 0 keeps the last weights, and every held-out loss as a score
  int64_t record_every;    // 0 for no path
  float divergence_factor;
  double beta1, beta2, eps;  // Adam
};

// One run is one task at one rate. Arrays have a row for each run.
struct Runs {
  int64_t count;
  const Task* tasks;
  const Task* held_out;
  const float* rates;
  const int64_t* keys;      // of the dropout masks
  const int64_t* shuffles;  // [4]: see Pcg64. Null without minibatches

  float* theta;         // [size]
  float* coefficients;  // [rank]
  float* path;          // [records][size]: theta at each record, as far as the run got
  float* scores;        // [1 + validations]: infinite from a divergence on
  float* losses;        // [3]: of training: the first that is not 0, the highest and the last
  int64_t* steps;       // how many steps `theta` has had
  int64_t* diverged;
  int64_t records, score_count;
};

}  // namespace subgd
