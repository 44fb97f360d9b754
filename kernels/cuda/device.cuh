// What the kernels share: reading the basis, sums across a warp, and launching.
// All shared memory is dynamic and no launch uses <<< >>>, so that a host compiler can build these
// files too, against tests/cuda_shim.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>
#include <type_traits>

#include "cuda/ops.h"

namespace subgd::cuda {

constexpr int kWarp = 32;
constexpr int kTile = 64;

#ifdef __CUDACC__
__device__ inline void* shared_memory() {
  extern __shared__ __align__(16) char bytes[];
  return bytes;
}

__device__ inline unsigned shared_bytes() {
  unsigned bytes;
  asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(bytes));
  return bytes;
}
#endif

enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};

__device__ inline float widen(float x) { return x; }
__device__ inline float widen(double x) { return float(x); }
__device__ inline float widen(BFloat16 x) { return __uint_as_float(uint32_t(x) << 16); }
__device__ inline float widen(Float16 x) { return __half2float(__ushort_as_half(uint16_t(x))); }

// To the nearest, and ties to even.
template <class Number>
__device__ inline Number narrow(float x) {
  if constexpr (std::is_same_v<Number, BFloat16>) {
    const uint32_t word = __float_as_uint(x);
    return BFloat16(x == x ? (word + 0x7fff + (word >> 16 & 1)) >> 16 : 0x7fc0);
  } else if constexpr (std::is_same_v<Number, Float16>) {
    return Float16(__half_as_ushort(__float2half_rn(x)));
  } else {
    return x;
  }
}

template <class Number>
struct alignas(4 * sizeof(Number)) Quad {
  Number values[4];
};

// Neighbouring values of one direction of the basis, which a thread gets in one load.
template <class Value, int kCount>
struct alignas(kCount * sizeof(Value)) Packet {
  static constexpr int kPerWord = 4 / sizeof(Value);

  uint32_t words[kCount / kPerWord];

  __device__ float operator[](int i) const {
    const uint32_t word = words[i / kPerWord];
    if constexpr (std::is_same_v<Value, float>) {
      return __uint_as_float(word);
    } else if constexpr (std::is_same_v<Value, int8_t>) {
      // The float 2^23 + 128 + x has x + 128 as its lowest byte. Converting is four times slower.
      return __uint_as_float(__byte_perm(word ^ 0x80808080, 0x4b000000, 0x7440 + i % 4)) - 8388736;
    } else {
      return widen(Value(i % 2 ? word >> 16 : word & 0xffff));
    }
  }
};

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
