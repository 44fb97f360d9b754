#include "cpu/noise.h"

#include <cmath>
#include <numeric>

namespace subgd {
namespace {

using Values = std::vector<double>;

constexpr double kNegligible = 40, kChance = 2;
constexpr int64_t kLeastIndependent = 16;
constexpr int kRounds = 4;

// The residuals at the most probable z.
Values left_over(const Kernels& kernels, const System& system, double variance) {
  Values step(system.columns), left(system.rows);
  fleet_ridge({kernels, 1}, {system, 1}, &variance, step.data(), left.data());
  for (int64_t i = 0; i < system.rows; ++i) left[i] = system.y[i] - left[i];
  return left;
}

// 1 + 2 sum(rho), over the lags before the first whose correlation rho could be chance.
double correlation_length(const Values& left, double observed, int64_t stride) {
  const double squares = std::inner_product(left.begin(), left.end(), left.begin(), 0.0);
  const double most = observed / kLeastIndependent;
  double length = 1;
  for (size_t lag = stride; lag < left.size() && length < most; lag += stride) {
    const double rho =
        std::inner_product(left.begin() + lag, left.end(), left.begin(), 0.0) / squares;
    if (!(rho > kChance / std::sqrt(observed))) break;
    length += 2 * rho;
  }
  return std::max(std::min(length, most), 1.0);
}

}  // namespace

Noise estimate_noise(const Kernels& kernels, const System& system, double observed,
                     const NoiseModel& model, int64_t task) {
  const int64_t count = model.levels;
  Values variances(count), logs(count);
  for (int64_t i = 0; i < count; ++i) variances[i] = std::exp(2 * model.grid[i]);
  fleet_evidence({kernels, 1}, {system, 1}, variances.data(), count, logs.data());
  for (int64_t i = 0; i < count; ++i) {
    logs[i] += model.log_priors[task * count + i] - observed * model.grid[i];
  }
  int64_t peak = std::max_element(logs.begin(), logs.end()) - logs.begin();
  double total = 0, first = 0, second = 0;
  for (int64_t i = 0; i < count; ++i) {
    const double p = std::exp(std::max(logs[i] - logs[peak], -kNegligible));
    total += p, first += p * model.grid[i], second += p * model.grid[i] * model.grid[i];
  }
  double mean = first / total;
  const double variance = second / total - mean * mean, spacing = model.grid[1] - model.grid[0];
  if (!(variance > spacing * spacing / 4)) {  // narrower than the grid: a parabola finds its peak
    peak = std::clamp<int64_t>(peak, 1, count - 2);
    const double below = logs[peak - 1], top = logs[peak], above = logs[peak + 1];
    const double shift = (above - below) / (2 * top - above - below) / 2;
    mean = model.grid[peak] + spacing * (std::isnan(shift) ? 0 : std::clamp(shift, -1.0, 1.0));
  }

  Noise noise;
  noise.level = std::max(std::exp(mean), model.floors[task]);
  noise.doubt = std::exp(std::min(variance, std::log(3.0)));
  // A looser fit leaves smoother residuals, hence the rounds.
  for (int round = 0; round < kRounds && observed > kLeastIndependent; ++round) {
    const double before = noise.length;
    const Values left = left_over(kernels, system, noise.variance());
    noise.length = correlation_length(left, observed, model.stride);
    if (noise.length == before) break;
  }
  return noise;
}

}  // namespace subgd
