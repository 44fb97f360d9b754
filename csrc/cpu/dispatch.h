// Which instruction sets were compiled, and which of them this processor runs.
#pragma once

#include <vector>

#include "cpu/kernels.h"

namespace subgd {

struct Variant {
  const Kernels* kernels;
  bool supported;
};

// Fastest first. The last one, the portable variant, runs everywhere.
std::vector<Variant> variants();

}  // namespace subgd
