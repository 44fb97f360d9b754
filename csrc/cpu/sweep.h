// One thread's walk over part of one tensor, whatever the tensor's dtype, strides and alignment.
#pragma once

#include <vector>

#include "cpu/kernels.h"
#include "cpu/parallel.h"

namespace subgd {

constexpr int kMaxAxes = 8;

// A tensor that holds, in row-major order, entries [rows.begin, rows.end) of a vector of size n.
struct Segment {
  Range rows;
  void* data;
  Dtype dtype;
  int axes;  // 0 when contiguous; then `shape` and `strides` are unused
  int64_t shape[kMaxAxes];
  int64_t strides[kMaxAxes];  // in elements
  float* residual;            // of a 16-bit tensor that is written: what rounding has held back
  int64_t group;              // of a tensor that is written: which row of the steps it takes
};

int64_t element_size(Dtype dtype);

// Accumulates V^T x over any number of segments.
class Projector {
 public:
  Projector(const Kernels& kernels, const Basis& basis);
  // Takes in the part of `segment` that lies within `rows`.
  void add(const Segment& segment, Range rows);
  // Adds the result to `sums` [rank] and starts again from zero.
  void drain(double* sums);

 private:
  void add_tiles(int64_t first, int64_t count, const float* x);
  void fold_lanes();

  const Kernels& kernels_;
  const Basis& basis_;
  std::vector<float> lanes_;
  std::vector<double> sums_;
  int64_t tiles_in_lanes_ = 0;
};

// segment += V step within `rows`, last row first. `step` [rank] includes the basis's unit.
void back_project_segment(const Kernels& kernels, const Basis& basis, const float* step,
                          const Segment& segment, Range rows);

}  // namespace subgd
