#include "python/specs.h"

#include <pybind11/stl.h>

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
#define SUBGD_NAME(name, Class) #name,
  const auto kinds = {SUBGD_FOR_EACH_OP(SUBGD_NAME)};
#undef SUBGD_NAME
  LayerSpec spec = {named<LayerKind>(py::str(fields["kind"]), kinds),
                    fields["inputs"].cast<int64_t>(), fields["outputs"].cast<int64_t>()};
  if (spec.kind == LayerKind::kActivation) {
    const auto names = {"relu", "tanh", "sigmoid",    "gelu",     "gelu_tanh",
                        "silu", "elu",  "leaky_relu", "softplus", "exp"};
    spec.activation = named<Activation>(py::str(fields["name"]), names);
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
  read_field(fields, "parameter", spec.parameter);
  read_field(fields, "stages", spec.stages);
  read_field(fields, "source", spec.source);
  read_field(fields, "other", spec.other);
  read_field(fields, "other_inputs", spec.other_inputs);
  read_field(fields, "groups", spec.groups);
  read_field(fields, "centered", spec.centered);
  read_field(fields, "rows", spec.rows);
  read_field(fields, "padding", spec.padding);
  read_field(fields, "scale", spec.scale);
  read_field(fields, "other_scale", spec.other_scale);
  if (spec.kind == LayerKind::kEuler) read_field(fields, "inner", spec.inner);
  return spec;
}

int64_t count_intervals(int64_t steps, int64_t every) {
  return every ? steps / every + (steps % every != 0) : 0;
}

}  // namespace

CheckedNetwork::CheckedNetwork(const py::list& layers, int64_t size, int64_t frozen_count)
    : frozen_count_(frozen_count), network_{nullptr, 0, 0, 0, size, nullptr, false, false} {
  for (py::handle each : layers) {
    const py::dict fields = each.cast<py::dict>();
    LayerSpec& spec = layers_.emplace_back(read_layer(fields));
    read_field(fields, "table", tables_.emplace_back());
    spec.table = tables_.back().data(), spec.table_size = tables_.back().size();
    network_.recurrent |= spec.kind >= LayerKind::kLstm && spec.kind <= LayerKind::kEuler;
  }
  require(!layers_.empty() && size > 0 && frozen_count >= 0, "A network needs layers and weights");
  network_.count = layers_.size();
  network_.inputs = layers_[0].inputs;
  for (int64_t i = network_.count; i-- > 0;) check_layer(i);
  const auto [last, last_step_only] = check_graph(0, network_.count, network_.inputs);
  network_.outputs = last->outputs, network_.last_step_only = last_step_only;
  require(network_.recurrent || !last_step_only, "Only a sequence has a last step");
}

void CheckedNetwork::check_layer(int64_t index) const {
  const LayerSpec& s = layers_[index];
  const int64_t widest = std::max({s.inputs, s.outputs, s.other_inputs});
  require(std::min(s.inputs, s.outputs) > 0 && s.other_inputs >= 0 && widest < kMostFeatures,
          "A layer has an impossible width");
  require(s.groups > 0 && s.inputs % s.groups == 0 && s.outputs % s.groups == 0,
          "A layer's groups do not divide its features");
  require(0 <= s.rate && s.rate <= 1, "A dropout rate must lie between 0 and 1");
  require(s.other ? s.kind == LayerKind::kMix || s.kind == LayerKind::kMultiply
                  : s.kind != LayerKind::kMultiply && !s.other_inputs,
          "A layer has the wrong number of operands");
  switch (s.kind) {
    case LayerKind::kLinear:
      check_place(s.weight, s.outputs / s.groups * (s.inputs / s.groups), false);
      return check_place(s.bias, s.outputs / s.groups, true);
    case LayerKind::kLstm:
      check_place(s.weight, 4 * s.outputs * s.inputs, false);
      check_place(s.bias, 4 * s.outputs, true);
      check_place(s.hidden_weight, 4 * s.outputs * s.outputs, false);
      return check_place(s.hidden_bias, 4 * s.outputs, true);
    case LayerKind::kGru:
      require(s.inputs == 3 * s.outputs, "A GRU takes three gates for each state");
      check_place(s.hidden_weight, s.inputs * s.outputs, false);
      return check_place(s.hidden_bias, s.inputs, true);
    case LayerKind::kEmbedding:
      require(s.outputs % s.inputs == 0 && s.rows > 0 && s.rows <= 1 << 24,
              "An embedding has impossible sizes");
      return check_place(s.weight, s.rows * (s.outputs / s.inputs), false);
    case LayerKind::kMix:
      require(s.table_size % 4 == 0, "A run has four numbers");
      for (const int64_t* at = s.table; at < s.table + s.table_size; at += 4) {
        const MixRun run = {at[0], at[1], at[2], at[3]};
        require(run.is_other == 1 || (run.is_other == 0 && (at == s.table || at[-1] == 0)),
                "The first operand's runs must come first");
        require(std::min({run.to, run.from, run.count}) >= 0 && run.count <= s.outputs - run.to &&
                    run.count <= (run.is_other ? s.other_inputs : s.inputs) - run.from,
                "A run lies outside its values");
      }
      return;
    case LayerKind::kEuler:
      require(s.outputs <= s.states && s.states < kMostFeatures && s.inner > 0 &&
                  s.inner < network_.count - index && (!s.initial_state || s.states <= s.inputs) &&
                  (s.stages == 1 || s.stages == 4),
              "An Euler layer has impossible sizes");
      for (int64_t j = index + 1; j <= index + s.inner; ++j) {
        require(layers_[j].kind < LayerKind::kLstm && layers_[j].kind != LayerKind::kDropout,
                "Dynamics must treat each step alone, without dropout");
      }
      return require(check_graph(index + 1, s.inner, s.inputs + (s.initial_state ? 0 : s.states))
                             .first->outputs == s.states,
                     "The dynamics end in the wrong width");
    case LayerKind::kAffine:
      require(s.table_size == 2 * s.outputs, "An affine layer needs two places for each feature");
      for (int64_t i = 0; i < s.table_size; ++i) check_place(s.table[i], 1, true);
      [[fallthrough]];
    default:
      require(s.inputs == s.outputs && (!s.other || s.other_inputs == s.outputs),
              "This layer must keep the width");
  }
}

