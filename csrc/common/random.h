// The random streams of subgd_fast/fleet/randomness.py, so that every engine draws the same
// minibatches and dropout masks.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define SUBGD_ANY_DEVICE __host__ __device__ inline
#else
#define SUBGD_ANY_DEVICE inline
#endif

namespace subgd {

SUBGD_ANY_DEVICE uint64_t mix(uint64_t key, uint64_t counter) {
  uint64_t x = (key + 1) * 0x9E3779B97F4A7C15 + counter;
  x = (x ^ x >> 32) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 32) * 0x94D049BB133111EB;
  return x ^ x >> 32;
}

// Continues NumPy's PCG64 (XSL RR 128/64) from its state and increment, each as high and low word.
class Pcg64 {
 public:
  SUBGD_ANY_DEVICE void start(const int64_t* words) {
    state_ = join(words[0], words[1]);
    increment_ = join(words[2], words[3]);
    has_spare_ = false;
  }

  SUBGD_ANY_DEVICE uint32_t next() {
    has_spare_ = !has_spare_;
    if (!has_spare_) return spare_;
    state_ = state_ * join(0x2360ED051FC65DA4, 0x4385DF649FCCF645) + increment_;
    const uint64_t high = uint64_t(state_ >> 64), folded = high ^ uint64_t(state_);
    const unsigned turn = unsigned(high >> 58);
    const uint64_t word = folded >> turn | folded << (-turn & 63);
    spare_ = uint32_t(word >> 32);
    return uint32_t(word);
  }

  // As Generator.permuted(arange(count)): Fisher-Yates from the top, rejecting masked draws.
  SUBGD_ANY_DEVICE void permute(uint32_t* order, uint32_t count) {
    for (uint32_t i = 0; i < count; ++i) order[i] = i;
    uint32_t mask = ~0u;
    for (uint32_t i = count - 1; i > 0;) {
      while (mask >> 1 >= i) mask >>= 1;
      const uint32_t drawn = next() & mask;
      const bool accepted = drawn <= i;
      const uint32_t j = accepted ? drawn : i;  // a branch here would be mispredicted often
      const uint32_t moved = order[j];
      order[j] = order[i];
      order[i] = moved;
      i -= accepted;
    }
  }

 private:
  __extension__ typedef unsigned __int128 Wide;
  static SUBGD_ANY_DEVICE Wide join(uint64_t high, uint64_t low) { return Wide(high) << 64 | low; }

  Wide state_, increment_;
  uint32_t spare_;
  bool has_spare_;
};

}  // namespace subgd
