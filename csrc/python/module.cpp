// subgd_fast._cpu: unpacks Python's arguments, releases the GIL and calls the ops in cpu/.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <tuple>

#include "cpu/dispatch.h"
#include "cpu/fleet.h"
#include "cpu/products.h"
#include "cpu/systems.h"
#include "python/networks.h"

namespace subgd {
namespace {

Fleet read_fleet(TensorReader& reader, int64_t size, py::handle rates, py::handle grads,
                 py::handle theta) {
  const int64_t tasks = py::len(rates);
  return {tasks, size, reader.floats(rates, {tasks}, {"The rates"}),
          reader.floats(grads, {tasks, size}, {"The gradients"}),
          reader.written_floats(theta, {tasks, size}, {"The weights"})};
}

// Reads the fields of a tuple in order.
class Fields {
 public:
  explicit Fields(py::handle tuple) : tuple_(tuple.cast<py::tuple>()) {}
  py::handle next() {
    PyObject* field = PyTuple_GetItem(tuple_.ptr(), index_++);
    if (!field) throw py::error_already_set();
    return field;
  }
  double number() { return next().cast<double>(); }

 private:
  py::tuple tuple_;
  size_t index_ = 0;
};

// A basis, with the names, shapes and parameter groups of the tensors that its rows belong to.
// Addresses are read anew in every call: torch may move any tensor's memory.
class Plan {
 public:
  using Slot = std::tuple<std::string, std::vector<int64_t>, int64_t>;

  Plan(const std::string& isa, py::object values, py::object scales, float unit,
       std::vector<float> weights, std::vector<Slot> slots)
      : kernels_(kernels_named(isa)),
        values_(std::move(values)),
        scales_(std::move(scales)),
        weights_(std::move(weights)),
        slots_(std::move(slots)) {
    int64_t size = 0;
    for (const auto& [name, shape, group] : slots_) {
      first_rows_.push_back(size);
      int64_t count = 1;
      bool invalid = group < 0 || group > INT32_MAX;
      for (int64_t length : shape) {
        invalid |= length < 0 || __builtin_mul_overflow(count, length, &count);
      }
      if (invalid || __builtin_add_overflow(size, count, &size) || size > INT64_MAX / 2) {
        throw InputError("'" + name + "' has an impossible shape or group");
      }
      groups_ = std::max(groups_, group + 1);
    }
    const Dtype dtype = TensorReader(verified_).dtype(values_, {"The basis"});
    if (element_size(dtype) == 8 || weights_.empty()) {
      throw InputError("The basis must be float32, bfloat16, float16 or int8, of rank 1 or more");
    }
    basis_ = {nullptr, nullptr, dtype, unit, size, int64_t(weights_.size())};
  }

  void project(const py::list& tensors, py::handle out, int threads) const {
    TensorReader reader(verified_);
    const Basis basis = read_basis(reader);
    const Segments x = read_sources(reader, tensors);
    float* result = reader.floats(out, {basis.rank}, {"The projection"});
    py::gil_scoped_release unlocked;
    const std::vector<double> sums = subgd::project({kernels_, threads}, basis, x);
    std::copy(sums.begin(), sums.end(), result);
  }

  void back_project(py::handle steps, const py::list& params, const py::list& residuals,
                    int threads) const {
    TensorReader reader(verified_);
    const Basis basis = read_basis(reader);
    const int64_t groups = py::len(steps);
    const float* step = reader.floats(steps, {groups, basis.rank}, {"The steps"});
    const Segments theta = read_targets(reader, params, residuals, groups);
    reader.mark_written();
    py::gil_scoped_release unlocked;
    subgd::back_project({kernels_, threads}, basis, {step, step + groups * basis.rank}, theta);
  }

  bool subgd_step(const py::list& params, const py::list& residuals, const py::list& groups,
                  int threads) const {
    return step(subgd::subgd_step, params, residuals, groups, threads,
                [this](TensorReader& reader, Fields fields) {
                  SubGDGroup group = {fields.number(),       fields.number(),
                                      fields.number(),       fields.next().cast<bool>(),
                                      state(reader, fields), nullptr};
                  if (group.momentum != 0) group.velocity = state(reader, fields);
                  return group;
                });
  }

