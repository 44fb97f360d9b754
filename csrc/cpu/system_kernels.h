// Small least-squares systems, in float64. Part of kernels.cpp, and under its rules.
#pragma once

#include "cpu/product_kernels.h"

namespace subgd::SUBGD_ISA {
namespace {

inline Doubles load_doubles(const double* p) { return read<Doubles>(p); }
inline Doubles load_doubles(const float* p) {
#ifdef SUBGD_ISA_AVX2
  return _mm256_cvtps_pd(read<Narrowed>(p));  // GCC would convert each half alone
#else
  return __builtin_convertvector(read<Narrowed>(p), Doubles);
#endif
}

inline double total(Doubles x) {
  SUBGD_UNROLL for (int half = kDoubleLanes / 2; half > 0; half /= 2) {
    SUBGD_UNROLL for (int lane = 0; lane < half; ++lane) x[lane] += x[lane + half];
  }
  return x[0];
}

template <class Value>
inline double dot(const Value* a, const double* b, int64_t count) {
  Doubles sums = {};
  int64_t i = 0;
  for (; i + kDoubleLanes <= count; i += kDoubleLanes) {
    sums += load_doubles(a + i) * load_doubles(b + i);
  }
  double sum = total(sums);
  for (; i < count; ++i) sum += a[i] * b[i];
  return sum;
}

// y += factor * x
template <class Value>
inline void add_multiple(double factor, const Value* x, int64_t count, double* y) {
  int64_t i = 0;
  for (; i + kDoubleLanes <= count; i += kDoubleLanes) {
    write(y + i, load_doubles(y + i) + factor * load_doubles(x + i));
  }
  for (; i < count; ++i) y[i] += factor * x[i];
}

// y = A x, where the rows of A lie `stride` apart. Four of them share each load of x.
template <class Value>
void times(const Value* A, int64_t rows, int64_t columns, const double* x, double* y,
           int64_t stride) {
  int64_t i = 0;
  for (; i + 4 <= rows; i += 4, A += 4 * stride) {
    Doubles sums[4] = {};
    int64_t j = 0;
    for (; j + kDoubleLanes <= columns; j += kDoubleLanes) {
      const Doubles factor = load_doubles(x + j);
      SUBGD_UNROLL for (int n = 0; n < 4; ++n) sums[n] += load_doubles(A + n * stride + j) * factor;
    }
    SUBGD_UNROLL for (int n = 0; n < 4; ++n) y[i + n] = total(sums[n]);
    for (; j < columns; ++j) {
      SUBGD_UNROLL for (int n = 0; n < 4; ++n) y[i + n] += A[n * stride + j] * x[j];
    }
  }
  for (; i < rows; ++i, A += stride) y[i] = dot(A, x, columns);
}

// y = A^T x
template <class Value>
void transposed_times(const Value* A, int64_t rows, int64_t columns, const double* x, double* y) {
  __builtin_memset(y, 0, columns * sizeof(double));
  int64_t i = 0;
  for (; columns % kDoubleLanes == 0 && i + 4 <= rows; i += 4) {
    const double factors[] = {x[i], x[i + 1], x[i + 2], x[i + 3]};
    for (int64_t j = 0; j < columns; j += kDoubleLanes) {
      Doubles sum = load_doubles(y + j);
      SUBGD_UNROLL for (int n = 0; n < 4; ++n) {
        sum += factors[n] * load_doubles(A + (i + n) * columns + j);
      }
      write(y + j, sum);
    }
  }
  for (; i < rows; ++i) add_multiple(x[i], A + i * columns, columns, y);
}

// Householder's reduction: Z A Z^T has the diagonal d, with e beside it. Row i of A is left with
// the v of its reflection I - v v^T.
void tridiagonalize(double* A, int64_t k, double* d, double* e, double* Z) {
  for (int64_t i = 0; i < k; ++i) {
    const int64_t n = k - i - 1;
    double *v = A + i * k + i + 1, *w = d + i + 1;
    const double length = __builtin_sqrt(dot(v, v, n));
    d[i] = v[-1];
    e[i] = n && v[0] > 0 ? -length : length;
    if (length < 1e-100) continue;  // of a matrix whose trace is 1
    v[0] -= e[i];
    const double scale = 1 / __builtin_sqrt(length * __builtin_fabs(v[0]));
    for (int64_t j = 0; j < n; ++j) v[j] *= scale;
    times(v + k, n, n, v, w, k);
    add_multiple(-dot(w, v, n) / 2, v, n, w);
    for (int64_t j = 0; j < n; ++j) {
      double* __restrict row = v + (j + 1) * k;
      const double v_j = v[j], w_j = w[j];
      for (int64_t c = 0; c < n; ++c) row[c] -= v_j * w[c] + w_j * v[c];
    }
  }
  __builtin_memset(Z, 0, k * k * sizeof(double));
  for (int64_t i = k - 1; i >= 0; --i) {
    const int64_t n = k - i - 1;
    const double* v = A + i * k + i + 1;
    double* along = A + (k - 1) * k;  // the last row has no reflection
    Z[i * k + i] = 1;
    if (n == 0) continue;
    double* rest = Z + (i + 1) * (k + 1);
    times(rest, n, n, v, along, k);
    for (int64_t j = 0; j < n; ++j) add_multiple(-along[j], v, n, rest + j * k);
  }
}

inline void rotate(double* __restrict a, double* __restrict b, int64_t count, double c, double s) {
  for (int64_t i = 0; i < count; ++i) {
    const double first = a[i], second = b[i];
    a[i] = c * first - s * second;
    b[i] = s * first + c * second;
  }
}

// Implicit QR steps with Wilkinson's shift, which drive e to zero from its end.
bool eigen(double* A, int64_t k, double* d, double* Z, double* e) {
  constexpr double kNegligible = 0x1p-56;
  tridiagonalize(A, k, d, e, Z);
  for (int64_t last = k - 1, allowed = 30 * k; last > 0;) {
    int64_t first = last;
    while (first > 0 && __builtin_fabs(e[first - 1]) > kNegligible) --first;
    if (first == last) {
      --last;
      continue;
    }
    if (--allowed < 0) return false;
    const double half = (d[last - 1] - d[last]) / 2, square = e[last - 1] * e[last - 1];
    const double root = __builtin_copysign(__builtin_sqrt(half * half + square), half);
    double x = d[first] - d[last] + square / (half + root), bulge = e[first];
    for (int64_t i = first; i < last; ++i) {
      const double length = __builtin_sqrt(x * x + bulge * bulge);
      const double c = length > 0 ? x / length : 1, s = length > 0 ? -bulge / length : 0;
      if (i > first) e[i - 1] = length;
      const double turned = s * (d[i] - d[i + 1]) + 2 * c * e[i];
      d[i] -= s * turned;
      d[i + 1] += s * turned;
      x = e[i] = c * turned - e[i];
      bulge = -s * e[i + 1];
      if (i + 1 < last) e[i + 1] *= c;
      rotate(Z + i * k, Z + (i + 1) * k, k, c, s);
    }
  }
  return true;
}

// Fills `left` with y - J center, and `along` with the eigenvectors' products with it, or with J^T
// times it if J is tall. `spare` has room for a row of J.
void decompose(const System& p, double* left, double* along, double* spare) {
  const int64_t k = lesser(p.rows, p.columns);
  times(p.J, p.rows, p.columns, p.center, left, p.columns);
  for (int64_t i = 0; i < p.rows; ++i) left[i] = p.y[i] - left[i];
  if (p.rows > k) transposed_times(p.J, p.rows, k, left, spare);
  times(p.vectors, k, k, p.rows > k ? spare : left, along, k);
}

void ridge(const System& p, double strength, double* x, double* Jx, double* scratch) {
  const int64_t k = lesser(p.rows, p.columns);
  double* along = scratch;
  decompose(p, Jx, along, x);
  for (int64_t i = 0; i < k; ++i) along[i] = p.s[i] > 0 ? along[i] / (p.s[i] + strength) : 0;
  transposed_times(p.vectors, k, k, along, p.rows > k ? x : Jx);
  if (p.rows == k) transposed_times(p.J, k, p.columns, Jx, x);
  add_multiple(1, p.center, p.columns, x);
  times(p.J, p.rows, p.columns, x, Jx, p.columns);
}

void evidence(const System& p, const double* variances, int64_t count, double* __restrict logs,
              double* scratch) {
  const int64_t k = lesser(p.rows, p.columns);
  double* __restrict ratios = scratch, *left = ratios + count, *inside = left + p.rows;
  decompose(p, left, inside, inside + k);
  double outside = dot(left, left, p.rows), least = variances[0];
  for (int64_t i = 0; i < k; ++i) {
    inside[i] *= p.rows == k ? inside[i] : p.s[i] > 0 ? inside[i] / p.s[i] : 0;
    outside -= inside[i];
  }
  for (int64_t g = 0; g < count; ++g) {
    logs[g] = (outside < 0 || p.rows == k ? 0 : -outside / 2) / variances[g];
    least = variances[g] < least ? variances[g] : least;
  }
  // One logarithm serves as many factors of the determinant as fit into a double.
  for (int64_t i = 0; i < k;) {
    for (int64_t g = 0; g < count; ++g) ratios[g] = 1;
    for (double largest = 1; i < k && !(largest > 1e200); largest *= 1 + p.s[i++] / least) {
      const double s = p.s[i], half = inside[i] / 2;
      for (int64_t g = 0; g < count; ++g) {
        const double precision = 1 / (s + variances[g]);
        ratios[g] *= variances[g] * precision;
        logs[g] -= half * precision;
      }
    }
    for (int64_t g = 0; g < count; ++g) logs[g] += __builtin_log(ratios[g]) / 2;
  }
}

}  // namespace
}  // namespace subgd::SUBGD_ISA
