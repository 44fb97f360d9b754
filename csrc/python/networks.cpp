#include "python/networks.h"

#include "cpu/dispatch.h"
#include "cpu/evaluator.h"
#include "cpu/gauss_newton.h"
#include "cpu/hessian.h"
#include "cpu/jacobians.h"
#include "cpu/losses.h"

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

double* doubles(TensorReader& reader, py::handle tensor, std::initializer_list<int64_t> shape,
                const char* name) {
  return static_cast<double*>(reader.dense(tensor, Dtype::kFloat64, shape, {"The tensor", name}));
}

LikelihoodKind read_likelihood(const std::string& name) {
  if (name == "squared") return LikelihoodKind::kSquared;
  if (name == "cross_entropy") return LikelihoodKind::kCrossEntropy;
  if (name == "binary_cross_entropy") return LikelihoodKind::kBinary;
  throw InputError("The kernels do not know '" + name + "'");
}

NoiseArrays read_noise(TensorReader& reader, const py::dict& fields, int64_t tasks) {
  const auto read = [&](const char* name, std::initializer_list<int64_t> shape) {
    return doubles(reader, fields[name], shape, name);
  };
  const auto floats = [&](const char* name, std::initializer_list<int64_t> shape) {
    return reader.floats(fields[name], shape, {"The tensor", name});
  };
  const int64_t channels = length_of(fields["scales"], -1);
  NoiseArrays a = {tasks, channels, read("scales", {tasks, channels}), read("levels", {tasks}),
                   read("lengths", {tasks})};
  if (fields.contains("grid")) a.grid_size = length_of(fields["grid"], -1);
  if (!channels || (fields.contains("grid") && a.grid_size < 3))
    throw InputError("Expected a channel, and at least 3 levels on a grid");
  if (!a.grid_size) return a;
  a.grid = read("grid", {a.grid_size}), a.doubts = read("doubts", {tasks});
  a.log_priors = floats("log_priors", {tasks, a.grid_size}),
  a.evidence = floats("evidence", {tasks, a.grid_size});
  if (!fields.contains("families")) return a;
  a.family_count = length_of(fields["families"], 0);
  a.families = floats("families", {a.family_count, a.grid_size});
  a.belief = read("belief", {a.family_count}), a.guess = read("guess", {channels});
  return a;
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
                                          const py::list& targets, const Loss* loss,
                                          bool written) const {
  const Dtype dtype = loss && takes_labels(*loss) ? Dtype::kInt64 : Dtype::kFloat32;
  std::vector<Samples> xs, ys;
  for (py::handle x : inputs) reader.samples(x, Dtype::kFloat32, false, {"The inputs' tensor"}, xs);
  for (py::handle y : targets) reader.samples(y, dtype, written, {"The targets' tensor"}, ys);
  if (xs.size() != ys.size()) throw InputError("Expected targets for each task's inputs");
  std::vector<Task> tasks;
  for (size_t i = 0; i < xs.size(); ++i) {
    network_.check_task(tasks.emplace_back(Task{xs[i], ys[i]}), loss);
  }
  return tasks;
}

// What every pass reads, in one order.
struct NetworkPlan::Operands {
  Operands(const NetworkPlan& plan, py::handle weights, const py::list& inputs,
           const py::list& targets, const Loss* loss, bool written, py::handle dropout)
      : network(plan.read_network(reader)),
        tasks(plan.read_tasks(reader, inputs, targets, loss, written)),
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
  const Operands o(*this, theta, inputs, outputs, nullptr, true, keys);
  o.run(threads, [&](Team& team) {
    subgd::fleet_forward(kernels_, team, o.network, o.tasks, o.theta, o.keys);
  });
}

void NetworkPlan::fleet_backward(py::handle theta, const py::list& inputs, const py::list& deltas,
                                 py::handle keys, py::handle gradients, int threads) const {
  Operands o(*this, theta, inputs, deltas, nullptr, false, keys);
  float* out = o.gradients(gradients);
  o.run(threads, [&](Team& team) {
    subgd::fleet_backward(kernels_, team, o.network, o.tasks, o.theta, o.keys, out);
  });
}

void NetworkPlan::fleet_loss(const py::dict& fields, py::handle theta, const py::list& inputs,
                             const py::list& targets, py::handle keys, py::handle losses,
                             py::handle gradients, int threads) const {
  const Loss loss = read_loss(fields);
  Operands o(*this, theta, inputs, targets, &loss, false, keys);
  float* values = o.reader.written_floats(losses, {o.count}, {"The losses"});
  float* slopes = gradients.is_none() ? nullptr : o.gradients(gradients);
  o.run(threads, [&](Team& team) {
    subgd::fleet_loss(kernels_, team, o.network, loss, o.tasks, o.theta, o.keys, values, slopes);
  });
}

bool NetworkPlan::fleet_hessian_products(const py::dict& fields, py::handle theta,
                                         const py::list& inputs, const py::list& targets,
                                         py::handle vectors, py::handle products,
                                         int threads) const {
  const Loss loss = read_loss(fields);
  if (!has_hessian_products(network_.with(nullptr), loss)) return false;
  Operands o(*this, theta, inputs, targets, &loss, false, py::none());
  const float* along = o.reader.floats(vectors, {o.count, size()}, {"The vectors"});
  float* out = o.gradients(products);
  o.run(threads, [&](Team& team) {
    subgd::fleet_hessian_products(kernels_, team, o.network, loss, o.tasks, o.theta, along, out);
  });
  return true;
}

