// project, back_project, subgd_step and subadam_step: the whole step in one launch, which is
// cooperative unless one block does it all. A thread takes a strip of the basis at a time: 16 bytes
// of each direction, all for the same few values of one tensor.
#include <cooperative_groups.h>

#include <algorithm>
#include <cmath>

#include "cuda/tensors.cuh"

namespace subgd::cuda {
namespace {

constexpr int kThreads = 256;                   // of a block among many
constexpr int64_t kMostBytesAlone = 256 << 10;  // past this, more blocks repay their barriers
constexpr int kMostSums = 32;                   // that a thread keeps in shared memory
constexpr int kMostSharedFloats = 12 << 10;     // without asking the driver for more

template <class Value>
struct Strip {
  static constexpr int kValues = 16 / sizeof(Value), kPerTile = kTile / kValues;
  // The loads that a thread has in flight, and the threads whose registers then fill a processor.
  static constexpr int kLoads = kValues <= 8 ? 8 : 4, kMostThreads = kValues <= 8 ? 1024 : 768;
  using Values = Packet<Value, kValues>;

  __device__ Strip(const Basis& basis, const Table& table, int64_t strip) {
    const int64_t piece = uint64_t(strip) / kPerTile;
    const int column = int(uint64_t(strip) % kPerTile) * kValues;
    const Entry* entry = table.entries;
    for (int count = int(table.count); count > 1; count -= count / 2) {
      if (entry[count / 2].first_piece <= piece) entry += count / 2;
    }
    const int64_t tile = uint64_t(entry->first_row) / kTile + piece - entry->first_piece;
    const int64_t row = tile * kTile + column, index = row - entry->first_row;
    const int64_t left = entry->end_row - row;
    window = {entry, index, index < 0 ? int(-index) : 0, left < kValues ? int(left) : kValues};
    packets =
        static_cast<const Values*>(basis.values) + tile * basis.rank * kPerTile + column / kValues;
    scales = sizeof(Value) == 1 ? basis.scales + tile * basis.rank : nullptr;
  }

  // Calls use(k, packet, scale) for the kLoads directions from `first` on that are below `end`.
  template <class Use>
  __device__ void for_each_packet(int first, int end, Use use) const {
    if (first + kLoads <= end) return take<kLoads>(first, use);
    if (kLoads > 4 && first + 4 <= end) take<4>(first, use), first += 4;
    if (first + 2 <= end) take<2>(first, use), first += 2;
    if (first < end) take<1>(first, use);
  }

  template <int kCount, class Use>
  __device__ void take(int first, Use use) const {
    Values loaded[kCount];
    float factors[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      loaded[i] = (packets + int64_t(first) * kPerTile)[i * kPerTile];
      factors[i] = sizeof(Value) == 1 ? (scales + first)[i] : 1;
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) use(first + i, loaded[i], factors[i]);
  }

