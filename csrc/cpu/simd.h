// One vector type, with its loads and stores, for the instruction set being compiled.
#pragma once

#include <cstdint>

#if defined(SUBGD_ISA_AVX2) || defined(SUBGD_ISA_AVX512)
#include <immintrin.h>
#elif defined(SUBGD_ISA_NEON)
#include <arm_neon.h>
#endif

// Arrays of vectors stay in registers only if every loop over them is unrolled.
#define SUBGD_UNROLL _Pragma("GCC unroll 16")
#define SUBGD_INLINE inline __attribute__((always_inline))

namespace subgd::SUBGD_ISA {

#if defined(SUBGD_ISA_AVX512)
constexpr int kLanes = 16;
#elif defined(SUBGD_ISA_AVX2)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Four = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using HalfWords = uint16_t __attribute__((vector_size(2 * kLanes)));

enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};

template <class Vector>
inline Vector read(const void* from) {
  Vector vector;
  __builtin_memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector>
inline void write(void* to, Vector vector) {
  __builtin_memcpy(to, &vector, sizeof vector);
}

inline void prefetch(const void* address, intptr_t ahead) {
  __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<intptr_t>(address) + ahead));
}

inline int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }

inline Floats splat(float x) { return x - Floats{}; }

#if defined(SUBGD_ISA_AVX512)

inline Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Words load_halves(const void* p) { return Words(_mm512_cvtepu16_epi32(read<__m256i>(p))); }
inline Ints load_bytes(const void* p) { return Ints(_mm512_cvtepi8_epi32(read<__m128i>(p))); }
inline Floats load(const Float16* p) { return _mm512_cvtph_ps(read<__m256i>(p)); }
inline void store(Float16* p, Floats x) { write(p, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

#elif defined(SUBGD_ISA_AVX2)

inline Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Words load_halves(const void* p) { return Words(_mm256_cvtepu16_epi32(read<__m128i>(p))); }
inline Ints load_bytes(const void* p) { return Ints(_mm256_cvtepi8_epi32(_mm_loadu_si64(p))); }
inline Floats load(const Float16* p) { return _mm256_cvtph_ps(read<__m128i>(p)); }
inline void store(Float16* p, Floats x) { write(p, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

#elif defined(SUBGD_ISA_NEON)

inline Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
inline Words load_halves(const void* p) { return vmovl_u16(read<uint16x4_t>(p)); }
inline Ints load_bytes(const void* p) {
  return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(read<uint32_t>(p)))));
}
inline Floats load(const Float16* p) { return vcvt_f32_f16(read<float16x4_t>(p)); }
inline void store(Float16* p, Floats x) { write(p, vcvt_f16_f32(x)); }

#else

inline Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
inline Words load_halves(const void* p) {
  return __builtin_convertvector(read<HalfWords>(p), Words);
}
inline Ints load_bytes(const void* p) {
  using Bytes = int8_t __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(read<Bytes>(p), Ints);
}

constexpr uint32_t kRebias = (127 - 15) << 23;  // between the two formats' exponents

inline Floats load(const Float16* p) {
  const Words half = load_halves(p);
  const Words magnitude = half & 0x7fff;
  const Words normal = (magnitude << 13) + kRebias;
  const Words subnormal = Words(__builtin_convertvector(Ints(magnitude), Floats) * 0x1p-24f);
  const Words finite = magnitude < 0x0400 ? subnormal : normal;
  return Floats((magnitude < 0x7c00 ? finite : normal | 0x7f800000) | (half & 0x8000) << 16);
}

inline void store(Float16* p, Floats x) {
  const Words magnitude = Words(x) & 0x7fffffff;
  const Words normal = (magnitude - kRebias + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // Floats next to 0.5 are 2^-24 apart, as float16's subnormals are, so the sum does the rounding.
  const Words subnormal = Words(Floats(magnitude) + 0.5f) - Words(splat(0.5f));
  const Words finite = Floats(magnitude) < 0x1p-14f ? subnormal : normal;
  const Words overflow = x == x ? Words{} + 0x7c00 : Words{} + 0x7e00;
  const Words half = (Floats(magnitude) < 65536.f ? finite : overflow) | (Words(x) >> 16 & 0x8000);
  write(p, __builtin_convertvector(half, HalfWords));
}

#endif

// at_least and at_most pass NaN on. in_register keeps the compiler from loading a value again for
// each of its uses.
#if defined(SUBGD_ISA_AVX512) || defined(SUBGD_ISA_AVX2)

inline Floats in_register(Floats x) {
  asm("" : "+v"(x));
  return x;
}

#ifdef SUBGD_ISA_AVX512
inline Floats at_least(Floats x, float low) { return _mm512_max_ps(splat(low), x); }
inline Floats at_most(Floats x, float high) { return _mm512_min_ps(splat(high), x); }
#else
inline Floats at_least(Floats x, float low) { return _mm256_max_ps(splat(low), x); }
inline Floats at_most(Floats x, float high) { return _mm256_min_ps(splat(high), x); }
#endif

#else

inline Floats in_register(Floats x) { return x; }
inline Floats at_least(Floats x, float low) { return x < low ? splat(low) : x; }
inline Floats at_most(Floats x, float high) { return x > high ? splat(high) : x; }

#endif

inline Floats load(const float* p) { return read<Floats>(p); }
inline Floats load(const BFloat16* p) { return Floats(load_halves(p) << 16); }
inline Floats load(const int8_t* p) { return __builtin_convertvector(load_bytes(p), Floats); }

inline void store(float* p, Floats x) { write(p, x); }
inline void store(BFloat16* p, Floats x) {
  const Words nearest_even = (Words(x) + 0x7fff + (Words(x) >> 16 & 1)) >> 16;
  write(p, __builtin_convertvector(x == x ? nearest_even : Words{} + 0x7fc0, HalfWords));
}

}  // namespace subgd::SUBGD_ISA
