// What the native engines are asked to do, on any device. subgd_fast/reference/networks.py gives
// the equations. This header holds no inline code: see cpu/kernels.h.
#pragma once

#include <cstdint>

namespace subgd {

enum class Activation : int32_t { kRelu, kTanh, kSigmoid, kGelu, kGeluTanh, kSilu };
enum class LayerKind : int32_t { kLinear, kActivation, kDropout, kLstm, kEuler, kLastStep };

// Weights are named by where they start in theta followed by the frozen values.
constexpr int64_t kAbsent = -1;

struct LayerSpec {
  LayerKind kind;
  int64_t inputs, outputs;
  int64_t weight = kAbsent, bias = kAbsent;                // Linear and LSTM
  int64_t hidden_weight = kAbsent, hidden_bias = kAbsent;  // LSTM

  Activation activation = Activation::kRelu;

  double rate = 0;  // Dropout
  int64_t draw = 0;
  bool every_step = true;

  int64_t states = 0;  // Euler
  int64_t inner = 0;   // its dynamics are this many layers, which follow it in the list
  float dt = 0;
  bool initial_state = false;
};

struct Network {
  const LayerSpec* layers;
  int64_t count;
  int64_t inputs, outputs;
  int64_t size;  // of theta
  const float* frozen;
  bool recurrent, last_step_only;
};

enum class LossKind : int32_t { kSquared, kAbsolute, kHuber, kCrossEntropy };

// `scale` times the mean over all outputs, or over all labels other than `ignored`.
struct Loss {
  LossKind kind;
  float delta;  // Huber
  float scale;
  int64_t ignored;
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
