#include "python/networks.h"

#include "cpu/dispatch.h"
#include "cpu/evaluator.h"
#include "cpu/gauss_newton.h"
#include "cpu/jacobians.h"

namespace subgd {
namespace {

// Runs `work` without the GIL. Taking it back now and then lets Ctrl-C through.
template <class Work>
void run_watched(py::handle report, int threads, const Work& work) {
  py::gil_scoped_release unlocked;
  Team team(threads, [report](int64_t done) {
    py::gil_scoped_acquire locked;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
    if (report) report(done);
  });
  work(team);
}

Dtype target_type(const Loss& loss) {
  return loss.kind == LossKind::kCrossEntropy ? Dtype::kInt64 : Dtype::kFloat32;
}

}  // namespace

const Kernels& kernels_named(const std::string& isa) {
  for (const Variant& variant : variants()) {
    if (variant.supported && isa == variant.kernels->name) return *variant.kernels;
  }
  throw InputError("this processor or build has no '" + isa + "' kernels");
}

NetworkPlan::NetworkPlan(const std::string& isa, const py::list& layers, int64_t size,
                         py::object frozen)
    : kernels_(kernels_named(isa)),
      frozen_(std::move(frozen)),
      network_(layers, size, py::len(frozen_)) {}

Network NetworkPlan::read_network(TensorReader& reader) const {
  return network_.with(reader.floats(frozen_, {network_.frozen_count()}, {"The frozen weights"}));
}

std::vector<Task> NetworkPlan::read_tasks(TensorReader& reader, const py::list& inputs,
                                          const py::list& targets, Dtype dtype,
                                          bool written) const {
  std::vector<Samples> xs, ys;
  for (py::handle x : inputs) reader.samples(x, Dtype::kFloat32, false, {"The inputs' tensor"}, xs);
  for (py::handle y : targets) reader.samples(y, dtype, written, {"The targets' tensor"}, ys);
  if (xs.size() != ys.size()) throw InputError("Expected targets for each task's inputs");
  std::vector<Task> tasks;
  for (size_t i = 0; i < xs.size(); ++i) {
    network_.check_task(tasks.emplace_back(Task{xs[i], ys[i]}), dtype == Dtype::kInt64);
  }
  return tasks;
}

// What every pass reads, in one order.
struct NetworkPlan::Operands {
  Operands(const NetworkPlan& plan, py::handle weights, const py::list& inputs,
           const py::list& targets, Dtype dtype, bool written, py::handle dropout)
      : network(plan.read_network(reader)),
        tasks(plan.read_tasks(reader, inputs, targets, dtype, written)),
        count(tasks.size()),
        theta(reader.floats(weights, {count, network.size}, {"The weights"})),
        keys(dropout.is_none() ? nullptr : reader.integers(dropout, {count}, {"The keys"})) {}

  float* gradients(py::handle tensor) {
    return reader.written_floats(tensor, {count, network.size}, {"The gradients"});
  }

  template <class Work>
  void run(int threads, const Work& work) const {
    reader.mark_written();
    run_watched({}, threads, work);
  }

