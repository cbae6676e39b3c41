// Merges the duplicate rows of sparse gradients. TensorFlow's general ops take several times as long.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace crossdev {

// The distinct indices in ascending order. positions[i] is set to the place of indices[i] there.
std::vector<int64_t> sorted_unique(const int64_t* indices, size_t count, int64_t* positions);

}  // namespace crossdev
