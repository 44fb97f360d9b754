#include "cpu/descent.h"

#include <cfloat>
#include <cmath>

#include "common/random.h"
#include "cpu/evaluator.h"
#include "cpu/fleet.h"

namespace subgd {
namespace {

// Each epoch is a new shuffle, less the samples that fill no batch.
class Minibatches {
 public:
  void start(const Task& task, int64_t size, const int64_t* generator) {
    task_ = &task;
    size_ = size < task.inputs.count ? size : 0;
    if (!size_) return;
    generator_.start(generator);
    order_.resize(used_ = task.inputs.count);
  }

  Batch next() {
    const int64_t count = task_->inputs.count;
    if (!size_) return {*task_, nullptr, count};
    if (used_ + size_ > count) {
      generator_.permute(order_.data(), uint32_t(count));
      used_ = 0;
    }
    used_ += size_;
    return {*task_, &order_[used_ - size_], size_};
  }

 private:
  const Task* task_ = nullptr;
  int64_t size_ = 0, used_ = 0;
  Pcg64 generator_;
  std::vector<uint32_t> order_;
};

// One run in progress. Its memory serves one run after another.
class Run {
 public:
  Run(const Descent& descent, Evaluator& evaluator)
      : d_(descent), schedule_(descent.schedule), runs_(descent.runs), evaluator_(evaluator) {}

  bool running() const { return running_; }
  Mover mover() { return {runs_.rates[index_], gradient_, theta_, coefficients_.data()}; }

  void start(int64_t index) {
    const int64_t capacity = gradient_capacity(d_.network);
    index_ = index;
    running_ = true;
    theta_ = buffers_.theta.zeros(capacity);
    std::copy_n(d_.base, d_.network.size, theta_);
    gradient_ = buffers_.gradient.reserve(capacity);
    if (d_.rule == Rule::kAdam) {
      mean_ = buffers_.mean.zeros(capacity);
      square_ = buffers_.square.zeros(capacity);
    }
    coefficients_.assign(d_.basis.rank, 0);
    batches_.start(runs_.tasks[index], schedule_.batch_size,
                   runs_.shuffles ? runs_.shuffles + 4 * index : nullptr);
    losses_ = runs_.losses + 3 * index;
    losses_[0] = losses_[2] = 0, losses_[1] = -INFINITY;
    lowest_ = INFINITY;
    misses_ = recorded_ = scored_ = 0;
    runs_.diverged[index] = false;
    std::fill_n(runs_.scores + index * runs_.score_count, runs_.score_count, INFINITY);
    keep(0);
    if (schedule_.validate_every) validate(0);
  }

  // At the weights after `step` steps.
  void find_gradient(int64_t step) {
    const uint64_t key = mix(runs_.keys[index_], step);
    const float loss = evaluator_.loss(d_.loss, theta_, batches_.next(), key, gradient_);
    if (!is_sound(loss)) diverge(step);
  }

  void step_alone(const Kernels& kernels, AdamFactors adam) {
    const int64_t count = gradient_capacity(d_.network) - kTile;
    if (d_.rule == Rule::kSgd) {
      return kernels.add_scaled(theta_, -runs_.rates[index_], gradient_, count, theta_);
    }
    adam.step_size *= runs_.rates[index_];
    kernels.adam(adam, gradient_, count, mean_, square_, theta_);
  }

  void after_step(int64_t step) {
    if (ends_interval(step, schedule_.record_every)) {
      const int64_t size = d_.network.size;
      std::copy_n(theta_, size, runs_.path + (index_ * runs_.records + recorded_++) * size);
    }
    if (ends_interval(step, schedule_.validate_every)) validate(step);
  }

  void finish() {
    const float loss = evaluator_.loss(d_.loss, theta_, batches_.next(), std::nullopt, nullptr);
    const auto finite = [](float weight) { return std::isfinite(weight); };
    if (!is_sound(loss) || !std::all_of(theta_, theta_ + d_.network.size, finite)) {
      diverge(schedule_.steps);
    } else if (!schedule_.patience) {
      keep(schedule_.steps);
    }
  }

 private:
  bool ends_interval(int64_t step, int64_t every) const {
    return every && (step % every == 0 || step == schedule_.steps);
  }

  // A batch without labels has a loss of 0, which says nothing of the scale.
  bool is_sound(float loss) {
    float &first = losses_[0], &highest = losses_[1], &last = losses_[2];
    if (first == 0) first = loss;
    highest = std::max(highest, loss), last = loss;
    return std::abs(loss) <=
           std::fmin(FLT_MAX, schedule_.divergence_factor * (1 + std::abs(first)));
  }

