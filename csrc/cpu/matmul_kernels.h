// The matrix products of the native networks. Part of kernels.cpp, and under its rules.
// Samples lie along the lanes, so no width of a layer needs padding.
#pragma once

#include "cpu/kernels.h"
#include "cpu/shuffles.h"

namespace subgd::SUBGD_ISA {
namespace {

// kRows x kVectors of the result stay in registers. A small block keeps kChains partial sums, so
// that its multiply-adds need not wait for each other.
template <int kRows, int kVectors>
SUBGD_INLINE void matmul_block(const Matmul& m, int64_t row, int64_t column) {
  constexpr int kChains = kRows * kVectors <= 2 ? 4 : kRows * kVectors <= 4 ? 2 : 1;
  Floats sums[kChains][kRows][kVectors] = {};
  if (m.bias) {
    SUBGD_UNROLL for (int i = 0; i < kRows; ++i) {
      SUBGD_UNROLL for (int j = 0; j < kVectors; ++j) sums[0][i][j] = splat(m.bias[row + i]);
    }
  }
  const float *a = m.a + row * m.a_row, *b = m.b + column;
  const auto add_term = [&](int chain) __attribute__((always_inline)) {
    Floats bs[kVectors];
    SUBGD_UNROLL for (int j = 0; j < kVectors; ++j) bs[j] = in_register(load(b + j * kLanes));
    SUBGD_UNROLL for (int i = 0; i < kRows; ++i) {
      const Floats factor = splat(a[i * m.a_row]);
      SUBGD_UNROLL for (int j = 0; j < kVectors; ++j) {
        sums[chain][i][j] = fma(factor, bs[j], sums[chain][i][j]);
      }
    }
    a += m.a_term;
    b += m.b_term;
  };
  int64_t left = m.terms;
  if constexpr (kChains > 1) {
    for (; left >= kChains; left -= kChains) {
      SUBGD_UNROLL for (int chain = 0; chain < kChains; ++chain) add_term(chain);
    }
  }
  for (; left > 0; --left) add_term(0);

  // All loads come before all stores, or a row would wait for the store of one that it overlaps.
  float* const c = m.c + row * m.c_row + column;
  const auto for_each_sum = [&](auto body) __attribute__((always_inline)) {
    SUBGD_UNROLL for (int i = 0; i < kRows; ++i) {
      SUBGD_UNROLL for (int j = 0; j < kVectors; ++j) body(i, j, c + i * m.c_row + j * kLanes);
    }
  };
  SUBGD_UNROLL for (int chain = 1; chain < kChains; ++chain) {
    for_each_sum([&](int i, int j, float*) { sums[0][i][j] += sums[chain][i][j]; });
  }
  if (m.add) for_each_sum([&](int i, int j, float* out) { sums[0][i][j] += load(out); });
  for_each_sum([&](int i, int j, float* out) { store(out, sums[0][i][j]); });
}

// As many whole blocks of kRows as fit from `row` on. Returns the first row that is left.
template <int kRows, int kVectors>
int64_t matmul_rows(const Matmul& whole, int64_t row, int64_t begin, int64_t end) {
  const Matmul m = whole;
  for (; row + kRows <= m.rows; row += kRows) {
    for (int64_t column = begin; column < end; column += kVectors * kLanes) {
      matmul_block<kRows, kVectors>(m, row, column);
    }
  }
  return row;
}

template <int kRows, int kVectors>
inline void matmul_columns(const Matmul& m, int64_t begin, int64_t end, int64_t row = 0) {
  if (kVectors == 2 && m.rows % 5 == 0 && m.rows % 6 != 0) {  // the blocks below are less efficient
    return void(matmul_rows<5, 2>(m, row, begin, end));
  }
  if (m.rows - row >= kRows) row = matmul_rows<kRows, kVectors>(m, row, begin, end);
  if (m.rows - row >= 4) row = matmul_rows<4, kVectors>(m, row, begin, end);
  if (m.rows - row >= 2) row = matmul_rows<2, kVectors>(m, row, begin, end);
  if (m.rows - row >= 1) matmul_rows<1, kVectors>(m, row, begin, end);
}

// With so few terms, it is b that stays in registers, and the rows stream past it.
template <int kTerms, int kVectors>
void matmul_thin(const Matmul& whole, int64_t begin, int64_t end) {
  const Matmul m = whole;
  constexpr float kZero = 0;
  for (int64_t column = begin; column < end; column += kVectors * kLanes) {
    Floats bs[kTerms][kVectors];
    SUBGD_UNROLL for (int k = 0; k < kTerms; ++k) {
      SUBGD_UNROLL for (int j = 0; j < kVectors; ++j) {
        bs[k][j] = load(m.b + k * m.b_term + column + j * kLanes);
      }
    }
    const float *a = m.a, *bias = m.bias ? m.bias : &kZero;
    const int64_t bias_step = m.bias != nullptr;
    float* c = m.c + column;
#pragma GCC unroll 2
    for (int64_t left = m.rows; left > 0; --left, a += m.a_row, bias += bias_step, c += m.c_row) {
      Floats sums[kVectors];
      SUBGD_UNROLL for (int j = 0; j < kVectors; ++j) sums[j] = splat(*bias);
      SUBGD_UNROLL for (int k = 0; k < kTerms; ++k) {
        const Floats factor = splat(a[k * m.a_term]);
        SUBGD_UNROLL for (int j = 0; j < kVectors; ++j) sums[j] = fma(factor, bs[k][j], sums[j]);
      }
      SUBGD_UNROLL for (int j = 0; j < kVectors; ++j) store(c + j * kLanes, sums[j]);
    }
  }
}

constexpr int64_t kThinTerms = 4;

template <int kRows, int kVectors>
inline void matmul_part(const Matmul& m, int64_t begin, int64_t end) {
  constexpr void (*kThin[kThinTerms])(const Matmul&, int64_t, int64_t) = {
      matmul_thin<1, kVectors>, matmul_thin<2, kVectors>, matmul_thin<3, kVectors>,
      matmul_thin<4, kVectors>};
  if (begin == end) return;
  if (m.terms <= kThinTerms && !m.add) return kThin[m.terms - 1](m, begin, end);
  matmul_columns<kRows, kVectors>(m, begin, end);
}

// The next two fill the lanes of a half-empty vector: each sample takes two, and meets two
// neighbours in a at once.
inline Floats splat_pair(const float* p) {
  using Pairs = uint64_t __attribute__((vector_size(sizeof(Floats))));
  return Floats(Pairs{} + read<uint64_t>(p));
}

SUBGD_INLINE void finish_row(const Matmul& m, int64_t row, Floats sum) {
  float* c = m.c + row * m.c_row;
  if (m.bias) sum += m.bias[row];
  store(c, m.add ? sum + load(c) : sum);
}

template <int kOfPair>
constexpr int repeating_last_pair(int i) {
  return (2 * i < kLanes ? 2 * i : kLanes - 2) + kOfPair;
}

// The neighbours are terms. The upper half repeats.
template <int kRows>
int64_t matmul_term_pairs(const Matmul& whole, int64_t row) {
  const Matmul m = whole;
  for (; row + kRows <= m.rows; row += kRows) {
    Floats sums[kRows] = {};
    const float *a = m.a + row * m.a_row, *b = m.b;
    for (int64_t left = m.terms / 2; left > 0; --left, a += 2, b += 2 * m.b_term) {
      const Floats both = shuffle<interleaved>(load(b), load(b + m.b_term));
      SUBGD_UNROLL for (int i = 0; i < kRows; ++i) {
        sums[i] = fma(splat_pair(a + i * m.a_row), both, sums[i]);
      }
    }
    if (m.terms % 2) {
      const Floats last = shuffle<interleaved>(load(b), Floats{});
      SUBGD_UNROLL for (int i = 0; i < kRows; ++i) {
        sums[i] = fma(splat(a[i * m.a_row]), last, sums[i]);
      }
    }
    SUBGD_UNROLL for (int i = 0; i < kRows; ++i) {
      finish_row(m, row + i,
                 shuffle<repeating_last_pair<0>>(sums[i], sums[i]) +
                     shuffle<repeating_last_pair<1>>(sums[i], sums[i]));
    }
  }
  return row;
}

// The neighbours are rows. The upper half is zeros.
template <int kPairs>
int64_t matmul_row_pairs(const Matmul& whole, int64_t row) {
  const Matmul m = whole;
  for (; row + 2 * kPairs <= m.rows; row += 2 * kPairs) {
    Floats sums[kPairs] = {};
    const float *a = m.a + row, *b = m.b;
    for (int64_t left = m.terms; left > 0; --left, a += m.a_term, b += m.b_term) {
      const Floats twice = shuffle<interleaved>(load(b), load(b));
      SUBGD_UNROLL for (int i = 0; i < kPairs; ++i) {
        sums[i] = fma(splat_pair(a + 2 * i), twice, sums[i]);
      }
    }
    SUBGD_UNROLL for (int i = 0; i < kPairs; ++i) {
      finish_row(m, row + 2 * i, shuffle<evens>(sums[i], Floats{}));
      finish_row(m, row + 2 * i + 1, shuffle<odds>(sums[i], Floats{}));
    }
  }
  return row;
}

// Returns the first row that is left.
inline int64_t matmul_half_empty(const Matmul& m) {
  if (m.upper == UpperHalf::kRepeats) {
    return m.a_term == 1 ? matmul_term_pairs<4>(m, matmul_term_pairs<8>(m, 0)) : 0;
  }
  return m.a_row == 1 ? matmul_row_pairs<4>(m, matmul_row_pairs<10>(m, 0)) : 0;
}

void matmul(const Matmul& m) {
  if (m.upper != UpperHalf::kAnything && m.terms > kThinTerms && m.rows >= 8) {
    return matmul_columns<8, 1>(m, 0, kLanes, matmul_half_empty(m));
  }
  // AVX-512 has the registers for wider blocks.
  if (kLanes == 16 && m.columns == 3 * kLanes) return matmul_part<8, 3>(m, 0, m.columns);
  if (kLanes == 16 && m.columns == 4 * kLanes) return matmul_part<6, 4>(m, 0, m.columns);
  const int64_t paired = m.columns / (2 * kLanes) * (2 * kLanes);
  matmul_part<6, 2>(m, 0, paired);
  matmul_part<8, 1>(m, paired, m.columns);
}

// A block of fewer than four columns has room for the rows' own sums.
template <int kRows, int kColumns>
void outer_block(const Outer& o, int64_t row, int64_t column) {
  Floats sums[kRows][4] = {};
  const int64_t width = o.width;
  for (int64_t step = 0; step < o.steps; ++step) {
    const float* left = o.left + step * o.left_step + row * width;
    const float* right = o.right + step * o.right_step + column * width;
    for (const float* end = left + width; left < end; left += kLanes, right += kLanes) {
      Floats lefts[kRows];
      SUBGD_UNROLL for (int i = 0; i < kRows; ++i) lefts[i] = load(left + i * width);
      SUBGD_UNROLL for (int i = 0; i < kRows * (kColumns < 4); ++i) sums[i][3] += lefts[i];
      SUBGD_UNROLL for (int j = 0; j < kColumns; ++j) {
        const Floats factor = in_register(load(right + j * width));
        SUBGD_UNROLL for (int i = 0; i < kRows; ++i) sums[i][j] = fma(lefts[i], factor, sums[i][j]);
      }
    }
  }
  SUBGD_UNROLL for (int i = 0; i < kRows; ++i) {
    const Four totals = sum_lanes(sums[i][0], sums[i][1], sums[i][2], sums[i][3]);
    float* out = kColumns ? o.sums + (row + i) * o.columns + column : nullptr;
    if constexpr (kColumns == 4) {
      write(out, read<Four>(out) + totals);
    } else {
      SUBGD_UNROLL for (int j = 0; j < kColumns; ++j) out[j] += totals[j];
      if (o.row_sums) o.row_sums[row + i] += totals[3];
    }
  }
}

template <int kRows>
inline void outer_rows(const Outer& o, int64_t row) {
  int64_t column = 0;
  for (; column + 4 <= o.columns; column += 4) outer_block<kRows, 4>(o, row, column);
  if (o.columns - column == 3) outer_block<kRows, 3>(o, row, column);
  if (o.columns - column == 2) outer_block<kRows, 2>(o, row, column);
  if (o.columns - column == 1) outer_block<kRows, 1>(o, row, column);
  if (o.columns == column && o.row_sums) outer_block<kRows, 0>(o, row, column);
}

// With one row or one column, the sums lie side by side, and a vector of them is finished at once:
// out[i] += the sum of many[t][i][s] * one[t][s], where a null `one` is all ones. count >= kLanes.
template <bool kTimesOne>
void outer_line(const Outer& o, const float* many, int64_t many_step, int64_t count,
                const float* one, int64_t one_step, float* out) {
  const int64_t width = o.width;
  for (int64_t done = 0; done < count; done += kLanes) {
    const int64_t first = lesser(done, count - kLanes);
    Floats sums[kLanes] = {};
    for (int64_t step = 0; step < o.steps; ++step) {
      for (int64_t s = 0; s < width; s += kLanes) {
        const Floats factor = kTimesOne ? load(one + step * one_step + s) : splat(1);
        const float* from = many + step * many_step + first * width + s;
        SUBGD_UNROLL for (int i = 0; i < kLanes; ++i, from += width) {
          sums[i] = fma(load(from), factor, sums[i]);
        }
      }
    }
    const Floats totals = sum_lanes(sums);
    store(out + first,
          load(out + first) + (lane_numbers() >= int(done - first) ? totals : Floats{}));
  }
}

void outer(const Outer& o) {
  if (o.columns <= 1 && o.rows >= kLanes) {
    if (o.columns) outer_line<true>(o, o.left, o.left_step, o.rows, o.right, o.right_step, o.sums);
    if (o.row_sums) outer_line<false>(o, o.left, o.left_step, o.rows, nullptr, 0, o.row_sums);
    return;
  }
  if (o.rows == 1 && o.columns >= kLanes) {
    outer_line<true>(o, o.right, o.right_step, o.columns, o.left, o.left_step, o.sums);
    if (o.row_sums) outer_block<1, 0>(o, 0, 0);
    return;
  }
  int64_t row = 0;
  for (; row + 3 <= o.rows; row += 3) outer_rows<3>(o, row);
  if (o.rows - row == 2) outer_rows<2>(o, row);
  if (o.rows - row == 1) outer_rows<1>(o, row);
}

void turn(const float* x, int64_t features, int64_t width, float* turned) {
  const int64_t padded = (features + kLanes - 1) / kLanes * kLanes;
  for (int64_t s = 0; s < width; s += kLanes) {
    for (int64_t first = 0; first < features; first += kLanes) {
      Floats block[kLanes];
      SUBGD_UNROLL for (int i = 0; i < kLanes; ++i) {
        block[i] = first + i < features ? load(x + (first + i) * width + s) : Floats{};
      }
      transpose(block);
      SUBGD_UNROLL for (int i = 0; i < kLanes; ++i)
          store(turned + (s + i) * padded + first, block[i]);
    }
  }
}

}  // namespace
}  // namespace subgd::SUBGD_ISA
