// The bindings of the native networks.
#pragma once

#include "cpu/descent.h"
#include "cpu/indexed_outputs.h"
#include "python/specs.h"
#include "python/tensors.h"

namespace subgd {

// Data comes as lists of blocks [tasks, samples, steps, features].
// `report` is called with the work done, and may raise.
class NetworkPlan {
 public:
  NetworkPlan(const std::string& isa, const py::list& layers, int64_t size, py::object frozen);

  void fleet_forward(py::handle theta, const py::list& inputs, const py::list& outputs,
                     py::handle keys, int threads) const;
  void fleet_backward(py::handle theta, const py::list& inputs, const py::list& deltas,
                      py::handle keys, py::handle gradients, int threads) const;
  void fleet_loss(const py::dict& loss, py::handle theta, const py::list& inputs,
                  const py::list& targets, py::handle keys, py::handle losses, py::handle gradients,
                  int threads) const;
  // Returns false, and does nothing, unless it has them for this network and loss.
  bool fleet_hessian_products(const py::dict& loss, py::handle theta, const py::list& inputs,
                              const py::list& targets, py::handle vectors, py::handle products,
                              int threads) const;
  // What it writes must be out of autograd's sight.
  void fleet_gauss_newton(const py::dict& job, py::handle report, int threads) const;
  // `operands` are the base, the directions, z, the inputs and the output indices.
  // The results must be new.
  void fleet_indexed_outputs(const py::tuple& operands, py::handle outputs, int threads) const;
  void fleet_jacobians(const py::tuple& operands, py::handle rows, int threads) const;
  // The caller reads the basis, with the same reader. The results must be new tensors.
  void fleet_descent(TensorReader& reader, const py::dict& job, const Basis& basis,
                     const float* weights, py::handle report, int threads) const;

  int64_t size() const { return network_.with(nullptr).size; }

 private:
  struct Operands;
  using IndexedOp = decltype(&subgd::fleet_indexed_outputs);

  Subspace read_subspace(TensorReader& reader, py::handle base, py::handle directions) const;
  std::vector<IndexedOutputs> read_indexed(TensorReader& reader, const Network& network,
                                           py::handle inputs, py::handle output_indices) const;
  void run_indexed(IndexedOp op, bool by_direction, const py::tuple& operands, py::handle results,
                   int threads) const;
  Network read_network(TensorReader& reader) const;
  std::vector<Task> read_tasks(TensorReader& reader, const py::list& inputs,
                               const py::list& targets, const Loss* loss, bool written) const;

  const Kernels& kernels_;
  py::object frozen_;
  CheckedNetwork network_;
};

const Kernels& kernels_named(const std::string& isa);

inline int64_t length_of(py::handle tensor, int axis) {
  return tensor.attr("size")(axis).cast<int64_t>();
}

}  // namespace subgd
