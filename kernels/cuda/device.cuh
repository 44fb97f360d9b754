// What the kernels share: reading the basis, sums across a warp, and launching.
// All shared memory is dynamic and no launch uses <<< >>>, so that a host compiler can build these
// files too, against tests/cuda_shim.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "cuda/ops.h"

namespace subgd::cuda {

constexpr int kWarp = 32;
constexpr int kTile = 64;

#ifdef __CUDACC__
__device__ inline void* shared_memory() {
  extern __shared__ __align__(16) char bytes[];
  return bytes;
}
#endif

enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};

__device__ inline float widen(float x) { return x; }
__device__ inline float widen(double x) { return float(x); }
__device__ inline float widen(int8_t x) { return x; }
__device__ inline float widen(BFloat16 x) { return __uint_as_float(uint32_t(x) << 16); }
__device__ inline float widen(Float16 x) { return __half2float(__ushort_as_half(uint16_t(x))); }

// The scale of row `row` of the tiles, which is tile * rank + direction.
template <class Value>
__device__ inline float block_scale(const Basis& basis, int64_t row) {
  return sizeof(Value) == 1 ? basis.scales[row] : 1.f;
}

// Over each run of kLanes lanes, all of which get the result. The whole warp must call it.
template <int kLanes = kWarp, class Number>
__device__ inline Number sum_lanes(Number x) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    x += __shfl_xor_sync(0xffffffff, x, distance);
  }
  return x;
}

inline void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string("CUDA failed to ") + what + ": " +
                           cudaGetErrorString(status));
}

inline int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device), "describe the device");
  return value;
}

// Calls `use` with a value of the type in which the basis is stored.
template <class Use>
inline auto with_storage(Storage storage, Use use) {
  switch (storage) {
    case Storage::kBFloat16:
      return use(BFloat16{});
    case Storage::kFloat16:
      return use(Float16{});
    case Storage::kInt8:
      return use(int8_t{});
    default:
      return use(float{});
  }
}

// How many blocks of this kernel the device holds at once.
template <class Arguments>
inline int64_t resident_blocks(void (*kernel)(Arguments), int device, int threads, size_t bytes) {
  int each = 0;
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, kernel, threads, bytes),
        "size a grid");
  return int64_t(each) * attribute(cudaDevAttrMultiProcessorCount, device);
}

}  // namespace subgd::cuda
