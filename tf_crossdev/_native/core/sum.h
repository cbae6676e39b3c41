// Element-wise sums, on the widest vector instructions that the processor has.
#pragma once

#include <cfenv>
#include <cstdint>

#include "collective.h"

namespace crossdev {

// out = (parts[0] + parts[1] + ...) / divisor, added in that order, so that the bits do not depend
// on who sums or with which instructions. 16-bit floats are summed and divided as float32;
// integers ignore the divisor. `out` may be one of the parts. A single part is not divided.
// `uncached` is a hint that `out` is not in the cache and will not be read soon.
void sum(Number number, const char* const* parts, int count, uint64_t bytes, int64_t divisor,
         char* out, bool uncached);

// Sets each of the `height` rows of `out` to the sum of those of the `count` rows that have its
// position. For float32 and float64.
void sum_rows(Number number, const char* rows, const int64_t* positions, uint64_t count,
              uint64_t row_bytes, uint64_t height, char* out);

const char* vector_instructions();

// Some of TensorFlow's threads flush subnormal numbers to zero. Workers must all round alike.
class DefaultRounding {
 public:
  DefaultRounding() {
    std::fegetenv(&before_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultRounding() { std::fesetenv(&before_); }

 private:
  std::fenv_t before_;
};

}  // namespace crossdev