  Window window;
  const Values* packets;
  const float* scales;
};

__device__ inline int64_t thread_in_grid() {
  return int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
}
__device__ inline int64_t threads_in_grid() { return int64_t(gridDim.x) * blockDim.x; }

// Fills this block's column of the partial sums, `sweep` directions at a time.
template <class Value>
__device__ inline void project(const Step& s, int sweep) {
  using S = Strip<Value>;
  float* sums = static_cast<float*>(shared_memory());  // [sweep][threads]
  const int rank = int(s.basis.rank), threads = blockDim.x;
  for (int first = 0; first < rank; first += sweep) {
    const int end = first + sweep < rank ? first + sweep : rank;
    for (int k = first; k < end; ++k) sums[(k - first) * threads + threadIdx.x] = 0;
    for (int64_t i = thread_in_grid(); i < s.sources.pieces * S::kPerTile; i += threads_in_grid()) {
      const S strip(s.basis, s.sources, i);
      if (strip.window.first >= strip.window.end) continue;
      float g[S::kValues];
      read(strip.window, g);
#pragma unroll 1
      for (int next = first; next < end; next += S::kLoads) {
        strip.for_each_packet(next, end, [&](int k, const typename S::Values& V, float scale) {
          float dot = 0;
#pragma unroll
          for (int j = 0; j < S::kValues; ++j) dot += V[j] * g[j];
          sums[(k - first) * threads + threadIdx.x] += scale * dot;
        });
      }
    }

    __syncthreads();
    for (int k = first + threadIdx.x / kWarp; k < end; k += threads / kWarp) {
      float sum = 0;
      for (int i = threadIdx.x % kWarp; i < threads; i += kWarp)
        sum += sums[(k - first) * threads + i];
      sum = sum_lanes(sum);
      if (threadIdx.x % kWarp == 0) s.partials[int64_t(k) * gridDim.x + blockIdx.x] = sum;
    }
    __syncthreads();
  }
}

// It goes backwards, and so starts on what `project` left in the cache.
template <class Value>
__device__ inline void back_project(const Step& s) {
  using S = Strip<Value>;
  const int rank = int(s.basis.rank);
  for (int64_t i = thread_in_grid(), strips = s.targets.pieces * S::kPerTile; i < strips;
       i += threads_in_grid()) {
    const S strip(s.basis, s.targets, strips - 1 - i);
    if (strip.window.first >= strip.window.end) continue;
    const float* step = s.out + (1 + strip.window.entry->group) * (rank + 1);
    float changes[S::kValues] = {};
#pragma unroll 1
    for (int next = (rank - 1) / S::kLoads * S::kLoads; next >= 0; next -= S::kLoads) {
      strip.for_each_packet(next, rank, [&](int k, const typename S::Values& V, float scale) {
        const float factor = step[k] * s.basis.unit * scale;
#pragma unroll
        for (int j = 0; j < S::kValues; ++j) changes[j] += V[j] * factor;
      });
    }
    add(strip.window, changes);
  }
}

// 1 - beta^count, without cancelling.
__device__ inline float bias_correction(double beta, float count) {
  return -expm1f(count * log1pf(float(beta - 1)));
}

// Returns the change of c[k]. subgd_fast/reference/ops.py gives the equations.
__device__ inline float apply_rule(StepKind kind, const Group& g, int64_t k, float p, float w) {
  const float rate = g.rate_address ? *g.rate_address : float(g.rate), c = g.coefficients[k];
  const float beta1 = float(g.beta1), decay = float(g.decay);
  float step;
  if (kind == StepKind::kSubgd) {
    float direction = p + decay * c;
    if (beta1 != 0) {
      const float velocity = g.mean[k] = beta1 * g.mean[k] + direction;
      direction = g.beta2 != 0 ? direction + beta1 * velocity : velocity;
    }
    step = -rate * w * direction;
  } else {
    const float count = *g.count + 1;
    const float m = g.mean[k] = beta1 * g.mean[k] + float(1 - g.beta1) * p;
    const float v = g.square[k] = float(g.beta2) * g.square[k] + float(1 - g.beta2) * p * p;
    const float root = sqrtf(v / bias_correction(g.beta2, count)) + float(g.eps);
    step = -rate * (w * m / bias_correction(g.beta1, count) / root + decay * c);
  }
  g.coefficients[k] = c + step;
  return step;
}

// One block adds the partial sums, in a fixed order, and applies the rule to the r numbers.
// Returns whether they are finite.
__device__ inline bool finish(const Step& s) {
  const int rank = int(s.basis.rank), lane = threadIdx.x % kWarp;
  bool broken = false;
  for (int k = threadIdx.x / kWarp; k < rank; k += blockDim.x / kWarp) {
    const float* partials = s.partials + int64_t(k) * gridDim.x;
    double sum = 0;
#pragma unroll 8
    for (unsigned block = lane; block < gridDim.x; block += kWarp) sum += partials[block];
    if (gridDim.x > 1) sum = sum_lanes(sum);
    if (lane == 0) broken |= !(fabsf(s.out[k] = float(sum * s.basis.unit)) < INFINITY);
  }
  broken = __syncthreads_or(broken);
  if (threadIdx.x == 0) s.out[rank] = !broken;
  if (broken) return false;

  for (int64_t index = 0; index < s.group_count; ++index) {
    const Group& group = (s.groups ? s.groups : s.few_groups)[index];
    for (int k = threadIdx.x; k < rank; k += blockDim.x) {
      s.out[(1 + index) * (rank + 1) + k] =
          apply_rule(s.kind, group, k, s.out[k], s.basis.weights[k]);
    }
    __syncthreads();
    if (threadIdx.x == 0 && s.kind == StepKind::kSubadam) *group.count += 1;
  }
  return true;
}

struct Arguments {
  Step step;
  int sweep;
};

template <class Value>
__global__ void __launch_bounds__(Strip<Value>::kMostThreads, 1)
    step_kernel(const __grid_constant__ Arguments a) {
  const Step& s = a.step;
  if (s.kind != StepKind::kBackProject) {
    project<Value>(s, a.sweep);
    if (gridDim.x > 1) cooperative_groups::this_grid().sync();
    bool finite = blockIdx.x == 0 && finish(s);
    if (s.kind == StepKind::kProject) return;
    if (gridDim.x > 1) cooperative_groups::this_grid().sync(), finite = s.out[s.basis.rank] != 0;
    if (!finite) return;
  }
  back_project<Value>(s);
}

int sweep_of(int64_t rank, int threads) {
  return int(std::min<int64_t>({rank, kMostSums, kMostSharedFloats / threads / 8 * 8}));
}

}  // namespace

StepLimits step_limits(int device, const Basis& basis) {
  check(cudaSetDevice(device), "select the device");
  if (!attribute(cudaDevAttrCooperativeLaunch, device)) {
    throw std::runtime_error("This device has no cooperative launches");
  }
  const int most = attribute(cudaDevAttrMaxThreadsPerBlock, device);
  const int threads = std::min(kThreads, most);
  const size_t bytes = sweep_of(basis.rank, threads) * threads * sizeof(float);
  return with_storage(basis.storage, [&](auto value) {
    return StepLimits{std::min(most, Strip<decltype(value)>::kMostThreads),
                      resident_blocks(step_kernel<decltype(value)>, device, threads, bytes)};
  });
}

void step(const Queue& queue, const Step& step, StepLimits limits) {
  check(cudaSetDevice(queue.device), "select the device");
  with_storage(step.basis.storage, [&](auto value) {
    const auto kernel = step_kernel<decltype(value)>;
    const int64_t strips = std::max<int64_t>({step.sources.pieces, step.targets.pieces, 1}) *
                           Strip<decltype(value)>::kPerTile;
    int threads = std::min(kThreads, limits.threads);
    int64_t blocks = std::min((strips - 1) / threads + 1, limits.blocks);
    if (strips <= limits.threads && 16 * strips * step.basis.rank <= kMostBytesAlone) {
      threads = std::max(threads, int(strips + kWarp - 1) / kWarp * kWarp), blocks = 1;
    }

    Arguments a = {step, sweep_of(step.basis.rank, threads)};
    void* arguments[] = {&a};
    const size_t bytes = a.sweep * threads * sizeof(float);
    const auto stream = static_cast<cudaStream_t>(queue.stream);
    check(blocks == 1 ? cudaLaunchKernel(kernel, 1, threads, arguments, bytes, stream)
                      : cudaLaunchCooperativeKernel(kernel, unsigned(blocks), threads, arguments,
                                                    bytes, stream),
          "launch the step");
  });
}

bool is_current(int device) {
  int current = 0;
  check(cudaGetDevice(&current), "find the current device");
  return current == device;
}

bool is_capturing(void* stream) {
  cudaStreamCaptureStatus status;
  check(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status), "describe the stream");
  return status != cudaStreamCaptureStatusNone;
}

const char* device_type() {
#ifdef __CUDACC__
  return "cuda";
#else
  return "cpu";
#endif
}

}  // namespace subgd::cuda
