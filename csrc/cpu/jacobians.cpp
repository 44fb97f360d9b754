#include "cpu/jacobians.h"

#include <cmath>

#include "cpu/ops/embedding.h"

namespace subgd {
namespace {

// So many rows of the directions stay in the first cache while all lanes use them.
constexpr int64_t kTerms = 80;

// The multiply-adds of one step of one row, about.
double work_of(const LayerSpec* layers, int64_t count) {
  double work = 0;
  for (const LayerSpec* s = layers; s < layers + count; s += 1 + s->inner) {
    work += 4. * s->outputs + s->stages * work_of(s + 1, s->inner);
    if (s->kind == LayerKind::kLinear) work += double(s->inputs / s->groups) * s->outputs;
    if (s->kind == LayerKind::kLstm) work += 4. * s->outputs * (s->inputs + s->outputs);
    if (s->kind == LayerKind::kGru) work += double(s->inputs) * s->outputs;
  }
  return work;
}

}  // namespace

Differentiator::Differentiator(const Kernels& kernels, const Network& network, Team& team,
                               const Directions& directions)
    : kernels_(kernels),
      network_(network),
      evaluator_(kernels, network, team),
      directions_(directions.padded),
      rank_(directions.rank),
      padded_(directions.width),
      most_(evaluator_.chunk_rows()),
      work_(work_of(network.layers, network.count)),
      ones_(most_, 1.f),
      totals_(buffers_.totals.reserve(most_ * padded_)) {}

void Differentiator::run(const float* theta, const IndexedOutputs& task, float* results) {
  locate(task, results);
  const double backward_work = assign_lanes();
  double steps = 0;
  for (size_t i = 0; i < outputs_.size(); ++i) {
    if (i + 1 == outputs_.size() || outputs_[i + 1].row != outputs_[i].row)
      steps += outputs_[i].step + 1;
  }
  if (backward_work <= 2 * steps * work_ * padded_) {
    for_each_chunk(theta, task.inputs, [&](const Range* lanes, int64_t rows) {
      int64_t passes = 0;
      for (int64_t lane = 0; lane < rows; ++lane)
        passes = std::max(passes, lanes[lane].end - lanes[lane].begin);
      for (int64_t turn = 0; turn < passes; ++turn) backward(lanes, rows, turn);
    });
    // Backward passes start together at the latest step. A sequence that overflows before it spoils
    // its earlier outputs too, which tangents do not.
    const auto is_finite = [](float value) { return std::isfinite(value); };
    if (!network_.recurrent || std::all_of(results, results + outputs_.size() * rank_, is_finite))
      return;
  }
  split(outputs_.size());
  for_each_chunk(theta, task.inputs, [&](const Range* lanes, int64_t) { carry(lanes); });
}

void Differentiator::locate(const IndexedOutputs& task, float* results) {
  const int64_t steps = network_.recurrent && !network_.last_step_only ? task.inputs.steps : 1;
  const int64_t first_step = network_.last_step_only ? task.inputs.steps - 1 : 0;
  outputs_.clear();
  for (const int64_t index : task.indices) {
    const int64_t place = index / network_.outputs;
    outputs_.push_back(
        {place / steps, first_step + place % steps, index % network_.outputs, results});
    results += rank_;
  }
  std::sort(outputs_.begin(), outputs_.end(), [](const Output& a, const Output& b) {
    return std::tie(a.row, a.step, a.result) < std::tie(b.row, b.step, b.result);
  });
}

// A vector of lanes costs one forward pass, and about twice as much for each backward pass.
double Differentiator::assign_lanes() {
  int64_t best = 1, lowest = INT64_MAX;
  for (int64_t turns = 1; network_.recurrent && turns < lowest; turns += 1 + turns / 16) {
    split(turns);
    const int64_t cost = (lanes_.size() + kernels_.lanes - 1) / kernels_.lanes * (1 + turns);
    if (cost < lowest) best = turns, lowest = cost;
  }
  split(best);
  double steps = 0;
  for (const Output& output : outputs_) steps += output.step + 1;
  const double idle = double(round_up(lanes_.size(), kernels_.lanes)) / lanes_.size();
  return (2 + 1. / best) * idle * steps * work_ + double(outputs_.size()) * network_.size * padded_;
}

void Differentiator::for_each_chunk(const float* theta, const Samples& inputs,
                                    const std::function<void(const Range*, int64_t)>& body) {
  for (size_t first = 0; first < lanes_.size(); first += most_) {
    const Range* lanes = &lanes_[first];
    const int64_t rows = std::min<int64_t>(most_, lanes_.size() - first);
    int64_t steps = 0, chosen[Evaluator::kMostRows];
    for (int64_t lane = 0; lane < rows; ++lane) {
      chosen[lane] = outputs_[lanes[lane].begin].row;
      steps = std::max(steps, outputs_[lanes[lane].end - 1].step + 1);
    }
    width_ = evaluator_.keep_forward(theta, inputs, chosen, rows, steps);
    body(lanes, rows);
  }
}

void Differentiator::carry(const Range* lanes) {
  int64_t next = lanes[0].begin;
  evaluator_.carry(
      directions_, padded_, [&](int64_t lane) { return outputs_[lanes[lane].end - 1].step + 1; },
      [&](int64_t lane, int64_t step, const float* tangents) {
        for (; next < lanes[lane].end && outputs_[next].step == step; ++next) {
          std::copy_n(tangents + outputs_[next].feature * padded_, rank_, outputs_[next].result);
        }
      });
}

void Differentiator::split(int64_t turns) {
  lanes_.clear();
  for (int64_t i = 0; i < int64_t(outputs_.size()); ++i) {
    const bool joins =
        i && outputs_[i].row == outputs_[i - 1].row && i - lanes_.back().begin < turns;
    joins ? void(++lanes_.back().end) : lanes_.push_back({i, i + 1});
  }
}

void Differentiator::backward(const Range* lanes, int64_t rows, int64_t turn) {
  const auto output_of = [&](int64_t lane) {
    const int64_t index = lanes[lane].begin + turn;
    return index < lanes[lane].end ? &outputs_[index] : nullptr;
  };
  int64_t steps = 0;
  for (int64_t lane = 0; lane < rows; ++lane) {
    if (const Output* output = output_of(lane)) steps = std::max(steps, output->step + 1);
  }
  std::fill_n(totals_, rows * padded_, 0.f);
  float* sums = network_.recurrent ? buffers_.sums.zeros(network_.size * width_) : nullptr;
  evaluator_.backward_again(
      steps,
      [&](int64_t step, float* delta) {
        std::fill_n(delta, network_.outputs * width_, 0.f);
        for (int64_t lane = 0; lane < rows; ++lane) {
          const Output* output = output_of(lane);
          if (output && output->step == step) delta[output->feature * width_ + lane] = 1;
        }
      },
      [&](const WeightUse& use, Range range) {
        if (use.table) return project_rows(use, range, rows);
        if (!sums) return project_at_once(use, rows);
        add_gradients(use, {0, use.outputs}, range, sums + use.place * width_);
      });
  if (sums) project(sums, 0, network_.size, rows);
  for (int64_t lane = 0; lane < rows; ++lane) {
    if (const Output* output = output_of(lane)) {
      std::copy_n(totals_ + lane * padded_, rank_, output->result);
    }
  }
}

// `sums` is [units][inputs][lanes].
void Differentiator::add_gradients(const WeightUse& use, Range units, Range steps,
                                   float* sums) const {
  for (int64_t group = 0; group < use.groups; ++group) {
    const float* delta = use.delta.at(steps.begin) + (group * use.outputs + units.begin) * width_;
    const float* x =
        use.x.data ? use.x.at(steps.begin) + group * use.inputs * width_ : ones_.data();
    kernels_.outer_by_lane({delta, use.delta.stride, units.end - units.begin, x, use.x.stride,
                            use.inputs, steps.end - steps.begin, width_, sums, nullptr});
  }
}

// Of an embedding, each lane touches one row of the table.
void Differentiator::project_rows(const WeightUse& use, Range steps, int64_t rows) {
  for (int64_t t = steps.begin; t < steps.end; ++t) {
    for (int64_t at = 0; at < use.groups * rows; ++at) {
      const int64_t group = at / rows, lane = at % rows;
      const int64_t row = ops::Embedding::row_for(*use.table, use.x.at(t)[group * width_ + lane]);
      if (row == kAbsent || row == use.table->padding) continue;
      kernels_.matmul({use.delta.at(t) + group * use.outputs * width_ + lane, 1, width_,
                       directions_ + (use.place + row * use.outputs) * padded_, padded_,
                       totals_ + lane * padded_, padded_, 1, use.outputs, padded_, nullptr, true});
    }
  }
}

// With one step, a few units' gradients exist at a time. Those that a ReLU shuts are skipped.
void Differentiator::project_at_once(const WeightUse& use, int64_t rows) {
  const auto open = [&](int64_t unit) {
    const float* delta = use.delta.at(0) + unit * width_;
    return use.inputs < 8 || use.groups > 1 ||
           std::any_of(delta, delta + rows, [](float d) { return d != 0; });
  };
  for (int64_t begin = 0, end = 1; begin < use.outputs; begin = end++) {
    if (!open(begin)) continue;
    while (end < use.outputs && (end + 1 - begin) * use.inputs <= kTerms && open(end)) ++end;
    const int64_t count = (end - begin) * use.inputs;
    float* sums = buffers_.sums.zeros(count * width_);
    add_gradients(use, {begin, end}, {0, 1}, sums);
    project(sums, use.place + begin * use.inputs, count, rows);
  }
}

void Differentiator::project(const float* sums, int64_t place, int64_t count, int64_t rows) {
  for (int64_t done = 0; done < count; done += kTerms) {
    kernels_.matmul({sums + done * width_, 1, width_, directions_ + (place + done) * padded_,
                     padded_, totals_, padded_, rows, std::min(kTerms, count - done), padded_,
                     nullptr, true});
  }
}

void fleet_jacobians(const Kernels& kernels, Team& team, const Network& network,
                     const Subspace& subspace, const std::vector<IndexedOutputs>& tasks,
                     const float* z, float* rows) {
  const Directions directions(kernels, network, subspace);
  for_each_task_at(kernels, team, network, directions, z, tasks.size(), [&] {
    return [&, differentiator = Differentiator(kernels, network, team, directions)](
               int64_t t, const float* theta) mutable {
      differentiator.run(theta, tasks[t], rows + t * tasks[t].indices.size() * subspace.rank);
    };
  });
}

}  // namespace subgd
