// Static division of work among threads, so that results repeat at a given thread count.
#pragma once

#include <algorithm>
#include <cstdint>

#ifdef SUBGD_OPENMP
// GNU's entry points, which LLVM's runtime has too. Clang would compile a pragma into calls that
// only LLVM's has, and that runtime's threads would fight torch's for the cores.
extern "C" {
void GOMP_parallel(void (*run)(void*), void* data, unsigned threads, unsigned flags);
int omp_get_thread_num() noexcept;
int omp_get_num_threads() noexcept;
}
#endif

namespace subgd {

#ifdef SUBGD_OPENMP
constexpr bool kThreaded = true;
#else
constexpr bool kThreaded = false;
#endif

struct Range {
  int64_t begin, end;
};

inline int64_t round_up(int64_t count, int64_t unit) { return (count + unit - 1) / unit * unit; }

// Into how many parts to cut `work` multiply-adds. Waking a thread costs more than a small part.
inline int count_parts(int64_t work, int threads) {
  constexpr int64_t kLeastWork = 1 << 16;
  return int(std::clamp<int64_t>(work / kLeastWork, 1, std::max(threads, 1)));
}

inline Range share(int64_t count, int part, int parts) {
  return {count * part / parts, count * (part + 1) / parts};
}

// Runs body(part) for every part, however many threads OpenMP grants. `body` must not throw.
template <class Body>
void for_each_part(int parts, const Body& body) {
  if (parts == 1) return body(0);
#ifdef SUBGD_OPENMP
  auto own_parts = [&] {
    for (int part = omp_get_thread_num(); part < parts; part += omp_get_num_threads()) body(part);
  };
  const auto run = [](void* data) { (*static_cast<decltype(own_parts)*>(data))(); };
  GOMP_parallel(run, &own_parts, parts, 0);
#else
  for (int part = 0; part < parts; ++part) body(part);
#endif
}

}  // namespace subgd
