// The innermost loops. kernels.cpp is compiled once per instruction set to fill one Kernels table.
//
// This header holds no inline code: the linker could keep its AVX-512 copy for every caller.
#pragma once

#include <cstdint>

#include "common/network.h"

namespace subgd {

constexpr int64_t kTile = 64;           // parameters per tile
constexpr int64_t kMaxLanes = 16;       // floats in the widest vector of any variant
constexpr int64_t kChunk = 96;          // columns of differences that are packed at a time
constexpr int64_t kSpan = 16 * kChunk;  // the most columns per call of combine or sketch
constexpr int kMaxGroup = 6;            // tasks in the largest group of any variant
constexpr int64_t kThinTasks = 48;      // tasks that combine and sketch pack at a time
constexpr int64_t kThinPanel = 8;       // the most rows that their products work on at a time

enum class Dtype { kFloat32, kBFloat16, kFloat16, kFloat64, kInt8, kInt64 };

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

// One step of the incremental SVD: `rows` becomes [U^T B; D], and `total` gains the sum of D's
// rows.
struct Fold {
  Differences old_rows, new_rows;  // B, which lies in `rows`, and D
  float* rows;
  const float* rotation;  // U, as [kept / kThinPanel][rows of B][kThinPanel], filled up with zeros
  int64_t kept;
  double* total;
};

// Memory that a kernel fetches into the cache, a little at a time, for the calls after it.
struct Upcoming {
  int count = 0;
  struct {
    const void* first;
    int64_t lines;
  } parts[kMaxGroup + 1] = {};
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

// What the upper half holds, of a product whose columns are one vector that the samples fill at
// most half of. It holds the same in b and in c.
enum class UpperHalf { kAnything, kRepeats, kZeros };  // kRepeats: the last lane of the lower half

// c[i][j] = bias[i] + sum_k a[i * a_row + k * a_term] * b[k * b_term + j], plus the old c[i][j] if
// `add`. `bias` may be null. `columns` is a whole number of vectors. With `add`, rows of c may
// overlap where b is zero.
struct Matmul {
  const float* a;
  int64_t a_row, a_term;
  const float* b;
  int64_t b_term;
  float* c;
  int64_t c_row;
  int64_t rows, terms, columns;
  const float* bias;
  bool add;
  UpperHalf upper = UpperHalf::kAnything;
};

// sums[i][j] += sum over steps t and samples s < width of left[t][i][s] * right[t][j][s], and
// row_sums[i] += the sum of left[t][i][s], unless it is null.
struct Outer {
  const float* left;
  int64_t left_step, rows;
  const float* right;
  int64_t right_step, columns;
  int64_t steps, width;
  float *sums, *row_sums;
};

// One time step of an LSTM. `gates` holds i, f, g and o, each of `count` values like the rest.
struct LstmStep {
  int64_t count;
  float* gates;
  const float* c_before;
  float* c;
  float* tanh_c;
};

// One time step of a GRU. `gates` holds r, z and n, each of `count` values like the rest.
// `candidate` is the state's share of n, before r scales it.
struct GruStep {
  int64_t count;
  float *gates, *candidate;
  const float* h_before;
};

// `count` features from `from` on are scaled, and go to those from `to` on.
struct Move {
  enum Kind { kCopy, kAdd, kClear };
  int64_t to, from, count;
  Kind kind;
};

// y is [groups][features][width], and `factors` [groups][width] are 1 / sqrt(variance + eps).
struct Normalized {
  int64_t groups, features, width;
  bool centered;
  float eps;
  float *y, *factors;
};

// J is [rows][columns]. With k the lesser of the two, `s` [k] and the rows of `vectors` [k][k] are
// the eigenvalues and eigenvectors of the smaller of J J^T and J^T J.
struct System {
  const float* J;
  int64_t rows, columns;
  const double *s, *vectors;
  const double *y, *center;  // [rows] and [columns]
};

// Fills these columns' part of `out` and `mean`. `mixing` is [tasks][width], for the rank in whole
// vectors, and `scratch` has kThinTasks * kChunk values, and `width` for each column of whole
// chunks.
template <class Real>
using Combine = void (*)(const Differences&, int64_t begin, int64_t count, const Real* mixing,
                         int64_t rank, Real* scratch, float* out, float* mean);

struct Kernels {
  const char* name;
  int64_t lanes;
  int64_t panel;  // gram works on this many tasks at a time
  int64_t group;  // tasks that take a subspace step together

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

