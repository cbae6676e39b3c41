// Lets Ctrl-C end a long wait. Python's own handler only notes the signal for the main thread,
// which cannot look while it is inside TensorFlow.
#pragma once

#include <signal.h>

#include <atomic>
#include <mutex>

namespace crossdev {

// While one exists, SIGINT is counted on its way to the handler that was there before.
class InterruptWatch {
 public:
  InterruptWatch() : seen_(count_.load()) {
    std::lock_guard<std::mutex> lock(mutex_);
    if (watchers_++ > 0) return;
    sigaction(SIGINT, nullptr, &before_);
    if (before_.sa_flags & SA_SIGINFO) return;  // Not Python's handler.
    if (before_.sa_handler == SIG_DFL || before_.sa_handler == SIG_IGN) return;
    struct sigaction ours = before_;
    ours.sa_handler = handle;
    sigaction(SIGINT, &ours, nullptr);
  }

  ~InterruptWatch() {
    std::lock_guard<std::mutex> lock(mutex_);
    if (--watchers_ > 0) return;
    struct sigaction now;
    sigaction(SIGINT, nullptr, &now);
    if (now.sa_handler == handle) sigaction(SIGINT, &before_, nullptr);
  }

  InterruptWatch(const InterruptWatch&) = delete;
  InterruptWatch& operator=(const InterruptWatch&) = delete;

  bool interrupted() const { return count_.load() != seen_; }

 private:
  static void handle(int signal) {
    before_.sa_handler(signal);
    ++count_;
  }

  static inline std::mutex mutex_;
  static inline int watchers_ = 0;
  static inline struct sigaction before_;
  static inline std::atomic<unsigned> count_{0};
  const unsigned seen_;
};

}  // namespace crossdev
