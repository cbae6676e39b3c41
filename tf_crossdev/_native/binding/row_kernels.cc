// TensorFlow kernels that merge the duplicate rows of a sparse gradient.
#include <algorithm>

#include "../core/rows.h"
#include "../core/sum.h"
#include "call.h"

namespace crossdev {
namespace {

const int64_t* numbers(const Tensor& tensor) { return reinterpret_cast<const int64_t*>(tensor.in); }

void compute_sorted_unique(Call& call) {
  const Tensor indices = call.input(0);
  const size_t count = indices.bytes() / sizeof(int64_t);
  auto* positions = reinterpret_cast<int64_t*>(call.allocate(1, tf::kInt64, {static_cast<int64_t>(count)}));
  const std::vector<int64_t> distinct = sorted_unique(numbers(indices), count, positions);
  char* out = call.allocate(0, tf::kInt64, {static_cast<int64_t>(distinct.size())});
  std::copy(distinct.begin(), distinct.end(), reinterpret_cast<int64_t*>(out));
}

void compute_sum_rows(Call& call) {
  int type = 0;
  const Tensor rows = call.input(0, &type), positions = call.input(1), count = call.input(2);
  if (rows.dims.empty() || positions.dims != std::vector{rows.dims[0]} || !count.dims.empty()) {
    throw std::runtime_error("IndexedSlices must have one index for each row");
  }
  const int64_t height = std::max<int64_t>(0, *numbers(count));
  const int64_t* places = numbers(positions);
  if (!std::all_of(places, places + rows.dims[0], [&](int64_t place) { return 0 <= place && place < height; })) {
    throw std::runtime_error("an index of IndexedSlices is outside of its dense_shape");
  }
  std::vector<int64_t> dims = rows.dims;
  dims[0] = height;
  char* out = call.allocate(0, type, dims);
  const uint64_t row_bytes = rows.bytes(1);
  if (height == 0 || row_bytes == 0) return;
  const DefaultRounding rounding;
  sum_rows(rows.dtype.number, rows.in, places, static_cast<uint64_t>(rows.dims[0]), row_bytes,
           static_cast<uint64_t>(height), out);
}

}  // namespace

void register_row_kernels(const std::string& prefix) {
  register_op({prefix + "SortedUnique", {"indices: int64"}, {"distinct: int64", "positions: int64"}, {},
               false, guarded<compute_sorted_unique>});
  register_op({prefix + "SumRows", {"rows: T", "positions: int64", "count: int64"}, {"sums: T"},
               {"T: {float, double}"}, false, guarded<compute_sum_rows>});
}

}  // namespace crossdev