  bool subadam_step(const py::list& params, const py::list& residuals, const py::list& groups,
                    int threads) const {
    return step(subgd::subadam_step, params, residuals, groups, threads,
                [this](TensorReader& reader, Fields fields) {
                  return SubAdamGroup{
                      {fields.number(), fields.number(), fields.number(), fields.number()},
                      fields.number(),
                      state(reader, fields),
                      state(reader, fields),
                      state(reader, fields),
                      reader.floats(fields.next(), {}, {"The step count"})};
                });
  }

  void fleet_subgd_step(py::handle rates, py::handle grads, py::handle theta,
                        py::handle coefficients, int threads) const {
    TensorReader reader(verified_);
    const Basis basis = read_basis(reader);
    const Fleet fleet = read_fleet(reader, basis.size, rates, grads, theta);
    float* c = reader.written_floats(coefficients, {fleet.tasks, basis.rank}, {"The coefficients"});
    reader.mark_written();
    py::gil_scoped_release unlocked;
    subgd::fleet_subgd_step({kernels_, threads}, basis, weights_.data(), fleet, c);
  }

  void fleet_descent(const NetworkPlan& network, const py::dict& job, py::handle report,
                     int threads) const {
    Spans verified;
    TensorReader reader(verified);
    network.fleet_descent(reader, job, read_basis(reader), weights_.data(), report, threads);
  }

 private:
  float* state(TensorReader& reader, Fields& fields) const {
    return reader.floats(fields.next(), {basis_.rank}, {"The optimizer's state"});
  }

  template <class Op, class ReadGroup>
  bool step(Op op, const py::list& params, const py::list& residuals, const py::list& groups,
            int threads, ReadGroup read_group) const {
    TensorReader reader(verified_);
    std::vector<decltype(read_group(reader, Fields(groups)))> settings;
    for (py::handle group : groups) settings.push_back(read_group(reader, Fields(group)));
    const Basis basis = read_basis(reader);
    const auto [grads, targets] = operands(params);
    const Segments g = read_sources(reader, grads);
    const Segments theta = read_targets(reader, targets, residuals, settings.size());
    reader.mark_written();
    py::gil_scoped_release unlocked;
    return op({kernels_, threads}, basis, weights_.data(), g, theta, settings);
  }

  Basis read_basis(TensorReader& reader) const {
    Basis basis = basis_;
    const int64_t tiles = (basis.size + kTile - 1) / kTile;
    basis.values = reader.dense(values_, basis.dtype, {tiles, basis.rank, kTile}, {"The basis"});
    if (basis.dtype == Dtype::kInt8) {
      basis.scales = reader.floats(scales_, {tiles, basis.rank}, {"The basis's scales"});
    }
    return basis;
  }

  // Calls read(index, tensor, name, shape) for each entry of `tensors` that is not None.
  template <class Read>
  Segments read_all(const py::list& tensors, Read read) const {
    if (tensors.size() != slots_.size()) throw InputError("Expected one entry for each tensor");
    Segments segments;
    segments.reserve(slots_.size());
    for (size_t i = 0; i < slots_.size(); ++i) {
      const py::object tensor = tensors[i];
      const auto& [name, shape, group] = slots_[i];
      if (!tensor.is_none()) segments.push_back(read(i, tensor, name.c_str(), shape));
    }
    return segments;
  }

  Segments read_sources(TensorReader& reader, const py::list& tensors) const {
    return read_all(tensors, [&](size_t i, py::handle tensor, const char* name, const auto& shape) {
      return reader.segment(tensor, shape, first_rows_[i], false, {"The gradient of", name});
    });
  }

