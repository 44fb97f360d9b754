#include "cpu/losses.h"

#include <algorithm>
#include <cmath>

namespace subgd {
namespace {

template <class Value, class Slope>
double sum_residuals(const LossOperands& o, float factor, float* delta, Value value, Slope slope) {
  double sum = 0;
  for (int64_t feature = 0; feature < o.features; ++feature) {
    const float* outputs = o.outputs + feature * o.width;
    const float* targets = static_cast<const float*>(o.targets) + feature * o.feature_stride;
    for (int64_t row = 0; row < o.rows; ++row) {
      const float residual = outputs[row] - targets[o.offsets[row]];
      sum += value(residual);
      if (delta) delta[feature * o.width + row] = factor * slope(residual);
    }
  }
  return sum;
}

double sum_cross_entropy(const LossOperands& o, int64_t ignored, float factor, float* delta) {
  double sum = 0;
  for (int64_t row = 0; row < o.rows; ++row) {
    const int64_t label = static_cast<const int64_t*>(o.targets)[o.offsets[row]];
    if (label == ignored) continue;
    if (label < 0 || label >= o.features) return NAN;
    const auto logit = [&](int64_t k) { return o.outputs[k * o.width + row]; };
    float top = logit(0), others = 0;
    for (int64_t k = 1; k < o.features; ++k) top = std::max(top, logit(k));
    for (int64_t k = 0; k < o.features; ++k) {
      const float odds = std::exp(logit(k) - top);
      if (k != label) others += odds;
      if (delta) delta[k * o.width + row] = odds;
    }
    const float total = others + std::exp(logit(label) - top);
    sum += std::log(total) + (top - logit(label));
    if (!delta) continue;
    delta[label * o.width + row] = -others;  // p - 1, without cancelling
    for (int64_t k = 0; k < o.features; ++k) delta[k * o.width + row] *= factor / total;
  }
  return sum;
}

}  // namespace

double sum_loss(const Loss& loss, const LossOperands& o, float factor, float* delta) {
  if (delta) std::fill_n(delta, o.features * o.width, 0.f);
  const auto clipped = [limit = loss.delta](float r) { return std::clamp(r, -limit, limit); };
  switch (loss.kind) {
    case LossKind::kSquared:
      return sum_residuals(
          o, factor, delta, [](float r) { return r * r; }, [](float r) { return 2 * r; });
    case LossKind::kAbsolute:
      return sum_residuals(
          o, factor, delta, [](float r) { return std::abs(r); },
          [](float r) { return float((r > 0) - (r < 0)); });
    case LossKind::kHuber:
      return sum_residuals(
          o, factor, delta, [&](float r) { return clipped(r) * (r - clipped(r) / 2); }, clipped);
    default:
      return sum_cross_entropy(o, loss.ignored, factor, delta);
  }
}

}  // namespace subgd
