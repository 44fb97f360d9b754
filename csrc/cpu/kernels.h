// The innermost loops. kernels.cpp is compiled once per instruction set to fill one Kernels table.
//
// This header holds no inline code: the linker could keep its AVX-512 copy for every caller.
#pragma once

#include <cstdint>

namespace subgd {

constexpr int64_t kTile = 64;      // parameters per tile
constexpr int64_t kMaxLanes = 16;  // floats in the widest vector of any variant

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
};

}  // namespace subgd
