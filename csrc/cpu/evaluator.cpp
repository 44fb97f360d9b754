#include "cpu/evaluator.h"

#include "cpu/losses.h"

namespace subgd {
namespace {

int64_t sample_at(const Batch& batch, int64_t i) { return batch.indices ? batch.indices[i] : i; }

// How many terms the loss is the mean of.
int64_t count_terms(const Loss& loss, const Batch& batch) {
  const Samples& targets = batch.task.targets;
  if (!takes_labels(loss))
    return batch.count * targets.steps * targets.features / (1 + loss.weighted);
  int64_t count = 0;
  for (int64_t i = 0; i < batch.count; ++i) {
    const int64_t* labels =
        static_cast<int64_t*>(targets.data) + sample_at(batch, i) * targets.sample_stride;
    for (int64_t t = 0; t < targets.steps; ++t) {
      count += labels[t * targets.step_stride] != loss.ignored;
    }
  }
  return count;
}

DropoutKey key_of(const int64_t* keys, int64_t task) {
  return keys ? DropoutKey(keys[task]) : std::nullopt;
}

}  // namespace

int64_t gradient_capacity(const Network& network) { return (network.size / kTile + 2) * kTile; }

Evaluator::Evaluator(const Kernels& kernels, const Network& network, Team& team)
    : team_(team),
      pass_{kernels, network},
      graph_(network.layers, network.count, network.size, false),
      has_groups_(std::any_of(network.layers, network.layers + network.count,
                              [](const LayerSpec& s) { return s.groups > 1; })) {}

void Evaluator::locate_rows(const Batch& batch) {
  const Samples &inputs = batch.task.inputs, &targets = batch.task.targets;
  const int64_t per_sample = pass_.network.recurrent ? 1 : inputs.steps;
  int64_t index = pass_.first_row / per_sample, step = pass_.first_row % per_sample;
  for (int64_t row = 0; row < pass_.rows; ++row) {
    const int64_t sample = sample_at(batch, index);
    input_offsets_[row] = sample * inputs.sample_stride + step * inputs.step_stride;
    target_offsets_[row] = sample * targets.sample_stride + step * targets.step_stride;
    if (++step == per_sample) step = 0, ++index;
  }
  std::fill(input_offsets_ + pass_.rows, input_offsets_ + pass_.width,
            input_offsets_[pass_.rows - 1]);
}

void Evaluator::gather(const Samples& inputs, Range range, Slices x) const {
  const int64_t width = pass_.width;
  for (int64_t t = range.begin; t < range.end; ++t) {
    for (int64_t i = 0; i < inputs.features; ++i) {
      const float* from =
          static_cast<float*>(inputs.data) + t * inputs.step_stride + i * inputs.feature_stride;
      float* to = x.at(t) + i * width;
      for (int64_t row = 0; row < width; ++row) to[row] = from[input_offsets_[row]];
    }
  }
}

Range Evaluator::output_steps(Range block) const {
  return {pass_.network.last_step_only ? pass_.steps - 1 : block.begin, block.end};
}

void Evaluator::forward_block(const Samples& inputs, Range block, Slices x) {
  team_.check();
  gather(inputs, block, x);
  graph_.forward(pass_, block);
}

template <class Fill, class Then>
void Evaluator::backward_blocks(int64_t steps, Slices d_y, const Fill& fill, const Then& then) {
  graph_.connect_back(pass_, d_y, 0);
  for (int64_t begin = (steps - 1) / kBlockSteps * kBlockSteps; begin >= 0; begin -= kBlockSteps) {
    const Range block = {begin, std::min(begin + kBlockSteps, steps)};
    fill(block);
    graph_.backward(pass_, block, then);
  }
}

template <class AtOutput>
void Evaluator::run(const float* theta, const Batch& batch, DropoutKey key, float* gradient,
                    AtOutput at_output) {
  const Network& network = pass_.network;
  const Samples& inputs = batch.task.inputs;
  const int64_t rows = batch.count * (network.recurrent ? 1 : inputs.steps);
  const int64_t chunk = chunk_rows();
  const int64_t steps = pass_.steps = network.recurrent ? inputs.steps : 1;
  pass_.theta = theta;
  pass_.gradient = gradient;
  pass_.dropout = key.has_value();
  pass_.key = key.value_or(0);
  if (gradient) std::fill_n(gradient, gradient_capacity(network), 0.f);

  for (pass_.first_row = 0; pass_.first_row < rows; pass_.first_row += chunk) {
    pass_.rows = std::min(chunk, rows - pass_.first_row);
    pass_.width = round_up(pass_.rows, pass_.kernels.lanes);
    locate_rows(batch);
    const Slices x = pass_.kept(inputs_, network.inputs), y = graph_.connect(pass_, x, true);
    const Slices d_y = gradient ? pass_.block(delta_, network.outputs) : Slices{};
    const auto finish = [&](Range block) {
      const int64_t step_stride = network.last_step_only ? 0 : batch.task.targets.step_stride;
      for (int64_t t = output_steps(block).begin; t < block.end; ++t) {
        at_output(y.at(t), t * step_stride, d_y.at(t));
      }
    };

    for (int64_t begin = 0; begin < steps; begin += kBlockSteps) {
      const Range block = {begin, std::min(begin + kBlockSteps, steps)};
      forward_block(inputs, block, x);
      if (!gradient) finish(block);
    }
    if (!gradient) continue;

    backward_blocks(steps, d_y, finish,
                    [&](Layer& layer, Range range) { layer.accumulate(pass_, range); });
  }
}

void Evaluator::forward(const float* theta, const Batch& batch, DropoutKey key) {
  const Samples& out = batch.task.targets;
  run(theta, batch, key, nullptr, [&](const float* y, int64_t offset, float*) {
    for (int64_t i = 0; i < out.features; ++i, y += pass_.width) {
      float* to = static_cast<float*>(out.data) + offset + i * out.feature_stride;
      for (int64_t row = 0; row < pass_.rows; ++row) to[target_offsets_[row]] = y[row];
    }
  });
}

void Evaluator::backward(const float* theta, const Batch& batch, DropoutKey key, float* gradient) {
  const Samples& given = batch.task.targets;
  run(theta, batch, key, gradient, [&](const float*, int64_t offset, float* delta) {
    for (int64_t i = 0; i < given.features; ++i, delta += pass_.width) {
      const float* from = static_cast<float*>(given.data) + offset + i * given.feature_stride;
      for (int64_t row = 0; row < pass_.rows; ++row) delta[row] = from[target_offsets_[row]];
      std::fill(delta + pass_.rows, delta + pass_.width, 0.f);
    }
  });
}

float Evaluator::loss(const Loss& loss, const float* theta, const Batch& batch, DropoutKey key,
                      float* gradient) {
  const Samples& targets = batch.task.targets;
  const int64_t bytes = takes_labels(loss) ? sizeof(int64_t) : sizeof(float);
  const double factor = double(loss.scale) / double(std::max<int64_t>(count_terms(loss, batch), 1));
  double sum = 0;
  run(theta, batch, key, gradient, [&](const float* y, int64_t offset, float* delta) {
    const LossOperands operands = {y,
                                   pass_.network.outputs,
                                   pass_.rows,
                                   pass_.width,
                                   static_cast<char*>(targets.data) + offset * bytes,
                                   target_offsets_,
                                   targets.feature_stride};
    sum += sum_loss(loss, operands, float(factor), delta);
  });
  return float(sum * factor);
}

int64_t Evaluator::keep_forward(const float* theta, const Samples& inputs, const int64_t* rows,
                                int64_t count, int64_t steps) {
  static float unwritten;  // the layers keep their values if there is a gradient
  const int64_t per_sample = pass_.network.recurrent ? 1 : inputs.steps;
  pass_.theta = theta;
  pass_.gradient = &unwritten;
  pass_.dropout = false;
  pass_.first_row = 0;
  pass_.rows = count;
  pass_.width = round_up(count, pass_.kernels.lanes);
  pass_.steps = steps;
  for (int64_t lane = 0; lane < pass_.width; ++lane) {
    const int64_t row = rows[std::min(lane, count - 1)];
    input_offsets_[lane] =
        row / per_sample * inputs.sample_stride + row % per_sample * inputs.step_stride;
  }
  const Slices x = pass_.kept(inputs_, pass_.network.inputs);
  graph_.connect(pass_, x, true);
  for (int64_t begin = 0; begin < steps; begin += kBlockSteps) {
    forward_block(inputs, {begin, std::min(begin + kBlockSteps, steps)}, x);
  }
  return pass_.width;
}

void Evaluator::backward_again(int64_t steps,
                               const std::function<void(int64_t, float*)>& fill_delta,
                               const std::function<void(const WeightUse&, Range)>& visit) {
  const Slices d_y = pass_.block(delta_, pass_.network.outputs);
  const auto fill = [&](Range block) {
    team_.check();
    for (int64_t t = output_steps(block).begin; t < block.end; ++t) fill_delta(t, d_y.at(t));
  };
  backward_blocks(steps, d_y, fill, [&](const Layer& layer, Range range) {
    uses_.clear();
    layer.list_weights(uses_);
    for (const WeightUse& use : uses_) {
      if (pass_.trains(use.place)) visit(use, range);
    }
  });
}

void Evaluator::carry(const float* directions, int64_t width,
                      const std::function<int64_t(int64_t)>& wanted,
                      const std::function<void(int64_t, int64_t, const float*)>& visit) {
  const bool recurrent = pass_.network.recurrent;
  Tangents tangents = {pass_, directions, width, has_groups_ && !recurrent ? 1 : kBlockSteps};
  const Slices t_y = graph_.connect_tangents(tangents, {});
  for (; tangents.lane < (recurrent ? pass_.rows : 1); ++tangents.lane) {
    const int64_t count = recurrent ? wanted(tangents.lane) : pass_.rows;
    for (int64_t begin = 0; begin < count; begin += tangents.slots) {
      team_.check();
      const Range block = {begin, std::min(begin + tangents.slots, count)};
      graph_.carry(tangents, block);
      for (int64_t t = output_steps(block).begin; t < block.end; ++t) {
        recurrent ? visit(tangents.lane, t, t_y.at(t)) : visit(t, 0, t_y.at(t));
      }
    }
  }
}

void fleet_forward(const Kernels& kernels, Team& team, const Network& network,
                   const std::vector<Task>& tasks, const float* theta, const int64_t* keys) {
  team.run(tasks.size(), [&] {
    Evaluator evaluator(kernels, network, team);
    for (int64_t t; (t = team.next()) >= 0;) {
      const Batch whole = {tasks[t], nullptr, tasks[t].inputs.count};
      evaluator.forward(theta + t * network.size, whole, key_of(keys, t));
    }
  });
}

void fleet_backward(const Kernels& kernels, Team& team, const Network& network,
                    const std::vector<Task>& tasks, const float* theta, const int64_t* keys,
                    float* gradients) {
  team.run(tasks.size(), [&] {
    Evaluator evaluator(kernels, network, team);
    Buffer buffer;
    float* gradient = buffer.reserve(gradient_capacity(network));
    for (int64_t t; (t = team.next()) >= 0;) {
      const Batch whole = {tasks[t], nullptr, tasks[t].inputs.count};
      evaluator.backward(theta + t * network.size, whole, key_of(keys, t), gradient);
      std::copy_n(gradient, network.size, gradients + t * network.size);
    }
  });
}

void fleet_loss(const Kernels& kernels, Team& team, const Network& network, const Loss& loss,
                const std::vector<Task>& tasks, const float* theta, const int64_t* keys,
                float* losses, float* gradients) {
  team.run(tasks.size(), [&] {
    Evaluator evaluator(kernels, network, team);
    Buffer buffer;
    float* gradient = gradients ? buffer.reserve(gradient_capacity(network)) : nullptr;
    for (int64_t t; (t = team.next()) >= 0;) {
      const Batch whole = {tasks[t], nullptr, tasks[t].inputs.count};
      losses[t] = evaluator.loss(loss, theta + t * network.size, whole, key_of(keys, t), gradient);
      if (gradient) std::copy_n(gradient, network.size, gradients + t * network.size);
    }
  });
}

}  // namespace subgd
