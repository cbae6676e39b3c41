// Compiles code for several sets of vector instructions, and runs the best that the processor has.
// The compilers' own target_clones needs a part of their runtime that not all of them bring.
#pragma once

#ifdef __x86_64__
#include <cpuid.h>
#endif

// Forced, because only what is inlined is compiled for the instructions of its caller.
#define CROSSDEV_INLINE inline __attribute__((always_inline))

namespace crossdev {

enum class Vectors { kBaseline, kAvx2, kAvx512 };

#ifdef __x86_64__
inline Vectors find_vectors() {
  unsigned a, b, c, d;
  if (!__get_cpuid(1, &a, &b, &c, &d) || !(c & bit_OSXSAVE)) return Vectors::kBaseline;
  unsigned saved;  // The registers that the system keeps when it switches threads.
  __asm__("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &d)) return Vectors::kBaseline;
  if ((b & bit_AVX512F) && (saved & 0xe6) == 0xe6) return Vectors::kAvx512;
  return (b & bit_AVX2) && (saved & 0x6) == 0x6 ? Vectors::kAvx2 : Vectors::kBaseline;
}

inline Vectors best_vectors() {
  static const Vectors found = find_vectors();
  return found;
}

template <class Code>
__attribute__((target("avx512f"))) void with_avx512(const Code& code) { code(); }

template <class Code>
__attribute__((target("avx2"))) void with_avx2(const Code& code) { code(); }
#else
inline Vectors best_vectors() { return Vectors::kBaseline; }
#endif

template <class Code>
void with_best_vectors(const Code& code) {
#ifdef __x86_64__
  if (best_vectors() == Vectors::kAvx512) return with_avx512(code);
  if (best_vectors() == Vectors::kAvx2) return with_avx2(code);
#endif
  code();
}

}  // namespace crossdev

// For a call of a function that is CROSSDEV_INLINE.
#define CROSSDEV_VECTORIZED(...) with_best_vectors([&]() __attribute__((always_inline)) { __VA_ARGS__; })
