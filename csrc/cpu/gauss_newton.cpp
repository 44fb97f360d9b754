#include "cpu/gauss_newton.h"

#include <cmath>
#include <numeric>

#include "cpu/jacobians.h"

namespace subgd {
namespace {

using Values = std::vector<double>;

// gauss_newton.py and damping.py give the reasons for these.
constexpr int64_t kEasedSteps = 4, kTries = 8;
constexpr double kEasing = 0.05, kDoubtfulNoise = 1.5, kDoubtfulShare = 0.1, kScaleDrift = 0.1;
constexpr double kHuge = 1e36, kDampingFactor = 4, kGoodShare = 0.25;

double dot(const Values& a, const Values& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

// What a task carries from one step to the next, beside the job's arrays.
struct Progress {
  double damping = 0, gain = 0, drift = 0, sensitivity = 0;
};

struct Point {
  Values z, f;
  double gain = 0;  // how far the objective has fallen
};

// One step of one task: the search for ever more damping on one Jacobian. It proposes points, and
// is told their outputs, so that several searches can work out their weights together.
class Step {
 public:
  Step(const Kernels& kernels, const GaussNewton& job, Noise& noise, int64_t task,
       Progress& progress)
      : seen(job.tasks[task]),
        kernels_(kernels),
        job_(job),
        noise_(noise),
        task_(task),
        progress_(progress),
        m_(seen.indices.size()),
        r_(job.subspace.rank),
        here_{{job.z + task * r_, job.z + (task + 1) * r_}, {seen.outputs, seen.outputs + m_}},
        best_(here_),
        likelihood_(job.likelihood, seen.targets, noise.precisions(task, seen), seen.channels,
                    seen.outputs),
        J_(m_ * r_),
        s_(std::min(m_, r_)),
        vectors_(s_.size() * s_.size()),
        d_(r_),
        Jd_(m_) {}

  const Observations& seen;

  float* jacobian() { return J_.data(); }
  const double* proposal() const { return trial_.z.data(); }

  // Once the Jacobian is there. Returns whether there is a proposal.
  bool start(double easing) {
    const Values& residuals = likelihood_.residuals();
    likelihood_.whiten(J_.data(), r_);
    const Values center = center_for(0);
    fleet_spectra({kernels_, 1}, {system(residuals, center), 1}, s_.data(), vectors_.data());
    const double energy = std::accumulate(s_.begin(), s_.end(), 0.0);
    const double squares = dot(residuals, residuals), count = std::max(seen.observed, 1.0);
    if (!(energy + squares < kHuge)) {
      job_.diverged[task_] = true, job_.steps[task_] = 0;
      std::fill_n(job_.z + task_ * r_, r_, 0.0);
      return false;
    }
    noise_.observe(task_, seen, likelihood_.precisions(), system(residuals, center));
    job_.spreads[task_] = std::sqrt(energy / count);
    variance_ = std::max(noise_.variance(task_), easing * squares / count);
    start_ = objective(here_);
    propose();
    return true;
  }

  // The outputs at the proposal. Returns whether there is another.
  bool reach(const float* outputs) {
    trial_.f.resize(m_);
    for (int64_t i = 0; i < m_; ++i) trial_.f[i] = seen.weights[i] > 0 ? outputs[i] : 0;
    trial_.gain = start_ - objective(trial_);
    if (trial_.gain > best_.gain) best_ = trial_;
    if ((is_bent_ = !is_bent_)) return propose_bent(), true;
    if (best_.gain < kGoodShare * promised_ && promised_ > job_.tolerance) {
      const double curvature = 2 * promised_ / dot(d_, d_);
      progress_.damping = kDampingFactor * progress_.damping +
                          (std::isfinite(curvature) ? std::max(curvature, 1.0) : 1);
      if (++tries_ < kTries) return propose(), true;
    }
    return finish(), false;
  }

 private:
  void propose() {
    const Values& residuals = likelihood_.residuals();
    ridge(residuals, d_, Jd_);
    promised_ =
        (dot(Jd_, residuals) - dot(Jd_, Jd_) / 2) / variance_ - dot(d_, here_.z) - dot(d_, d_) / 2;
    move_by(d_);
  }

  // A second attempt allows for how the outputs bent on the way, with no new Jacobian.
  void propose_bent() {
    Values y(m_), d(r_), unused(m_);
    for (int64_t i = 0; i < m_; ++i) y[i] = trial_.f[i] - here_.f[i];
    likelihood_.whiten(y.data(), 1);
    for (int64_t i = 0; i < m_; ++i)
      y[i] = likelihood_.residuals()[i] - (std::isfinite(y[i] - Jd_[i]) ? y[i] - Jd_[i] : 0);
    ridge(y, d, unused);
    move_by(d);
  }

  void finish() {
    const double variance = noise_.variance(task_);
    std::copy(best_.z.begin(), best_.z.end(), job_.z + task_ * r_);
    std::copy(best_.f.begin(), best_.f.end(), seen.outputs);
    job_.steps[task_] += best_.gain > 0;
    job_.moving[task_] = best_.gain > job_.tolerance || variance_ > variance;
    fleet_ridge({kernels_, 1}, {system(Values(m_), best_.z), 1}, &variance, d_.data(), Jd_.data());
    progress_ = {progress_.damping / kDampingFactor, best_.gain, 0, 2 * dot(best_.z, d_)};
    job_.narrowing[task_] = 0;
    for (const double s : s_) job_.narrowing[task_] += std::log1p(s / variance) / 2;
  }

  void ridge(const Values& y, Values& d, Values& Jd) const {
    const double strength = variance_ * (1 + progress_.damping);
    fleet_ridge({kernels_, 1}, {system(y, center_for(progress_.damping)), 1}, &strength, d.data(),
                Jd.data());
  }

  void move_by(const Values& d) {
    trial_.z = here_.z;
    for (int64_t k = 0; k < r_; ++k) trial_.z[k] += d[k];
  }

  double objective(const Point& point) const {
    return likelihood_.cost(point.f.data()) / variance_ + dot(point.z, point.z) / 2;
  }

  Values center_for(double damping) const {
    Values center = here_.z;
    for (double& entry : center) entry /= -(1 + damping);
    return center;
  }

  System system(const Values& y, const Values& center) const {
    return {J_.data(), m_, r_, s_.data(), vectors_.data(), y.data(), center.data()};
  }

  const Kernels& kernels_;
  const GaussNewton& job_;
  Noise& noise_;
  const int64_t task_;
  Progress& progress_;
  const int64_t m_, r_;
  const Point here_;
  Point best_, trial_;
  const Likelihood likelihood_;
  std::vector<float> J_;
  Values s_, vectors_, d_, Jd_;
  double variance_ = 0, start_ = 0, promised_ = 0;
  int64_t tries_ = 0;
  bool is_bent_ = false;
};

class Fit {
 public:
  Fit(const Kernels& kernels, Team& team, const Network& network, const GaussNewton& job)
      : kernels_(kernels),
        team_(team),
        network_(network),
        job_(job),
        directions_(kernels, network, job.subspace),
        noise_(kernels, job.noise),
        progress_(job.tasks.size()) {}

  void run() {
    std::vector<int64_t> moving(job_.tasks.size());
    std::iota(moving.begin(), moving.end(), 0);
    const int64_t eased =
        job_.likelihood == LikelihoodKind::kSquared ? std::min(kEasedSteps, job_.max_steps - 1) : 0;
    for (int64_t step = 0; step < job_.max_steps && !moving.empty(); ++step) {
      step_all(moving, step < eased ? kEasing : 0);
      moving = pool_noise();
      team_.advance(1);
    }
  }

 private:
  // A task that is done makes room for the next, so that the group stays full.
  void step_all(const std::vector<int64_t>& tasks, double easing) {
    struct Member {
      std::unique_ptr<Step> step;
      bool is_new;
    };
    const size_t most = GroupWeights::tasks_in_a_group(team_, network_, tasks.size());
    team_.run(tasks.size(), [&] {
      GroupWeights weights(kernels_, directions_);
      Differentiator differentiator(kernels_, network_, team_, directions_);
      OutputPicker picker(kernels_, network_, team_);
      std::vector<Member> group;
      Buffer buffer;
      while (true) {
        for (size_t i = 0; i < group.size(); ++i) weights.set(i, group[i].step->proposal());
        for (int64_t item; group.size() < most && (item = team_.next()) >= 0;) {
          const int64_t task = tasks[item];
          weights.set(group.size(), job_.z + task * job_.subspace.rank);
          group.push_back(
              {std::make_unique<Step>(kernels_, job_, noise_, task, progress_[task]), true});
        }
        if (group.empty()) return;
        weights.compute(group.size());
        for (size_t i = 0; i < group.size(); ++i) {
          auto& [step, is_new] = group[i];
          const float* theta = weights.theta(i);
          float* outputs = buffer.reserve(step->seen.indices.size());
          is_new ? differentiator.run(theta, step->seen, step->jacobian())
                 : picker.run(theta, step->seen, outputs);
          if (!(is_new ? step->start(easing) : step->reach(outputs))) step.reset();
          is_new = false;
        }
        group.erase(std::remove_if(group.begin(), group.end(),
                                   [](const Member& member) { return !member.step; }),
                    group.end());
      }
    });
  }

  // Returns the tasks that go on. One that had stopped is taken up again if its new noise would
  // move it.
  std::vector<int64_t> pool_noise() {
    const int64_t count = job_.tasks.size();
    const double* levels = job_.noise.levels;
    const Values before(levels, levels + count);
    const bool rescaled = noise_.pool(team_) > kScaleDrift;
    Values sorted(levels, levels + count);
    std::nth_element(sorted.begin(), sorted.begin() + (count - 1) / 2, sorted.end());
    const double typical =
        std::isnan(job_.typical_level) ? sorted[(count - 1) / 2] : job_.typical_level;
    std::vector<int64_t> moving;
    for (int64_t t = 0; t < count; ++t) {
      Progress& own = progress_[t];
      own.drift += std::log(levels[t] / before[t]);
      const bool drifted = own.drift * own.drift * own.sensitivity > job_.tolerance / 10;
      const bool doubtful =
          levels[t] > std::max(kDoubtfulShare * job_.spreads[t], kDoubtfulNoise * typical) &&
          own.gain > job_.tolerance / 100;
      job_.moving[t] = !job_.diverged[t] && (job_.moving[t] || drifted || rescaled || doubtful);
      if (job_.moving[t]) moving.push_back(t);
    }
    return moving;
  }

  const Kernels& kernels_;
  Team& team_;
  const Network& network_;
  const GaussNewton& job_;
  const Directions directions_;
  Noise noise_;
  std::vector<Progress> progress_;
};

}  // namespace

void fleet_gauss_newton(const Kernels& kernels, Team& team, const Network& network,
                        const GaussNewton& job) {
  const int64_t count = job.tasks.size();
  for (int64_t* counts : {job.steps, job.diverged, job.moving}) std::fill_n(counts, count, 0);
  for (double* values : {job.spreads, job.narrowing}) std::fill_n(values, count, 0.0);
  Fit(kernels, team, network, job).run();
}

}  // namespace subgd
