// The two passes over the basis, divided among threads.
#pragma once

#include <vector>

#include "cpu/sweep.h"

namespace subgd {

// In ascending order of rows. Rows that no segment covers are zero when read, and not written.
using Segments = std::vector<Segment>;

struct Context {
  const Kernels& kernels;
  int threads;
};

// V^T x, of length rank.
std::vector<double> project(const Context& context, const Basis& basis, const Segments& x);

// segment += V steps[segment.group] for every segment. `steps` is [groups][rank].
void back_project(const Context& context, const Basis& basis, std::vector<float> steps,
                  const Segments& x);

}  // namespace subgd