  Segments read_targets(TensorReader& reader, const py::list& params, const py::list& residuals,
                        int64_t groups) const {
    if (groups < groups_) throw InputError("Expected settings for each parameter group");
    return read_all(params, [&](size_t i, py::handle tensor, const char* name, const auto& shape) {
      Segment segment = reader.segment(tensor, shape, first_rows_[i], true, {"Parameter", name});
      segment.group = std::get<2>(slots_[i]);
      if (element_size(segment.dtype) == 2) {
        segment.residual = reader.floats(residuals[i], {segment.rows.end - segment.rows.begin},
                                         {"The rounding residual of", name});
      }
      return segment;
    });
  }

  const Kernels& kernels_;
  py::object values_, scales_;
  std::vector<float> weights_;
  std::vector<Slot> slots_;
  std::vector<int64_t> first_rows_;
  int64_t groups_ = 0;
  Basis basis_;             // without its addresses
  mutable Spans verified_;  // guarded by the GIL
};

void run_fleet_adam_step(const std::string& isa, py::handle rates, py::handle grads,
                         py::handle theta, py::handle mean, py::handle square, int64_t count,
                         double beta1, double beta2, double eps, int threads) {
  Spans verified;
  TensorReader reader(verified);
  const int64_t size = length_of(theta, -1);
  const Fleet fleet = read_fleet(reader, size, rates, grads, theta);
  float* m = reader.written_floats(mean, {fleet.tasks, size}, {"Adam's first moment"});
  float* v = reader.written_floats(square, {fleet.tasks, size}, {"Adam's second moment"});
  const Context context = {kernels_named(isa), threads};
  reader.mark_written();
  py::gil_scoped_release unlocked;
  fleet_adam_step(context, {1, beta1, beta2, eps}, count, fleet, m, v);
}

Differences read_differences(TensorReader& reader, py::handle values, py::handle base) {
  const int64_t tasks = length_of(values, 0), columns = length_of(values, -1);
  const Label label = {"The block of differences"};
  const Segment all = reader.segment(values, {tasks, columns}, 0, false, label);
  const bool by_rows = all.axes == 2 ? all.strides[1] == 1
                                     : all.axes == 0 || (columns == 1 && all.shape[0] == tasks);
  if (all.dtype == Dtype::kFloat64 || !by_rows || tasks == 0) {
    label.refuse("must have contiguous rows of float32, bfloat16 or float16, and at least one.");
  }
  const float* subtracted = base.is_none() ? nullptr : reader.floats(base, {columns}, {"The base"});
  return {all.data, subtracted, all.dtype, tasks, columns, all.axes ? all.strides[0] : columns};
}

void run_gram(const std::string& isa, py::handle values, py::handle base, py::handle sums,
              int threads) {
  Spans verified;
  TensorReader reader(verified);
  const Differences d = read_differences(reader, values, base);
  void* out = reader.dense(sums, Dtype::kFloat64, {d.tasks, d.tasks}, {"The Gram matrix"});
  const Context context = {kernels_named(isa), threads};
  py::gil_scoped_release unlocked;
  gram(context, d, static_cast<double*>(out));
}

void run_combine(const std::string& isa, py::handle values, py::handle base, py::handle mixing,
                 py::handle rows, py::handle mean, int threads) {
  Spans verified;
  TensorReader reader(verified);
  const Differences d = read_differences(reader, values, base);
  const int64_t rank = length_of(mixing, -1);
  const Label label = {"The mixing matrix"};
  const bool narrow = reader.dtype(mixing, label) == Dtype::kFloat32;
  void* weights =
      reader.dense(mixing, narrow ? Dtype::kFloat32 : Dtype::kFloat64, {d.tasks, rank}, label);
  float* out = reader.floats(rows, {d.columns, rank}, {"The combined rows"});
  float* mean_out = reader.floats(mean, {d.columns}, {"The mean"});
  const Context context = {kernels_named(isa), threads};
  py::gil_scoped_release unlocked;
  if (narrow) return combine(context, d, static_cast<float*>(weights), rank, out, mean_out);
  combine(context, d, static_cast<double*>(weights), rank, out, mean_out);
}

void run_sketch(const std::string& isa, py::handle values, py::handle base, py::handle Q,
                py::handle product, py::handle squares, int threads) {
  Spans verified;
  TensorReader reader(verified);
  const Differences d = read_differences(reader, values, base);
  const int64_t rank = length_of(Q, -1);
  const float* directions = reader.floats(Q, {d.tasks, rank}, {"The directions"});
  float* out = reader.floats(product, {d.tasks, rank}, {"The product"});
  float* squares_out = reader.floats(squares, {d.tasks}, {"The squared lengths"});
  const Context context = {kernels_named(isa), threads};
  py::gil_scoped_release unlocked;
  sketch(context, d, directions, rank, out, squares_out);
}

void run_fold(const std::string& isa, py::handle rows, py::handle rotation, py::handle values,
              py::handle base, py::handle total, py::handle cross, int threads) {
  Spans verified;
  TensorReader reader(verified);
  const Differences old = read_differences(reader, rows, py::none());
  const Differences d = read_differences(reader, values, base);
  const int64_t kept = length_of(rotation, -1);
  if (old.dtype != Dtype::kFloat32 || old.columns != d.columns || kept + d.tasks > old.tasks ||
      old.stride < old.columns) {
    throw InputError("The sketch's rows must be float32, with room for the kept and the new ones.");
  }
  const Fold f = {
      old,
      d,
      static_cast<float*>(const_cast<void*>(old.values)),
      reader.floats(rotation, {old.tasks, kept}, {"The rotation"}),
      kept,
      static_cast<double*>(reader.dense(total, Dtype::kFloat64, {d.columns}, {"The sum"}))};
  void* out = reader.dense(cross, Dtype::kFloat64, {kept + d.tasks, d.tasks}, {"The products"});
  const Context context = {kernels_named(isa), threads};
  py::gil_scoped_release unlocked;
  fold(context, f, static_cast<double*>(out));
}

// One call on small systems, whose results must be new tensors.
struct SystemsCall {
  // `spectra` is J, s and vectors.
  SystemsCall(const std::string& isa, const py::tuple& spectra, int threads)
      : context{kernels_named(isa), threads},
        tasks(length_of(spectra[0], 0)),
        m(length_of(spectra[0], 1)),
        r(length_of(spectra[0], -1)),
        k(std::min(m, r)),
        J(reader.floats(spectra[0], {tasks, m, r}, {"The Jacobians"})),
        s(doubles(spectra[1], {tasks, k}, "The eigenvalues")),
        vectors(doubles(spectra[2], {tasks, k, k}, "The eigenvectors")) {
    if (!tasks || !k) throw InputError("The systems are empty");
  }

