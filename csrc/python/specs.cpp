#include "python/specs.h"

#include <algorithm>

namespace subgd {
namespace {

constexpr int64_t kMostFeatures = 1 << 28;

void require(bool condition, const char* problem) {
  if (!condition) throw InputError(problem);
}

// `names` are in the order of the enumeration.
template <class Enum>
Enum named(const std::string& name, std::initializer_list<const char*> names) {
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) throw InputError("The kernels do not know '" + name + "'");
  return Enum(found - names.begin());
}

template <class Value>
void read_field(const py::dict& fields, const char* name, Value& value) {
  if (fields.contains(name) && !fields[name].is_none()) value = fields[name].cast<Value>();
}

LayerSpec read_layer(const py::dict& fields) {
  LayerSpec spec = {named<LayerKind>(py::str(fields["kind"]), {"Linear", "Activation", "Dropout",
                                                               "Lstm", "Euler", "LastStep"}),
                    fields["inputs"].cast<int64_t>(), fields["outputs"].cast<int64_t>()};
  if (spec.kind == LayerKind::kActivation) {
    spec.activation = named<Activation>(py::str(fields["name"]),
                                        {"relu", "tanh", "sigmoid", "gelu", "gelu_tanh", "silu"});
  }
  read_field(fields, "weight", spec.weight);
  read_field(fields, "bias", spec.bias);
  read_field(fields, "hidden_weight", spec.hidden_weight);
  read_field(fields, "hidden_bias", spec.hidden_bias);
  read_field(fields, "rate", spec.rate);
  read_field(fields, "draw", spec.draw);
  read_field(fields, "every_step", spec.every_step);
  read_field(fields, "states", spec.states);
  read_field(fields, "dt", spec.dt);
  read_field(fields, "initial_state", spec.initial_state);
  if (spec.kind == LayerKind::kEuler) read_field(fields, "inner", spec.inner);
  return spec;
}

int64_t count_intervals(int64_t steps, int64_t every) {
  return every ? steps / every + (steps % every != 0) : 0;
}

}  // namespace

CheckedNetwork::CheckedNetwork(const py::list& layers, int64_t size, int64_t frozen_count)
    : frozen_count_(frozen_count), network_{nullptr, 0, 0, 0, size, nullptr, false, false} {
  for (py::handle fields : layers) layers_.push_back(read_layer(fields.cast<py::dict>()));
  require(!layers_.empty() && size > 0 && frozen_count >= 0, "A network needs layers and weights");
  network_.count = layers_.size();
  network_.inputs = layers_[0].inputs;

  for (int64_t i = 0; i < network_.count; ++i) {
    const LayerSpec& s = layers_[i];
    require(std::min(s.inputs, s.outputs) > 0 && std::max(s.inputs, s.outputs) < kMostFeatures,
            "A layer has an impossible width");
    const int64_t rows = s.kind == LayerKind::kLstm ? 4 * s.outputs : s.outputs;
    if (s.kind == LayerKind::kLinear || s.kind == LayerKind::kLstm) {
      check_place(s.weight, rows * s.inputs, false);
      check_place(s.bias, rows, true);
    } else if (s.kind != LayerKind::kEuler) {
      require(s.inputs == s.outputs, "A layer without weights must keep the width");
    }
    if (s.kind == LayerKind::kLstm) {
      check_place(s.hidden_weight, rows * s.outputs, false);
      check_place(s.hidden_bias, rows, true);
    }
    if (s.kind == LayerKind::kEuler) {
      require(s.outputs <= s.states && s.states < kMostFeatures && s.inner > 0 &&
                  s.inner < network_.count - i && (!s.initial_state || s.states <= s.inputs),
              "An Euler layer has impossible sizes");
      for (int64_t j = i + 1; j <= i + s.inner; ++j) {
        require(layers_[j].kind <= LayerKind::kActivation, "Dynamics must be a plain stack");
      }
      check_chain(i + 1, s.inner, s.inputs + (s.initial_state ? 0 : s.states), s.states);
    }
    require(0 <= s.rate && s.rate <= 1, "A dropout rate must lie between 0 and 1");
    if (s.kind >= LayerKind::kLstm) {
      require(!network_.last_step_only, "There are no steps left after the last");
      network_.last_step_only = s.kind == LayerKind::kLastStep;
      require(network_.recurrent || !network_.last_step_only, "Only a sequence has a last step");
      network_.recurrent = true;
    }
  }
  for (int64_t i = 0; i < network_.count; i += 1 + layers_[i].inner) {
    network_.outputs = layers_[i].outputs;
  }
  check_chain(0, network_.count, network_.inputs, network_.outputs);
}

