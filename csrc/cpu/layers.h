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

// What the layers share while they carry tangents through a chunk whose values are kept. A tangent
// [feature][direction] is a value's derivative along each direction of the weights. What the layers
// take for steps are those of the sequence in `lane` or, where steps do not interact, the lanes.
struct Tangents {
  const Pass& pass;
  const float* directions;  // [size][width]
  int64_t width;            // the directions, in whole vectors
  int64_t slots;            // steps in a block, a power of two
  int64_t lane = 0;

  // The features of these lie pass.width apart.
  Slices values(Slices kept) const {
    return pass.network.recurrent ? Slices{kept.data + lane, kept.stride, kept.wrap}
                                  : Slices{kept.data, 1, -1};
  }
  Slices block(Buffer& buffer, int64_t features) const {
    return {buffer.reserve(slots * features * width), features * width, slots - 1};
  }
  const float* directions_of(int64_t place) const {
    return pass.trains(place) ? directions + place * width : nullptr;
  }

  // Sets t_y to the change of W x + bias that comes from the weights, or adds that.
  void drive(int64_t weight, int64_t bias, int64_t outputs, int64_t inputs, Slices x, Range range,
             Slices t_y, bool add = false) const;
  // t_y += W t_x
  void carry(const float* W, int64_t outputs, int64_t inputs, const float* t_x, float* t_y) const {
    pass.kernels.matmul(
        {W, inputs, 1, t_x, width, t_y, width, outputs, inputs, width, nullptr, true});
  }
  // t_y[i] = factors[i stride] t_x[i], or adds that.
  void scale(const float* factors, int64_t stride, const float* t_x, int64_t features, float* t_y,
             bool add = false) const {
    pass.kernels.scale_features(factors, stride, t_x, features, width, t_y, add);
  }
};

// One tensor of weights [outputs][inputs], whose gradient is the sum of delta x^T. A bias has no x.
struct WeightUse {
  int64_t place, outputs, inputs;
  Slices delta, x;
  int64_t groups = 1;                // runs of delta and of x, whose sums add up
  const LayerSpec* table = nullptr;  // an Embedding's, if x holds row numbers
};

// An op at one place in a graph. Per chunk, the graph fills in the operands and calls `connect`. If
// there is to be a backward pass, it fills in d_y and what is wanted, and calls `connect_back`.
// Then come `forward` over ascending blocks, and `propagate` and `accumulate` over descending ones.
// A delta is the loss's gradient with respect to a value, and whoever gets one may overwrite it.
//
// A Jacobian comes either from backward passes, by `list_weights`, or from `connect_tangents` and
// then `carry` over ascending blocks.
class Layer {
 public:
  explicit Layer(const LayerSpec& spec) : spec(spec) {}
  virtual ~Layer() = default;

  // Sets y.
  virtual void connect(Pass& pass) { y = pass.kept(output_, spec.outputs); }
  // Sets d_x and d_other.
  virtual void connect_back(Pass& pass) {
    d_x = pass.block(delta_, wanted ? spec.inputs : 0);
    if (other_wanted) d_other = pass.block(other_delta_, spec.other_inputs);
  }
  virtual void forward(Pass& pass, Range range) = 0;
  virtual void propagate(Pass& pass, Range range) = 0;
  virtual void accumulate(Pass&, Range) {}  // into the gradient
  // For the Jacobian, after `connect_back`.
  virtual void list_weights(std::vector<WeightUse>&) const {}
  // Sets t_y.
  virtual void connect_tangents(const Tangents& tangents) {
    t_y = tangents.block(tangent_, spec.outputs);
  }
  virtual void carry(const Tangents& tangents, Range range) = 0;
  // Whether y is its own, and not needed for the backward pass.
  virtual bool gives_y_away() const { return false; }

  const LayerSpec& spec;
  Slices x, other, y, d_x, d_other, d_y, t_x, t_other, t_y;
  bool x_moves = false;                  // or else t_x is zero
  bool owns_x = false;                   // so that it may overwrite it
  int64_t wanted = 0, other_wanted = 0;  // only so many features of d_x and d_other count

 private:
  Buffer output_, delta_, other_delta_, tangent_;
};

// A layer whose backward pass changes the delta where it lies.
class InPlace : public Layer {
 public:
  using Layer::Layer;

  void connect_back(Pass&) override { d_x = d_y; }
};

}  // namespace subgd
