#include "cpu/noise.h"

#include <cfloat>
#include <cmath>
#include <numeric>

namespace subgd {
namespace {

using Values = std::vector<double>;

constexpr double kNegligible = 40, kChance = 2;
constexpr int64_t kLeastIndependent = 16;
constexpr int kRounds = 4;
constexpr double kGuessCount = 4, kFurthestChannel = 6;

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

// The share of observation i that the fit follows.
double leverage(const System& system, int64_t i, double variance) {
  const int64_t k = std::min(system.rows, system.columns);
  const float* row = system.J + i * system.columns;
  double sum = 0;
  for (int64_t j = 0; j < k; ++j) {
    const double* vector = system.vectors + j * k;
    const bool of_rows = system.rows <= system.columns;
    const double along = of_rows ? vector[i] : std::inner_product(vector, vector + k, row, 0.0);
    sum += along * along * (of_rows ? system.s[j] : 1) / (system.s[j] + variance);
  }
  return sum;
}

// Never subnormal.
float bounded_exp(float log) { return std::exp(std::max(log, float(-kNegligible))); }

}  // namespace

Noise::Noise(const Kernels& kernels, const NoiseArrays& arrays)
    : kernels_(kernels), a_(arrays), floors_(a_.tasks) {
  for (int64_t i = 0; i < a_.grid_size; ++i) variances_.push_back(std::exp(2 * a_.grid[i]));
  if (!a_.family_count) return;
  squares_.resize(a_.tasks * a_.channels), freedom_.resize(squares_.size());
  probabilities_.assign(a_.tasks * a_.grid_size, 1.f);
  const int64_t width = round_up(a_.family_count, kernels.lanes);
  by_level_.resize(a_.grid_size * width);
  for (int64_t f = 0; f < a_.family_count; ++f) {
    for (int64_t i = 0; i < a_.grid_size; ++i)
      by_level_[i * width + f] = a_.families[f * a_.grid_size + i];
  }
}

Values Noise::precisions(int64_t task, const Observations& seen) const {
  Values w(seen.indices.size());
  for (size_t i = 0; i < w.size(); ++i) {
    const double scale = a_.scales[task * a_.channels + seen.indices[i] % a_.channels];
    w[i] = seen.weights[i] / (scale * scale);
  }
  return w;
}

void Noise::observe(int64_t task, const Observations& seen, const Values& precisions,
                    const System& system) {
  const int64_t count = a_.grid_size;
  if (!count) return;
  Values logs(count);
  fleet_evidence({kernels_, 1}, {system, 1}, variances_.data(), count, logs.data());
  for (int64_t i = 0; i < count; ++i) logs[i] -= seen.observed * a_.grid[i];
  const double top = *std::max_element(logs.begin(), logs.end());
  for (int64_t i = 0, at = task * count; i < count; ++i, ++at) {
    a_.evidence[at] = float(std::max(logs[i] - top, -1e30));
    if (a_.family_count) probabilities_[at] = bounded_exp(a_.evidence[at]);
  }
  double squares = 0;
  for (size_t i = 0; i < precisions.size(); ++i)
    squares += precisions[i] * seen.targets[i] * seen.targets[i];
  floors_[task] = FLT_EPSILON / 2 * std::sqrt(squares / std::max(seen.observed, 1.0));
  estimate(task);

  // A looser fit leaves smoother residuals, hence the rounds.
  double& length = a_.lengths[task] = 1;
  for (int round = 0; round < kRounds && seen.observed > kLeastIndependent; ++round) {
    const double before = length;
    length =
        correlation_length(left_over(kernels_, system, variance(task)), seen.observed, a_.channels);
    if (length == before) break;
  }
  if (a_.family_count && a_.channels > 1) count_by_channel(task, seen, system);
}

void Noise::estimate(int64_t task) {
  const int64_t count = a_.grid_size;
  const auto log = [&](int64_t i) {
    return a_.evidence[task * count + i] + a_.log_priors[task * count + i];
  };
  int64_t peak = 0;
  for (int64_t i = 1; i < count; ++i) peak = log(i) > log(peak) ? i : peak;
  double total = 0, first = 0, second = 0;
  for (int64_t i = 0; i < count; ++i) {
    const double p = bounded_exp(log(i) - log(peak));
    total += p, first += p * a_.grid[i], second += p * a_.grid[i] * a_.grid[i];
  }
  double mean = first / total;
  const double variance = second / total - mean * mean, spacing = a_.grid[1] - a_.grid[0];
  if (!(variance > spacing * spacing / 4)) {  // narrower than the grid: a parabola finds its peak
    peak = std::clamp<int64_t>(peak, 1, count - 2);
    const double below = log(peak - 1), top = log(peak), above = log(peak + 1);
    const double shift = (above - below) / (2 * top - above - below) / 2;
    mean = a_.grid[peak] + spacing * (std::isnan(shift) ? 0 : std::clamp(shift, -1.0, 1.0));
  }
  a_.levels[task] = std::max(std::exp(mean), floors_[task]);
  a_.doubts[task] = std::exp(std::min(variance, std::log(3.0)));
}

void Noise::count_by_channel(int64_t task, const Observations& seen, const System& system) {
  const double variance = a_.levels[task] * a_.levels[task];
  const Values left = left_over(kernels_, system, variance);
  double *squares = &squares_[task * a_.channels], *freedom = &freedom_[task * a_.channels];
  std::fill_n(squares, a_.channels, 0.0), std::fill_n(freedom, a_.channels, 0.0);
  for (int64_t i = 0; i < system.rows; ++i) {
    const int64_t channel = seen.indices[i] % a_.channels;
    squares[channel] += left[i] * left[i] / variance;
    if (seen.weights[i] > 0) freedom[channel] += std::max(1 - leverage(system, i, variance), 0.0);
  }
}

const float* Noise::marginals(Range tasks, const float* by_level, int64_t width,
                              Buffer& buffer) const {
  float* found = buffer.reserve(kChunk * width);
  kernels_.matmul({&probabilities_[tasks.begin * a_.grid_size], a_.grid_size, 1, by_level, width,
                   found, width, tasks.end - tasks.begin, a_.grid_size, width, nullptr, false});
  return found;
}

Values Noise::log_posterior(Team& team) const {
  // The parts depend on the tasks alone, so that the threads do not change the sum.
  const int64_t chunks = (a_.tasks + kChunk - 1) / kChunk, parts = std::min<int64_t>(chunks, 64);
  const int64_t count = a_.family_count, width = by_level_.size() / a_.grid_size;
  Values sums(parts * count), logs(a_.belief, a_.belief + count);
  team.run(parts, [&] {
    Buffer buffer;
    Values products(count);
    for (int64_t part; (part = team.next()) >= 0;) {
      for (int64_t first = part * kChunk; first < a_.tasks; first += parts * kChunk) {
        const Range tasks = {first, std::min(first + kChunk, a_.tasks)};
        const float* found = marginals(tasks, by_level_.data(), width, buffer);
        std::fill(products.begin(), products.end(), 1.0);
        for (int64_t t = tasks.begin; t < tasks.end; ++t, found += width) {
          for (int64_t f = 0; f < count; ++f) products[f] *= found[f];
        }
        for (int64_t f = 0; f < count; ++f) sums[part * count + f] += std::log(products[f]);
      }
    }
  });
  for (int64_t part = 0; part < parts; ++part) {
    for (int64_t f = 0; f < count; ++f) logs[f] += sums[part * count + f];
  }
  return logs;
}

double Noise::pool(Team& team) {
  if (!a_.family_count) return 0;
  const Values logs = log_posterior(team);
  const double top = *std::max_element(logs.begin(), logs.end());
  const int64_t levels = a_.grid_size, padded = round_up(levels, kernels_.lanes);
  std::vector<int64_t> likely;
  for (int64_t f = 0; f < a_.family_count; ++f) {
    if (logs[f] - top > -2 * kNegligible) likely.push_back(f);
  }
  const int64_t count = likely.size(), width = round_up(count, kernels_.lanes);
  std::vector<float> by_level(levels * width), by_family(count * padded), belief(count);
  for (int64_t f = 0; f < count; ++f) {
    belief[f] = float(std::exp(logs[likely[f]] - top));
    for (int64_t i = 0; i < levels; ++i)
      by_level[i * width + f] = by_family[f * padded + i] = a_.families[likely[f] * levels + i];
  }
  team.run(count ? (a_.tasks + kChunk - 1) / kChunk : 0, [&] {
    Buffer buffer;
    std::vector<float> from_the_others(kChunk * count), priors(kChunk * padded);
    for (int64_t chunk; (chunk = team.next()) >= 0;) {
      const Range tasks = {chunk * kChunk, std::min((chunk + 1) * kChunk, a_.tasks)};
      const int64_t rows = tasks.end - tasks.begin;
      const float *found = marginals(tasks, by_level.data(), width, buffer),
                  least = bounded_exp(-INFINITY);
      for (int64_t row = 0; row < rows; ++row) {
        float* own = &from_the_others[row * count];
        for (int64_t f = 0; f < count; ++f) own[f] = belief[f] / found[row * width + f];
        const float scale = 1 / *std::max_element(own, own + count);
        for (int64_t f = 0; f < count; ++f) own[f] = std::max(own[f] * scale, least);
      }
      kernels_.matmul({from_the_others.data(), count, 1, by_family.data(), padded, priors.data(),
                       padded, rows, count, padded, nullptr, false});
      for (int64_t t = tasks.begin; t < tasks.end; ++t) {
        for (int64_t i = 0; i < levels; ++i)
          a_.log_priors[t * levels + i] = std::log(priors[(t - tasks.begin) * padded + i]);
        estimate(t);
      }
    }
  });
  return a_.channels > 1 ? rescale_channels() : 0;
}

// MacKay's rule: a channel's squared residuals over the freedom that the fit left it.
double Noise::rescale_channels() {
  const int64_t channels = a_.channels;
  Values from_guess(channels);
  for (int64_t c = 0; c < channels; ++c) {
    double squares = 0, freedom = 0;
    for (int64_t at = c; at < a_.tasks * channels; at += channels)
      squares += squares_[at], freedom += freedom_[at];
    const double ratio = squares / freedom, by_guess = std::log(a_.guess[c] / a_.scales[c]);
    const double by_data = std::log(std::isnan(ratio) ? 1 : std::clamp(ratio, 1e-4, 1e4)) / 2;
    const double change = (freedom * by_data + kGuessCount * by_guess) / (freedom + kGuessCount);
    from_guess[c] = std::clamp(change - by_guess, -kFurthestChannel, kFurthestChannel);
  }
  const double mean = std::accumulate(from_guess.begin(), from_guess.end(), 0.0) / channels;
  double largest = 0;
  for (int64_t c = 0; c < channels; ++c) {
    const double scale = a_.guess[c] * std::exp(from_guess[c] - mean), ratio = a_.scales[c] / scale;
    largest = std::max(largest, std::abs(std::log(ratio)));
    for (int64_t at = c; at < a_.tasks * channels; at += channels)
      squares_[at] *= ratio * ratio, a_.scales[at] = scale;
  }
  return largest;
}

}  // namespace subgd
