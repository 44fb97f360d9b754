// A network as fleet_descent runs it: a stack of stages, and where everything lies in shared
// memory.
#pragma once

#include "common/random.h"
#include "cuda/ops.h"

namespace subgd::cuda {

constexpr int kDescentThreads = 128;  // for each task
constexpr int kMostTasks = 4;         // of a block
constexpr int kParts = 4;             // of the rows of the basis, which a projection sums apart
constexpr int kMostStages = 32;
constexpr int kMostRows = 32;

// A linear layer, an activation, or the one and then the other.
// Places are in floats, and multiples of 4. Values are [feature][pitch], a sample to a column.
struct Stage {
  int inputs, outputs;
  int weight, bias;  // within the weights, or kAbsent
  Activation activation;
  int x, y, slope;  // `slope` is kAbsent without an activation
};

struct Program {
  Stage stages[kMostStages];
  int count;
  int rows;   // a multiple of 4
  int pitch;  // an odd multiple of 4, so that the features of four samples lie in different banks

  int states, controls, outputs;  // `states` is 0 unless the stack is an Euler network's dynamics
  float dt;
  bool initial_state;

  int size;  // of theta, which the frozen values follow
  int weights, gradient, mean, square, coefficients, parts, steps, deltas[2], adjoint;
  int floats;
};

// At the start of a task's shared memory.
struct alignas(16) Scratch {
  int64_t input_offsets[kMostRows], target_offsets[kMostRows];
  Pcg64 generator;  // of the minibatches, for the first thread
  float warp_sums[kDescentThreads / 32];
};

}  // namespace subgd::cuda
