#include "cpu/systems.h"

#include <cmath>

#include "cpu/layers.h"

namespace subgd {
namespace {

// An eigenvalue of a float64 Gram matrix below this share of the largest is rounding.
constexpr double kRounding = 1e-14;

// Calls body(task, scratch), where each thread has `room` values of scratch.
template <class Body>
void for_each_task(const Context& context, const Systems& systems, int64_t room, const Body& body) {
  const int64_t work = systems.tasks * systems.first.rows * systems.first.columns;
  const int parts = int(std::min<int64_t>(count_parts(work * 4, context.threads), systems.tasks));
  room += 16;  // keeps the threads off each other's cache lines
  std::vector<double> scratch(parts * room);
  for_each_part(parts, [&](int part) {
    const Range tasks = share(systems.tasks, part, parts);
    for (int64_t task = tasks.begin; task < tasks.end; ++task) body(task, &scratch[part * room]);
  });
}

// Adds the smaller of J J^T and J^T J to the lower triangle of `sums`.
void add_gram(const Kernels& kernels, const float* J, int64_t rows, int64_t columns, double* packed,
              double* sums) {
  const int64_t terms = std::max(rows, columns);
  float* turned = reinterpret_cast<float*>(packed);  // [columns][kChunk]
  packed += std::min(rows, columns) * kChunk / 2;
  for (int64_t begin = 0; begin < terms; begin += kChunk) {
    const int64_t count = std::min(kChunk, terms - begin);
    if (rows <= columns) {
      kernels.gram({J, nullptr, Dtype::kFloat32, rows, columns, columns}, begin, count, packed,
                   sums);
      continue;
    }
    for (int64_t j = 0; j < columns; ++j) {
      for (int64_t i = 0; i < count; ++i) turned[j * kChunk + i] = J[(begin + i) * columns + j];
    }
    kernels.gram({turned, nullptr, Dtype::kFloat32, columns, count, kChunk}, 0, count, packed,
                 sums);
  }
}

}  // namespace

System Systems::operator[](int64_t task) const {
  const int64_t m = first.rows, r = first.columns, k = size();
  return {first.J + task * m * r,
          m,
          r,
          first.s + task * k,
          first.vectors + task * k * k,
          first.y + task * m,
          first.center + task * r};
}

void fleet_spectra(const Context& context, const Systems& systems, double* all_s, double* vectors) {
  const Kernels& kernels = context.kernels;
  const int64_t m = systems.first.rows, r = systems.first.columns, k = systems.size();
  const int64_t size = round_up(k, kernels.panel);
  const int64_t room = size * size + k * k + 2 * size * kChunk;
  for_each_task(context, systems, room, [&](int64_t task, double* sums) {
    double *A = sums + size * size, *s = all_s + task * k, *Z = vectors + task * k * k;
    std::fill(sums, A, 0.0);
    add_gram(kernels, systems.first.J + task * m * r, m, r, A + k * k, sums);
    double trace = 0;
    for (int64_t i = 0; i < k; ++i) trace += sums[i * size + i];
    const double scale = trace > 0 ? 1 / trace : 0;
    for (int64_t i = 0; i < k; ++i) {
      for (int64_t j = 0; j <= i; ++j) A[i * k + j] = A[j * k + i] = scale * sums[i * size + j];
    }
    if (!std::isfinite(trace) || !kernels.eigen(A, k, s, Z, sums)) {
      std::fill_n(s, k, NAN);
      std::fill_n(Z, k * k, 0.0);
      return;
    }
    const double least = kRounding * *std::max_element(s, s + k);
    for (int64_t i = 0; i < k; ++i) s[i] = s[i] > least ? s[i] * trace : 0;
  });
}

void fleet_ridge(const Context& context, const Systems& systems, const double* strengths, double* x,
                 double* Jx) {
  const int64_t m = systems.first.rows, r = systems.first.columns;
  for_each_task(context, systems, systems.size(), [&](int64_t task, double* scratch) {
    context.kernels.ridge(systems[task], strengths[task], x + task * r, Jx + task * m, scratch);
  });
}

void fleet_evidence(const Context& context, const Systems& systems, const double* variances,
                    int64_t count, double* logs) {
  const int64_t room = count + systems.first.rows + 2 * systems.size();
  for_each_task(context, systems, room, [&](int64_t task, double* scratch) {
    context.kernels.evidence(systems[task], variances, count, logs + task * count, scratch);
  });
}

void thin_product(const Context& context, const float* X, int64_t rows, int64_t terms,
                  const float* B, int64_t columns, double* product) {
  constexpr int64_t kRows = 24;
  const int64_t padded = round_up(columns, context.kernels.lanes);
  const int parts = count_parts(rows * terms, context.threads);
  Buffer for_B, for_blocks;
  const float* wide = for_B.padded(B, terms, columns, padded);
  float* blocks = for_blocks.reserve(parts * kRows * padded);
  for_each_part(parts, [&](int part) {
    float* block = blocks + part * kRows * padded;
    // Whole blocks, since a row's rounding depends on its place in one.
    const Range own = share((rows + kRows - 1) / kRows, part, parts);
    for (int64_t row = own.begin * kRows; row < own.end * kRows; row += kRows) {
      const int64_t count = std::min(kRows, rows - row);
      context.kernels.matmul({X + row * terms, terms, 1, wide, padded, block, padded, count, terms,
                              padded, nullptr, false});
      for (int64_t i = 0; i < count; ++i) {
        std::copy_n(block + i * padded, columns, product + (row + i) * columns);
      }
    }
  });
}

}  // namespace subgd
