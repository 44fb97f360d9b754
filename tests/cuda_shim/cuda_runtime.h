// Just enough of CUDA to run kernels/cuda on the host: a thread for each CUDA thread. Barriers and
// shuffles order memory only as far as CUDA's do, so ThreadSanitizer sees a missing one.
#pragma once

#include <pthread.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <deque>
#include <memory>
#include <thread>
#include <vector>

#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct dim3 {
  unsigned x, y;
  dim3(unsigned x = 1, unsigned y = 1) : x(x), y(y) {}
};

inline thread_local dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace shim {

// So small that small tests fill several blocks, and each thread takes several turns.
constexpr int kProcessors = 3, kStepThreads = 64, kSharedBytes = 227 << 10;

class Barrier {
 public:
  explicit Barrier(unsigned threads) { pthread_barrier_init(&barrier_, nullptr, threads); }
  ~Barrier() { pthread_barrier_destroy(&barrier_); }
  void wait() { pthread_barrier_wait(&barrier_); }

 private:
  pthread_barrier_t barrier_;
};

struct Warp {
  Barrier barrier{32};
  double slots[2][32];  // shuffles alternate between the two, so each needs one barrier
};

struct Block {
  Block(dim3 threads, size_t bytes)
      : barrier(threads.x * threads.y),
        warps(threads.x * threads.y / 32),
        votes(threads.x * threads.y),
        shared(new char[bytes]),
        bytes(bytes) {
    for (unsigned row = 0; row < threads.y; ++row) rows.emplace_back(threads.x);
    std::memset(shared.get(), 0xff, bytes);  // NaN, for whatever is read before it is written
  }

  Barrier barrier;
  std::deque<Barrier> rows;  // the named barriers from 1 on
  std::deque<Warp> warps;
  std::vector<int> votes;
  std::unique_ptr<char[]> shared;
  size_t bytes;
};

inline thread_local Block* block;
inline thread_local Barrier* grid;
inline thread_local unsigned shuffles;

inline unsigned thread() { return threadIdx.y * blockDim.x + threadIdx.x; }

template <class Arguments>
void run(void (*kernel)(Arguments), dim3 blocks, dim3 threads, void** arguments, size_t bytes) {
  Barrier whole(blocks.x * threads.x * threads.y);
  std::deque<Block> states;
  std::vector<std::thread> running;
  for (unsigned b = 0; b < blocks.x; ++b) {
    Block* state = &states.emplace_back(threads, bytes);
    for (unsigned t = 0; t < threads.x * threads.y; ++t) {
      running.emplace_back([=, &whole] {
        threadIdx = {t % threads.x, t / threads.x}, blockIdx = b, blockDim = threads,
        gridDim = blocks;
        block = state, grid = &whole;
        kernel(*static_cast<Arguments*>(arguments[0]));
      });
    }
  }
  for (std::thread& thread : running) thread.join();
}

}  // namespace shim

inline void* shared_memory() { return shim::block->shared.get(); }
inline unsigned shared_bytes() { return unsigned(shim::block->bytes); }
inline void __barrier_sync_count(unsigned id, unsigned) { shim::block->rows.at(id - 1).wait(); }
inline void __syncthreads() { shim::block->barrier.wait(); }
inline void __syncwarp() { shim::block->warps[shim::thread() / 32].barrier.wait(); }

inline int __syncthreads_or(int vote) {
  shim::block->votes[shim::thread()] = vote;
  __syncthreads();
  for (int other : shim::block->votes) vote |= other;
  __syncthreads();
  return vote;
}

template <class Number>
Number __shfl_xor_sync(unsigned, Number x, int distance) {
  double* slots = shim::block->warps[shim::thread() / 32].slots[shim::shuffles++ % 2];
  slots[threadIdx.x % 32] = x;
  __syncwarp();
  return Number(slots[threadIdx.x % 32 ^ distance]);
}

template <class To, class From>
To shim_bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

inline int min(int a, int b) { return a < b ? a : b; }
inline float __uint_as_float(uint32_t bits) { return shim_bit_cast<float>(bits); }
inline uint32_t __float_as_uint(float x) { return shim_bit_cast<uint32_t>(x); }

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t picks) {
  const uint64_t bytes = uint64_t(high) << 32 | low;
  uint32_t word = 0;
  for (int i = 0; i < 4; ++i) word |= uint32_t(bytes >> 8 * (picks >> 4 * i & 7) & 0xff) << 8 * i;
  return word;
}

using cudaStream_t = void*;
enum cudaError_t { cudaSuccess, cudaErrorInvalidValue };
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
enum cudaDeviceAttr {  // each is its own answer
  cudaDevAttrCooperativeLaunch = 1,
  cudaDevAttrMultiProcessorCount = shim::kProcessors,
  cudaDevAttrMaxThreadsPerBlock = shim::kStepThreads,
  cudaDevAttrMaxSharedMemoryPerBlockOptin = shim::kSharedBytes
};

inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "invalid launch"; }

inline cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

inline cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  *value = which;
  return cudaSuccess;
}

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel, cudaFuncAttribute, int) {
  return cudaSuccess;
}

template <class Kernel>
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Kernel, int, size_t) {
  *blocks = 1;
  return cudaSuccess;
}

template <class Kernel>
cudaError_t cudaLaunchKernel(Kernel kernel, dim3 blocks, dim3 threads, void** arguments,
                             size_t bytes, cudaStream_t) {
  if (blocks.x == 0 || bytes > shim::kSharedBytes) return cudaErrorInvalidValue;
  shim::run(kernel, blocks, threads, arguments, bytes);
  return cudaSuccess;
}

template <class Kernel>
cudaError_t cudaLaunchCooperativeKernel(Kernel kernel, dim3 blocks, dim3 threads, void** arguments,
                                        size_t bytes, cudaStream_t stream) {
  if (blocks.x > shim::kProcessors) return cudaErrorInvalidValue;
  return cudaLaunchKernel(kernel, blocks, threads, arguments, bytes, stream);
}
