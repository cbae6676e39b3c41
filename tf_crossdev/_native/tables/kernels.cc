// A table's kernels for TensorFlow, and its other functions for ctypes. tables/shard.py calls both.
#include <algorithm>
#include <cstring>
#include <mutex>
#include <numeric>

#include "../binding/call.h"
#include "../binding/library.h"
#include "table.h"

namespace crossdev {
namespace {

struct Guarded {
  std::mutex mutex;
  Table table;
};

struct Tables {
  std::mutex mutex;
  std::map<int64_t, std::shared_ptr<Guarded>> by_id;
  int64_t last_id = 0;
};

Tables& tables = *new Tables;  // Never destroyed: a kernel may be running at the exit.

template <typename Action>
auto with_table(int64_t id, Action action) {
  std::unique_lock<std::mutex> all(tables.mutex);
  const auto found = tables.by_id.find(id);
  if (found == tables.by_id.end()) throw std::runtime_error("this function's table is gone");
  const std::shared_ptr<Guarded> guarded = found->second;
  all.unlock();
  std::lock_guard<std::mutex> lock(guarded->mutex);
  return action(guarded->table);
}

struct Kernel {
  int64_t table = 0, column = 0;
  bool replaces = false;

  // `rows` must have the column's width.
  Column& column_in(Table& own, const Tensor& rows) const {
    const auto found = own.columns.find(column);
    if (found == own.columns.end()) {
      throw std::runtime_error("another optimizer of the same name has taken over this table; to train it "
                               "with both, give them different names");
    }
    if (rows.dims.empty() || rows.bytes(1) != found->second.row_bytes()) throw std::runtime_error("the rows do not fit the table");
    return found->second;
  }
};

const int64_t* numbers(const Tensor& tensor) { return reinterpret_cast<const int64_t*>(tensor.in); }
int64_t length(const Tensor& ids) { return static_cast<int64_t>(ids.bytes() / sizeof(int64_t)); }

constexpr size_t kAhead = 8;

void read(const Kernel& kernel, Call& call) {
  int type = 0;
  const Tensor ids = call.input(0), sample = call.input(1, &type);
  with_table(kernel.table, [&](Table& table) {
    const Column& column = kernel.column_in(table, sample);
    if (sample.dims[0] == 0) throw std::runtime_error("the sample of first values is empty");
    std::vector<int64_t> dims = sample.dims;
    dims[0] = length(ids);
    char* out = call.allocate(0, type, dims);
    const uint64_t width = column.row_bytes(), size = sample.dtype.bytes, choices = static_cast<uint64_t>(sample.dims[0]);
    // First all places, so that the rows can be asked of the memory ahead of their use.
    std::vector<int64_t> places(static_cast<size_t>(dims[0]) + kAhead, -1);
    std::transform(numbers(ids), numbers(ids) + dims[0], places.begin(), [&](int64_t id) { return table.find(id); });
    for (size_t i = 0; i + kAhead < places.size(); ++i, out += width) {
      if (const int64_t next = places[i + kAhead]; next >= 0) {
        const char* row = column.read(static_cast<uint32_t>(next));
        for (uint64_t byte = 0; byte < std::min<uint64_t>(width, 256); byte += 64) __builtin_prefetch(row + byte);
      }
      const int64_t id = numbers(ids)[i], place = places[i];
      if (place >= 0) std::memcpy(out, column.read(static_cast<uint32_t>(place)), width);
      if (place < 0 && choices == 1) std::memcpy(out, sample.in, width);
      for (uint64_t j = 0; place < 0 && choices > 1 && j * size < width; ++j) {
        std::memcpy(out + j * size, sample.in + sampled_row(id, j, choices) * width + j * size, size);
      }
    }
  });
}

void write(const Kernel& kernel, Call& call) {
  const Tensor ids = call.input(0), rows = call.input(1);
  with_table(kernel.table, [&](Table& table) {
    Column& column = kernel.column_in(table, rows);
    if (rows.dims[0] != length(ids)) throw std::runtime_error("there must be one row for each id");
    if (kernel.replaces) table.clear_column(kernel.column);
    const char* row = rows.in;
    for (int64_t i = 0; i < length(ids); ++i, row += column.row_bytes()) column.write(table.find_or_add(numbers(ids)[i]), row);
  });
}

// A stable counting sort.
void by_owner(const Kernel&, Call& call) {
  const Tensor ids = call.input(0);
  const int64_t workers = *numbers(call.input(1));
  if (workers < 1 || workers > INT32_MAX) throw std::runtime_error("the number of workers must be positive");
  auto* order = reinterpret_cast<int64_t*>(call.allocate(0, tf::kInt64, {length(ids)}));
  auto* counts = reinterpret_cast<int64_t*>(call.allocate(1, tf::kInt64, {workers}));
  auto owner = [&](int64_t i) { return owner_of(numbers(ids)[i], static_cast<uint64_t>(workers)); };
  std::fill_n(counts, workers, 0);
  for (int64_t i = 0; i < length(ids); ++i) ++counts[owner(i)];
  std::vector<int64_t> next(static_cast<size_t>(workers));
  std::exclusive_scan(counts, counts + workers, next.begin(), int64_t{0});
  for (int64_t i = 0; i < length(ids); ++i) order[next[owner(i)]++] = i;
}

template <void (*body)(const Kernel&, Call&)>
void compute(void* state, tf::Context* context) {
  Call call(context);
  try {
    body(state ? *static_cast<Kernel*>(state) : Kernel(), call);
  } catch (const std::exception& error) {
    call.fail(tf::kInvalidArgument, error.what());
  }
}

void* create(tf::Construction* construction) {
  auto* kernel = new Kernel;
  read_attributes(construction, [&](const Attributes& attributes) {
    *kernel = {attributes.number("table"), attributes.number("column"), attributes.number("replaces") != 0};
  });
  return kernel;
}

void destroy(void* kernel) { delete static_cast<Kernel*>(kernel); }

}  // namespace

void register_table_kernels(const std::string& prefix) {
  const std::vector<const char*> attributes{"T: type", "table: int", "column: int", "replaces: int = 0"};
  register_op({prefix + "ReadRows", {"ids: int64", "sample: T", "order: resource"}, {"rows: T"}, attributes, true, compute<read>, create, destroy});
  register_op({prefix + "WriteRows", {"ids: int64", "rows: T", "order: resource"}, {}, attributes, true, compute<write>, create, destroy});
  register_op({prefix + "ByOwner", {"ids: int64", "workers: int64"}, {"order: int64", "counts: int64"}, {}, false, compute<by_owner>});
}

CROSSDEV_EXPORT int64_t crossdev_new_table() {
  std::lock_guard<std::mutex> lock(tables.mutex);
  tables.by_id[++tables.last_id] = std::make_shared<Guarded>();
  return tables.last_id;
}

CROSSDEV_EXPORT void crossdev_release_table(int64_t id) {
  std::lock_guard<std::mutex> lock(tables.mutex);
  tables.by_id.erase(id);
}

CROSSDEV_EXPORT void crossdev_add_column(int64_t id, int64_t number, const char* blank, uint64_t bytes) {
  with_table(id, [&](Table& table) { table.columns.emplace(number, std::string(blank, bytes)); });
}

CROSSDEV_EXPORT void crossdev_drop_column(int64_t id, int64_t number) {
  with_table(id, [&](Table& table) { table.columns.erase(number); });
}

CROSSDEV_EXPORT void crossdev_clear_table(int64_t id) {
  with_table(id, [](Table& table) { table.clear(); });
}

// Copies the ids from the place `first` on, `most` at most. Returns the number of all rows.
CROSSDEV_EXPORT uint64_t crossdev_table_ids(int64_t id, uint64_t first, uint64_t most, int64_t* out) {
  return with_table(id, [&](Table& table) {
    const Ids& ids = table.ids();
    if (first < ids.size()) std::copy_n(ids.data() + first, std::min<uint64_t>(most, ids.size() - first), out);
    return uint64_t{ids.size()};
  });
}

}  // namespace crossdev
