// A network as fleet_descent runs it: a stack of stages, and where everything lies in shared
// memory.
#pragma once

#include "cuda/ops.h"

namespace subgd::cuda {

constexpr int kDescentThreads = 128;
constexpr int kMostStages = 32;
constexpr int kMostRows = 32;

// Places are in floats. Values are [feature][pitch], with a sample to a column.
struct Stage {
  int inputs, outputs;
  int weight, bias;  // within the weights; `weight` is kAbsent for an activation
  Activation activation;
  int x, y;
};

struct Program {
  Stage stages[kMostStages];
  int count;
  int rows, pitch;  // the pitch is odd, so that a column's values lie in different banks

  int states, controls, outputs;  // `states` is 0 unless the stack is an Euler network's dynamics
  float dt;
  bool initial_state;

  int size;  // of theta, which the frozen values follow
  int weights, gradient, mean, square, coefficients, step, deltas[2], adjoint;
  int floats;
};

// At the start of shared memory.
struct Scratch {
  int64_t input_offsets[kMostRows], target_offsets[kMostRows];
  float warp_sums[kDescentThreads / 32];
};

}  // namespace subgd::cuda