  Systems with(py::handle y, py::handle center) {
    return {{J, m, r, s, vectors, doubles(y, {tasks, m}, "The targets"),
             doubles(center, {tasks, r}, "The centers")},
            tasks};
  }

  double* doubles(py::handle tensor, std::initializer_list<int64_t> shape, const char* role) {
    return static_cast<double*>(reader.dense(tensor, Dtype::kFloat64, shape, {role}));
  }

  Spans verified;
  TensorReader reader{verified};
  const Context context;
  const int64_t tasks, m, r, k;
  const float* const J;
  double *const s, *const vectors;
};

void run_fleet_spectra(const std::string& isa, const py::tuple& spectra, int threads) {
  const SystemsCall c(isa, spectra, threads);
  py::gil_scoped_release unlocked;
  fleet_spectra(c.context, {{c.J, c.m, c.r, nullptr, nullptr, nullptr, nullptr}, c.tasks}, c.s,
                c.vectors);
}

void run_fleet_ridge(const std::string& isa, const py::tuple& spectra, py::handle y,
                     py::handle center, py::handle ridges, py::handle x, py::handle Jx,
                     int threads) {
  SystemsCall c(isa, spectra, threads);
  const Systems systems = c.with(y, center);
  const double* strengths = c.doubles(ridges, {c.tasks}, "The ridges");
  double* solutions = c.doubles(x, {c.tasks, c.r}, "The solutions");
  double* fitted = c.doubles(Jx, {c.tasks, c.m}, "The fitted values");
  py::gil_scoped_release unlocked;
  fleet_ridge(c.context, systems, strengths, solutions, fitted);
}

void run_fleet_evidence(const std::string& isa, const py::tuple& spectra, py::handle y,
                        py::handle center, py::handle variances, py::handle logs, int threads) {
  SystemsCall c(isa, spectra, threads);
  const Systems systems = c.with(y, center);
  const int64_t count = length_of(variances, 0);
  if (!count) throw InputError("Expected at least one variance");
  const double* grid = c.doubles(variances, {count}, "The variances");
  double* out = c.doubles(logs, {c.tasks, count}, "The evidence");
  py::gil_scoped_release unlocked;
  fleet_evidence(c.context, systems, grid, count, out);
}

void run_thin_product(const std::string& isa, py::handle X, py::handle B, py::handle product,
                      int threads) {
  Spans verified;
  TensorReader reader(verified);
  const int64_t rows = length_of(X, 0), terms = length_of(B, 0), columns = length_of(B, -1);
  if (!terms || !columns) throw InputError("The product has no terms or no columns");
  const float* left = reader.floats(X, {rows, terms}, {"The inputs"});
  const float* right = reader.floats(B, {terms, columns}, {"The weights"});
  void* out = reader.dense(product, Dtype::kFloat64, {rows, columns}, {"The product"});
  const Context context = {kernels_named(isa), threads};
  py::gil_scoped_release unlocked;
  thin_product(context, left, rows, terms, right, columns, static_cast<double*>(out));
}

void run_fleet_descent(const NetworkPlan& network, const Plan* subspace, const py::dict& job,
                       py::handle report, int threads) {
  if (subspace) return subspace->fleet_descent(network, job, report, threads);
  Spans verified;
  TensorReader reader(verified);
  network.fleet_descent(reader, job, {}, nullptr, report, threads);
}

py::dict instruction_sets() {
  py::dict supported;
  for (const Variant& variant : variants()) supported[variant.kernels->name] = variant.supported;
  return supported;
}

}  // namespace
}  // namespace subgd

