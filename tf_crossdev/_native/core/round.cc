#include "round.h"

#include <algorithm>
#include <sstream>

namespace crossdev {
namespace {

class Hash {
 public:
  void add(uint64_t word) {
    state_ = (state_ ^ word) * 0x9e3779b97f4a7c15ULL;
    state_ ^= state_ >> 29;
  }
  void add(std::string_view text) {
    add(text.size());
    for (unsigned char c : text) add(c);
  }
  uint64_t value() const { return state_; }

 private:
  uint64_t state_ = 1;
};

// Workers may gather or exchange different numbers of rows, so those rounds ignore the first dimension.
size_t first_agreed_dim(const Round& round) {
  return round.operation == Operation::kAllGather || round.operation == Operation::kAllToAll;
}

std::vector<std::string> lines_of(const std::string& text) {
  std::vector<std::string> lines;
  std::istringstream stream(text);
  for (std::string line; std::getline(stream, line);) lines.push_back(line);
  return lines;
}

}  // namespace

uint64_t Tensor::bytes(size_t from_dim) const {
  uint64_t total = dtype.bytes;
  for (size_t d = from_dim; d < dims.size(); ++d) total *= static_cast<uint64_t>(dims[d]);
  return total;
}

const char* name_of(Operation operation) {
  switch (operation) {
    case Operation::kAllReduce: return "all-reduce";
    case Operation::kAllGather: return "all-gather";
    case Operation::kBroadcast: return "broadcast";
    case Operation::kAllToAll: return "all-to-all";
    case Operation::kUpdate: return "update";
  }
  return "unknown operation";
}

uint64_t Round::fingerprint() const {
  Hash hash;
  hash.add(static_cast<uint64_t>(operation));
  hash.add(label);
  hash.add(static_cast<uint64_t>(divisor));
  hash.add(static_cast<uint64_t>(root));
  for (const Tensor& tensor : tensors) {
    hash.add(tensor.dtype.name);
    hash.add(tensor.dims.size());
    for (size_t d = first_agreed_dim(*this); d < tensor.dims.size(); ++d) {
      hash.add(static_cast<uint64_t>(tensor.dims[d]));
    }
  }
  return hash.value();
}

std::string Round::describe() const {
  std::string one_line(label);
  std::replace(one_line.begin(), one_line.end(), '\n', ' ');
  std::ostringstream text;
  text << name_of(operation);
  if (operation == Operation::kBroadcast) text << " from worker " << root;
  if (!one_line.empty()) text << ", " << one_line;
  text << remark;
  if (divisor != 1) text << ", divided by " << divisor;
  for (const Tensor& tensor : tensors) {
    text << '\n' << tensor.dtype.name << '[';
    for (size_t d = 0; d < tensor.dims.size(); ++d) {
      text << (d ? ", " : "") << (d < first_agreed_dim(*this) ? "*" : std::to_string(tensor.dims[d]));
    }
    text << ']';
  }
  return text.str();
}

Failure malformed(const std::string& worker, const std::string& what) {
  return Failure(Fault::kOther, worker + " sent malformed data: " + what +
                 ".\nCheck that all workers run the same version of tf_crossdev, and that host's memory and network.");
}

Failure mismatch(uint64_t round, const std::vector<std::string>& names,
                 const std::vector<std::string>& descriptions) {
  std::vector<std::vector<std::string>> versions;
  size_t longest = 1;
  for (const std::string& description : descriptions) {
    versions.push_back(lines_of(description));
    longest = std::max(longest, versions.back().size());
  }
  for (auto& version : versions) version.resize(longest, "no such tensor");

  auto agreed = [&](size_t line) {
    return std::all_of(versions.begin(), versions.end(),
                       [&](const auto& version) { return version[line] == versions[0][line]; });
  };
  size_t line = 1;
  while (line < longest && agreed(line)) ++line;
  if (line == longest) line = 1;  // The tensors agree, so the first stands for all.

  std::ostringstream text;
  text << "workers disagree in round " << round;
  if (longest > 2) text << " (tensor " << line << " of " << longest - 1 << ")";
  text << ":\n";
  for (size_t rank = 0; rank < versions.size(); ++rank) {
    text << "  " << names[rank] << ": ";
    if (line < longest) text << versions[rank][line] << ", ";
    text << versions[rank][0] << '\n';
  }
  text << "Every worker must run the same reductions in the same order.";
  return Failure(Fault::kMismatch, text.str());
}

}  // namespace crossdev
