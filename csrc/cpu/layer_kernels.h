// The loops of the native networks. Part of kernels.cpp, and under its rules.
// Samples lie along the lanes, so no width of a layer needs padding.
#pragma once

#include "cpu/activations.h"
#include "cpu/kernels.h"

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

  float* c = m.c + row * m.c_row + column;
  const auto finish = [&](bool add) __attribute__((always_inline)) {
    SUBGD_UNROLL for (int i = 0; i < kRows; ++i, c += m.c_row) {
      SUBGD_UNROLL for (int j = 0; j < kVectors; ++j) {
        Floats sum = sums[0][i][j];
        SUBGD_UNROLL for (int chain = 1; chain < kChains; ++chain) sum += sums[chain][i][j];
        store(c + j * kLanes, add ? sum + load(c + j * kLanes) : sum);
      }
    }
  };
  m.add ? finish(true) : finish(false);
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
inline void matmul_columns(const Matmul& m, int64_t begin, int64_t end) {
  int64_t row = 0;
  if (kVectors == 2 && m.rows % 5 == 0 && m.rows % 6 != 0) {  // the blocks below are less efficient
    return void(matmul_rows<5, 2>(m, row, begin, end));
  }
  if (m.rows >= kRows) row = matmul_rows<kRows, kVectors>(m, row, begin, end);
  if (m.rows - row >= 4) row = matmul_rows<4, kVectors>(m, row, begin, end);
  if (m.rows - row >= 2) row = matmul_rows<2, kVectors>(m, row, begin, end);
  if (m.rows - row >= 1) matmul_rows<1, kVectors>(m, row, begin, end);
}

// With so few terms, it is b that stays in registers, and the rows stream past it.
template <int kTerms>
void matmul_thin(const Matmul& whole, int64_t end) {
  const Matmul m = whole;
  constexpr float kZero = 0;
  for (int64_t column = 0; column < end; column += 2 * kLanes) {
    Floats bs[kTerms][2];
    SUBGD_UNROLL for (int k = 0; k < kTerms; ++k) {
      SUBGD_UNROLL for (int j = 0; j < 2; ++j) {
        bs[k][j] = load(m.b + k * m.b_term + column + j * kLanes);
      }
    }
    const float *a = m.a, *bias = m.bias ? m.bias : &kZero;
    const int64_t bias_step = m.bias != nullptr;
    float* c = m.c + column;
#pragma GCC unroll 2
    for (int64_t left = m.rows; left > 0; --left, a += m.a_row, bias += bias_step, c += m.c_row) {
      Floats first = splat(*bias), second = first;
      SUBGD_UNROLL for (int k = 0; k < kTerms; ++k) {
        const Floats factor = splat(a[k * m.a_term]);
        first = fma(factor, bs[k][0], first);
        second = fma(factor, bs[k][1], second);
      }
      store(c, first);
      store(c + kLanes, second);
    }
  }
}