void CheckedNetwork::check_place(int64_t place, int64_t count, bool optional) const {
  if (optional && place == kAbsent) return;
  const int64_t end = place < network_.size ? network_.size : network_.size + frozen_count_;
  require(place >= 0 && count <= end - place, "A layer's weights lie outside the network's");
}

void CheckedNetwork::check_chain(int64_t first, int64_t count, int64_t inputs,
                                 int64_t outputs) const {
  for (int64_t i = first; i < first + count; i += 1 + layers_[i].inner) {
    require(layers_[i].inputs == inputs, "A layer does not fit the one before it");
    inputs = layers_[i].outputs;
  }
  require(inputs == outputs, "A stack ends in the wrong width");
}

Network CheckedNetwork::with(const float* frozen) const {
  Network network = network_;
  network.layers = layers_.data();
  network.frozen = frozen;
  return network;
}

void CheckedNetwork::check_task(const Task& task, bool labels) const {
  const Samples &x = task.inputs, &y = task.targets;
  require(x.count > 0 && x.steps > 0 && x.features == network_.inputs,
          "The inputs are empty or do not fit the network");
  require(y.count == x.count && y.steps == (network_.last_step_only ? 1 : x.steps) &&
              y.features == (labels ? 1 : network_.outputs),
          "The targets do not fit the network's outputs");
}

Loss read_loss(const py::dict& fields) {
  const Loss loss = {
      named<LossKind>(py::str(fields["kind"]), {"squared", "absolute", "huber", "cross_entropy"}),
      fields["delta"].cast<float>(), fields["scale"].cast<float>(),
      fields["ignored"].cast<int64_t>()};
  require(loss.delta > 0, "The Huber loss needs a delta above 0");
  return loss;
}

Rule read_rule(const std::string& name) { return named<Rule>(name, {"sgd", "adam", "subgd"}); }

Schedule read_schedule(const py::dict& fields) {
  const auto count = [&](const char* name) {
    const int64_t value = fields[name].cast<int64_t>();
    require(value >= 0, "A schedule cannot hold negative numbers");
    return value;
  };
  const auto number = [&](const char* name) { return fields[name].cast<double>(); };
  return {count("steps"),    count("batch_size"),   count("validate_every"),
          count("patience"), count("record_every"), float(number("divergence_factor")),
          number("beta1"),   number("beta2"),       number("eps")};
}

void size_runs(const Schedule& schedule, const std::vector<Task>& tasks,
               const std::vector<Task>& held_out, bool has_shuffles, Runs& runs) {
  require(held_out.size() == (schedule.validate_every ? tasks.size() : 0) &&
              (schedule.validate_every || !schedule.patience),
          "Validating takes one held-out set for each task");
  for (const Task& task : tasks) {
    const bool sampled = schedule.batch_size && schedule.batch_size < task.inputs.count;
    require(!sampled || (has_shuffles && task.inputs.count <= UINT32_MAX),
            "Minibatches need a generator, and fewer than 2^32 samples");
  }
  runs.count = tasks.size();
  runs.records = count_intervals(schedule.steps, schedule.record_every);
  const bool scoring = schedule.validate_every && !schedule.patience;
  runs.score_count = scoring ? 1 + count_intervals(schedule.steps, schedule.validate_every) : 0;
}

}  // namespace subgd
