#include "cpu/hessian.h"

namespace subgd {
namespace {

// Each value x of backpropagation comes with dx, its derivative along the vector.
struct Pair {
  Buffer buffer;
  float *x = nullptr, *dx = nullptr;
  int64_t count = 0;

  void resize(int64_t values) { x = buffer.reserve(2 * values), dx = x + values, count = values; }
};

// One thread's.
class HessianProduct {
 public:
  HessianProduct(const Kernels& kernels, const Network& network)
      : kernels_(kernels), network_(network), pass_{kernels, network}, values_(network.count + 1) {}

  void run(const Task& task, float scale, const float* theta, const float* vector, float* product) {
    const Samples &inputs = task.inputs, &targets = task.targets;
    const int64_t rows = inputs.count * inputs.steps;
    pass_.theta = theta, pass_.gradient = product_.zeros(gradient_capacity(network_)),
    vector_ = vector;
    for (pass_.first_row = 0; pass_.first_row < rows; pass_.first_row += Evaluator::kMostRows) {
      pass_.rows = std::min(Evaluator::kMostRows, rows - pass_.first_row);
      pass_.width = round_up(pass_.rows, kernels_.lanes);
      gather(inputs, values_[0]);
      for (int64_t i = 0; i < network_.count; ++i)
        forward(network_.layers[i], values_[i], values_[i + 1]);
      gather(targets, g_);
      const Pair& y = values_.back();
      const float factor = 2 * scale / float(rows * targets.features);
      for (int64_t first = 0; first < y.count; first += pass_.width) {
        for (int64_t lane = 0, at = first; lane < pass_.width; ++lane, ++at) {
          g_.x[at] = lane < pass_.rows ? factor * (y.x[at] - g_.x[at]) : 0;
          g_.dx[at] = lane < pass_.rows ? factor * y.dx[at] : 0;
        }
      }
      for (int64_t i = network_.count; i-- > 0;)
        backward(network_.layers[i], values_[i], values_[i + 1]);
    }
    std::copy_n(pass_.gradient, network_.size, product);
  }

 private:
  void gather(const Samples& samples, Pair& into) const {
    into.resize(samples.features * pass_.width);
    std::fill_n(into.dx, into.count, 0.f);
    for (int64_t lane = 0; lane < pass_.width; ++lane) {
      const int64_t row = pass_.first_row + std::min(lane, pass_.rows - 1);
      const float* from = static_cast<float*>(samples.data) +
                          row / samples.steps * samples.sample_stride +
                          row % samples.steps * samples.step_stride;
      for (int64_t i = 0; i < samples.features; ++i)
        into.x[i * pass_.width + lane] = from[i * samples.feature_stride];
    }
  }

  const float* change_of(int64_t place) const {
    return pass_.trains(place) ? vector_ + place : nullptr;
  }

  void forward(const LayerSpec& s, const Pair& in, Pair& out) {
    out.resize(s.outputs * pass_.width);
    if (s.kind == LayerKind::kActivation) {
      kernels_.activate(s.activation, 0, in.x, in.count, out.x, nullptr);
      std::copy_n(in.dx, in.count, out.dx);
      return kernels_.times_slope(s.activation, out.x, out.count, out.dx);
    }
    pass_.apply(pass_.weights(s.weight), s.outputs, s.inputs, in.x, pass_.weights(s.bias), out.x);
    pass_.apply(pass_.weights(s.weight), s.outputs, s.inputs, in.dx, change_of(s.bias), out.dx);
    if (const float* d_W = change_of(s.weight)) {
      float* term = term_.reserve(out.count);
      pass_.apply(d_W, s.outputs, s.inputs, in.x, nullptr, term);
      kernels_.add_scaled(out.dx, 1, term, out.count, out.dx);
    }
  }

  void backward(const LayerSpec& s, const Pair& in, const Pair& out) {
    if (s.kind == LayerKind::kActivation) {
      kernels_.times_slope(s.activation, out.x, out.count, g_.dx);
      for (int64_t i = 0; s.activation == Activation::kTanh && i < out.count; ++i)
        g_.dx[i] -= 2 * out.x[i] * out.dx[i] * g_.x[i];
      return kernels_.times_slope(s.activation, out.x, out.count, g_.x);
    }
    float* d_W = pass_.gradient_of(s.weight);
    pass_.add_gradient(d_W, pass_.gradient_of(s.bias), s.outputs, s.inputs, {g_.dx}, {in.x},
                       {0, 1});
    if (&s == network_.layers) return;
    pass_.add_gradient(d_W, nullptr, s.outputs, s.inputs, {g_.x}, {in.dx}, {0, 1});
    before_.resize(in.count);
    pass_.apply_transposed(pass_.weights(s.weight), s.outputs, s.inputs, g_.x, s.inputs, before_.x);
    pass_.apply_transposed(pass_.weights(s.weight), s.outputs, s.inputs, g_.dx, s.inputs,
                           before_.dx);
    if (d_W) {
      float* term = term_.reserve(in.count);
      pass_.apply_transposed(change_of(s.weight), s.outputs, s.inputs, g_.x, s.inputs, term);
      kernels_.add_scaled(before_.dx, 1, term, in.count, before_.dx);
    }
    std::swap(g_, before_);
  }

  const Kernels& kernels_;
  const Network& network_;
  Pass pass_;
  const float* vector_ = nullptr;
  std::vector<Pair> values_;
  Pair g_, before_;  // the deltas of a layer's output and of its input
  Buffer product_, term_;
};

}  // namespace

bool has_hessian_products(const Network& network, const Loss& loss) {
  const auto is_known = [](const LayerSpec& s) {
    const bool activates = s.kind == LayerKind::kActivation && s.activation <= Activation::kTanh;
    return s.source == 1 && s.groups == 1 && (s.kind == LayerKind::kLinear || activates);
  };
  return loss.kind == LossKind::kSquared && !loss.weighted &&
         std::all_of(network.layers, network.layers + network.count, is_known);
}

void fleet_hessian_products(const Kernels& kernels, Team& team, const Network& network,
                            const Loss& loss, const std::vector<Task>& tasks, const float* theta,
                            const float* vectors, float* products) {
  team.run(tasks.size(), [&] {
    HessianProduct product(kernels, network);
    for (int64_t t; (t = team.next()) >= 0;) {
      const int64_t at = t * network.size;
      product.run(tasks[t], loss.scale, theta + at, vectors + at, products + at);
      team.check();
    }
  });
}

}  // namespace subgd
