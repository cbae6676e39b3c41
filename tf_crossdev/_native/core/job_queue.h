// Runs jobs one after another on a thread of its own, which starts with the first job.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

namespace crossdev {

class JobQueue {
 public:
  ~JobQueue();  // Runs the jobs that are left.

  // Returns the job's ticket; they count from 1. A job must not throw. It is destroyed, with all
  // that it holds, before it counts as done.
  uint64_t add(std::function<void()> job);
  // Waits for that job and those before it.
  void wait(uint64_t ticket);
  void wait_for_all() { wait(added_); }

 private:
  void work();

  std::mutex mutex_;
  std::condition_variable has_job_, has_done_;
  std::deque<std::function<void()>> jobs_;
  std::atomic<uint64_t> added_{0}, done_{0};
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace crossdev
