// subgd_fast._cuda. It takes addresses, which subgd_fast/backends/cuda.py has checked.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cuda/stepper.h"
#include "python/specs.h"

namespace subgd::cuda {
namespace {

// A row of the tables that Python builds is these many int64 words.
static_assert(sizeof(Entry) == 24 * 8 && sizeof(Group) == 10 * 8 && sizeof(Task) == 14 * 8);

class NetworkPlan {
 public:
  NetworkPlan(const py::list& layers, int64_t size, int64_t frozen_count)
      : network_(layers, size, frozen_count) {}

  const char* unsupported() const { return why_unsupported(network_.with(nullptr)); }

  // Whether one task fits in shared memory. Adam needs as much room as a rank of a fifth of n.
  bool fits(int device) const {
    Descent d = blank(Rule::kAdam);
    return descent_shape(device, d).rows > 0;
  }

  // `job` holds addresses in place of tensors. `allocate(floats)` gives that of new scratch memory.
  void fleet_descent(int device, Address stream, const py::dict& job, const BasisFields& basis,
                     const py::function& allocate) const {
    const auto address = [&](const char* name) { return job[name].cast<Address>(); };
    Descent d = blank(read_rule(py::str(job["rule"])));
    d.network.frozen = at<float>(address("frozen"));
    d.loss = read_loss(job["loss"]);
    d.base = at<float>(address("base"));
    d.basis = basis_of(basis);
    d.schedule = read_schedule(job["schedule"]);
    if (unsupported() || d.loss.weighted || d.loss.kind > LossKind::kCrossEntropy ||
        (d.rule == Rule::kSubgd) != (d.basis.rank > 0)) {
      throw InputError("The CUDA kernel cannot run this network or rule");
    }

    // The host's copy of the table: the tasks, then their held-out sets.
    const int64_t count = job["count"].cast<int64_t>(), total = job["total"].cast<int64_t>();
    const Task* listed = at<Task>(address("host_tasks"));
    size_runs(d.schedule, {listed, listed + count}, {listed + count, listed + total},
              address("shuffles") != 0, d.runs);
    for (int64_t i = 0; i < total; ++i)
      measure(listed[i], i < count ? d.schedule.batch_size : 0, d);

    Runs& runs = d.runs;
    runs.tasks = at<Task>(address("tasks"));
    runs.held_out = runs.tasks + count;
    runs.rates = at<float>(address("rates"));
    runs.shuffles = at<int64_t>(address("shuffles"));
    runs.theta = at<float>(address("theta"));
    runs.coefficients = at<float>(address("coefficients"));
    runs.path = at<float>(address("path"));
    runs.scores = at<float>(address("scores"));
    runs.losses = at<float>(address("losses"));
    runs.steps = at<int64_t>(address("steps"));
    runs.diverged = at<int64_t>(address("diverged"));

    if (std::max({d.most_rows, d.most_steps, d.most_samples, count}) > kMostCount) {
      throw InputError(
          "The CUDA kernel takes at most 2^30 tasks, and as many samples to each. Use fewer, or "
          "engine='vmap'.");
    }
    const DescentShape shape = descent_shape(device, d);
    if (!shape.rows) throw InputError("The network and this rank do not fit in shared memory");
    const int64_t states = (d.most_steps + 1) * d.network.layers[0].states * shape.rows;
    const int64_t at_once = shape.blocks * shape.tasks;
    d.states = at<float>(allocate(at_once * states).cast<Address>());
    if (!shape.shares_order)
      d.order = at<uint32_t>(allocate(at_once * d.most_samples).cast<Address>());
    cuda::fleet_descent({device, at<void>(stream)}, d, shape);
  }

 private:
  Descent blank(Rule rule) const {
    Descent d = {};
    d.network = network_.with(nullptr);
    d.frozen_count = network_.frozen_count();
    d.rule = rule;
    return d;
  }

  void measure(const Task& task, int64_t batch_size, Descent& d) const {
    network_.check_task(task, &d.loss);
    const Samples& x = task.inputs;
    const bool sampled = batch_size && batch_size < x.count;
    const int64_t rows = (sampled ? batch_size : x.count) * (d.network.recurrent ? 1 : x.steps);
    d.most_rows = std::max(d.most_rows, rows);
    d.most_steps = std::max(d.most_steps, x.steps);
    if (sampled) d.most_samples = std::max(d.most_samples, x.count);
  }

  CheckedNetwork network_;
};

}  // namespace
}  // namespace subgd::cuda

PYBIND11_MODULE(_cuda, module) {
  using namespace subgd::cuda;
  subgd::look_up_torch(true);
  pybind11::register_local_exception_translator(subgd::translate_errors);
  module.attr("DEVICE_TYPE") = device_type();
  pybind11::class_<Stepper>(module, "Stepper", pybind11::module_local())
      .def(pybind11::init<pybind11::handle, const BasisFields&, pybind11::object>())
      .def_property_readonly("most_blocks", &Stepper::most_blocks)
      .def("launch", &Stepper::launch)
      .def("step", &Stepper::step);
  pybind11::class_<NetworkPlan>(module, "NetworkPlan", pybind11::module_local())
      .def(pybind11::init<const pybind11::list&, int64_t, int64_t>())
      .def("unsupported", &NetworkPlan::unsupported)
      .def("fits", &NetworkPlan::fits)
      .def("fleet_descent", &NetworkPlan::fleet_descent);
}