void CheckedNetwork::check_place(int64_t place, int64_t count, bool optional) const {
  if (optional && place == kAbsent) return;
  const int64_t end = place < network_.size ? network_.size : network_.size + frozen_count_;
  require(place >= 0 && count <= end - place, "A layer's weights lie outside the network's");
}

std::pair<const LayerSpec*, bool> CheckedNetwork::check_graph(int64_t first, int64_t count,
                                                              int64_t inputs) const {
  struct Value {
    int64_t features;
    bool has_ended, is_read;
  };
  std::vector<Value> values = {{inputs, false, false}};
  const auto read = [&](int64_t back, int64_t features) {
    require(back > 0 && back <= int64_t(values.size()) && values.end()[-back].features == features,
            "A layer does not fit the one before it");
    values.end()[-back].is_read = true;
    return values.end()[-back].has_ended;
  };
  const LayerSpec* s = nullptr;
  for (int64_t i = first; i < first + count; i += 1 + s->inner) {
    s = &layers_[i];
    const bool has_ended = read(s->source, s->inputs);
    require(!(has_ended && s->kind >= LayerKind::kLstm) &&
                (!s->other || read(s->other, s->other_inputs) == has_ended),
            "There are no steps left after the last");
    values.push_back({s->outputs, has_ended || s->kind >= LayerKind::kLastStep, false});
  }
  require(std::all_of(values.begin(), values.end() - 1, [](const Value& v) { return v.is_read; }),
          "A layer's output is not used");
  return {s, values.back().has_ended};
}

Network CheckedNetwork::with(const float* frozen) const {
  Network network = network_;
  network.layers = layers_.data();
  network.frozen = frozen;
  return network;
}

void CheckedNetwork::check_task(const Task& task, const Loss* loss) const {
  const Samples &x = task.inputs, &y = task.targets;
  require(x.count > 0 && x.steps > 0 && x.features == network_.inputs,
          "The inputs are empty or do not fit the network");
  int64_t targets = network_.outputs;
  if (loss && loss->kind == LossKind::kCrossEntropy) targets = 1;
  if (loss && loss->kind == LossKind::kGaussian) targets = targets % 2 ? -1 : targets / 2;
  require(y.count == x.count && y.steps == (network_.last_step_only ? 1 : x.steps) &&
              y.features == targets * (loss && loss->weighted ? 2 : 1),
          "The targets do not fit the network's outputs");
}

Loss read_loss(const py::dict& fields) {
  const Loss loss = {named<LossKind>(py::str(fields["kind"]),
                                     {"squared", "absolute", "huber", "cross_entropy", "logistic",
                                      "binary", "poisson", "poisson_rate", "gaussian"}),
                     fields["delta"].cast<float>(),
                     fields["scale"].cast<float>(),
                     fields["ignored"].cast<int64_t>(),
                     fields["weighted"].cast<bool>(),
                     named<Link>(py::str(fields["link"]), {"none", "exp", "softplus"}),
                     fields["offset"].cast<float>()};
  require(loss.delta > 0, "The loss needs a delta above 0");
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