void matmul(const Matmul& m) {
  constexpr void (*kThin[])(const Matmul&, int64_t) = {matmul_thin<1>, matmul_thin<2>,
                                                       matmul_thin<3>, matmul_thin<4>};
  const int64_t paired = m.columns / (2 * kLanes) * (2 * kLanes);
  if (paired && m.terms <= 4 && !m.add) {
    kThin[m.terms - 1](m, paired);
  } else if (paired) {
    matmul_columns<6, 2>(m, 0, paired);
  }
  if (paired < m.columns) matmul_columns<8, 1>(m, paired, m.columns);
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

void outer(const Outer& o) {
  int64_t row = 0;
  if (o.columns <= 1) {  // more rows at a time, or each sum would wait for its last term
    for (; row + 6 <= o.rows; row += 6) {
      o.columns ? outer_block<6, 1>(o, row, 0) : outer_block<6, 0>(o, row, 0);
    }
  }
  for (; row + 3 <= o.rows; row += 3) outer_rows<3>(o, row);
  if (o.rows - row == 2) outer_rows<2>(o, row);
  if (o.rows - row == 1) outer_rows<1>(o, row);
}

template <class Body>
inline void for_each_vector(int64_t count, Body body) {
#pragma GCC unroll 2
  for (int64_t i = 0; i < count; i += kLanes) body(i);
}

template <int N = 3, class Function>
SUBGD_INLINE void map_in_lockstep(const float* x, int64_t count, float* y, Function function) {
  for (; count >= N * kLanes; count -= N * kLanes, x += N * kLanes, y += N * kLanes) {
    const Lockstep<N> result = function(SUBGD_EACH(load(x + i * kLanes)));
    SUBGD_UNROLL for (int i = 0; i < N; ++i) store(y + i * kLanes, result[i]);
  }
  if constexpr (N > 1) map_in_lockstep<1>(x, count, y, function);
}

void activate(Activation kind, const float* x, int64_t count, float* y, float* slopes) {
  const auto with_slope = [=](auto function) {
    for_each_vector(count, [=](int64_t i) {
      const ValueAndSlope result = function(load(x + i));
      store(y + i, result.value);
      store(slopes + i, result.slope);
    });
  };
  switch (kind) {
    case Activation::kRelu:
      return for_each_vector(count, [=](int64_t i) { store(y + i, at_least(load(x + i), 0)); });
    case Activation::kTanh:
      return map_in_lockstep(x, count, y, [](const auto& v) { return tanh(v); });
    case Activation::kSigmoid:
      return map_in_lockstep(x, count, y, [](const auto& v) { return sigmoid(v); });
    case Activation::kGelu:
      return with_slope([](Floats v) { return gelu(v); });
    case Activation::kGeluTanh:
      return with_slope([](Floats v) { return gelu_tanh(v); });
    case Activation::kSilu:
      return with_slope([](Floats v) { return silu(v); });
  }
}

inline Floats tanh_slope(Floats y) { return fma(-y, y, splat(1)); }
inline Floats sigmoid_slope(Floats y) { return fma(-y, y, y); }

void times_slope(Activation kind, const float* kept, int64_t count, float* delta) {
  const auto apply = [=](auto function) {
    for_each_vector(
        count, [=](int64_t i) { store(delta + i, function(load(kept + i), load(delta + i))); });
  };
  switch (kind) {
    case Activation::kRelu:
      return apply([](Floats y, Floats d) { return y <= 0 ? Floats{} : d; });
    case Activation::kTanh:
      return apply([](Floats y, Floats d) { return d * tanh_slope(y); });
    case Activation::kSigmoid:
      return apply([](Floats y, Floats d) { return d * sigmoid_slope(y); });
    default:
      return apply([](Floats slope, Floats d) { return d * slope; });
  }
}

void add_scaled(const float* a, float scale, const float* b, int64_t count, float* out) {
  for_each_vector(count, [=](int64_t i) {
    store(out + i, fma(splat(scale), load(b + i), a ? load(a + i) : Floats{}));
  });
}

void lstm_cell(const LstmStep& s, float* h) {
  const int64_t n = s.count;
  float *const i = s.gates, *const f = i + n, *const g = f + n, *const o = g + n;
  float *const c = s.c, *const tanh_c = s.tanh_c;
  const float* const c_before = s.c_before;
  activate(Activation::kSigmoid, i, 2 * n, i, nullptr);
  activate(Activation::kTanh, g, n, g, nullptr);
  activate(Activation::kSigmoid, o, n, o, nullptr);
  for_each_vector(n, [=](int64_t at) {
    store(c + at, fma(load(f + at), load(c_before + at), load(i + at) * load(g + at)));
  });
  activate(Activation::kTanh, c, n, tanh_c, nullptr);
  for_each_vector(n, [=](int64_t at) { store(h + at, load(o + at) * load(tanh_c + at)); });
}

void lstm_cell_backward(const LstmStep& step, const float* d_h, float* d_c, float* d_gates) {
  const LstmStep s = step;
  const int64_t n = s.count;
  for_each_vector(n, [=](int64_t at) {
    const float* gate = s.gates + at;
    // The step before this one is next, and has long left the cache.
    SUBGD_UNROLL for (int j = 1; j <= 4; ++j) prefetch(gate, -j * n * intptr_t(sizeof(float)));
    prefetch(s.tanh_c + at, -n * intptr_t(sizeof(float)));
    prefetch(s.c_before + at, -n * intptr_t(sizeof(float)));
    const Floats i = load(gate), f = load(gate + n), g = load(gate + 2 * n), o = load(gate + 3 * n);
    const Floats tanh_c = load(s.tanh_c + at), dh = load(d_h + at);
    const Floats dc = fma(dh * o, tanh_slope(tanh_c), load(d_c + at));
    store(d_gates + at, dc * g * sigmoid_slope(i));
    store(d_gates + at + n, dc * load(s.c_before + at) * sigmoid_slope(f));
    store(d_gates + at + 2 * n, dc * i * tanh_slope(g));
    store(d_gates + at + 3 * n, dh * tanh_c * sigmoid_slope(o));
    store(d_c + at, dc * f);
  });
}

}  // namespace
}  // namespace subgd::SUBGD_ISA
