// Reading and adding to a few neighbouring values of a tensor that a table lists.
#pragma once

#include "cuda/device.cuh"

namespace subgd::cuda {

// The values index + i of a tensor, in row-major order. Only first <= i < end lie inside it.
struct Window {
  const Entry* entry;
  int64_t index;
  int first, end;

  __device__ bool has(int i) const { return first <= i && i < end; }
  // Float64 is rare, and takes the slow route of strided tensors.
  __device__ bool plain() const {
    return entry->axes == 1 && entry->strides[0] == 1 && entry->dtype != EntryType::kFloat64;
  }
};

template <int kCount, class Number>
__device__ inline bool in_quads(const Number* at, const Window& w) {
  return w.first == 0 && w.end == kCount && uintptr_t(at) % sizeof(Quad<Number>) == 0;
}

// From contiguous memory, with zeros outside the tensor.
template <class Number, int kCount>
__device__ inline void load(const void* data, const Window& w, float (&x)[kCount]) {
  const Number* at = static_cast<const Number*>(data) + w.index;
  if (in_quads<kCount>(at, w)) {
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const Quad<Number> quad = *reinterpret_cast<const Quad<Number>*>(at + i);
#pragma unroll
      for (int j = 0; j < 4; ++j) x[i + j] = widen(quad.values[j]);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) x[i] = widen(w.has(i) ? at[i] : Number{});
  }
}

template <class Number, int kCount>
__device__ inline void store(void* data, const Window& w, const float (&x)[kCount]) {
  Number* at = static_cast<Number*>(data) + w.index;
  if (in_quads<kCount>(at, w)) {
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      Quad<Number> quad;
#pragma unroll
      for (int j = 0; j < 4; ++j) quad.values[j] = narrow<Number>(x[i + j]);
      *reinterpret_cast<Quad<Number>*>(at + i) = quad;
    }
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (w.has(i)) at[i] = narrow<Number>(x[i]);
    }
  }
}

// Rounds value + wanted to 16 bits, and leaves in `wanted` what that held back.
template <class Half>
__device__ inline void add_rounded(float& value, float& wanted) {
  const float after = widen(narrow<Half>(value + wanted));
  wanted -= after - value;
  value = after;
}

template <class Number, int kCount>
__device__ inline void add_contiguous(const Window& w, float (&changes)[kCount]) {
  constexpr bool kHalf = sizeof(Number) == 2;
  float x[kCount];
  if constexpr (kHalf) {
    load<float>(w.entry->residual, w, x);
#pragma unroll
    for (int i = 0; i < kCount; ++i) changes[i] += x[i];
  }
  load<Number>(w.entry->data, w, x);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if constexpr (kHalf) add_rounded<Number>(x[i], changes[i]);
    if constexpr (!kHalf) x[i] += changes[i];
  }
  store<Number>(w.entry->data, w, x);
  if constexpr (kHalf) store<float>(w.entry->residual, w, changes);
}

// Calls use(number) on value `index` of a tensor with any strides.
template <class Use>
__device__ inline void with_value(const Entry& entry, int64_t index, Use use) {
  int64_t offset = 0, axis = 0;
#pragma unroll 1
  for (; axis < entry.axes - 1; ++axis) {
    offset += index % entry.lengths[axis] * entry.strides[axis];
    index /= entry.lengths[axis];
  }
  offset += index * entry.strides[axis];
  if (entry.dtype == EntryType::kFloat32) use(static_cast<float*>(entry.data)[offset]);
  if (entry.dtype == EntryType::kBFloat16) use(static_cast<BFloat16*>(entry.data)[offset]);
  if (entry.dtype == EntryType::kFloat16) use(static_cast<Float16*>(entry.data)[offset]);
  if (entry.dtype == EntryType::kFloat64) use(static_cast<double*>(entry.data)[offset]);
}

// In both functions below, a run-time index into the array would move it out of the registers.

template <int kCount>
__device__ inline void read(const Window& w, float (&x)[kCount]) {
  if (w.plain()) {
    if (w.entry->dtype == EntryType::kFloat32) return load<float>(w.entry->data, w, x);
    if (w.entry->dtype == EntryType::kBFloat16) return load<BFloat16>(w.entry->data, w, x);
    return load<Float16>(w.entry->data, w, x);
  }
#pragma unroll 1
  for (int i = 0; i < kCount; ++i) {
#pragma unroll
    for (int j = 1; j < kCount; ++j) x[j - 1] = i ? x[j] : 0;
    x[kCount - 1] = 0;
    if (w.has(i)) with_value(*w.entry, w.index + i, [&](auto v) { x[kCount - 1] = widen(v); });
  }
}

// It spoils `changes`.
template <int kCount>
__device__ inline void add(const Window& w, float (&changes)[kCount]) {
  if (w.plain()) {
    if (w.entry->dtype == EntryType::kFloat32) return add_contiguous<float>(w, changes);
    if (w.entry->dtype == EntryType::kBFloat16) return add_contiguous<BFloat16>(w, changes);
    return add_contiguous<Float16>(w, changes);
  }
#pragma unroll 1
  for (int i = 0; i < w.end; ++i) {
    const float change = changes[0];
#pragma unroll
    for (int j = 1; j < kCount; ++j) changes[j - 1] = changes[j];
    if (i < w.first) continue;
    with_value(*w.entry, w.index + i, [&](auto& number) {
      using Number = std::remove_reference_t<decltype(number)>;
      if constexpr (sizeof(Number) == 2) {
        float &residual = w.entry->residual[w.index + i], value = widen(number);
        add_rounded<Number>(value, residual += change);
        number = narrow<Number>(value);
      } else {
        number += change;
      }
    });
  }
}

}  // namespace subgd::cuda
