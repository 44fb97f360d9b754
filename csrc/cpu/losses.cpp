#include "cpu/losses.h"

#include <algorithm>
#include <cmath>

namespace subgd {
namespace {

struct Term {
  float value, slope;
};

float target_at(const LossOperands& o, int64_t feature, int64_t row) {
  return static_cast<const float*>(o.targets)[feature * o.feature_stride + o.offsets[row]];
}

// Of term(output, target). What has weight 0 may be anything.
template <class Of>
double sum_terms(const Loss& loss, const LossOperands& o, float factor, float* delta, Of term) {
  double sum = 0;
  for (int64_t feature = 0; feature < o.features; ++feature) {
    for (int64_t row = 0, at = feature * o.width; row < o.rows; ++row, ++at) {
      const float weight = loss.weighted ? target_at(o, o.features + feature, row) : 1;
      if (weight == 0) continue;
      const auto [value, slope] = term(o.outputs[at], target_at(o, feature, row));
      sum += weight * value;
      if (delta) delta[at] = factor * weight * slope;
    }
  }
  return sum;
}

Term softplus(float x) {
  const float small = std::exp(-std::abs(x));
  return {std::max(x, 0.f) + std::log1p(small), (x < 0 ? small : 1) / (1 + small)};
}

Term logistic(float logit, float target) {
  const Term positive = softplus(-logit), negative = softplus(logit);
  return {target * positive.value + (1 - target) * negative.value,
          (1 - target) * negative.slope - target * positive.slope};
}

// With torch's bounds on the logarithms and on the slope.
Term binary(float p, float target) {
  if (!(p >= 0 && p <= 1 && target >= 0 && target <= 1)) return {NAN, NAN};
  const float yes = std::max(std::log(p), -100.f), no = std::max(std::log1p(-p), -100.f);
  return {-target * yes - (1 - target) * no, (p - target) / std::max(p * (1 - p), 1e-12f)};
}

// The first half of the features are means. As in torch, the gradient passes the variance's bound.
double sum_gaussian(const Loss& loss, const LossOperands& o, float factor, float* delta) {
  const int64_t means = o.features / 2, half = means * o.width;
  double sum = 0;
  for (int64_t feature = 0; feature < means; ++feature) {
    for (int64_t row = 0, at = feature * o.width; row < o.rows; ++row, ++at) {
      const float weight = loss.weighted ? target_at(o, means + feature, row) : 1;
      if (weight == 0) continue;
      const float raw = o.outputs[half + at], residual = o.outputs[at] - target_at(o, feature, row);
      Term link = {raw, 1};
      if (loss.link == Link::kExp) link.value = link.slope = std::exp(raw);
      if (loss.link == Link::kSoftplus) link = softplus(raw);
      const float given = link.value + loss.offset,
                  variance = given < 0 ? NAN : std::max(given, loss.delta);
      const float ratio = residual / variance;
      sum += weight * (std::log(variance) + residual * ratio) / 2;
      if (!delta) continue;
      delta[at] = factor * weight * ratio;
      delta[half + at] = factor * weight * link.slope * (1 / variance - ratio * ratio) / 2;
    }
  }
  return sum;
}

double sum_cross_entropy(const Loss& loss, const LossOperands& o, float factor, float* delta) {
  double sum = 0;
  for (int64_t row = 0; row < o.rows; ++row) {
    const float weight = loss.weighted ? target_at(o, 1, row) : 1;
    if (weight == 0) continue;
    if (loss.weighted && !(std::abs(target_at(o, 0, row)) <= 0x1p24f)) return NAN;
    const int64_t label = loss.weighted ? int64_t(target_at(o, 0, row))
                                        : static_cast<const int64_t*>(o.targets)[o.offsets[row]];
    if (label == loss.ignored) continue;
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
    sum += weight * (std::log(total) + (top - logit(label)));
    if (!delta) continue;
    delta[label * o.width + row] = -others;  // p - 1, without cancelling
    for (int64_t k = 0; k < o.features; ++k) delta[k * o.width + row] *= factor * weight / total;
  }
  return sum;
}

}  // namespace

double sum_loss(const Loss& loss, const LossOperands& o, float factor, float* delta) {
  if (delta) std::fill_n(delta, o.features * o.width, 0.f);
  const auto sum = [&](auto term) { return sum_terms(loss, o, factor, delta, term); };
  const float limit = loss.delta;
  switch (loss.kind) {
    case LossKind::kSquared:
      return sum([](float y, float t) { return Term{(y - t) * (y - t), 2 * (y - t)}; });
    case LossKind::kAbsolute:
      return sum([](float y, float t) { return Term{std::abs(y - t), float((y > t) - (y < t))}; });
    case LossKind::kHuber:
      return sum([=](float y, float t) {
        const float clipped = std::clamp(y - t, -limit, limit);
        return Term{clipped * (y - t - clipped / 2), clipped};
      });
    case LossKind::kLogistic:
      return sum(logistic);
    case LossKind::kBinary:
      return sum(binary);
    case LossKind::kPoisson:
      return sum([](float y, float t) { return Term{std::exp(y) - t * y, std::exp(y) - t}; });
    case LossKind::kPoissonRate:
      return sum(
          [=](float y, float t) { return Term{y - t * std::log(y + limit), 1 - t / (y + limit)}; });
    case LossKind::kGaussian:
      return sum_gaussian(loss, o, factor, delta);
    default:
      return sum_cross_entropy(loss, o, factor, delta);
  }
}

}  // namespace subgd
