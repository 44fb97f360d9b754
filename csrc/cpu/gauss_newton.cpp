#include "cpu/gauss_newton.h"

#include <cmath>
#include <numeric>

#include "cpu/jacobians.h"

namespace subgd {
namespace {

using Values = std::vector<double>;

// gauss_newton.py and damping.py give the reasons for these.
constexpr int64_t kEasedSteps = 4, kTries = 8;
constexpr double kEasing = 0.05, kDoubtfulNoise = 1.5, kDoubtfulShare = 0.1, kHuge = 1e36;
constexpr double kDampingFactor = 4, kGoodShare = 0.25;

double dot(const Values& a, const Values& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

struct Point {
  Values z, f;
  double gain = 0;  // how far the objective has fallen
};

// One task, on one thread.
class Fit {
 public:
  Fit(const Kernels& kernels, Team& team, const Network& network, const GaussNewton& job, int64_t t)
      : kernels_(kernels),
        alone_(1, [&team](int64_t) { team.check(); }),
        network_(network),
        job_(job),
        task_(t),
        m_(job.request.count),
        r_(job.request.rank),
        y_(job.targets + t * m_),
        w_(job.precisions + t * m_),
        observed_(std::count_if(w_, w_ + m_, [](double w) { return w > 0; })),
        narrow_z_(r_),
        J_(m_ * r_),
        s_(std::min(m_, r_)),
        vectors_(s_.size() * s_.size()),
        residuals_(m_),
        at_{{job.z + t * r_, job.z + (t + 1) * r_},
            {job.outputs + t * m_, job.outputs + (t + 1) * m_}} {
    const IndexedOutputs& all = job.request;
    const auto indices = all.output_indices.begin() + t * m_;
    request_ = {all.base,        all.directions,          r_, narrow_z_.data(),
                {all.inputs[t]}, {indices, indices + m_}, m_};
  }

  void run() {
    Noise noise;
    double spread = 0;
    int64_t steps = 0;
    bool moving = true, diverged = false;
    for (int64_t step = 0; step < job_.max_steps && moving; ++step) {
      linearize();
      const double energy = std::accumulate(s_.begin(), s_.end(), 0.0);
      const double squares = dot(residuals_, residuals_), count = std::max(observed_, 1.0);
      if (!(energy + squares < kHuge)) {
        diverged = true, moving = false, steps = 0;
        at_.z.assign(r_, 0.0);
        break;
      }
      if (job_.noise.levels) {
        const Values center = center_for(0);
        noise = estimate_noise(kernels_, system(residuals_, center), observed_, job_.noise, task_);
      }
      const bool easing = step < std::min(kEasedSteps, job_.max_steps - 1);
      const double eased = easing ? kEasing * squares / count : 0;
      at_ = search(std::max(noise.variance(), eased));
      steps += at_.gain > 0;
      spread = std::sqrt(energy / count);
      const bool doubtful =
          noise.level > std::max(kDoubtfulShare * spread, kDoubtfulNoise * job_.typical_level);
      moving = at_.gain > job_.tolerance / (doubtful ? 100 : 1) || eased > noise.variance();
    }
    std::copy(at_.z.begin(), at_.z.end(), job_.z + task_ * r_);
    std::copy(at_.f.begin(), at_.f.end(), job_.outputs + task_ * m_);
    job_.levels[task_] = noise.level, job_.doubts[task_] = noise.doubt;
    job_.lengths[task_] = noise.length, job_.spreads[task_] = spread;
    job_.steps[task_] = steps, job_.diverged[task_] = diverged, job_.moving[task_] = moving;
  }

 private:
  void linearize() {
    std::copy(at_.z.begin(), at_.z.end(), narrow_z_.begin());
    fleet_jacobians(kernels_, alone_, network_, request_, J_.data());
    for (int64_t i = 0; i < m_; ++i) {
      const double root = std::sqrt(w_[i]);
      residuals_[i] = root * (y_[i] - at_.f[i]);
      for (int64_t k = i * r_; k < (i + 1) * r_; ++k) J_[k] = w_[i] > 0 ? J_[k] * float(root) : 0;
    }
    fleet_spectra({kernels_, 1}, {system(residuals_, at_.z), 1}, s_.data(), vectors_.data());
  }

  // The best point that ever more damping finds on the present Jacobian.
  Point search(double variance) {
    const double start = objective(at_, variance);
    Point best = {at_.z, at_.f};
    Values d(r_), Jd(m_), bent(r_), unused(m_), y(m_);
    const auto reach = [&](const Values& change) {
      Point there = moved_by(change);
      there.gain = start - objective(there, variance);
      if (there.gain > best.gain) best = there;
      return there;
    };
    for (int64_t attempt = 0; attempt < kTries; ++attempt) {
      const Values center = center_for(damping_);
      const double ridge = variance * (1 + damping_);
      fleet_ridge({kernels_, 1}, {system(residuals_, center), 1}, &ridge, d.data(), Jd.data());
      const double promised =
          (dot(Jd, residuals_) - dot(Jd, Jd) / 2) / variance - dot(d, at_.z) - dot(d, d) / 2;
      // A second attempt allows for how the outputs bent on the way, with no new Jacobian.
      const Point first = reach(d);
      for (int64_t i = 0; i < m_; ++i) {
        const double bend = std::sqrt(w_[i]) * (first.f[i] - at_.f[i]) - Jd[i];
        y[i] = residuals_[i] - (std::isfinite(bend) ? bend : 0);
      }
      fleet_ridge({kernels_, 1}, {system(y, center), 1}, &ridge, bent.data(), unused.data());
      reach(bent);
      if (!(best.gain < kGoodShare * promised && promised > job_.tolerance)) break;
      const double curvature = 2 * promised / dot(d, d);
      damping_ =
          kDampingFactor * damping_ + (std::isfinite(curvature) ? std::max(curvature, 1.0) : 1);
    }
    damping_ /= kDampingFactor;
    return best;
  }

  Point moved_by(const Values& change) {
    Point there = at_;
    for (int64_t k = 0; k < r_; ++k) narrow_z_[k] = float(there.z[k] += change[k]);
    std::vector<float> f(m_);
    fleet_indexed_outputs(kernels_, alone_, network_, request_, f.data());
    for (int64_t i = 0; i < m_; ++i) there.f[i] = w_[i] > 0 ? f[i] : 0;
    return there;
  }

  double objective(const Point& point, double variance) const {
    double squares = 0;
    for (int64_t i = 0; i < m_; ++i) squares += w_[i] * (y_[i] - point.f[i]) * (y_[i] - point.f[i]);
    return (squares / variance + dot(point.z, point.z)) / 2;
  }

  Values center_for(double damping) const {
    Values center = at_.z;
    for (double& entry : center) entry /= -(1 + damping);
    return center;
  }

  System system(const Values& y, const Values& center) const {
    return {J_.data(), m_, r_, s_.data(), vectors_.data(), y.data(), center.data()};
  }

  const Kernels& kernels_;
  Team alone_;
  const Network& network_;
  const GaussNewton& job_;
  const int64_t task_, m_, r_;
  const double *const y_, *const w_;
  const double observed_;
  std::vector<float> narrow_z_, J_;
  Values s_, vectors_, residuals_;
  Point at_;
  IndexedOutputs request_;
  double damping_ = 0;
};

}  // namespace

void fleet_gauss_newton(const Kernels& kernels, Team& team, const Network& network,
                        const GaussNewton& job) {
  team.run(job.request.inputs.size(), [&] {
    for (int64_t task; (task = team.next()) >= 0;) Fit(kernels, team, network, job, task).run();
  });
}

}  // namespace subgd
