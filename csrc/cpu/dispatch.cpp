#include "cpu/dispatch.h"

#ifdef SUBGD_HAS_AVX2
#include <cpuid.h>
#endif

namespace subgd {

// clang-format off
namespace avx512 { extern const Kernels kKernels; }
namespace avx2 { extern const Kernels kKernels; }
namespace neon { extern const Kernels kKernels; }
namespace portable { extern const Kernels kKernels; }
// clang-format on

std::vector<Variant> variants() {
  std::vector<Variant> all;
#ifdef SUBGD_HAS_AVX2
  unsigned eax, ebx, ecx, edx;  // Clang's __builtin_cpu_supports knows F16C only from version 19
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  const bool has_avx2 = f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  all.push_back({&avx512::kKernels, has_avx2 && __builtin_cpu_supports("avx512f")});
  all.push_back({&avx2::kKernels, has_avx2});
#endif
#ifdef SUBGD_HAS_NEON
  all.push_back({&neon::kKernels, true});  // part of every 64-bit Arm processor
#endif
  all.push_back({&portable::kKernels, true});
  return all;
}

}  // namespace subgd