  // These take `count` columns from `begin`, gram and fold up to kChunk. With `size` the tasks
  // rounded up to whole panels, `packed` is scratch of size * kChunk. `sums` [size][size] gains D
  // D^T in its lower triangle.
  void (*gram)(const Differences&, int64_t begin, int64_t count, double* packed, double* sums);
  Combine<double> combine;
  Combine<float> combine_floats;
  // Y += D D^T Q for these columns, and the lanes of squares[task] together gain the row's squared
  // length. `scratch` is as for combine. Y has rows for the tasks rounded up to kThinTasks.
  void (*sketch)(const Differences&, int64_t begin, int64_t count, const float* Q, int64_t width,
                 float* scratch, float* Y, float* squares);
  // `cross` [rows + kThinPanel][width] gains the new rows times D^T, of D D^T the lower triangle,
  // where `width` is the tasks of D in whole vectors. `scratch` has kChunk values for each row of B
  // and of `cross`, and `width` more.
  void (*fold)(const Fold&, int64_t begin, int64_t count, float* scratch, float* cross);

  // As project and back_project, for up to `group` vectors x[t]. `sums` and `steps` are
  // [group][rank]. project_group may read and sum all `group` of them.
  void (*project_group)(const Basis&, int64_t first, int64_t count, int64_t tasks,
                        const float* const* x, double* sums, const Upcoming&);
  void (*back_project_group)(const Basis&, int64_t first, int64_t count, const float* steps,
                             int64_t tasks, float* const* x, const Upcoming&);

  // Of a symmetric A [k][k] without negative eigenvalues, with a trace of 1 or 0. Overwrites A and
  // k values of scratch. Returns whether it converged.
  bool (*eigen)(double* A, int64_t k, double* values, double* vectors, double* scratch);
  // One task of fleet_ridge, with k values of scratch.
  void (*ridge)(const System&, double strength, double* x, double* Jx, double* scratch);
  // One task of fleet_evidence, with count + rows + 2 k values of scratch.
  void (*evidence)(const System&, const double* variances, int64_t count, double* logs,
                   double* scratch);

  // x [features][width] to [width][features in whole vectors], padded with zeros.
  void (*turn)(const float* x, int64_t features, int64_t width, float* turned);

  // From here on, every count is a whole number of vectors.
  void (*matmul)(const Matmul&);
  void (*outer)(const Outer&);
  // As `outer`, but keeps the samples apart: `sums` is [rows][columns][width]. No row sums.
  void (*outer_by_lane)(const Outer&);
  // Those whose slope does not follow from y also fill `slopes`.
  void (*activate)(Activation, float parameter, const float* x, int64_t count, float* y,
                   float* slopes);
  // `kept` is y, or the slopes where `activate` gave any.
  void (*times_slope)(Activation, const float* kept, int64_t count, float* delta);
  // out = a + scale * b, with null for a of zeros.
  void (*add_scaled)(const float* a, float scale, const float* b, int64_t count, float* out);
  void (*multiply)(const float* a, const float* b, int64_t count, float* out);
  // y[i] = factors[i stride] x[i], plus the old y[i] if `add`, for [features][width].
  void (*scale_features)(const float* factors, int64_t stride, const float* x, int64_t features,
                         int64_t width, float* y, bool add);
  void (*move)(const Move*, int64_t count, float scale, const float* x, int64_t width, float* y);
  // y[i] = x[i] pairs[2 i], plus pairs[2 i + 1] if it `shifts`, for [features][width].
  void (*affine)(const float* x, const float* pairs, bool shifts, int64_t features, int64_t width,
                 float* y);
  // The gradients of those pairs.
  void (*affine_sums)(const float* delta, const float* x, int64_t features, int64_t width,
                      float* sums);
  void (*normalize)(const Normalized&, const float* x);
  void (*normalize_backward)(const Normalized&, float* delta);
  // From the gates' shares of the input and of the state. The first may lie in `gates`.
  void (*gru_cell)(const GruStep&, const float* of_input, const float* of_state, float* h);
  // The state's delta is d_y and both halves of d_h. Leaves its direct part in the first half.
  void (*gru_cell_backward)(const GruStep&, const float* d_y, float* d_h, float* d_of_input,
                            float* d_of_state);
  // Activates the gates in place, and fills c, tanh_c and h.
  void (*lstm_cell)(const LstmStep&, float* h);
  // Takes d_c one step back in time.
  void (*lstm_cell_backward)(const LstmStep&, const float* d_h, float* d_c, float* d_gates);
};

}  // namespace subgd
