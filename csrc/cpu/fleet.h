// One update of many tasks. Threads divide the tasks, so no task's result depends on another's,
// or on the thread count.
#pragma once

#include "cpu/step.h"

namespace subgd {

struct Fleet {
  int64_t tasks, size;
  const float* rates;  // [tasks]; a task with rate 0 is neither read nor written
  const float* grads;  // [tasks][size]
  float* theta;        // [tasks][size]
};

// One task's part in a subspace step.
struct Mover {
  float rate;
  const float* grad;
  float* theta;
  float* coefficients;
};

// One thread's subspace step for any number of tasks. It allocates only when it is built.
class SubspaceStep {
 public:
  SubspaceStep(const Kernels& kernels, const Basis& basis, const float* weights, int64_t most);
  void operator()(const Mover* movers, int64_t count);

 private:
  void project(const Mover* group, int64_t tasks, Range tiles, double* sums, const Upcoming&) const;
  void back_project(const Mover* group, int64_t tasks, Range tiles, const float* steps,
                    const Upcoming&) const;

  const Kernels& kernels_;
  const Basis& basis_;
  const float* weights_;
  std::vector<double> sums_;
  std::vector<float> steps_;
};

// `coefficients` is [tasks][rank].
void fleet_subgd_step(const Context& context, const Basis& basis, const float* weights,
                      const Fleet& fleet, float* coefficients);

// `mean` and `square` are [tasks][size]; `count` numbers this step from 1. Rates scale settings.lr.
void fleet_adam_step(const Context& context, const AdamSettings& settings, int64_t count,
                     const Fleet& fleet, float* mean, float* square);

}  // namespace subgd