Subspace NetworkPlan::read_subspace(TensorReader& reader, py::handle base,
                                    py::handle directions) const {
  const int64_t rank = length_of(directions, -1);
  if (!rank) throw InputError("Expected at least one output index and one direction");
  return {reader.floats(base, {size()}, {"The base"}),
          reader.floats(directions, {size(), rank}, {"The directions"}), rank};
}

std::vector<IndexedOutputs> NetworkPlan::read_indexed(TensorReader& reader, const Network& network,
                                                      py::handle inputs,
                                                      py::handle output_indices) const {
  std::vector<Samples> xs;
  reader.samples(inputs, Dtype::kFloat32, false, {"The inputs' tensor"}, xs);
  Samples y = xs[0];
  y.steps = network.last_step_only ? 1 : y.steps;
  y.features = network.outputs;
  network_.check_task({xs[0], y}, nullptr);
  const int64_t count = length_of(output_indices, -1);
  if (!count) throw InputError("Expected at least one output index and one direction");
  const int64_t* indices =
      reader.integers(output_indices, {int64_t(xs.size()), count}, {"The output indices' tensor"});
  int64_t outputs;
  if (__builtin_mul_overflow(y.count * y.steps, y.features, &outputs) || outputs > INT64_MAX / 8) {
    throw InputError("A task has too many outputs");
  }
  std::vector<IndexedOutputs> tasks;
  for (const Samples& x : xs) {
    // A copy, since another thread could change the tensor after the check.
    tasks.push_back({x, {indices, indices + count}});
    indices += count;
    for (const int64_t index : tasks.back().indices) {
      if (index < 0 || index >= outputs)
        throw InputError("An output index lies outside the network's outputs");
    }
  }
  return tasks;
}

void NetworkPlan::run_indexed(IndexedOp op, bool by_direction, const py::tuple& operands,
                              py::handle results, int threads) const {
  Spans verified;
  TensorReader reader(verified);
  const Network network = read_network(reader);
  const std::vector<IndexedOutputs> tasks = read_indexed(reader, network, operands[3], operands[4]);
  const Subspace subspace = read_subspace(reader, operands[0], operands[1]);
  const int64_t count = tasks.size(), each = tasks[0].indices.size();
  const float* z = reader.floats(operands[2], {count, subspace.rank}, {"The coefficients"});
  float* out = by_direction
                   ? reader.floats(results, {count, each, subspace.rank}, {"The Jacobians"})
                   : reader.floats(results, {count, each}, {"The outputs"});
  run_watched({}, threads,
              [&](Team& team) { op(kernels_, team, network, subspace, tasks, z, out); });
}

void NetworkPlan::fleet_indexed_outputs(const py::tuple& operands, py::handle outputs,
                                        int threads) const {
  run_indexed(subgd::fleet_indexed_outputs, false, operands, outputs, threads);
}

void NetworkPlan::fleet_jacobians(const py::tuple& operands, py::handle rows, int threads) const {
  run_indexed(subgd::fleet_jacobians, true, operands, rows, threads);
}

void NetworkPlan::fleet_gauss_newton(const py::dict& job, py::handle report, int threads) const {
  Spans verified;
  TensorReader reader(verified);
  const Network network = read_network(reader);
  GaussNewton g;
  g.subspace = read_subspace(reader, job["base"], job["directions"]);
  g.likelihood = read_likelihood(py::str(job["likelihood"]));
  const int64_t count = length_of(job["z"], 0);
  g.tasks.resize(count);
  for (py::handle batch : job["batches"]) {
    auto indexed =
        read_indexed(reader, network, batch.attr("inputs"), batch.attr("output_indices"));
    const int64_t rows = indexed.size(), m = indexed[0].indices.size(),
                  channels = batch.attr("channels").cast<int64_t>();
    if (channels < 1 || (g.likelihood == LikelihoodKind::kCrossEntropy && m % channels))
      throw InputError("Expected all classes of each label");
    const int64_t* tasks = reader.integers(batch.attr("tasks"), {rows}, {"The tasks' numbers"});
    const auto field = [&](const char* name) {
      return doubles(reader, batch.attr(name), {rows, m}, name);
    };
    const double *targets = field("targets"), *weights = field("weights");
    double* outputs = field("outputs");
    for (int64_t row = 0; row < rows; ++row, targets += m, weights += m, outputs += m) {
      const int64_t task = tasks[row];
      if (task < 0 || task >= count) throw InputError("Expected observations of each task");
      const double observed = std::count_if(weights, weights + m, [](double w) { return w > 0; });
      g.tasks[task] = {std::move(indexed[row]), targets, weights, outputs, channels, observed};
    }
  }
  if (!count || std::any_of(g.tasks.begin(), g.tasks.end(),
                            [](const Observations& seen) { return seen.indices.empty(); })) {
    throw InputError("Expected observations of each task");
  }
  g.noise = read_noise(reader, job["noise"], count);
  g.typical_level = job["typical_level"].cast<double>();
  g.max_steps = job["max_steps"].cast<int64_t>();
  g.tolerance = job["tolerance"].cast<double>();
  g.z = doubles(reader, job["z"], {count, g.subspace.rank}, "z");
  g.spreads = doubles(reader, job["measures"], {2, count}, "measures");
  g.narrowing = g.spreads + count;
  g.steps = reader.integers(job["counts"], {3, count}, {"The counts"});
  g.diverged = g.steps + count;
  g.moving = g.diverged + count;
  run_watched(report, threads,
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
  const auto tasks = read_tasks(reader, job["inputs"], job["targets"], &d.loss, false);
  const auto held_out =
      read_tasks(reader, job["held_out_inputs"], job["held_out_targets"], &d.loss, false);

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
