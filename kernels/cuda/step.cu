// project, back_project, subgd_step and subadam_step: the whole step in one cooperative launch.
// A warp takes one piece at a time, 16 bytes of the basis to a lane and load.
#include <cooperative_groups.h>

#include <cmath>

#include "cuda/device.cuh"

namespace subgd::cuda {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / kWarp;
constexpr int kLoads = 8;                // that a lane has in flight
constexpr int kStageFloats = 8 * kTile;  // of shared memory, for each warp
constexpr size_t kSharedBytes = kWarps * kStageFloats * sizeof(float);

template <class Value>
struct alignas(16) Packet {
  static constexpr int kValues = 16 / sizeof(Value);
  static constexpr int kPerRow = kTile / kValues;     // lanes that share a direction
  static constexpr int kRows = kWarp / kPerRow;       // directions in one load of a warp
  static constexpr int kDirections = kRows * kLoads;  // in one round of loads

  Value values[kValues];
};

// This lane's packets of the directions from `first` on, and zeros past the rank.
template <class Value>
__device__ inline void load_packets(const Basis& basis, int64_t tile, int64_t first,
                                    Packet<Value> (&packets)[kLoads], float (&scales)[kLoads]) {
  using P = Packet<Value>;
  const int lane = threadIdx.x % kWarp;
#pragma unroll
  for (int load = 0; load < kLoads; ++load) {
    const int64_t k = first + load * P::kRows + lane / P::kPerRow, row = tile * basis.rank + k;
    uint4 bits = {};
    scales[load] = 0;
    if (k < basis.rank) {
      bits = static_cast<const uint4*>(basis.values)[row * P::kPerRow + lane % P::kPerRow];
      scales[load] = block_scale<Value>(basis, row);
    }
    memcpy(&packets[load], &bits, sizeof bits);
  }
}

// Calls visit(entry, tile) for this warp's pieces. A block has one range, and deals it out in turn.
template <class Visit>
__device__ inline void for_each_piece(const Table& table, Visit visit) {
  const int64_t end = table.pieces * (blockIdx.x + 1) / gridDim.x;
  int64_t piece = table.pieces * blockIdx.x / gridDim.x + threadIdx.x / kWarp, index = 0;
  for (int64_t high = table.count; high - index > 1;) {
    const int64_t middle = (index + high) / 2;
    if (table.entries[middle].first_piece <= piece) {
      index = middle;
    } else {
      high = middle;
    }
  }
  for (; piece < end; piece += kWarps) {
    while (index + 1 < table.count && table.entries[index + 1].first_piece <= piece) ++index;
    const Entry& entry = table.entries[index];
    visit(entry, entry.first_row / kTile + piece - entry.first_piece);
  }
}

__device__ inline int64_t offset_of(const Entry& entry, int64_t index) {
  int64_t offset = 0, axis = 0;
#pragma unroll 1
  for (; axis < entry.axes - 1; ++axis) {
    offset += index % entry.lengths[axis] * entry.strides[axis];
    index /= entry.lengths[axis];
  }
  return offset + index * entry.strides[axis];
}

__device__ inline float value_at(const Entry& entry, int64_t offset) {
  if (entry.dtype == EntryType::kFloat32) return static_cast<float*>(entry.data)[offset];
  if (entry.dtype == EntryType::kFloat64) return widen(static_cast<double*>(entry.data)[offset]);
  const uint16_t bits = static_cast<uint16_t*>(entry.data)[offset];
  return entry.dtype == EntryType::kBFloat16 ? widen(BFloat16(bits)) : widen(Float16(bits));
}

__device__ inline void add_at(const Entry& entry, int64_t index, float change) {
  const int64_t offset = offset_of(entry, index);
  if (entry.dtype == EntryType::kFloat32) {
    static_cast<float*>(entry.data)[offset] += change;
  } else if (entry.dtype == EntryType::kFloat64) {
    static_cast<double*>(entry.data)[offset] += change;
  } else {
    const float before = value_at(entry, offset), wanted = change + entry.residual[index];
    const float exact = before + wanted;
    const uint32_t word = __float_as_uint(exact);
    uint16_t bits = __half_as_ushort(__float2half_rn(exact));
    if (entry.dtype == EntryType::kBFloat16) {
      bits = exact == exact ? (word + 0x7fff + (word >> 16 & 1)) >> 16 : 0x7fc0;
    }
    static_cast<uint16_t*>(entry.data)[offset] = bits;
    entry.residual[index] = wanted - (value_at(entry, offset) - before);
  }
}

template <class Value>
__device__ inline void project(const Step& s, float* shared) {
  using P = Packet<Value>;
  const int lane = threadIdx.x % kWarp;
  float* stage = shared + threadIdx.x / kWarp * kStageFloats;
  for (int64_t first = 0; first < s.basis.rank; first += P::kDirections) {
    float sums[kLoads] = {};
    for_each_piece(s.sources, [&](const Entry& entry, int64_t tile) {
      P packets[kLoads];
      float scales[kLoads], x[P::kValues];
      load_packets(s.basis, tile, first, packets, scales);
      for (int column = lane; column < kTile; column += kWarp) {
        const int64_t row = tile * kTile + column;
        const bool inside = entry.first_row <= row && row < entry.end_row;
        stage[column] = inside ? value_at(entry, offset_of(entry, row - entry.first_row)) : 0;
      }
      __syncwarp();
#pragma unroll
      for (int i = 0; i < P::kValues; ++i) x[i] = stage[lane % P::kPerRow * P::kValues + i];
      __syncwarp();
#pragma unroll
      for (int load = 0; load < kLoads; ++load) {
        float dot = 0;
#pragma unroll
        for (int i = 0; i < P::kValues; ++i) dot += widen(packets[load].values[i]) * x[i];
        sums[load] += scales[load] * dot;
      }
    });

#pragma unroll
    for (int load = 0; load < kLoads; ++load) stage[load * kWarp + lane] = sums[load];
    __syncthreads();
    const int k = threadIdx.x;
    if (k < P::kDirections && first + k < s.basis.rank) {
      float sum = 0;
      for (int warp = 0; warp < kWarps; ++warp) {
        const float* lanes = shared + warp * kStageFloats + k * P::kPerRow;
        for (int i = 0; i < P::kPerRow; ++i) sum += lanes[i];
      }
      s.partials[blockIdx.x * s.basis.rank + first + k] = sum;
    }
    __syncthreads();
  }
}

template <class Value>
__device__ inline void back_project(const Step& s, float* shared) {
  using P = Packet<Value>;
  const int lane = threadIdx.x % kWarp;
  const int64_t rank = s.basis.rank;
  float* stage = shared + threadIdx.x / kWarp * kStageFloats;
  for_each_piece(s.targets, [&](const Entry& entry, int64_t tile) {
    const float* step = s.out + (1 + entry.group) * (rank + 1);
    float changes[P::kValues] = {};
    for (int64_t first = 0; first < rank; first += P::kDirections) {
      P packets[kLoads];
      float scales[kLoads];
      load_packets(s.basis, tile, first, packets, scales);
#pragma unroll
      for (int load = 0; load < kLoads; ++load) {
        const int64_t k = first + load * P::kRows + lane / P::kPerRow;
        const float factor = k < rank ? step[k] * s.basis.unit * scales[load] : 0;
#pragma unroll
        for (int i = 0; i < P::kValues; ++i) changes[i] += widen(packets[load].values[i]) * factor;
      }
    }
#pragma unroll
    for (int i = 0; i < P::kValues; ++i) stage[lane * P::kValues + i] = changes[i];
    __syncwarp();
    for (int column = lane; column < kTile; column += kWarp) {
      const int64_t row = tile * kTile + column;
      float change = 0;
#pragma unroll
      for (int part = 0; part < P::kRows; ++part) change += stage[part * kTile + column];
      if (entry.first_row <= row && row < entry.end_row)
        add_at(entry, row - entry.first_row, change);
    }
    __syncwarp();
  });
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

// One block adds the partial sums, in their order, and applies the rule to the r numbers.
__device__ inline void finish(const Step& s, float* shared) {
  const int64_t rank = s.basis.rank;
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  bool broken = false;
  for (int64_t k = lane; k - lane < rank; k += kWarp) {
    double sum = 0;
#pragma unroll 8
    for (int64_t block = warp; block < gridDim.x; block += kWarps) {
      sum += k < rank ? s.partials[block * rank + k] : 0;
    }
    shared[threadIdx.x] = float(sum);
    __syncthreads();
    if (warp == 0 && k < rank) {
      sum = 0;
      for (int other = 0; other < kWarps; ++other) sum += shared[other * kWarp + lane];
      const float p = s.out[k] = float(sum * s.basis.unit);
      broken |= !(fabsf(p) < INFINITY);
    }
    __syncthreads();
  }
  broken = __syncthreads_or(broken);
  if (threadIdx.x == 0) s.out[rank] = !broken;
  if (broken) return;

  for (int64_t index = 0; index < s.group_count; ++index) {
    const Group& group = s.groups[index];
    for (int64_t k = threadIdx.x; k < rank; k += kThreads) {
      s.out[(1 + index) * (rank + 1) + k] =
          apply_rule(s.kind, group, k, s.out[k], s.basis.weights[k]);
    }
    __syncthreads();
    if (threadIdx.x == 0 && s.kind == StepKind::kSubadam) *group.count += 1;
  }
}

template <class Value>
__global__ void __launch_bounds__(kThreads, 2) step_kernel(const Step s) {
  float* shared = static_cast<float*>(shared_memory());
  if (s.kind != StepKind::kBackProject) {
    const cooperative_groups::grid_group grid = cooperative_groups::this_grid();
    project<Value>(s, shared);
    grid.sync();
    if (blockIdx.x == 0) finish(s, shared);
    if (s.kind == StepKind::kProject) return;
    grid.sync();
    if (s.out[s.basis.rank] == 0) return;
  }
  back_project<Value>(s, shared);
}

}  // namespace

int64_t most_step_blocks(int device, Storage storage) {
  check(cudaSetDevice(device), "select the device");
  if (!attribute(cudaDevAttrCooperativeLaunch, device)) {
    throw std::runtime_error("This device has no cooperative launches");
  }
  return with_storage(storage, [&](auto value) {
    return resident_blocks(step_kernel<decltype(value)>, device, kThreads, kSharedBytes);
  });
}

void step(const Queue& queue, const Step& step, int64_t blocks) {
  check(cudaSetDevice(queue.device), "select the device");
  void* arguments[] = {const_cast<Step*>(&step)};
  with_storage(step.basis.storage, [&](auto value) {
    check(cudaLaunchCooperativeKernel(step_kernel<decltype(value)>, dim3(unsigned(blocks)),
                                      dim3(kThreads), arguments, kSharedBytes,
                                      static_cast<cudaStream_t>(queue.stream)),
          "launch the step");
  });
}

const char* device_type() {
#ifdef __CUDACC__
  return "cuda";
#else
  return "cpu";
#endif
}

}  // namespace subgd::cuda
