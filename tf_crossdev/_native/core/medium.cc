#include "medium.h"

#include <chrono>

namespace crossdev {

std::string describe_place(uint64_t round, Operation operation, const std::string& label) {
  if (round == 0) return "its start";
  return "round " + std::to_string(round) + " (" + name_of(operation) + (label.empty() ? "" : ", ") +
         label + ")";
}

void Medium::enter(uint64_t number, const Round& round) {
  std::lock_guard<std::mutex> lock(mutex_);
  round_ = number;
  operation_ = round.operation;
  label_ = round.label;
}

std::string Medium::place() const {
  std::lock_guard<std::mutex> lock(mutex_);
  return describe_place(round_, operation_, label_);
}

void Medium::leave() {
  stop(Failure(Fault::kOther, names_[rank_] + " has closed this group of workers."), true);
}

void Medium::stop(const Failure& failure, bool left) {
  {
    std::lock_guard<std::mutex> lock(mutex_);
    if (failure_) return;
    failure_ = failure;
  }
  stopped(failure, left);
  failed_.notify_all();
}

std::optional<Failure> Medium::failure() const {
  std::lock_guard<std::mutex> lock(mutex_);
  return failure_;
}

std::optional<Failure> Medium::await_failure(double seconds) const {
  std::unique_lock<std::mutex> lock(mutex_);
  failed_.wait_for(lock, std::chrono::duration<double>(seconds), [&] { return failure_.has_value(); });
  return failure_;
}

}  // namespace crossdev
