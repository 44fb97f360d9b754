#include "cpu/jacobians.h"

namespace subgd {
namespace {

// So many rows of the directions stay in the first cache while all lanes use them.
constexpr int64_t kTerms = 80;

// An output of a row, which is a sequence or, where steps do not interact, one step of one.
struct LocatedOutput {
  int64_t row, step, feature;
  float* result;
};

// One thread's.
class Differentiator {
 public:
  // The rows of `directions` are padded to whole vectors.
  Differentiator(const Kernels& kernels, const Network& network, Team& team,
                 const float* directions, int64_t rank, int64_t padded)
      : kernels_(kernels),
        network_(network),
        evaluator_(kernels, network, team),
        directions_(directions),
        rank_(rank),
        padded_(padded),
        most_(evaluator_.chunk_rows()),
        ones_(most_, 1.f),
        totals_(buffers_.totals.reserve(most_ * padded)) {}

  void run(const float* theta, const Samples& inputs, const int64_t* output_indices, int64_t count,
           float* results) {
    locate(inputs, output_indices, count, results);
    assign_lanes();
    for (size_t first = 0; first < lanes_.size(); first += most_) {
      const Range* lanes = &lanes_[first];
      const int64_t rows = std::min<int64_t>(most_, lanes_.size() - first);
      int64_t steps = 0, passes = 0, chosen[Evaluator::kMostRows];
      for (int64_t lane = 0; lane < rows; ++lane) {
        chosen[lane] = outputs_[lanes[lane].begin].row;
        steps = std::max(steps, outputs_[lanes[lane].end - 1].step + 1);
        passes = std::max(passes, lanes[lane].end - lanes[lane].begin);
      }
      width_ = evaluator_.keep_forward(theta, inputs, chosen, rows, steps);
      for (int64_t turn = 0; turn < passes; ++turn) backward(lanes, rows, turn);
    }
  }

 private:
  void locate(const Samples& inputs, const int64_t* output_indices, int64_t count, float* results) {
    const int64_t steps = network_.recurrent && !network_.last_step_only ? inputs.steps : 1;
    const int64_t first_step = network_.last_step_only ? inputs.steps - 1 : 0;
    outputs_.clear();
    for (int64_t i = 0; i < count; ++i) {
      const int64_t place = output_indices[i] / network_.outputs;
      outputs_.push_back({place / steps, first_step + place % steps,
                          output_indices[i] % network_.outputs, results + i * rank_});
    }
    if (!network_.recurrent) return;
    std::sort(outputs_.begin(), outputs_.end(), [](const LocatedOutput& a, const LocatedOutput& b) {
      return a.row != b.row ? a.row < b.row : a.step < b.step;
    });
  }

  // A vector of lanes costs one forward pass, and about as much for each backward pass.
  void assign_lanes() {
    int64_t best = 1, lowest = INT64_MAX;
    for (int64_t turns = 1; network_.recurrent && turns < lowest; turns += 1 + turns / 16) {
      split(turns);
      const int64_t cost = (lanes_.size() + kernels_.lanes - 1) / kernels_.lanes * (1 + turns);
      if (cost < lowest) best = turns, lowest = cost;
    }
    split(best);
  }

  void split(int64_t turns) {
    lanes_.clear();
    for (int64_t i = 0; i < int64_t(outputs_.size()); ++i) {
      const bool joins =
          i && outputs_[i].row == outputs_[i - 1].row && i - lanes_.back().begin < turns;
      joins ? void(++lanes_.back().end) : lanes_.push_back({i, i + 1});
    }
  }

  void backward(const Range* lanes, int64_t rows, int64_t turn) {
    const auto output_of = [&](int64_t lane) {
      const int64_t index = lanes[lane].begin + turn;
      return index < lanes[lane].end ? &outputs_[index] : nullptr;
    };
    int64_t steps = 0;
    for (int64_t lane = 0; lane < rows; ++lane) {
      if (const LocatedOutput* output = output_of(lane)) steps = std::max(steps, output->step + 1);
    }
    std::fill_n(totals_, rows * padded_, 0.f);
    float* sums = network_.recurrent ? buffers_.sums.zeros(network_.size * width_) : nullptr;
    evaluator_.backward_again(
        steps,
        [&](int64_t step, float* delta) {
          std::fill_n(delta, network_.outputs * width_, 0.f);
          for (int64_t lane = 0; lane < rows; ++lane) {
            const LocatedOutput* output = output_of(lane);
            if (output && output->step == step) delta[output->feature * width_ + lane] = 1;
          }
        },
        [&](const WeightUse& use, Range range) {
          if (!sums) return project_at_once(use, rows);
          add_gradients(use, {0, use.outputs}, range, sums + use.place * width_);
        });
    if (sums) project(sums, 0, network_.size, rows);
    for (int64_t lane = 0; lane < rows; ++lane) {
      if (const LocatedOutput* output = output_of(lane)) {
        std::copy_n(totals_ + lane * padded_, rank_, output->result);
      }
    }
  }

  // `sums` is [units][inputs][lanes].
  void add_gradients(const WeightUse& use, Range units, Range steps, float* sums) const {
    kernels_.outer_by_lane({use.delta.at(steps.begin) + units.begin * width_, use.delta.stride,
                            units.end - units.begin,
                            use.x.data ? use.x.at(steps.begin) : ones_.data(), use.x.stride,
                            use.inputs, steps.end - steps.begin, width_, sums, nullptr});
  }

  // With one step, a few units' gradients exist at a time. Those that a ReLU shuts are skipped.
  void project_at_once(const WeightUse& use, int64_t rows) {
    const auto open = [&](int64_t unit) {
      const float* delta = use.delta.at(0) + unit * width_;
      return use.inputs < 8 || std::any_of(delta, delta + rows, [](float d) { return d != 0; });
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

  void project(const float* sums, int64_t place, int64_t count, int64_t rows) {
    for (int64_t done = 0; done < count; done += kTerms) {
      kernels_.matmul({sums + done * width_, 1, width_, directions_ + (place + done) * padded_,
                       padded_, totals_, padded_, rows, std::min(kTerms, count - done), padded_,
                       nullptr, true});
    }
  }

  const Kernels& kernels_;
  const Network& network_;
  Evaluator evaluator_;
  const float* const directions_;
  const int64_t rank_, padded_, most_;
  const std::vector<float> ones_;  // the input of a bias
  struct {
    Buffer totals, sums;
  } buffers_;
  float* const totals_;  // [lanes][padded]
  int64_t width_ = 0;
  std::vector<LocatedOutput> outputs_;
  std::vector<Range> lanes_;  // each lane's range of `outputs_`
};

}  // namespace

void fleet_jacobians(const Kernels& kernels, Team& team, const Network& network,
                     const IndexedOutputs& request, float* rows) {
  const int64_t padded = round_up(request.rank, kernels.lanes);
  const float* directions = request.directions;
  Buffer buffer;
  if (padded > request.rank)
    directions = buffer.padded(directions, network.size, request.rank, padded);
  const WeightsOnDemand weights(kernels, team, network, request);
  team.run(weights.items(), [&] {
    Differentiator differentiator(kernels, network, team, directions, request.rank, padded);
    weights.for_each_task(team, [&](int64_t t, const float* theta) {
      differentiator.run(theta, request.inputs[t], &request.output_indices[t * request.count],
                         request.count, rows + t * request.count * request.rank);
    });
  });
}

}  // namespace subgd
