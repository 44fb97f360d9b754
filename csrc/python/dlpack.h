// The few layouts of the DLPack ABI (version 1) through which we read tensors without libtorch.
#pragma once

#include <cstdint>

namespace subgd::dlpack {

constexpr int32_t kCpu = 1, kPinnedCpu = 3;
constexpr uint8_t kInt = 0, kFloat = 2, kBFloat = 4;

// DLTensor. A "dltensor" capsule points to a struct that starts with one.
struct Tensor {
  void* data;
  int32_t device_type, device_id;
  int32_t axes;
  uint8_t type_code, type_bits;
  uint16_t type_lanes;
  const int64_t* shape;
  const int64_t* strides;
  uint64_t byte_offset;
};

// DLPackExchangeAPI, as far as the one entry that we call.
struct ExchangeApi {
  uint32_t major, minor;
  const void* older_api;
  void (*unused[3])();
  int (*describe)(void* python_tensor, Tensor* out);
};

}  // namespace subgd::dlpack
