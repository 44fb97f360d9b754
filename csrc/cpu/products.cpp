#include "cpu/products.h"

#include <atomic>

namespace subgd {
namespace {

// Zeros that start on a cache line, so that no vector straddles two.
class Buffer {
 public:
  explicit Buffer(int64_t count) : values_(count + 8) {}
  double* data() {
    return values_.data() + (-reinterpret_cast<uintptr_t>(values_.data()) % 64) / 8;
  }

 private:
  std::vector<double> values_;
};

int parts_for(const Context& context, const Differences& d) {
  return count_parts(d.tasks * d.columns, context.threads);
}

int64_t count_chunks(const Differences& d) { return (d.columns + kChunk - 1) / kChunk; }

template <class Body>
void for_each_chunk(const Differences& d, Range chunks, const Body& body) {
  const int64_t end = std::min(chunks.end * kChunk, d.columns);
  for (int64_t begin = chunks.begin * kChunk; begin < end; begin += kChunk) {
    body(begin, std::min(kChunk, end - begin));
  }
}

}  // namespace

void gram(const Context& context, const Differences& d, double* sums) {
  const int64_t size = round_up(d.tasks, context.kernels.panel);
  const int parts = parts_for(context, d);
  std::vector<Buffer> packed, partial;
  for (int part = 0; part < parts; ++part) {
    packed.emplace_back(size * kChunk);
    partial.emplace_back(size * size);
  }
  for_each_part(parts, [&](int part) {
    for_each_chunk(d, share(count_chunks(d), part, parts), [&](int64_t begin, int64_t count) {
      context.kernels.gram(d, begin, count, packed[part].data(), partial[part].data());
    });
  });
  for (int64_t i = 0; i < d.tasks; ++i) {
    for (int64_t j = 0; j <= i; ++j) {
      double sum = 0;
      for (Buffer& part : partial) sum += part.data()[i * size + j];
      sums[i * d.tasks + j] += sum;
      if (j != i) sums[j * d.tasks + i] += sum;
    }
  }
}

void combine(const Context& context, const Differences& d, const double* mixing, int64_t rank,
             float* out, float* mean) {
  const int64_t panel = context.kernels.panel;
  Buffer panels(round_up(rank, panel) * d.tasks);
  for (int64_t task = 0; task < d.tasks; ++task) {
    for (int64_t k = 0; k < rank; ++k) {
      panels.data()[(k / panel * d.tasks + task) * panel + k % panel] = mixing[task * rank + k];
    }
  }
  const int parts = parts_for(context, d);
  std::vector<Buffer> packed;
  for (int part = 0; part < parts; ++part) {
    packed.emplace_back((std::min(d.tasks, kTaskBlock) + round_up(rank, panel)) * kChunk);
  }
  // No sum crosses threads here, so they take work as they come free: they share their cores with
  // the threads that read and write files.
  constexpr int64_t kChunksPerTurn = 16;
  std::atomic<int64_t> next = 0;
  for_each_part(parts, [&](int part) {
    for (int64_t first; (first = next.fetch_add(kChunksPerTurn)) < count_chunks(d);) {
      for_each_chunk(d, {first, first + kChunksPerTurn}, [&](int64_t begin, int64_t count) {
        context.kernels.combine(d, begin, count, panels.data(), rank, packed[part].data(), out,
                                mean);
      });
    }
  });
}

}  // namespace subgd
