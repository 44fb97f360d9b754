// What a task's targets say about its outputs f, as in subgd_fast/posterior/likelihoods.py.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

namespace subgd {

enum class LikelihoodKind { kSquared, kCrossEntropy, kBinary };

// All arrays have `count` entries, with the `channels` of one place side by side. Near f, the cost
// of a change is |residuals - whiten(change)|^2 / 2, up to a constant.
class Likelihood {
 public:
  using Values = std::vector<double>;

  Likelihood(LikelihoodKind kind, const double* targets, Values precisions, int64_t channels,
             const double* f)
      : kind_(kind),
        y_(targets),
        w_(std::move(precisions)),
        channels_(channels),
        expected_(f, f + w_.size()),
        roots_(w_.size()),
        residuals_(w_.size()) {
    constexpr double kLeastProbability = 1e-8;
    if (kind == LikelihoodKind::kCrossEntropy) expected_ = log_probabilities(f);
    for (size_t i = 0; i < w_.size(); ++i) {
      double variance = 1;
      if (kind == LikelihoodKind::kCrossEntropy) variance = expected_[i] = std::exp(expected_[i]);
      if (kind == LikelihoodKind::kBinary)
        variance = (expected_[i] = sigmoid(f[i])) * sigmoid(-f[i]);
      variance = std::max(variance, kLeastProbability);
      roots_[i] = std::sqrt(w_[i] * variance);
      residuals_[i] = roots_[i] / variance * (y_[i] - expected_[i]);
    }
  }

  const Values& precisions() const { return w_; }
  const Values& residuals() const { return residuals_; }

  double cost(const double* f) const {
    const Values logs = kind_ == LikelihoodKind::kCrossEntropy ? log_probabilities(f) : Values();
    double sum = 0;
    for (size_t i = 0; i < w_.size(); ++i) {
      if (kind_ == LikelihoodKind::kSquared) sum += w_[i] * (y_[i] - f[i]) * (y_[i] - f[i]) / 2;
      if (kind_ == LikelihoodKind::kCrossEntropy) sum -= w_[i] * y_[i] * logs[i];
      if (kind_ == LikelihoodKind::kBinary)
        sum += w_[i] * (std::max(f[i], 0.) + std::log1p(std::exp(-std::abs(f[i]))) - y_[i] * f[i]);
    }
    return sum;
  }

  // Of changes [count][columns], in place. Where a precision is 0 they may be anything.
  template <class Number>
  void whiten(Number* changes, int64_t columns) const {
    const int64_t count = w_.size();
    std::vector<Number> mean(columns);
    for (int64_t i = 0; i < count; ++i) {
      if (kind_ == LikelihoodKind::kCrossEntropy && i % channels_ == 0) {
        std::fill(mean.begin(), mean.end(), 0);
        for (int64_t j = i; j < i + channels_; ++j) {
          for (int64_t k = 0; k < columns; ++k)
            mean[k] += Number(expected_[j]) * changes[j * columns + k];
        }
      }
      Number *row = changes + i * columns, root = Number(roots_[i]);
      for (int64_t k = 0; k < columns; ++k) row[k] = (row[k] - mean[k]) * root;
      if (!(w_[i] > 0)) std::fill_n(row, columns, 0);
    }
  }

 private:
  static double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

  Values log_probabilities(const double* f) const {
    Values logs(f, f + w_.size());
    for (auto first = logs.begin(); first < logs.end(); first += channels_) {
      const double top = *std::max_element(first, first + channels_);
      double total = 0;
      for (auto at = first; at < first + channels_; ++at) total += std::exp(*at -= top);
      for (auto at = first; at < first + channels_; ++at) *at -= std::log(total);
    }
    return logs;
  }

  LikelihoodKind kind_;
  const double* y_;
  Values w_;
  int64_t channels_;
  Values expected_, roots_, residuals_;
};

}  // namespace subgd