PYBIND11_MODULE(_cpu, module) {
  using namespace subgd;
  look_up_torch(true);
  py::register_local_exception_translator(translate_errors);
  module.attr("THREADED") = kThreaded;
  module.def("instruction_sets", instruction_sets);
  module.def("use_exchange_api", look_up_torch);
  module.def("fleet_adam_step", run_fleet_adam_step);
  module.def("gram", run_gram);
  module.def("combine", run_combine);
  module.def("sketch", run_sketch);
  module.def("fold", run_fold);
  module.def("fleet_spectra", run_fleet_spectra);
  module.def("fleet_ridge", run_fleet_ridge);
  module.def("fleet_evidence", run_fleet_evidence);
  module.def("thin_product", run_thin_product);
  py::class_<Plan>(module, "Plan")
      .def(py::init<const std::string&, py::object, py::object, float, std::vector<float>,
                    std::vector<Plan::Slot>>())
      .def("project", &Plan::project)
      .def("back_project", &Plan::back_project)
      .def("subgd_step", &Plan::subgd_step)
      .def("subadam_step", &Plan::subadam_step)
      .def("fleet_subgd_step", &Plan::fleet_subgd_step);
  py::class_<NetworkPlan>(module, "NetworkPlan")
      .def(py::init<const std::string&, const py::list&, int64_t, py::object>())
      .def("fleet_forward", &NetworkPlan::fleet_forward)
      .def("fleet_backward", &NetworkPlan::fleet_backward)
      .def("fleet_loss", &NetworkPlan::fleet_loss)
      .def("fleet_hessian_products", &NetworkPlan::fleet_hessian_products)
      .def("fleet_gauss_newton", &NetworkPlan::fleet_gauss_newton)
      .def("fleet_indexed_outputs", &NetworkPlan::fleet_indexed_outputs)
      .def("fleet_jacobians", &NetworkPlan::fleet_jacobians)
      .def("fleet_descent", run_fleet_descent);
}
