#include "job_queue.h"

#include <stdexcept>

namespace crossdev {

JobQueue::~JobQueue() {
  {
    std::lock_guard<std::mutex> lock(mutex_);
    closing_ = true;
  }
  has_job_.notify_one();
  if (thread_.joinable()) thread_.join();
}

uint64_t JobQueue::add(std::function<void()> job) {
  std::unique_lock<std::mutex> lock(mutex_);
  if (!thread_.joinable()) thread_ = std::thread([this] { work(); });
  jobs_.push_back(std::move(job));
  const uint64_t ticket = ++added_;
  lock.unlock();
  has_job_.notify_one();
  return ticket;
}

void JobQueue::wait(uint64_t ticket) {
  if (done_ >= ticket) return;
  if (ticket > added_) throw std::invalid_argument("no such all-reduce has been started");
  std::unique_lock<std::mutex> lock(mutex_);
  has_done_.wait(lock, [&] { return done_ >= ticket; });
}

void JobQueue::work() {
  std::unique_lock<std::mutex> lock(mutex_);
  while (true) {
    has_job_.wait(lock, [&] { return closing_ || !jobs_.empty(); });
    if (jobs_.empty()) return;
    std::function<void()> job = std::move(jobs_.front());
    jobs_.pop_front();
    lock.unlock();
    job();
    job = nullptr;
    lock.lock();
    ++done_;
    has_done_.notify_all();
  }
}

}  // namespace crossdev
