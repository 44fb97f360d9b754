// The only way from a torch tensor to a raw pointer. Every check throws InputError.
#pragma once

#include <pybind11/pybind11.h>

#include <initializer_list>
#include <string>
#include <vector>

#include "cpu/sweep.h"
#include "python/errors.h"
#include "python/torch_api.h"

namespace subgd {

// Names a tensor in a message. The text is put together only when there is an error.
struct Label {
  const char* role;
  const char* name = nullptr;

  [[noreturn]] void refuse(const std::string& problem) const;
};

// The memory [address, address + bytes) of each tensor of the previous call, in reading order.
// Resizing a storage moves it, so a tensor that is still there needs no second look at its storage.
using Spans = std::vector<std::pair<const void*, int64_t>>;

// Reads tensors for one call, and keeps them alive while that call runs without the GIL.
class TensorReader {
 public:
  explicit TensorReader(Spans& verified) : verified_(verified) { held_.reserve(verified.size()); }

  // A tensor of any floating dtype and any strides, as rows that start at `first_row`.
  Segment segment(py::handle tensor, const std::vector<int64_t>& shape, int64_t first_row,
                  bool written, Label label);
  // A contiguous tensor of exactly this dtype and shape.
  void* dense(py::handle tensor, Dtype dtype, std::initializer_list<int64_t> shape, Label label);
  float* floats(py::handle tensor, std::initializer_list<int64_t> shape, Label label) {
    return static_cast<float*>(dense(tensor, Dtype::kFloat32, shape, label));
  }
  int64_t* integers(py::handle tensor, std::initializer_list<int64_t> shape, Label label) {
    return static_cast<int64_t*>(dense(tensor, Dtype::kInt64, shape, label));
  }
  // Appends each task of [tasks, samples, steps, features].
  void samples(py::handle tensor, Dtype dtype, bool written, Label label,
               std::vector<Samples>& out);
  // As `floats`, for a tensor that autograd may be watching.
  float* written_floats(py::handle tensor, std::initializer_list<int64_t> shape, Label label) {
    written_.append(tensor);
    return floats(tensor, shape, label);
  }
  // Tells autograd about the writes. Otherwise a stale graph would give wrong gradients in silence.
  void mark_written() const;
  Dtype dtype(py::handle tensor, Label label);

 private:
  dlpack::Tensor describe(py::handle tensor, Label label);
  Segment view(py::handle tensor, const int64_t* shape, size_t axes, Label label);
  void check_memory(py::handle tensor, const Segment& segment, Label label);

  Spans& verified_;
  std::vector<py::object> held_;
  py::list written_;
};

}  // namespace subgd
