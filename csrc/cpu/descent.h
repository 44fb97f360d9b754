// The whole loop of fine-tuning or adapting. A thread takes a task from its first step to its last,
// so that its weights stay in cache. subgd_fast/fleet/descent.py is the same loop in torch.
#pragma once

#include "common/descent.h"
#include "cpu/kernels.h"
#include "cpu/team.h"

namespace subgd {

struct Descent {
  Network network;
  Loss loss;
  const float* base;
  Rule rule;
  Basis basis;  // of rank 0 unless the rule is kSubgd
  const float* weights;
  Schedule schedule;
  Runs runs;
};

// The team's units of work are steps of one run.
void fleet_descent(const Kernels& kernels, Team& team, const Descent& descent);

}  // namespace subgd
