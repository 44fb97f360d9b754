// The weights' gradient of each sample alone. Part of kernels.cpp, and under its rules.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd.h"

namespace subgd::SUBGD_ISA {
namespace {

// As many whole blocks as fit from `row` on, of the columns from `begin` to `end`. Returns the
// first row that is left.
template <int kRows, int kColumns>
int64_t outer_by_lane_rows(const Outer& whole, int64_t row, int64_t begin, int64_t end) {
  const Outer o = whole;
  for (; row + kRows <= o.rows; row += kRows) {
    for (int64_t column = begin; column < end; column += kColumns) {
      for (int64_t lane = 0; lane < o.width; lane += kLanes) {
        const float* left = o.left + row * o.width + lane;
        const float* right = o.right + column * o.width + lane;
        Floats sums[kRows][kColumns] = {};
        for (int64_t step = 0; step < o.steps; ++step, left += o.left_step, right += o.right_step) {
          Floats lefts[kRows];
          SUBGD_UNROLL for (int i = 0; i < kRows; ++i) lefts[i] = load(left + i * o.width);
          SUBGD_UNROLL for (int j = 0; j < kColumns; ++j) {
            const Floats factor = in_register(load(right + j * o.width));
            SUBGD_UNROLL for (int i = 0; i < kRows; ++i) {
              sums[i][j] = fma(lefts[i], factor, sums[i][j]);
            }
          }
        }
        float* out = o.sums + (row * o.columns + column) * o.width + lane;
        SUBGD_UNROLL for (int i = 0; i < kRows; ++i, out += o.columns * o.width) {
          SUBGD_UNROLL for (int j = 0; j < kColumns; ++j) {
            store(out + j * o.width, load(out + j * o.width) + sums[i][j]);
          }
        }
      }
    }
  }
  return row;
}

void outer_by_lane(const Outer& o) {
  const int64_t fours = o.columns / 4 * 4;
  outer_by_lane_rows<1, 4>(o, outer_by_lane_rows<3, 4>(o, 0, 0, fours), 0, fours);
  outer_by_lane_rows<1, 1>(o, outer_by_lane_rows<6, 1>(o, 0, fours, o.columns), fours, o.columns);
}

}  // namespace
}  // namespace subgd::SUBGD_ISA
