// What the native engines are asked to do, on any device. subgd_fast/reference/networks.py gives
// the equations. This header holds no inline code: see cpu/kernels.h.
#pragma once

#include <cstdint>

namespace subgd {

// The slope of kGelu and of those after it does not follow from the value.
enum class Activation : int32_t {
  kRelu,
  kTanh,
  kSigmoid,
  kGelu,
  kGeluTanh,
  kSilu,
  kElu,
  kLeakyRelu,
  kSoftplus,
  kExp
};

// Each op's name, here and in Python, and its class in cpu/ops. From Lstm on, the steps of a
// sequence interact. From LastStep on, one step is left.
// clang-format off
#define SUBGD_FOR_EACH_OP(OP) \
  OP(Linear, Linear)          \
  OP(Activation, Activate)    \
  OP(Dropout, Dropout)        \
  OP(Mix, Mix)                \
  OP(Multiply, Multiply)      \
  OP(Affine, Affine)          \
  OP(Normalize, Normalize)    \
  OP(Embedding, Embedding)    \
  OP(Lstm, Lstm)              \
  OP(Gru, Gru)                \
  OP(Euler, StateSpace)       \
  OP(LastStep, LastStep)      \
  OP(MeanStep, MeanStep)
// clang-format on

#define SUBGD_KIND(name, Class) k##name,
enum class LayerKind : int32_t { SUBGD_FOR_EACH_OP(SUBGD_KIND) };
#undef SUBGD_KIND

// Weights are named by where they start in theta followed by the frozen values.
constexpr int64_t kAbsent = -1;

// A row of Mix's table: y[to + i] gains x[from + i], or that of the other operand, for i < count.
struct MixRun {
  int64_t to, from, count, is_other;
};

struct LayerSpec {
  LayerKind kind;
  int64_t inputs, outputs;
  int64_t weight = kAbsent, bias = kAbsent;                // Linear, Embedding and LSTM
  int64_t hidden_weight = kAbsent, hidden_bias = kAbsent;  // LSTM and GRU

  Activation activation = Activation::kRelu;
  float parameter = 0;  // of an activation; or Normalize's eps

  double rate = 0;  // Dropout
  int64_t draw = 0;
  bool every_step = true;

  int64_t states = 0;  // Euler
  int64_t inner = 0;   // its dynamics are this many layers, which follow it in the list
  float dt = 0;
  bool initial_state = false;
  int64_t stages = 1;  // 4 for Runge-Kutta

  // How many layers back its operands are, not counting inner ones. Before the first is the input.
  int64_t source = 1, other = 0;
  int64_t other_inputs = 0;

  int64_t groups = 1;  // Linear and Normalize treat so many runs of the features alike
  bool centered = true;
  int64_t rows = 0, padding = kAbsent;  // Embedding
  float scale = 1, other_scale = 1;     // Mix
  const int64_t* table = nullptr;       // Mix's runs, or Affine's places
  int64_t table_size = 0;
};

struct Network {
  const LayerSpec* layers;
  int64_t count;
  int64_t inputs, outputs;
  int64_t size;  // of theta
  const float* frozen;
  bool recurrent, last_step_only;
};

enum class LossKind : int32_t {
  kSquared,
  kAbsolute,
  kHuber,
  kCrossEntropy,
  kLogistic,
  kBinary,
  kPoisson,
  kPoissonRate,
  kGaussian
};
enum class Link : int32_t { kNone, kExp, kSoftplus };

// `scale` times the mean over all targets, or over all labels other than `ignored`. If `weighted`,
// a row's targets are floats, labels too, and are followed by a factor for each; all count.
struct Loss {
  LossKind kind;
  float delta;  // Huber's; or what keeps a rate or a variance above 0
  float scale;
  int64_t ignored;
  bool weighted = false;
  Link link = Link::kNone;  // the variances are link(the second half of the outputs) + offset
  float offset = 0;
};

// [samples][steps][features] with any strides, in elements. Floats, or int64 class labels.
struct Samples {
  void* data;
  int64_t count, steps, features;
  int64_t sample_stride, step_stride, feature_stride;
};

struct Task {
  Samples inputs, targets;
};

}  // namespace subgd
