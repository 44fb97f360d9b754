// The layers of the native networks. Each works on one chunk of one task's samples at a time.
#pragma once

#include <memory>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/parallel.h"

namespace subgd {

// A sequence is worked through in blocks of this many steps, which start at its multiples. Only
// what the backward pass needs is kept for longer than a block.
constexpr int64_t kBlockSteps = 16;

// Values [step][feature][sample]. Steps wrap around, unless all of them are kept.
struct Slices {
  float* data = nullptr;
  int64_t stride = 0, wrap = 0;

  float* at(int64_t step) const { return data + (step & wrap) * stride; }
};

// Floats that start on a cache line. Growing does not keep them.
class Buffer {
 public:
  float* reserve(int64_t count);
  float* zeros(int64_t count) { return std::fill_n(reserve(count), count, 0.f) - count; }
  // A copy of `matrix` [rows][columns], with each row filled up to `width` with zeros.
  float* padded(const float* matrix, int64_t rows, int64_t columns, int64_t width);

 private:
  std::unique_ptr<float[]> values_;
  int64_t capacity_ = 0;
};

// What the layers share while they work on one chunk.
struct Pass {
  const Kernels& kernels;
  const Network& network;
  const float* theta = nullptr;
  float* gradient = nullptr;  // null when no backward pass follows
  bool dropout = false;
  uint64_t key = 0;
  int64_t first_row = 0, rows = 0;  // the chunk's place in its batch
  // `rows` in whole vectors. The rest have zero deltas, and must repeat the last row: any other
  // sequence could overflow where the real ones do not, and 0 times infinity is NaN.
  int64_t width = 0;
  int64_t steps = 0;
  Buffer scratch = {};

  const float* weights(int64_t place) const;  // null if absent
  UpperHalf upper_half(UpperHalf padding) const {
    return 2 * rows <= kernels.lanes ? padding : UpperHalf::kAnything;
  }
  bool trains(int64_t place) const { return place != kAbsent && place < network.size; }
  float* gradient_of(int64_t place) const { return trains(place) ? gradient + place : nullptr; }
  // Room for one block; for `kept`, every step from -1 to `steps` if a backward pass follows.
  Slices block(Buffer& buffer, int64_t features) const;
  Slices kept(Buffer& buffer, int64_t features) const;

  // y = W x + bias, for W [outputs][inputs].
  void apply(const float* W, int64_t outputs, int64_t inputs, const float* x, const float* bias,
             float* y) const;
  // The first `count` features of W^T delta.
  void apply_transposed(const float* W, int64_t outputs, int64_t inputs, const float* delta,
                        int64_t count, float* d_x) const;
  // Adds the sums of delta x^T and of delta over the samples and `range`. Either may be null.
  // d_W must be followed by room for a vector.
  void add_gradient(float* d_W, float* d_bias, int64_t outputs, int64_t inputs, Slices delta,
                    Slices x, Range range);
};

// One tensor of weights [outputs][inputs], whose gradient is the sum of delta x^T. A bias has no x.
struct WeightUse {
  int64_t place, outputs, inputs;
  Slices delta, x;
};

// Per chunk: `connect` from first to last, `connect_back` from last to first if there is to be a
// backward pass, `forward` over ascending blocks, then `propagate` and `accumulate` over descending
// ones. A delta is the loss's gradient with respect to a layer's input or output.
class Layer {
 public:
  explicit Layer(const LayerSpec& spec) : spec(spec) {}
  virtual ~Layer() = default;

  // Returns where the output will be. The layer may overwrite an input that is `disposable`.
  virtual Slices connect(Pass& pass, Slices input, bool disposable) = 0;
  // Returns where the input's delta will be, of which only the first `wanted` features count.
  virtual Slices connect_back(Pass& pass, Slices delta, int64_t wanted) = 0;
  virtual void forward(Pass& pass, Range range) = 0;
  virtual void propagate(Pass& pass, Range range) = 0;
  virtual void accumulate(Pass&, Range) {}                     // into the gradient
  virtual void list_weights(std::vector<WeightUse>&) const {}  // after `connect_back`

  const LayerSpec& spec;
};

using Layers = std::vector<std::unique_ptr<Layer>>;

std::unique_ptr<Layer> make_pointwise_layer(const LayerSpec& spec);
Slices connect(const Layers& layers, Pass& pass, Slices input, bool disposable);

}  // namespace subgd
