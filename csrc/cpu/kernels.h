// The innermost loops. kernels.cpp is compiled once per instruction set to fill one Kernels table.
//
// This header holds no inline code: the linker could keep its AVX-512 copy for every caller.
#pragma once

#include <cstdint>

namespace subgd {

constexpr int64_t kTile = 64;      // parameters per tile
constexpr int64_t kMaxLanes = 16;  // floats in the widest vector of any variant
constexpr int64_t kChunk = 96;     // columns of differences per call of gram or combine

enum class Dtype { kFloat32, kBFloat16, kFloat16, kFloat64, kInt8 };

// V[i][k] = unit * scales[i / kTile][k] * values[i / kTile][k][i % kTile], zero past row `size`.
struct Basis {
  const void* values;
  const float* scales;  // int8 only
  Dtype dtype;
  float unit;  // applied by the callers of these kernels, to r numbers instead of n * r
  int64_t size;
  int64_t rank;
};

// D[task][column] = values[task * stride + column] - base[column], rounded to float32.
struct Differences {
  const void* values;  // float32, bfloat16 or float16
  const float* base;   // null for zeros
  Dtype dtype;
  int64_t tasks, columns, stride;
};

struct AdamSettings {
  double lr, beta1, beta2, eps;
};

// One Adam step with its bias corrections worked out.
struct AdamFactors {
  float beta1, one_minus_beta1, beta2, one_minus_beta2;
  float step_size;   // lr / (1 - beta1^t)
  float root_scale;  // 1 / sqrt(1 - beta2^t)
  float eps;
};

struct Kernels {
  const char* name;
  int64_t lanes;
  int64_t panel;  // the float64 products work on this many tasks or columns at a time

  // Over tiles [first, first + count): the lanes of sums[k] together gain sum_i V[i][k] * x[i].
  void (*project)(const Basis&, int64_t first, int64_t count, const float* x, float* sums);
  // Over the same tiles, last to first: x[i] += sum_k V[i][k] * step[k].
  void (*back_project)(const Basis&, int64_t first, int64_t count, const float* step, float* x);

  // The next two take any floating type but float32, and a count that kMaxLanes divides.
  void (*widen)(Dtype, const void* values, int64_t count, float* out);
  // values += change, leaving in `change` what rounding to 16 bits lost.
  void (*add_rounded)(Dtype, void* values, int64_t count, float* change);

  void (*adam)(const AdamFactors&, const float* grad, int64_t count, float* mean, float* square,
               float* theta);

  // Both take up to kChunk columns from `begin`. With `size` the tasks rounded up to whole panels,
  // `packed` is scratch of size * kChunk. `sums` [size][size] gains D D^T in its upper triangle.
  void (*gram)(const Differences&, int64_t begin, int64_t count, double* packed, double* sums);
  // `mixing` is [rank / panel][tasks][panel]. Fills those columns' part of `out` and `mean`.
  void (*combine)(const Differences&, int64_t begin, int64_t count, const double* mixing,
                  int64_t rank, double* packed, float* out, float* mean);
};

}  // namespace subgd
