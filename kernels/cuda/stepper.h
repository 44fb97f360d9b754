// Launching the steps of one basis. A small model's step takes less time on the GPU than its checks
// do in Python, so a step whose tensors lie as they did before reuses those checks and tables.
#pragma once

#include <pybind11/stl.h>

#include <algorithm>
#include <deque>
#include <optional>
#include <string_view>
#include <tuple>
#include <vector>

#include "cuda/ops.h"
#include "python/torch_api.h"

namespace subgd::cuda {

using Address = uintptr_t;
using BasisFields = std::tuple<Address, Address, Address, int, float, int64_t>;
using TableFields = std::tuple<Address, int64_t, int64_t>;
// Sources, targets, groups, their count, out, partials, and the tensors that own that memory.
using StepFields =
    std::tuple<TableFields, TableFields, Address, int64_t, Address, Address, py::object>;

template <class Value>
Value* at(Address address) {
  return reinterpret_cast<Value*>(address);
}

inline Basis basis_of(const BasisFields& fields) {
  const auto& [values, scales, weights, storage, unit, rank] = fields;
  return {at<void>(values), at<float>(scales), at<float>(weights), Storage(storage), unit, rank};
}

class Stepper {
 public:
  // `like` is a tensor on the basis's device, and `stream_of(index)` gives the current stream.
  Stepper(py::handle like, const BasisFields& basis, py::object stream_of)
      : basis_(basis_of(basis)), stream_of_(std::move(stream_of)) {
    if (!try_describe(like, like_)) throw std::runtime_error("DLPack cannot describe the basis");
    limits_ = step_limits(like_.device_id, basis_);
  }

  int64_t most_blocks() const { return limits_.blocks; }

  void launch(int kind, const StepFields& fields) const {
    cuda::step(queue(), step_of(kind, fields), limits_);
  }

  // Returns what the plan's step does. It returns None, having done nothing, unless the step is one
  // that can be repeated. For new tensors, `prepare` checks them and gives the StepFields.
  std::optional<bool> step(int kind, const py::list& params, const py::list& residuals,
                           const py::list& groups, const py::handle prepare) {
    if (groups.size() > kFewGroups || !is_current(like_.device_id)) return {};
    const Queue queue = this->queue();
    if (is_capturing(queue.stream)) return {};  // a graph needs tables of its own

    // Another stream may not have seen an upload, or may be using the workspace.
    Key key = {int64_t(queue.stream), int64_t(groups.size())};
    key.reserve(known_.empty() ? 0 : known_.front().key.size());
    const auto [grads, targets] = operands(params);
    for (const py::list& tensors : {grads, targets, residuals}) {
      for (py::handle tensor : tensors) {
        if (!note(tensor, key)) return {};
      }
    }
    Group settings[kFewGroups] = {};
    for (size_t i = 0; i < groups.size(); ++i) {
      if (!read_group(groups[i].cast<py::tuple>(), settings[i], key)) return {};
    }

    auto known = std::find_if(known_.begin(), known_.end(), [&](auto& k) { return k.key == key; });
    if (known == known_.end()) {
      known_.push_front({std::move(key), prepare(params, residuals, groups).cast<StepFields>()});
      if (known_.size() > kMostKnown) known_.pop_back();
      known = known_.begin();
    }
    Step step = step_of(kind, known->fields);
    step.groups = nullptr;
    std::copy_n(settings, groups.size(), step.few_groups);
    cuda::step(queue, step, limits_);

    py::list written;
    for (py::handle tensor : targets) {
      if (!tensor.is_none()) written.append(tensor);
    }
    call(torch.increment_version, written);
    return std::string_view(device_type()) != "cpu" || step.out[basis_.rank] != 0;
  }

 private:
  // Equal only if all that the checks and the tables depend on is.
  using Key = std::vector<int64_t>;

  struct Known {
    Key key;
    StepFields fields;
  };

  static constexpr size_t kMostKnown = 8;

  static float* address_of(const dlpack::Tensor& t) {
    return at<float>(Address(t.data) + t.byte_offset);
  }

  // Returns the tensor's address, which is null for None, or nothing if it has none.
  static std::optional<float*> note(py::handle tensor, Key& key) {
    key.push_back(int64_t(Py_TYPE(tensor.ptr())));
    if (tensor.is_none()) return nullptr;
    dlpack::Tensor t;
    const py::object held = try_describe(tensor, t);
    if (!held) return {};
    key.insert(key.end(), {int64_t(address_of(t)), t.device_type, t.device_id, t.type_code,
                           t.type_bits, t.axes, t.strides != nullptr});
    key.insert(key.end(), t.shape, t.shape + t.axes);
    if (t.strides) key.insert(key.end(), t.strides, t.strides + t.axes);
    return address_of(t);
  }

  // `fields` are those of a Group, with a number or a tensor for the rate.
  bool read_group(const py::tuple& fields, Group& group, Key& key) const {
    if (const py::object rate = fields[0]; PyFloat_Check(rate.ptr()) || PyLong_Check(rate.ptr())) {
      group.rate = rate.cast<double>();
    } else {
      dlpack::Tensor t;
      const py::object held = try_describe(rate, t);
      if (!held || !t.data || t.device_type != like_.device_type ||
          t.device_id != like_.device_id || t.type_code != dlpack::kFloat || t.type_bits != 32 ||
          !std::all_of(t.shape, t.shape + t.axes, [](int64_t length) { return length == 1; })) {
        return false;
      }
      group.rate_address = address_of(t);
    }
    size_t field = 1;
    for (double* number : {&group.decay, &group.beta1, &group.beta2, &group.eps}) {
      *number = fields[field++].cast<double>();
    }
    for (float** state : {&group.coefficients, &group.mean, &group.square, &group.count}) {
      const std::optional<float*> address = note(fields[field++], key);
      if (!address) return false;
      *state = *address;
    }
    return true;
  }

  Queue queue() const {
    return {like_.device_id, at<void>(call(stream_of_, py::int_(like_.device_id)).cast<Address>())};
  }

  Step step_of(int kind, const StepFields& fields) const {
    const auto& [sources, targets, groups, group_count, out, partials, owners] = fields;
    const auto table = [](const TableFields& t) {
      return Table{at<Entry>(std::get<0>(t)), std::get<1>(t), std::get<2>(t)};
    };
    return {StepKind(kind),
            basis_,
            table(sources),
            table(targets),
            at<Group>(groups),
            group_count,
            at<float>(out),
            at<float>(partials),
            {}};
  }

  Basis basis_;
  dlpack::Tensor like_;  // only its device is read
  py::object stream_of_;
  StepLimits limits_;
  std::deque<Known> known_;
};

}  // namespace subgd::cuda
