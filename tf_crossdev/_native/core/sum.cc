#include "sum.h"

#include <algorithm>
#include <cstring>
#include <type_traits>
#include <utility>
#include <vector>

#include "vectors.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace crossdev {
namespace {

template <typename To, typename From>
CROSSDEV_INLINE To bits_as(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// Without a branch, which would keep the loops from being vectorised.
CROSSDEV_INLINE uint32_t choose(bool condition, uint32_t yes, uint32_t no) {
  const uint32_t mask = 0u - static_cast<uint32_t>(condition);
  return (yes & mask) | (no & ~mask);
}

// Drops the lowest `n` bits, rounding to nearest and ties to even.
CROSSDEV_INLINE uint32_t round_off(uint32_t bits, unsigned n) {
  return (bits + (1u << (n - 1)) - 1 + ((bits >> n) & 1)) >> n;
}

constexpr uint32_t kSign = 0x80000000u;
constexpr uint32_t kInfinity = 0x7f800000u;

template <typename T>
struct Plain {
  using Stored = T;
  using Wide = T;
  static CROSSDEV_INLINE T widen(T value) { return value; }
  static CROSSDEV_INLINE T narrow(T value) { return value; }
};

struct BFloat16 {
  using Stored = uint16_t;
  using Wide = float;
  static CROSSDEV_INLINE float widen(uint16_t value) {
    return bits_as<float>(static_cast<uint32_t>(value) << 16);
  }
  static CROSSDEV_INLINE uint16_t narrow(float value) {
    const uint32_t bits = bits_as<uint32_t>(value);
    return static_cast<uint16_t>(choose((bits & ~kSign) > kInfinity, 0x7fc0, round_off(bits, 16)));
  }
};

struct Float16 {
  using Stored = uint16_t;
  using Wide = float;
  static constexpr uint32_t kBiasGap = (127u - 15u) << 23;

  static CROSSDEV_INLINE float widen(uint16_t value) {
    const uint32_t magnitude = value & 0x7fffu;
    // A subnormal float16 counts in units of 2^-24.
    const float small = static_cast<float>(static_cast<int32_t>(magnitude)) * 0x1p-24f;
    uint32_t bits = choose(magnitude < 0x0400, bits_as<uint32_t>(small), (magnitude << 13) + kBiasGap);
    bits = choose(magnitude >= 0x7c00, bits | kInfinity, bits);
    return bits_as<float>(bits | (value & 0x8000u) << 16);
  }
  static CROSSDEV_INLINE uint16_t narrow(float value) {
    const uint32_t bits = bits_as<uint32_t>(value);
    const uint32_t magnitude = bits & ~kSign;
    // The last bit of 0.5f is worth 2^-24, so this addition rounds to a subnormal float16.
    const uint32_t small =
        bits_as<uint32_t>(bits_as<float>(magnitude) + 0.5f) - bits_as<uint32_t>(0.5f);
    const uint32_t normal = std::min(round_off(magnitude - kBiasGap, 13), 0x7c00u);
    uint32_t half = choose(magnitude < bits_as<uint32_t>(0x1p-14f), small, normal);
    half = choose(magnitude > kInfinity, 0x7e00, half);
    return static_cast<uint16_t>(half | (bits & kSign) >> 16);
  }
};

template <typename Format>
CROSSDEV_INLINE void sum_as(const char* const* parts, int count, uint64_t bytes, int64_t divisor,
                            char* out) {
  using Stored = typename Format::Stored;
  using Wide = typename Format::Wide;
  constexpr uint64_t kBlock = 4096 / sizeof(Wide);  // The running sums stay in the L1 cache.
  const uint64_t elements = bytes / sizeof(Stored);
  const bool divides = std::is_floating_point_v<Wide> && divisor != 1;

  for (uint64_t start = 0; start < elements; start += kBlock) {
    const uint64_t n = std::min(kBlock, elements - start);
    auto part = [&](int i) { return reinterpret_cast<const Stored*>(parts[i]) + start; };
    Stored* result = reinterpret_cast<Stored*>(out) + start;
    const Stored* a = part(0);
    const Stored* b = part(1);
    if (count == 2 && !divides) {
#pragma GCC ivdep  // `result` is `a`, or `b`, or apart from both.
      for (uint64_t i = 0; i < n; ++i) {
        result[i] = Format::narrow(static_cast<Wide>(Format::widen(a[i]) + Format::widen(b[i])));
      }
      continue;
    }
    Wide sums[kBlock];
    for (uint64_t i = 0; i < n; ++i) {
      sums[i] = static_cast<Wide>(Format::widen(a[i]) + Format::widen(b[i]));
    }
    for (int p = 2; p < count; ++p) {
      const Stored* next = part(p);
      for (uint64_t i = 0; i < n; ++i) sums[i] = static_cast<Wide>(sums[i] + Format::widen(next[i]));
    }
    if (divides) {
      for (uint64_t i = 0; i < n; ++i) sums[i] = static_cast<Wide>(sums[i] / static_cast<Wide>(divisor));
    }
    for (uint64_t i = 0; i < n; ++i) result[i] = Format::narrow(sums[i]);
  }
}

CROSSDEV_INLINE void sum_numbers(Number number, const char* const* parts, int count,
                                    uint64_t bytes, int64_t divisor, char* out) {
  switch (number) {
    case Number::kF16: return sum_as<Float16>(parts, count, bytes, divisor, out);
    case Number::kBF16: return sum_as<BFloat16>(parts, count, bytes, divisor, out);
    case Number::kF32: return sum_as<Plain<float>>(parts, count, bytes, divisor, out);
    case Number::kF64: return sum_as<Plain<double>>(parts, count, bytes, divisor, out);
    case Number::kI8: return sum_as<Plain<uint8_t>>(parts, count, bytes, divisor, out);
    case Number::kI16: return sum_as<Plain<uint16_t>>(parts, count, bytes, divisor, out);
    case Number::kI32: return sum_as<Plain<uint32_t>>(parts, count, bytes, divisor, out);
    case Number::kI64: return sum_as<Plain<uint64_t>>(parts, count, bytes, divisor, out);
    case Number::kOpaque: return;
  }
}

#ifdef __x86_64__
// Non-temporal stores spare reading `out` before it is overwritten. Memory sets the pace here, so
// the narrowest vectors do.
void sum_two_floats_uncached(const char* a, const char* b, uint64_t bytes, int64_t divisor, char* out) {
  const __m128 by = _mm_set1_ps(static_cast<float>(divisor));
  for (uint64_t i = 0; i < bytes; i += sizeof(__m128)) {
    const __m128 total = _mm_add_ps(_mm_loadu_ps(reinterpret_cast<const float*>(a + i)),
                                    _mm_loadu_ps(reinterpret_cast<const float*>(b + i)));
    _mm_stream_ps(reinterpret_cast<float*>(out + i), divisor == 1 ? total : _mm_div_ps(total, by));
  }
  _mm_sfence();  // No release store orders non-temporal ones.
}
#endif

template <typename T>
CROSSDEV_INLINE void sum_rows_as(const char* rows, const int64_t* positions, uint64_t count,
                                 uint64_t row_bytes, char* begun, char* out) {
  constexpr uint64_t kAhead = 8, kLineBytes = 64, kMostPrefetched = 512;
  auto target = [&](uint64_t row) { return out + static_cast<uint64_t>(positions[row]) * row_bytes; };
  for (uint64_t row = 0; row < count; ++row) {
    for (uint64_t i = 0; row + kAhead < count && i < std::min(row_bytes, kMostPrefetched); i += kLineBytes) {
      __builtin_prefetch(target(row + kAhead) + i, 1);
      __builtin_prefetch(rows + (row + kAhead) * row_bytes + i);
    }
    const T* __restrict from = reinterpret_cast<const T*>(rows + row * row_bytes);
    T* __restrict to = reinterpret_cast<T*>(target(row));
    if (std::exchange(begun[positions[row]], true)) {
      for (uint64_t i = 0; i < row_bytes / sizeof(T); ++i) to[i] += from[i];
    } else {
      for (uint64_t i = 0; i < row_bytes / sizeof(T); ++i) to[i] = T{0} + from[i];
    }
  }
}

CROSSDEV_INLINE void sum_rows_of_numbers(Number number, const char* rows, const int64_t* positions,
                                         uint64_t count, uint64_t row_bytes, char* begun, char* out) {
  if (number == Number::kF64) return sum_rows_as<double>(rows, positions, count, row_bytes, begun, out);
  sum_rows_as<float>(rows, positions, count, row_bytes, begun, out);
}

}  // namespace

void sum_rows(Number number, const char* rows, const int64_t* positions, uint64_t count,
              uint64_t row_bytes, uint64_t height, char* out) {
  std::vector<char> begun(height);  // Spares zeroing the rows that get a sum.
  CROSSDEV_VECTORIZED(sum_rows_of_numbers(number, rows, positions, count, row_bytes, begun.data(), out));
  for (uint64_t row = 0; row < height; ++row) {
    if (!begun[row]) std::memset(out + row * row_bytes, 0, row_bytes);
  }
}

void sum(Number number, const char* const* parts, int count, uint64_t bytes, int64_t divisor,
         char* out, [[maybe_unused]] bool uncached) {
  if (number == Number::kOpaque) throw Failure(Fault::kOther, "values of this dtype cannot be summed");
  if (count == 1) return void(std::memmove(out, parts[0], bytes));
#ifdef __x86_64__
  if (uncached && number == Number::kF32 && count == 2 && (reinterpret_cast<uintptr_t>(out) | bytes) % sizeof(__m128) == 0) {
    return sum_two_floats_uncached(parts[0], parts[1], bytes, divisor, out);
  }
#endif
  CROSSDEV_VECTORIZED(sum_numbers(number, parts, count, bytes, divisor, out));
}

const char* vector_instructions() {
  if (best_vectors() == Vectors::kAvx512) return "AVX-512";
  if (best_vectors() == Vectors::kAvx2) return "AVX2";
  return "the compiler's baseline";
}

}  // namespace crossdev
