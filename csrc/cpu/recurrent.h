// The layers that carry a state from step to step.
#pragma once

#include "cpu/layers.h"

namespace subgd {

// Of any kind. An Euler layer takes in the specs that follow its own.
Layers make_layers(const LayerSpec* specs, int64_t count);

}  // namespace subgd
