// How a group's workers pass bytes to each other. This is all that differs between the engines.
//
// Workers move through numbered steps. In a step each fills its outbox, waits for all the others
// to have filled theirs, and then reads those as its inboxes. It never reads its own, and of two
// workers each must be done with its inbox before it fills its next outbox.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "collective.h"

namespace crossdev {

// What a worker says about its collective in the collective's first step.
struct Header {
  uint64_t fingerprint;
  uint64_t optional;

  bool operator==(const Header& other) const {
    return fingerprint == other.fingerprint && optional == other.optional;
  }
};

struct Span {
  uint64_t offset;
  uint64_t bytes;
};

// The part of worker `from`'s outbox that worker `to` is going to read.
using Route = std::function<Span(int from, int to)>;

class Transport {
 public:
  // `names` are for messages, by rank.
  Transport(int rank, std::vector<std::string> names, uint64_t outbox_bytes)
      : rank_(rank), names_(std::move(names)), outbox_bytes_(outbox_bytes), waited_ns_(names_.size()) {}
  virtual ~Transport() = default;

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(names_.size()); }
  const std::vector<std::string>& names() const { return names_; }
  uint64_t outbox_bytes() const { return outbox_bytes_; }

  virtual char* outbox() = 0;
  // With a header, the inboxes are valid only if all workers' headers turn out equal.
  // Throws Failure if a worker cannot or does not take the step.
  virtual void step(const Route& route, const Header* header) = 0;
  virtual const char* inbox(int from) const = 0;
  virtual Header header_of(int from) const = 0;

  // Notes the collective that this worker is in, for the messages about it.
  virtual void enter(uint64_t number, const Collective& collective);

  // The rest may be called from any thread.
  std::string place() const;  // Describes the current or last collective.
  void fail(const Failure& failure) { stop(failure, false); }  // The first failure stays.
  void leave();
  std::optional<Failure> failure() const;
  // For a transport that can tell who is late. An infinite timeout leaves that to the watchdog.
  virtual void set_waiting(double /*timeout*/, bool /*interruptible*/) {}
  // For such a transport too: whether another worker waits for this one, and what to tell it if it gives up.
  virtual bool is_awaited() const { return false; }
  virtual void leave_note(std::string_view /*text*/) {}
  double seconds_waited_for(int rank) const { return 1e-9 * static_cast<double>(waited_ns_[rank]); }

 protected:
  // Called once, when the worker fails or leaves.
  virtual void stopped(const Failure& /*failure*/, bool /*left*/) {}
  Failure interruption() const;  // The error for Ctrl-C.
  std::optional<Failure> await_failure(double seconds) const;
  void add_waiting(int rank, int64_t nanoseconds) {
    waited_ns_[rank].fetch_add(nanoseconds, std::memory_order_relaxed);
  }

 private:
  void stop(const Failure& failure, bool left);

  const int rank_;
  const std::vector<std::string> names_;
  const uint64_t outbox_bytes_;
  std::vector<std::atomic<int64_t>> waited_ns_;

  mutable std::mutex mutex_;
  mutable std::condition_variable failed_;
  std::optional<Failure> failure_;
  uint64_t number_ = 0;  // Of the current or last collective.
  Operation operation_ = Operation::kAllReduce;
  std::string label_;
};

}  // namespace crossdev
