#include "cpu/products.h"

#include <atomic>
#include <numeric>

namespace subgd {
namespace {

// Zeros that start on a cache line, so that no vector straddles two.
template <class Real>
class Buffer {
 public:
  explicit Buffer(int64_t count) : values_(count + 64 / sizeof(Real)) {}
  Real* data() {
    return values_.data() + (-reinterpret_cast<uintptr_t>(values_.data()) % 64) / sizeof(Real);
  }

 private:
  std::vector<Real> values_;
};

// One for each part.
template <class Real>
std::vector<Buffer<Real>> buffers(int parts, int64_t count) {
  std::vector<Buffer<Real>> all;
  for (int part = 0; part < parts; ++part) all.emplace_back(count);
  return all;
}

// A matrix [rows][columns], with its rows filled up to `width` with zeros.
template <class Real>
Buffer<Real> widened(const Real* matrix, int64_t rows, int64_t columns, int64_t width) {
  Buffer<Real> wide(rows * width);
  for (int64_t row = 0; row < rows; ++row) {
    std::copy_n(matrix + row * columns, columns, wide.data() + row * width);
  }
  return wide;
}

int parts_for(const Context& context, const Differences& d) {
  return count_parts(d.tasks * d.columns, context.threads);
}

// Cuts the columns into `turns` runs, and calls body(part, turn, first column, columns) for each
// span of each. Threads take turns as they come free: they share their cores with the threads that
// read and write files.
template <class Body>
void in_turns(const Differences& d, int parts, int turns, int64_t span, const Body& body) {
  std::atomic<int> next = parts;
  for_each_part(parts, [&](int part) {
    for (int turn = part; turn < turns; turn = next++) {
      const Range chunks = share((d.columns + kChunk - 1) / kChunk, turn, turns);
      const int64_t end = std::min(chunks.end * kChunk, d.columns);
      for (int64_t begin = chunks.begin * kChunk; begin < end; begin += span) {
        body(part, turn, begin, std::min(span, end - begin));
      }
    }
  });
}

// With a single block of rows, the products of one chunk stay in the nearest cache.
int64_t thin_span(const Differences& d) { return d.tasks <= kThinTasks ? kChunk : kSpan; }

int64_t thin_scratch(const Differences& d, int64_t width) {
  return kThinTasks * kChunk + std::min(thin_span(d), round_up(d.columns, kChunk)) * width;
}

template <class Real>
void combine_by(Combine<Real> kernel, const Context& context, const Differences& d,
                const Real* mixing, int64_t rank, float* out, float* mean) {
  const int64_t width = round_up(rank, context.kernels.lanes * sizeof(float) / sizeof(Real));
  const int parts = parts_for(context, d);
  Buffer<Real> wide = widened(mixing, d.tasks, rank, width);
  auto scratch = buffers<Real>(parts, thin_scratch(d, width));
  const int turns = parts * std::clamp<int64_t>(d.columns / (kSpan * parts), 1, 16);
  in_turns(d, parts, turns, thin_span(d), [&](int part, int, int64_t begin, int64_t count) {
    kernel(d, begin, count, wide.data(), rank, scratch[part].data(), out, mean);
  });
}

}  // namespace

void gram(const Context& context, const Differences& d, double* sums) {
  const int64_t size = round_up(d.tasks, context.kernels.panel);
  const int parts = parts_for(context, d);
  // Each turn has sums of its own, so that the result does not depend on who takes it.
  const int64_t most = size <= 96 ? 8 : 1;
  const int turns = parts * std::clamp<int64_t>(d.columns / (256 * size * parts), 1, most);
  auto packed = buffers<double>(parts, size * kChunk);
  auto partial = buffers<double>(turns, size * size);
  in_turns(d, parts, turns, kChunk, [&](int part, int turn, int64_t begin, int64_t count) {
    context.kernels.gram(d, begin, count, packed[part].data(), partial[turn].data());
  });
  for (int64_t i = 0; i < d.tasks; ++i) {
    for (int64_t j = 0; j <= i; ++j) {
      double sum = 0;
      for (auto& part : partial) sum += part.data()[i * size + j];
      sums[i * d.tasks + j] += sum;
      if (j != i) sums[j * d.tasks + i] += sum;
    }
  }
}

void combine(const Context& context, const Differences& d, const double* mixing, int64_t rank,
             float* out, float* mean) {
  combine_by(context.kernels.combine, context, d, mixing, rank, out, mean);
}

void combine(const Context& context, const Differences& d, const float* mixing, int64_t rank,
             float* out, float* mean) {
  combine_by(context.kernels.combine_floats, context, d, mixing, rank, out, mean);
}

void sketch(const Context& context, const Differences& d, const float* Q, int64_t rank,
            float* product, float* squares) {
  const int64_t lanes = context.kernels.lanes, width = round_up(rank, lanes);
  const int64_t rows = round_up(d.tasks, kThinTasks);
  const int parts = parts_for(context, d);
  Buffer<float> wide = widened(Q, d.tasks, rank, width);
  auto scratch = buffers<float>(parts, thin_scratch(d, width));
  auto Y = buffers<float>(parts, rows * width), by_lane = buffers<float>(parts, d.tasks * lanes);
  in_turns(d, parts, parts, thin_span(d), [&](int part, int, int64_t begin, int64_t count) {
    context.kernels.sketch(d, begin, count, wide.data(), width, scratch[part].data(),
                           Y[part].data(), by_lane[part].data());
  });
  std::fill_n(product, d.tasks * rank, 0.f);
  std::fill_n(squares, d.tasks, 0.f);
  for (int part = 0; part < parts; ++part) {
    for (int64_t task = 0; task < d.tasks; ++task) {
      const float *y = Y[part].data() + task * width, *own = by_lane[part].data() + task * lanes;
      for (int64_t k = 0; k < rank; ++k) product[task * rank + k] += y[k];
      squares[task] += std::accumulate(own, own + lanes, 0.f);
    }
  }
}

void fold(const Context& context, Fold f, double* cross) {
  const Differences& d = f.new_rows;
  const int64_t old = f.old_rows.tasks, rows = f.kept + d.tasks;
  const int64_t width = round_up(d.tasks, context.kernels.lanes);
  Buffer<float> panels(round_up(f.kept, kThinPanel) * old);
  for (int64_t row = 0; row < old; ++row) {
    for (int64_t k = 0; k < f.kept; ++k) {
      const int64_t at = (k / kThinPanel * old + row) * kThinPanel + k % kThinPanel;
      panels.data()[at] = f.rotation[row * f.kept + k];
    }
  }
  f.rotation = panels.data();
  const int parts = parts_for(context, f.old_rows);
  auto scratch = buffers<float>(parts, (old + rows + kThinPanel + width) * kChunk);
  auto partial = buffers<float>(parts, (rows + kThinPanel) * width);
  in_turns(d, parts, parts, kChunk, [&](int part, int, int64_t begin, int64_t count) {
    context.kernels.fold(f, begin, count, scratch[part].data(), partial[part].data());
  });
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t task = 0; task < d.tasks; ++task) {
      const bool mirrored = row >= f.kept && task > row - f.kept;
      const int64_t at = mirrored ? (f.kept + task) * width + row - f.kept : row * width + task;
      double& sum = cross[row * d.tasks + task] = 0;
      for (auto& part : partial) sum += part.data()[at];
    }
  }
}

}  // namespace subgd
