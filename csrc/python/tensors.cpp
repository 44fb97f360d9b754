#include "python/tensors.h"

#include <cstdlib>

namespace subgd {
namespace {

constexpr char kFreed[] = "has had its memory freed. Gather or reallocate it before the step.";

int64_t to_integer(const py::object& number) {
  const int64_t value = PyLong_AsLongLong(number.ptr());
  if (value == -1 && PyErr_Occurred()) throw py::error_already_set();
  return value;
}

std::string shape_text(const int64_t* shape, size_t axes) {
  std::string text = "[";
  for (size_t axis = 0; axis < axes; ++axis) {
    text += (axis ? ", " : "") + std::to_string(shape[axis]);
  }
  return text + "]";
}

// A subclass with its own dispatch (DTensor, a quantized weight) does not hold its values in the
// memory that it points to.
void check_type(py::handle tensor, Label label) {
  const py::handle type = reinterpret_cast<PyObject*>(Py_TYPE(tensor.ptr()));
  if (type.is(torch.tensor_type) || type.is(torch.parameter_type)) return;
  if (py::isinstance(tensor, torch.tensor_type) &&
      py::object(type.attr("__torch_dispatch__")).is(torch.plain_dispatch)) {
    return;
  }
  label.refuse("is a " + std::string(py::str(type.attr("__name__"))) +
               ", which the CPU kernels cannot read. Use plain tensors.");
}

[[noreturn]] void refuse_unreadable(py::handle tensor, Label label) {
  if (!py::object(tensor.attr("layout")).is(torch.strided)) {
    label.refuse(
        "is sparse, and a subspace step is dense. Build the layer with sparse=False, or convert "
        "with to_dense().");
  }
  const std::string device = py::str(tensor.attr("device"));
  if (device == "cpu") label.refuse(kFreed);  // older torch will not describe such a tensor
  label.refuse("has no memory on the CPU (its device is " + device +
               "). Keep the model on the CPU, or pass backend=\"auto\".");
}

Dtype dtype_of(const dlpack::Tensor& t, Label label) {
  if (t.type_lanes == 1) {
    if (t.type_code == dlpack::kFloat && t.type_bits == 32) return Dtype::kFloat32;
    if (t.type_code == dlpack::kFloat && t.type_bits == 16) return Dtype::kFloat16;
    if (t.type_code == dlpack::kFloat && t.type_bits == 64) return Dtype::kFloat64;
    if (t.type_code == dlpack::kBFloat && t.type_bits == 16) return Dtype::kBFloat16;
    if (t.type_code == dlpack::kInt && t.type_bits == 8) return Dtype::kInt8;
    if (t.type_code == dlpack::kInt && t.type_bits == 64) return Dtype::kInt64;
  }
  label.refuse("has an unsupported dtype. Cast it to float32, bfloat16, float16 or float64.");
}

// Drops axes of length 1 and merges neighbours that step evenly; contiguous leaves none.
void set_axes(const dlpack::Tensor& t, Segment& segment, Label label) {
  int axes = 0;
  for (int axis = 0; t.strides && axis < t.axes; ++axis) {
    if (t.shape[axis] == 1) continue;
    if (axes > 0 && segment.strides[axes - 1] == t.shape[axis] * t.strides[axis]) {
      segment.shape[axes - 1] *= t.shape[axis];
    } else {
      if (axes == kMaxAxes) label.refuse("has too many strided axes. Make it contiguous.");
      segment.shape[axes++] = t.shape[axis];
    }
    segment.strides[axes - 1] = t.strides[axis];
  }
  segment.axes = axes == 1 && segment.strides[0] == 1 ? 0 : axes;
}

// Elements from the first to the last in memory.
int64_t extent(const Segment& segment) {
  if (segment.axes == 0) return segment.rows.end - segment.rows.begin;
  int64_t last = 0;
  for (int axis = 0; axis < segment.axes; ++axis) {
    last += (segment.shape[axis] - 1) * segment.strides[axis];
  }
  return last + 1;
}

// True unless each axis steps past everything that the axes of smaller stride reach.
bool may_overlap_itself(const Segment& segment) {
  for (int axis = 0; axis < segment.axes; ++axis) {
    int64_t reach = 0;
    for (int other = 0; other < segment.axes; ++other) {
      if (other != axis && segment.strides[other] <= segment.strides[axis]) {
        reach += (segment.shape[other] - 1) * segment.strides[other];
      }
    }
    if (segment.strides[axis] <= reach) return true;
  }
  return false;
}

}  // namespace

void Label::refuse(const std::string& problem) const {
  throw InputError(role + (name ? " '" + std::string(name) + "' " : " ") + problem);
}

dlpack::Tensor TensorReader::describe(py::handle tensor, Label label) {
  check_type(tensor, label);
  dlpack::Tensor description;
  held_.push_back(try_describe(tensor, description));
  if (!held_.back() ||
      (description.device_type != dlpack::kCpu && description.device_type != dlpack::kPinnedCpu)) {
    refuse_unreadable(tensor, label);
  }
  return description;
}

Dtype TensorReader::dtype(py::handle tensor, Label label) {
  return dtype_of(describe(tensor, label), label);
}

void TensorReader::check_memory(py::handle tensor, const Segment& segment, Label label) {
  const int64_t bytes = element_size(segment.dtype);
  if (reinterpret_cast<uintptr_t>(segment.data) & (bytes - 1)) {
    label.refuse("is not aligned to its element size. Replace it with a clone().");
  }
  const size_t place = held_.size() - 1;
  const Spans::value_type span = {segment.data, extent(segment) * bytes};
  // A negated view, the imaginary part of a conjugate, is strided unless it has one element.
  const bool plain = segment.axes == 0 && span.second > bytes;
  if (plain && place < verified_.size() && verified_[place] == span) return;

  if (call(torch.is_neg, tensor).is(py::handle(Py_True))) {
    label.refuse("is a lazily negated view. Call resolve_neg() on it.");
  }
  // A storage can be shrunk under its tensors, as sharded training does to save memory.
  const int64_t needed = to_integer(call(torch.storage_offset, tensor)) * bytes + span.second;
  if (!span.first || to_integer(call(torch.nbytes, call(torch.untyped_storage, tensor))) < needed) {
    label.refuse(kFreed);
  }
  verified_.resize(std::max(verified_.size(), place + 1));
  verified_[place] = span;
}

Segment TensorReader::view(py::handle tensor, const int64_t* shape, size_t axes, Label label) {
  const dlpack::Tensor t = describe(tensor, label);
  if (size_t(t.axes) != axes || !std::equal(shape, shape + axes, t.shape)) {
    label.refuse("has shape " + shape_text(t.shape, t.axes) + " where " + shape_text(shape, axes) +
                 " is expected. Use a subspace learned for this model.");
  }
  Segment segment = {{0, 1}, nullptr, dtype_of(t, label), 0, {}, {}, nullptr, 0};
  for (size_t axis = 0; axis < axes; ++axis) segment.rows.end *= shape[axis];
  if (segment.rows.end == 0) return segment;
  set_axes(t, segment, label);

  segment.data = static_cast<char*>(t.data) + t.byte_offset;
  check_memory(tensor, segment, label);
  return segment;
}

Segment TensorReader::segment(py::handle tensor, const std::vector<int64_t>& shape,
                              int64_t first_row, bool written, Label label) {
  Segment segment = view(tensor, shape.data(), shape.size(), label);
  if (segment.dtype == Dtype::kInt8) label.refuse("is int8. Cast it to a floating dtype.");
  if (segment.dtype == Dtype::kInt64) label.refuse("is int64. Cast it to a floating dtype.");
  if (written && may_overlap_itself(segment)) {
    label.refuse("has entries that share memory, as after expand(). Replace it with a clone().");
  }
  if (written) written_.append(tensor);
  segment.rows = {first_row, first_row + segment.rows.end};
  return segment;
}

void TensorReader::samples(py::handle tensor, Dtype dtype, bool written, Label label,
                           std::vector<Samples>& out) {
  const dlpack::Tensor t = describe(tensor, label);
  if (t.axes != 4 || dtype_of(t, label) != dtype) label.refuse("has the wrong dtype or axes.");
  int64_t shape[4], strides[4], count = 1;
  for (int axis = 3; axis >= 0; count *= shape[axis--]) {
    shape[axis] = t.shape[axis];
    strides[axis] = t.strides ? t.strides[axis] : count;
  }
  const Segment all = view(tensor, shape, 4, label);
  if (count == 0) label.refuse("is empty.");
  if (written && may_overlap_itself(all)) label.refuse("has entries that share memory.");
  if (written) written_.append(tensor);
  for (int64_t task = 0; task < shape[0]; ++task) {
    void* data = static_cast<char*>(all.data) + task * strides[0] * element_size(dtype);
    out.push_back({data, shape[1], shape[2], shape[3], strides[1], strides[2], strides[3]});
  }
}

void TensorReader::mark_written() const { call(torch.increment_version, written_); }

void* TensorReader::dense(py::handle tensor, Dtype dtype, std::initializer_list<int64_t> shape,
                          Label label) {
  const Segment segment = view(tensor, shape.begin(), shape.size(), label);
  if (segment.dtype != dtype || segment.axes != 0) {
    label.refuse("has the wrong dtype or is not contiguous. It must not be cast or strided.");
  }
  return segment.data;
}

}  // namespace subgd
