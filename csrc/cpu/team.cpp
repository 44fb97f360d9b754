#include "cpu/team.h"

#include <exception>

#include "cpu/parallel.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace subgd {
namespace {

using namespace std::chrono_literals;

struct Stopped {};

// Gradients fade into subnormals along a sequence, which some processors handle a hundred times
// slower. Every thread must also round alike, whatever mode it was left in.
class FloatMode {
 public:
  explicit FloatMode(uint64_t mode) : saved_(get()) { set(mode); }
  ~FloatMode() { set(saved_); }

#if defined(__x86_64__)
  static constexpr uint64_t kFlushing = 0x9fc0, kStandard = 0x1f80;
  static uint64_t get() { return _mm_getcsr(); }
  static void set(uint64_t mode) { _mm_setcsr(unsigned(mode)); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlushing = 1 << 24, kStandard = 0;
  static uint64_t get() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void set(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
  static constexpr uint64_t kFlushing = 0, kStandard = 0;
  static uint64_t get() { return 0; }
  static void set(uint64_t) {}
#endif

 private:
  const uint64_t saved_;
};

}  // namespace

Team::Team(int threads, std::function<void(int64_t)> report)
    : threads_(kThreaded ? std::max(threads, 1) : 1), report_(std::move(report)) {}

int64_t Team::next() {
  const int64_t item = drawn_++;
  return item < items_ ? item : -1;
}

void Team::check() {
  if (stopping_.load(std::memory_order_relaxed)) throw Stopped();
  if (std::this_thread::get_id() != caller_ || Clock::now() - last_report_ < 50ms) return;
  const FloatMode standard(FloatMode::kStandard);
  report_(units_.exchange(0));
  last_report_ = Clock::now();
}

// The last task may be long, and must not make the caller deaf.
void Team::wait_for_others() {
  for (const auto start = Clock::now(); working_ > 0; check()) {
    Clock::now() - start < 2ms ? std::this_thread::yield() : std::this_thread::sleep_for(200us);
  }
}

void Team::run(int64_t items, const std::function<void()>& work) {
  items_ = items;
  drawn_ = 0;
  std::exception_ptr failure;
  const auto guarded = [&](const auto& body) {
    try {
      body();
    } catch (...) {
      if (!stopping_.exchange(true)) failure = std::current_exception();
    }
  };
  for_each_part(int(std::clamp<int64_t>(items, 1, threads_)), [&](int) {
    ++working_;
    guarded([&] {
      const FloatMode flushing(FloatMode::kFlushing);
      work();
    });
    --working_;
    if (std::this_thread::get_id() == caller_) guarded([&] { wait_for_others(); });
  });
  if (failure) std::rethrow_exception(failure);
  report_(units_.exchange(0));
}

}  // namespace subgd
