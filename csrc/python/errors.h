// The C++ side of subgd_fast.InputError.
#pragma once

#include <pybind11/pybind11.h>

#include <stdexcept>

namespace subgd {

struct InputError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void translate_errors(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const InputError& error) {
    const auto errors = pybind11::module_::import("subgd_fast.errors");
    pybind11::set_error(errors.attr("InputError"), error.what());
  }
}

}  // namespace subgd
