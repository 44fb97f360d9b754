// What the extensions need of torch, reached through Python and DLPack in place of libtorch.
#pragma once

#include <pybind11/pybind11.h>

#include <utility>

#include "python/dlpack.h"

namespace subgd {

namespace py = pybind11;

// Never released: they must outlive the interpreter's shutdown.
struct TorchApi {
  py::handle tensor_type, parameter_type, strided, to_dlpack, plain_dispatch;
  py::handle is_neg, untyped_storage, storage_offset, nbytes, increment_version;
  py::handle grad_name, requires_grad_name;
  const dlpack::ExchangeApi* exchange_api;
};
inline TorchApi torch;

// `exchange_api` false takes the slower route of older torch.
inline void look_up_torch(bool exchange_api) {
  const py::module_ module = py::module_::import("torch");
  const auto keep = [](py::object object) { return object.release(); };
  torch.tensor_type = keep(module.attr("Tensor"));
  torch.parameter_type = keep(module.attr("nn").attr("Parameter"));
  torch.strided = keep(module.attr("strided"));
  torch.to_dlpack = keep(py::module_::import("torch.utils.dlpack").attr("to_dlpack"));
  torch.plain_dispatch = keep(torch.tensor_type.attr("__torch_dispatch__"));
  torch.is_neg = keep(torch.tensor_type.attr("is_neg"));
  torch.untyped_storage = keep(torch.tensor_type.attr("untyped_storage"));
  torch.storage_offset = keep(torch.tensor_type.attr("storage_offset"));
  // The public function only passes its list on, at a twentieth of a small step's time.
  torch.increment_version =
      keep(py::getattr(module.attr("_C"), "_increment_version",
                       module.attr("autograd").attr("graph").attr("increment_version")));
  torch.nbytes = keep(module.attr("UntypedStorage").attr("nbytes"));
  torch.grad_name = PyUnicode_InternFromString("grad");
  torch.requires_grad_name = PyUnicode_InternFromString("requires_grad");

  torch.exchange_api = nullptr;
  const py::object capsule =
      py::getattr(torch.tensor_type, "__dlpack_c_exchange_api__", py::none());
  if (exchange_api && PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) {
    const auto* api = static_cast<const dlpack::ExchangeApi*>(
        PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
    if (api->major == 1 && api->describe) torch.exchange_api = api;
  }
}

inline py::object call(py::handle function, py::handle argument) {
  PyObject* result = PyObject_CallOneArg(function.ptr(), argument.ptr());
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// Returns what keeps `description` valid, or null if DLPack cannot describe the tensor.
inline py::object try_describe(py::handle tensor, dlpack::Tensor& description) {
  if (torch.exchange_api) {
    if (torch.exchange_api->describe(tensor.ptr(), &description) == 0) {
      return py::reinterpret_borrow<py::object>(tensor);
    }
  } else if (auto capsule = py::reinterpret_steal<py::object>(
                 PyObject_CallOneArg(torch.to_dlpack.ptr(), tensor.ptr()))) {
    if (const void* managed = PyCapsule_GetPointer(capsule.ptr(), "dltensor")) {
      description = *static_cast<const dlpack::Tensor*>(managed);
      return capsule;
    }
  }
  PyErr_Clear();
  return {};
}

// The gradients of `params` and the parameters themselves, with None for the frozen ones.
inline std::pair<py::list, py::list> operands(const py::list& params) {
  const size_t count = params.size();
  py::list grads(count), targets(count);
  for (size_t i = 0; i < count; ++i) {
    py::object param = params[i];
    if (!py::getattr(param, torch.requires_grad_name).is(py::handle(Py_True))) param = py::none();
    py::object grad = param.is_none() ? param : py::getattr(param, torch.grad_name);
    PyList_SET_ITEM(grads.ptr(), i, grad.release().ptr());
    PyList_SET_ITEM(targets.ptr(), i, param.release().ptr());
  }
  return {std::move(grads), std::move(targets)};
}

}  // namespace subgd
