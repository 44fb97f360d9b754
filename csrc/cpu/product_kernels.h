// The float64 matrix products of the decomposition. Part of kernels.cpp, and under its rules.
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

struct Product {
  Doubles rows[kBlockRows][3];
};

// sum over d of a[d][i] * b[d][j], where both step by kPanel, on top of `start` unless it is null.
SUBGD_INLINE Product multiply(const double* a, const double* b, int64_t depth,
                              const Product* start = nullptr) {
  Product sum;
  SUBGD_UNROLL for (int i = 0; i < kBlockRows; ++i) {
    SUBGD_UNROLL for (int j = 0; j < 3; ++j) sum.rows[i][j] = start ? start->rows[i][j] : Doubles{};
  }
#pragma GCC unroll 4
  for (int64_t d = 0; d < depth; ++d, a += kPanel, b += kPanel) {
    Doubles bs[3];
    SUBGD_UNROLL for (int j = 0; j < 3; ++j) bs[j] = read<Doubles>(b + j * kDoubleLanes);
    SUBGD_UNROLL for (int i = 0; i < kBlockRows; ++i) {
      SUBGD_UNROLL for (int j = 0; j < 3; ++j) sum.rows[i][j] += a[i] * bs[j];
    }
  }
  return sum;
}

template <class Value>
inline void subtract_as(const Value* values, const float* base, int64_t count, float* out) {
  Value padded[kChunk];
  if (count < kChunk) {
    for (int64_t i = 0; i < kChunk; ++i) padded[i] = i < count ? values[i] : Value{};
    values = padded;
  }
  for (int64_t i = 0; i < kChunk; i += kLanes) store(out + i, load(values + i) - load(base + i));
}

// Reads up to kChunk columns of one task's difference at a time, with zeros past the last.
class ChunkReader {
 public:
  // `fetch_ahead` starts `lead` rows on, and runs into the next chunk.
  ChunkReader(const Differences& d, int64_t begin, int64_t count, int64_t lead)
      : d_(d), begin_(begin), count_(count), lead_(lead), base_(d.base ? d.base + begin : nullptr) {
    if (d.base && count == kChunk) return;
    for (int64_t i = 0; i < kChunk; ++i) padded_[i] = d.base && i < count ? d.base[begin + i] : 0;
    base_ = padded_;
  }

  // Rows lie far apart, and are too many for the hardware's prefetcher to follow. Calls between the
  // products fetch what comes next a few rows at a time, so that memory and arithmetic overlap.
  SUBGD_INLINE void fetch_ahead(int64_t rows) {
    const int64_t size = d_.dtype == Dtype::kFloat32 ? 4 : 2;
    for (; rows > 0 && fetched_ < d_.tasks; --rows, ++fetched_) {
      const int64_t row = lead_ + fetched_;
      const int64_t at = row < d_.tasks ? row * d_.stride : (row - d_.tasks) * d_.stride + kChunk;
      const int64_t next = (begin_ + at) * size;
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

 private:
  const Differences& d_;
  int64_t begin_, count_, lead_, fetched_ = 0;
  const float* base_;
  float padded_[kChunk];
};

void gram(const Differences& d, int64_t begin, int64_t count, double* packed, double* sums) {
  const int64_t size = (d.tasks + kPanel - 1) / kPanel * kPanel;
  ChunkReader reader(d, begin, count, d.tasks);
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
      const Product product = multiply(a, packed + j * kChunk, count);
      SUBGD_UNROLL for (int row = 0; row < kBlockRows; ++row) {
        SUBGD_UNROLL for (int v = 0; v < 3; ++v) {
          double* sum = block + row * size + v * kDoubleLanes;
          write(sum, read<Doubles>(sum) + product.rows[row][v]);
        }
      }
    }
  }
}

// out[i][row] = product[row][i], for the first `columns` of i and `rows` of row.
SUBGD_INLINE void write_turned(const Product& product, int64_t columns, int64_t rows, float* out,
                               int64_t stride) {
  alignas(64) float block[kBlockRows][kPanel];
  SUBGD_UNROLL for (int row = 0; row < kBlockRows; ++row) {
    SUBGD_UNROLL for (int v = 0; v < 3; ++v) {
      write(block[row] + v * kDoubleLanes, __builtin_convertvector(product.rows[row][v], Narrowed));
    }
  }
  if (columns >= kPanel && rows >= kBlockRows) {
    SUBGD_UNROLL for (int i = 0; i < kPanel; ++i) {
      SUBGD_UNROLL for (int row = 0; row < kBlockRows; ++row) out[i * stride + row] = block[row][i];
    }
    return;
  }
  for (int64_t i = 0; i < lesser(kPanel, columns); ++i) {
    for (int64_t row = 0; row < lesser(kBlockRows, rows); ++row)
      out[i * stride + row] = block[row][i];
  }
}

void combine(const Differences& d, int64_t begin, int64_t count, const double* mixing, int64_t rank,
             double* packed, float* out, float* mean) {
  const int64_t block = lesser(d.tasks, kTaskBlock);
  const int64_t rows_ahead = 1 + block * kBlockRows / (kChunk / kPanel * (rank ? rank : 1));
  ChunkReader reader(d, begin, count, block);
  double total[kChunk] = {};
  for (int64_t first = 0; first < d.tasks; first += block) {
    const int64_t tasks = lesser(block, d.tasks - first);
    // packed[column / kPanel][task][column % kPanel]
    for (int64_t task = 0; task < tasks; ++task) {
      float row[kChunk];
      reader.read(first + task, row);
      for (int64_t c = 0; c < kChunk; ++c) total[c] += row[c];
      for (int64_t c = 0; c < kChunk; c += kPanel) {
        double* to = packed + c * tasks + task * kPanel;
        for (int i = 0; i < kPanel; ++i) to[i] = row[c + i];
      }
    }
    Product* so_far = reinterpret_cast<Product*>(packed + block * kChunk);
    for (int64_t c = 0; c < count; c += kPanel) {
      for (int64_t k = 0; k < rank; k += kBlockRows, ++so_far) {
        reader.fetch_ahead(rows_ahead);
        const double* a = mixing + (k / kPanel * d.tasks + first) * kPanel + k % kPanel;
        const Product product = multiply(a, packed + c * tasks, tasks, first ? so_far : nullptr);
        if (first + tasks < d.tasks) {
          *so_far = product;
        } else {
          write_turned(product, count - c, rank - k, out + (begin + c) * rank + k, rank);
        }
      }
    }
  }
  for (int64_t c = 0; c < count; ++c) mean[begin + c] = float(total[c] / d.tasks);
}

}  // namespace
}  // namespace subgd::SUBGD_ISA
