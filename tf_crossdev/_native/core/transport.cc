#include "transport.h"

#include <chrono>

namespace crossdev {

void Transport::enter(uint64_t number, const Collective& collective) {
  std::lock_guard<std::mutex> lock(mutex_);
  number_ = number;
  operation_ = collective.operation;
  label_ = without_details(collective.label);
}

std::string Transport::place() const {
  std::lock_guard<std::mutex> lock(mutex_);
  return describe_place(number_, operation_, label_);
}

Failure Transport::interruption() const {
  return Failure(Fault::kInterrupted, names_[rank_] + " was interrupted in " + place() + ".");
}

void Transport::leave() {
  stop(Failure(Fault::kOther, names_[rank_] + " has closed this group of workers."), true);
}

void Transport::stop(const Failure& failure, bool left) {
  {
    std::lock_guard<std::mutex> lock(mutex_);
    if (failure_) return;
    failure_ = failure;
  }
  stopped(failure, left);
  failed_.notify_all();
}

std::optional<Failure> Transport::failure() const {
  std::lock_guard<std::mutex> lock(mutex_);
  return failure_;
}

std::optional<Failure> Transport::await_failure(double seconds) const {
  std::unique_lock<std::mutex> lock(mutex_);
  failed_.wait_for(lock, std::chrono::duration<double>(seconds), [&] { return failure_.has_value(); });
  return failure_;
}

}  // namespace crossdev
