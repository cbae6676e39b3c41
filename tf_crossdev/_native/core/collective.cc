#include "collective.h"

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

// Workers may gather or exchange different numbers of rows, so those collectives ignore the first dimension.
size_t first_agreed_dim(const Collective& collective) {
  return collective.operation == Operation::kAllGather || collective.operation == Operation::kAllToAll;
}

// Returns at least one part.
std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts(1);
  for (char c : text) {
    if (c == separator) {
      parts.emplace_back();
    } else {
      parts.back() += c;
    }
  }
  return parts;
}

void append(std::string& list, const std::string& item) { list += (list.empty() ? "" : ", ") + item; }

const char* name_of(Operation operation) {
  switch (operation) {
    case Operation::kUpdate:  // To the user, it is the all-reduce of the gradients.
    case Operation::kAllReduce: return "all-reduce";
    case Operation::kAllGather: return "all-gather";
    case Operation::kBroadcast: return "broadcast";
    case Operation::kAllToAll: return "all-to-all";
  }
  return "unknown operation";
}

std::string title_of(Operation operation, std::string_view label) {
  std::string shown(without_details(label));
  std::replace(shown.begin(), shown.end(), '\n', ' ');
  return name_of(operation) + (shown.empty() ? shown : " for " + shown);
}

// One worker's Collective::describe(), taken apart.
struct Request {
  explicit Request(const std::string& description) : tensors(split(description, '\n')), details(split(tensors[0], '\t')), title(details[0]) {
    tensors.erase(tensors.begin());
    details.erase(details.begin());
  }

  std::vector<std::string> tensors, details;
  std::string title;
};

}  // namespace

uint64_t Tensor::bytes(size_t from_dim) const {
  uint64_t total = dtype.bytes;
  for (size_t d = from_dim; d < dims.size(); ++d) total *= static_cast<uint64_t>(dims[d]);
  return total;
}

std::string describe_place(uint64_t number, Operation operation, std::string_view label) {
  if (number == 0) return "its start";
  return "collective " + std::to_string(number) + " (" + title_of(operation, label) + ")";
}

uint64_t Collective::fingerprint() const {
  Hash hash;
  hash.add(static_cast<uint64_t>(operation));
  hash.add(label);
  hash.add(static_cast<uint64_t>(divisor));
  hash.add(static_cast<uint64_t>(root));
  for (const Tensor& tensor : tensors) {
    hash.add(tensor.dtype.name);
    for (int64_t bound : tensor.bounds) hash.add(static_cast<uint64_t>(bound));
    hash.add(tensor.dims.size());
    for (size_t d = first_agreed_dim(*this); d < tensor.dims.size(); ++d) {
      hash.add(static_cast<uint64_t>(tensor.dims[d]));
    }
  }
  return hash.value();
}

std::string Collective::describe() const {
  std::string details(label.substr(without_details(label).size()));
  std::replace(details.begin(), details.end(), '\n', ' ');
  std::ostringstream text;
  text << title_of(operation, label) << details;
  if (operation == Operation::kUpdate) text << "\tfused with the update";
  if (operation == Operation::kBroadcast) text << "\tfrom worker " << root;
  if (divisor != 1) text << "\tdivided by " << divisor;
  for (const Tensor& tensor : tensors) {
    text << '\n' << tensor.dtype.name << '[';
    for (size_t d = 0; d < tensor.dims.size(); ++d) {
      text << (d ? ", " : "") << (d < first_agreed_dim(*this) ? "*" : std::to_string(tensor.dims[d]));
    }
    text << ']';
    for (size_t r = 0; r < tensor.bounds.size(); ++r) text << (r ? " " : " cut at rows ") << tensor.bounds[r];
  }
  return text.str();
}

Failure malformed(const std::string& worker, const std::string& what) {
  return Failure(Fault::kMalformed, worker + " sent malformed data: " + what +
                 ".\nCheck that all workers run the same version of tf_crossdev, and that host's memory and network.");
}

// comm/labels.py words it alike for the engine that needs no native library.
Failure mismatch(uint64_t number, const std::vector<std::string>& names,
                 const std::vector<std::string>& descriptions) {
  std::vector<Request> requests(descriptions.begin(), descriptions.end());
  size_t count = 0;
  for (const Request& request : requests) count = std::max(count, request.tensors.size());
  for (Request& request : requests) request.tensors.resize(count, "no such tensor");

  auto for_all = [&](auto holds) { return std::all_of(requests.begin(), requests.end(), holds); };
  const bool same_title = for_all([&](const Request& one) { return one.title == requests[0].title; });
  size_t tensor = 0;  // The first that differs.
  while (tensor < count && for_all([&](const Request& one) { return one.tensors[tensor] == requests[0].tensors[tensor]; })) ++tensor;

  std::string where = same_title ? requests[0].title : "";
  if (tensor < count && count > 1) append(where, "tensor " + std::to_string(tensor + 1) + " of " + std::to_string(count));
  std::string text = "workers disagree in collective " + std::to_string(number) + (where.empty() ? "" : " (" + where + ")") + ":\n";
  for (size_t rank = 0; rank < requests.size(); ++rank) {
    std::string differences = tensor < count ? requests[rank].tensors[tensor] : "";
    if (!same_title) append(differences, requests[rank].title);
    for (const std::string& detail : requests[rank].details) {
      auto has_it = [&](const Request& one) { return std::count(one.details.begin(), one.details.end(), detail) > 0; };
      if (same_title && tensor == count && !for_all(has_it)) append(differences, detail);
    }
    text += "  " + names[rank] + ": " + (differences.empty() ? "nothing of the kind" : differences) + "\n";
  }
  return Failure(Fault::kMismatch, text + "Every worker must run the same reductions in the same order.");
}

}  // namespace crossdev
