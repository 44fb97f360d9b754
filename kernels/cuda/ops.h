// The host's view of the CUDA kernels. Addresses are on the device and already checked. Nothing
// here allocates or waits, so every launch can be captured in a graph.
#pragma once

#include <cstddef>
#include <cstdint>

#include "common/descent.h"

namespace subgd::cuda {

enum class Storage : int32_t { kFloat32, kBFloat16, kFloat16, kInt8 };

// As in cpu/kernels.h. `values` is aligned to 16 bytes.
struct Basis {
  const void* values;
  const float* scales;
  const float* weights;
  Storage storage;
  float unit;
  int64_t rank;
};

struct Queue {
  int device;
  void* stream;
};

// Entry and Group are the rows of the tables of subgd_fast/backends/tables.py.
enum class EntryType : int64_t { kFloat32, kBFloat16, kFloat16, kFloat64 };

struct Entry {
  void* data;
  EntryType dtype;
  int64_t first_row, end_row, first_piece;
  float* residual;
  int64_t group, axes;
  int64_t lengths[8], strides[8];  // from the innermost axis outwards
};

// A piece is one tensor's part of one tile.
struct Table {
  const Entry* entries;
  int64_t count, pieces;
};

// SubGD keeps its momentum in beta1, `nesterov` in beta2, and its velocity in `mean`.
struct Group {
  const float* rate_address;  // null for `rate`
  double rate, decay, beta1, beta2, eps;
  float *coefficients, *mean, *square, *count;
};

enum class StepKind : int32_t { kProject, kSubgd, kSubadam, kBackProject };

constexpr int kFewGroups = 8;

struct Step {
  StepKind kind;
  Basis basis;
  Table sources, targets;
  const Group* groups;  // null for `few_groups`, which need no upload
  int64_t group_count;
  // [1 + groups][rank + 1]: V^T g and whether it is finite, then each group's change of c.
  float* out;
  float* partials;  // [rank][blocks]
  Group few_groups[kFewGroups];
};

// The most threads of a block, and blocks of a grid, that a step may have on a device.
struct StepLimits {
  int threads;
  int64_t blocks;
};

StepLimits step_limits(int device, const Basis& basis);
void step(const Queue& queue, const Step& step, StepLimits limits);

// Of tasks, of their samples and of their steps, which fleet_descent counts in 32 bits to save
// registers.
constexpr int64_t kMostCount = 1 << 30;

// How fleet_descent lays one task out.
struct DescentShape {
  int64_t rows;    // of a chunk; 0 if the network does not fit in shared memory
  int64_t blocks;  // that the device holds at once
  int64_t tasks;   // of a block
  size_t bytes;    // of a block's shared memory
  bool shares_order;
};

struct Descent {
  Network network;  // its layers are on the host
  int64_t frozen_count;
  Loss loss;
  const float* base;
  Rule rule;
  Basis basis;
  Schedule schedule;
  Runs runs;
  int64_t most_rows, most_steps, most_samples;  // of any batch, sequence and shuffled task
  float* states;    // [blocks][tasks][most_steps + 1][states][rows], for an Euler network
  uint32_t* order;  // [blocks][tasks][most_samples], or null to keep it in shared memory
};

// Null if the kernel knows this network, and otherwise why it does not.
const char* why_unsupported(const Network& network);
DescentShape descent_shape(int device, const Descent& descent);
void fleet_descent(const Queue& queue, const Descent& descent, DescentShape shape);

bool is_current(int device);
bool is_capturing(void* stream);
const char* device_type();

}  // namespace subgd::cuda
