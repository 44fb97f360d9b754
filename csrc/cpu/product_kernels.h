// Reading differences, and their Gram matrix. Part of kernels.cpp, and under its rules.
#pragma once

#include "cpu/kernels.h"
#include "cpu/shuffles.h"

namespace subgd::SUBGD_ISA {
namespace {

// A product is built from blocks of kBlockRows x kPanel that stay in vector registers.
constexpr int kDoubleLanes = kLanes / 2;
constexpr int kPanel = 3 * kDoubleLanes;
constexpr int kBlockRows = kLanes == 16 ? 8 : kPanel % 4 ? 3 : 4;
static_assert(kChunk % kPanel == 0 && kChunk % kLanes == 0);

using Doubles = double __attribute__((vector_size(8 * kDoubleLanes)));
using Narrowed = float __attribute__((vector_size(4 * kDoubleLanes)));

// The lower or the upper half. GCC would convert its own vectors a quarter at a time.
template <int kHalf>
SUBGD_INLINE Doubles widened(Floats x) {
#if defined(SUBGD_ISA_AVX512)
  return _mm512_cvtps_pd(__m256(_mm512_extractf64x4_pd(__m512d(x), kHalf)));
#elif defined(SUBGD_ISA_AVX2)
  return _mm256_cvtps_pd(_mm256_extractf128_ps(x, kHalf));
#else
  return Doubles{x[2 * kHalf], x[2 * kHalf + 1]};
#endif
}

// sums[i][j] += the sum over d of a[d][i] * b[d][j], where both step by kPanel.
template <int kVectors>
SUBGD_INLINE void add_product(const double* a, const double* b, int64_t depth, double* sums,
                              int64_t stride) {
  Doubles own[kBlockRows][kVectors] = {};
#pragma GCC unroll 4
  for (int64_t d = 0; d < depth; ++d, a += kPanel, b += kPanel) {
    Doubles bs[kVectors];
    SUBGD_UNROLL for (int j = 0; j < kVectors; ++j) bs[j] = read<Doubles>(b + j * kDoubleLanes);
    SUBGD_UNROLL for (int i = 0; i < kBlockRows; ++i) {
      SUBGD_UNROLL for (int j = 0; j < kVectors; ++j) own[i][j] += a[i] * bs[j];
    }
  }
  SUBGD_UNROLL for (int i = 0; i < kBlockRows; ++i) {
    SUBGD_UNROLL for (int j = 0; j < kVectors; ++j) {
      double* sum = sums + i * stride + j * kDoubleLanes;
      write(sum, read<Doubles>(sum) + own[i][j]);
    }
  }
}

template <class Value>
SUBGD_INLINE void subtract_as(const Value* values, const float* base, int64_t count, float* out) {
  Value padded[kChunk];
  if (count < kChunk) {
    for (int64_t i = 0; i < kChunk; ++i) padded[i] = i < count ? values[i] : Value{};
    values = padded;
  }
  for (int64_t i = 0; i < kChunk; i += kLanes) store(out + i, load(values + i) - load(base + i));
}

alignas(64) constexpr float kNoBase[kChunk] = {};

// Reads up to kChunk columns of one task's difference at a time, with zeros past the last.
class ChunkReader {
 public:
  ChunkReader(const Differences& d, int64_t begin, int64_t count)
      : d_(d), begin_(begin), count_(count), base_(d.base ? d.base + begin : kNoBase) {
    if (!d.base || count == kChunk) return;
    for (int64_t i = 0; i < kChunk; ++i) padded_[i] = i < count ? d.base[begin + i] : 0;
    base_ = padded_;
  }

  // Rows lie far apart, and are too many for the hardware's prefetcher to follow. Calls between the
  // products fetch the next chunk a few rows at a time, so that memory and arithmetic overlap.
  SUBGD_INLINE void fetch_ahead(int64_t rows) {
    const int64_t size = d_.dtype == Dtype::kFloat32 ? 4 : 2;
    for (; rows > 0 && fetched_ < d_.tasks; --rows, ++fetched_) {
      const int64_t next = (begin_ + kChunk + fetched_ * d_.stride) * size;
      for (int64_t byte = 63; byte < kChunk * size + 63; byte += 64)
        prefetch(d_.values, next + byte);
    }
  }

  void read(int64_t task, float* out) const {
    const int64_t at = task * d_.stride + begin_;
    if (d_.dtype == Dtype::kBFloat16) {
      subtract_as(static_cast<const BFloat16*>(d_.values) + at, base_, count_, out);
    } else if (d_.dtype == Dtype::kFloat16) {
      subtract_as(static_cast<const Float16*>(d_.values) + at, base_, count_, out);
    } else {
      subtract_as(static_cast<const float*>(d_.values) + at, base_, count_, out);
    }
  }

  void read(int64_t task, double* out) const {
    alignas(64) float row[kChunk];
    read(task, row);
    for (int64_t c = 0; c < kChunk; c += kLanes) {
      write(out + c, widened<0>(load(row + c)));
      write(out + c + kDoubleLanes, widened<1>(load(row + c)));
    }
  }

 private:
  const Differences& d_;
  int64_t begin_, count_, fetched_ = 0;
  const float* base_;
  float padded_[kChunk];
};

void gram(const Differences& d, int64_t begin, int64_t count, double* packed, double* sums) {
  const int64_t size = (d.tasks + kPanel - 1) / kPanel * kPanel;
  ChunkReader reader(d, begin, count);
  // packed[task / kPanel][column][task % kPanel]
  for (int64_t first = 0; first < d.tasks; first += kDoubleLanes) {
    alignas(64) float rows[kDoubleLanes][kChunk];
    for (int i = 0; i < kDoubleLanes; ++i) reader.read(lesser(first + i, d.tasks - 1), rows[i]);
    double* to = packed + first / kPanel * kPanel * kChunk + first % kPanel;
    for (int64_t c = 0; c < kChunk; c += kLanes) {
      Floats block[kDoubleLanes];
      SUBGD_UNROLL for (int i = 0; i < kDoubleLanes; ++i) block[i] = load(rows[i] + c);
      transpose(block);
      SUBGD_UNROLL for (int i = 0; i < kDoubleLanes; ++i) {
        write(to + (c + i) * kPanel, widened<0>(block[i]));
        write(to + (c + i + kDoubleLanes) * kPanel, widened<1>(block[i]));
      }
    }
  }
  // In the lower triangle, the last panel's padding meets only the last few rows.
  const int64_t rows_ahead = 1 + 2 * kPanel * kBlockRows / d.tasks;
  for (int64_t j = 0; j < size; j += kPanel) {
    for (int64_t i = j; i < d.tasks; i += kBlockRows) {
      double* const block = sums + i * size + j;
      SUBGD_UNROLL for (int row = 0; row < kBlockRows; ++row) {
        for (int byte = 0; byte < 8 * kPanel; byte += 64) prefetch(block + row * size, byte);
      }
      reader.fetch_ahead(rows_ahead);
      const double* a = packed + i / kPanel * kPanel * kChunk + i % kPanel;
      const double* b = packed + j * kChunk;
      const int64_t needed = i + kBlockRows - j;  // columns, up to the diagonal
      if (needed <= kDoubleLanes) {
        add_product<1>(a, b, count, block, size);
      } else if (needed <= 2 * kDoubleLanes) {
        add_product<2>(a, b, count, block, size);
      } else {
        add_product<3>(a, b, count, block, size);
      }
    }
  }
}

}  // namespace
}  // namespace subgd::SUBGD_ISA