  Spans verified;
  TensorReader reader{verified};
  const Network network;
  const std::vector<Task> tasks;
  const int64_t count;
  const float* const theta;
  const int64_t* const keys;
};

void NetworkPlan::fleet_forward(py::handle theta, const py::list& inputs, const py::list& outputs,
                                py::handle keys, int threads) const {
  const Operands o(*this, theta, inputs, outputs, Dtype::kFloat32, true, keys);
  o.run(threads, [&](Team& team) {
    subgd::fleet_forward(kernels_, team, o.network, o.tasks, o.theta, o.keys);
  });
}

void NetworkPlan::fleet_backward(py::handle theta, const py::list& inputs, const py::list& deltas,
                                 py::handle keys, py::handle gradients, int threads) const {
  Operands o(*this, theta, inputs, deltas, Dtype::kFloat32, false, keys);
  float* out = o.gradients(gradients);
  o.run(threads, [&](Team& team) {
    subgd::fleet_backward(kernels_, team, o.network, o.tasks, o.theta, o.keys, out);
  });
}

void NetworkPlan::fleet_loss(const py::dict& fields, py::handle theta, const py::list& inputs,
                             const py::list& targets, py::handle keys, py::handle losses,
                             py::handle gradients, int threads) const {
  const Loss loss = read_loss(fields);
  Operands o(*this, theta, inputs, targets, target_type(loss), false, keys);
  float* values = o.reader.written_floats(losses, {o.count}, {"The losses"});
  float* slopes = gradients.is_none() ? nullptr : o.gradients(gradients);
  o.run(threads, [&](Team& team) {
    subgd::fleet_loss(kernels_, team, o.network, loss, o.tasks, o.theta, o.keys, values, slopes);
  });
}

IndexedOutputs NetworkPlan::read_indexed(TensorReader& reader, const Network& network,
                                         const py::tuple& operands) const {
  IndexedOutputs p;
  reader.samples(operands[3], Dtype::kFloat32, false, {"The inputs' tensor"}, p.inputs);
  Samples y = p.inputs[0];
  y.steps = network.last_step_only ? 1 : y.steps;
  y.features = network.outputs;
  network_.check_task({p.inputs[0], y}, false);
  const int64_t tasks = p.inputs.size();
  p.rank = length_of(operands[1], -1);
  p.count = length_of(operands[4], -1);
  if (!p.count || !p.rank) throw InputError("Expected at least one output index and one direction");
  p.base = reader.floats(operands[0], {network.size}, {"The base"});
  p.directions = reader.floats(operands[1], {network.size, p.rank}, {"The directions"});
  p.z = reader.floats(operands[2], {tasks, p.rank}, {"The coefficients"});
  // A copy, since another thread could change the tensor after the check.
  const int64_t* indices =
      reader.integers(operands[4], {tasks, p.count}, {"The output indices' tensor"});
  p.output_indices.assign(indices, indices + tasks * p.count);
  int64_t outputs;
  if (__builtin_mul_overflow(y.count * y.steps, y.features, &outputs) || outputs > INT64_MAX / 8) {
    throw InputError("A task has too many outputs");
  }
  for (int64_t index : p.output_indices) {
    if (index < 0 || index >= outputs)
      throw InputError("An output index lies outside the network's outputs");
  }
  return p;
}

void NetworkPlan::run_indexed(IndexedOp op, bool by_direction, const py::tuple& operands,
                              py::handle results, int threads) const {
  Spans verified;
  TensorReader reader(verified);
  const Network network = read_network(reader);
  const IndexedOutputs p = read_indexed(reader, network, operands);
  const int64_t tasks = p.inputs.size();
  float* out = by_direction ? reader.floats(results, {tasks, p.count, p.rank}, {"The Jacobians"})
                            : reader.floats(results, {tasks, p.count}, {"The outputs"});
  run_watched({}, threads, [&](Team& team) { op(kernels_, team, network, p, out); });
}

void NetworkPlan::fleet_indexed_outputs(const py::tuple& operands, py::handle outputs,
                                        int threads) const {
  run_indexed(subgd::fleet_indexed_outputs, false, operands, outputs, threads);
}

void NetworkPlan::fleet_jacobians(const py::tuple& operands, py::handle rows, int threads) const {
  run_indexed(subgd::fleet_jacobians, true, operands, rows, threads);
}

void NetworkPlan::fleet_gauss_newton(const py::dict& job, int threads) const {
  Spans verified;
  TensorReader reader(verified);
  const Network network = read_network(reader);
  GaussNewton g;
  g.request = read_indexed(reader, network, job["operands"]);
  const int64_t tasks = g.request.inputs.size(), count = g.request.count;
  const int64_t levels = length_of(job["grid"], -1), stride = job["stride"].cast<int64_t>();
  if (stride < 1 || levels == 1 || levels == 2) {
    throw InputError("Expected a stride of at least 1, and a grid of no levels or at least 3");
  }
  const auto doubles = [&](const char* name, std::initializer_list<int64_t> shape) {
    return static_cast<double*>(
        reader.dense(job[name], Dtype::kFloat64, shape, {"The tensor", name}));
  };
  g.targets = doubles("targets", {tasks, count});
  g.precisions = doubles("precisions", {tasks, count});
  g.noise = {levels, doubles("grid", {levels}),
             reader.floats(job["log_priors"], {tasks, levels}, {"The priors"}),
             doubles("floors", {tasks}), stride};
  g.typical_level = job["typical_level"].cast<double>();
  g.max_steps = job["max_steps"].cast<int64_t>();
  g.tolerance = job["tolerance"].cast<double>();
  g.z = doubles("z", {tasks, g.request.rank});
  g.outputs = doubles("outputs", {tasks, count});
  g.levels = doubles("estimates", {3, tasks});
  g.doubts = g.levels + tasks;
  g.lengths = g.doubts + tasks;
  g.spreads = doubles("spreads", {tasks});
  g.steps = reader.integers(job["counts"], {3, tasks}, {"The counts"});
  g.diverged = g.steps + tasks;
  g.moving = g.diverged + tasks;
  run_watched({}, threads,
              [&](Team& team) { subgd::fleet_gauss_newton(kernels_, team, network, g); });
}

void NetworkPlan::fleet_descent(TensorReader& reader, const py::dict& job, const Basis& basis,
                                const float* weights, py::handle report, int threads) const {
  const int64_t n = size();
  Descent d = {read_network(reader),
               read_loss(job["loss"]),
               reader.floats(job["base"], {n}, {"The base"}),
               read_rule(py::str(job["rule"])),
               basis,
               weights,
               read_schedule(job["schedule"]),
               {}};
  if ((d.rule == Rule::kSubgd) != (basis.rank > 0) || (basis.rank && basis.size != n)) {
    throw InputError("The subspace step, and only that, takes a basis of the network's size");
  }
  const Dtype dtype = target_type(d.loss);
  const auto tasks = read_tasks(reader, job["inputs"], job["targets"], dtype, false);
  const auto held_out =
      read_tasks(reader, job["held_out_inputs"], job["held_out_targets"], dtype, false);

  Runs& runs = d.runs;
  const bool shuffled = !job["shuffles"].is_none();
  size_runs(d.schedule, tasks, held_out, shuffled, runs);
  const int64_t count = runs.count;
  runs.tasks = tasks.data();
  runs.held_out = held_out.data();
  runs.rates = reader.floats(job["rates"], {count}, {"The rates"});
  runs.keys = reader.integers(job["keys"], {count}, {"The keys"});
  if (shuffled) runs.shuffles = reader.integers(job["shuffles"], {count, 4}, {"The generators"});
  runs.theta = reader.floats(job["theta"], {count, n}, {"The weights"});
  runs.coefficients = reader.floats(job["coefficients"], {count, basis.rank}, {"The coefficients"});
  runs.path = reader.floats(job["path"], {count, runs.records, n}, {"The path"});
  runs.scores = reader.floats(job["scores"], {count, runs.score_count}, {"The scores"});
  runs.losses = reader.floats(job["losses"], {count, 3}, {"The losses"});
  runs.steps = reader.integers(job["steps"], {count}, {"The step counts"});
  runs.diverged = reader.integers(job["diverged"], {count}, {"The divergences"});
  run_watched(report, threads, [&](Team& team) { subgd::fleet_descent(kernels_, team, d); });
}

}  // namespace subgd