  // Makes the present weights the result.
  void keep(int64_t step) {
    std::copy_n(theta_, d_.network.size, runs_.theta + index_ * d_.network.size);
    std::copy_n(coefficients_.data(), d_.basis.rank, runs_.coefficients + index_ * d_.basis.rank);
    runs_.steps[index_] = step;
  }

  void validate(int64_t step) {
    const Task& task = runs_.held_out[index_];
    const Batch whole = {task, nullptr, task.inputs.count};
    const float loss = evaluator_.loss(d_.loss, theta_, whole, std::nullopt, nullptr);
    if (!schedule_.patience) {
      runs_.scores[index_ * runs_.score_count + scored_++] = std::isfinite(loss) ? loss : INFINITY;
      last_scored_ = step;
    } else if (loss < lowest_) {
      lowest_ = loss;
      misses_ = 0;
      keep(step);
    } else if (step > 0 && ++misses_ >= schedule_.patience) {
      running_ = false;
    }
  }

  void diverge(int64_t step) {
    running_ = false;
    runs_.diverged[index_] = true;
    if (scored_ && last_scored_ == step) {
      runs_.scores[index_ * runs_.score_count + scored_ - 1] = INFINITY;
    }
  }

  const Descent& d_;
  const Schedule& schedule_;
  const Runs& runs_;
  Evaluator& evaluator_;
  struct {
    Buffer theta, gradient, mean, square;
  } buffers_;
  float *theta_ = nullptr, *gradient_ = nullptr, *mean_ = nullptr, *square_ = nullptr;
  std::vector<float> coefficients_;
  Minibatches batches_;
  int64_t index_ = 0, misses_ = 0, recorded_ = 0, scored_ = 0, last_scored_ = 0;
  float* losses_ = nullptr;
  float lowest_ = 0;
  bool running_ = false;
};

// Takes a few runs through their steps together, so that they can share the passes over the basis.
class Worker {
 public:
  Worker(const Kernels& kernels, Team& team, const Descent& descent)
      : kernels_(kernels),
        team_(team),
        d_(descent),
        evaluator_(kernels, descent.network, team),
        subspace_step_(kernels, descent.basis, descent.weights, kernels.group) {
    for (int i = 0; i < kernels.group; ++i) runs_.emplace_back(descent, evaluator_);
  }

  void descend(Range indices) {
    const int64_t count = indices.end - indices.begin, steps = d_.schedule.steps;
    const auto for_each_running = [&](auto body) {
      int64_t running = 0;
      for (int64_t i = 0; i < count; ++i) {
        if (runs_[i].running()) body(runs_[i]), ++running;
      }
      return running;
    };
    for (int64_t i = 0; i < count; ++i) runs_[i].start(indices.begin + i);

    int64_t step = 0;
    while (step < steps && for_each_running([&](Run& run) { run.find_gradient(step); })) {
      ++step;
      Mover movers[kMaxGroup];
      int64_t moving = 0;
      for_each_running([&](Run& run) {
        if (run.mover().rate == 0) return;  // 0 times a NaN gradient is NaN
        if (d_.rule == Rule::kSubgd) {
          movers[moving++] = run.mover();
        } else {
          run.step_alone(kernels_, adam_at(step));
        }
      });
      if (moving) subspace_step_(movers, moving);
      for_each_running([&](Run& run) { run.after_step(step); });
      team_.advance(count);
    }
    for_each_running([](Run& run) { run.finish(); });
    team_.advance(count * (steps - step));
  }

 private:
  AdamFactors adam_at(int64_t step) const {
    const Schedule& s = d_.schedule;
    return d_.rule == Rule::kAdam ? adam_factors({1, s.beta1, s.beta2, s.eps}, double(step))
                                  : AdamFactors{};
  }

  const Kernels& kernels_;
  Team& team_;
  const Descent& d_;
  Evaluator evaluator_;
  SubspaceStep subspace_step_;
  std::vector<Run> runs_;
};

}  // namespace

void fleet_descent(const Kernels& kernels, Team& team, const Descent& descent) {
  const int64_t count = descent.runs.count;
  // Larger groups would leave threads idle at the end. No result depends on the size.
  const int64_t most = descent.rule == Rule::kSubgd ? kernels.group : 1;
  const int64_t group = std::clamp<int64_t>(count / (4 * team.threads()), 1, most);
  team.run((count + group - 1) / group, [&] {
    Worker worker(kernels, team, descent);
    for (int64_t item; (item = team.next()) >= 0;) {
      worker.descend({item * group, std::min(count, (item + 1) * group)});
    }
  });
}

}  // namespace subgd
