#include "transport.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <sstream>

#include "interrupt.h"

namespace crossdev {
namespace {

// A wait has three phases. Pausing catches a peer that runs in step on another core. Yielding
// hands our core to a peer that shares it, and spares the cost of waking up. Sleeping is free.
// A worker with a core of its own only pauses: yielding could lose it a time slice to another program.
constexpr int kPauses = 64;
constexpr auto kYieldFor = std::chrono::microseconds(500);
constexpr timespec kSleep = {0, 50'000'000};  // Between checks of whether the peers still live.
constexpr double kWarnEverySeconds = 30;
constexpr size_t kMostNotes = 2;  // In one error.

constexpr uint64_t kStatusBytes = 8192;
constexpr uint64_t kOutboxBytes = 1 << 20;

enum class State : uint32_t { kRunning, kLeft, kFailed };

void pause_core() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

void futex(std::atomic<uint32_t>& word, int operation, uint32_t value, const timespec* timeout) {
  syscall(SYS_futex, &word, operation, value, timeout, nullptr, 0);
}

template <size_t N>
void store_text(char (&field)[N], std::string_view text) {
  field[text.copy(field, N - 1)] = '\0';
}

// Bounded, because the writer may have died half way.
template <size_t N>
std::string load_text(const char (&field)[N]) {
  return std::string(field, strnlen(field, N));
}

// For a text that may be read while it is written.
template <size_t N>
void store_text(std::atomic<char> (&field)[N], std::string_view text) {
  const size_t length = std::min(text.size(), N - 1);
  for (size_t i = 0; i <= length; ++i) field[i].store(i < length ? text[i] : '\0', std::memory_order_relaxed);
}

template <size_t N>
std::string load_text(const std::atomic<char> (&field)[N]) {
  std::string text;
  for (size_t i = 0; i < N && field[i].load() != '\0'; ++i) text += field[i].load();
  return text;
}

}  // namespace

// A worker's public state. Only `sleepers` is written by others.
struct ShmTransport::Status {
  std::atomic<uint32_t> step;
  std::atomic<uint32_t> sleepers;
  Header headers[2];

  alignas(128) std::atomic<State> state;
  std::atomic<uint64_t> collective;
  std::atomic<Operation> operation;
  std::atomic<char> label[256];
  std::atomic<uint32_t> noted_before;  // The step whose waiters the note is for.
  // The next four are written before `state` turns kFailed, and read after.
  Fault fault;
  uint32_t ranks_at_fault;
  int ranks[64];
  char reason[5120];
  std::atomic<char> note[2048];
};

uint64_t ShmTransport::memory_bytes(int workers) {
  static_assert(sizeof(Status) <= kStatusBytes);
  return static_cast<uint64_t>(workers) * (kStatusBytes + 2 * kOutboxBytes);
}

ShmTransport::ShmTransport(char* memory, int rank, std::vector<std::string> names,
                           std::function<bool(int)> alive, std::vector<int> job_ranks)
    : Transport(rank, std::move(names), kOutboxBytes), memory_(memory), alive_(std::move(alive)),
      job_ranks_(std::move(job_ranks)) {}

ShmTransport::Status& ShmTransport::status(int worker) const {
  return *reinterpret_cast<Status*>(memory_ + memory_bytes(worker));
}

char* ShmTransport::outbox_of(int worker, uint32_t step) const {
  if (size() == 2) return memory_ + kStatusBytes + (step + static_cast<uint32_t>(worker)) % 2 * kOutboxBytes;
  return memory_ + memory_bytes(worker) + kStatusBytes + step % 2 * kOutboxBytes;
}

Header ShmTransport::header_of(int from) const { return status(from).headers[step_ % 2]; }

void ShmTransport::set_waiting(double timeout, bool interruptible) {
  timeout_ = timeout;
  interruptible_ = interruptible;
}

void ShmTransport::enter(uint64_t number, const Collective& collective) {
  Transport::enter(number, collective);
  Status& mine = status(rank());
  mine.collective.store(number, std::memory_order_relaxed);
  mine.operation.store(collective.operation, std::memory_order_relaxed);
  store_text(mine.label, without_details(collective.label));
}

bool ShmTransport::is_awaited() const {
  const uint32_t next = status(rank()).step.load() + 1;
  for (int worker = 0; worker < size(); ++worker) {
    if (status(worker).step.load() == next) return true;
  }
  return false;
}

void ShmTransport::leave_note(std::string_view text) {
  Status& mine = status(rank());
  store_text(mine.note, text);
  mine.noted_before.store(mine.step.load() + 1);
}

void ShmTransport::step(const Route&, const Header* header) {
  Status& mine = status(rank());
  if (header) mine.headers[(step_ + 1) % 2] = *header;
  // Publishes the outbox to the load in arrived(). It is sequentially consistent so that either
  // we see a sleeper below, or that sleeper sees this step before it sleeps.
  mine.step.store(++step_);
  if (mine.sleepers.load() != 0) futex(mine.step, FUTEX_WAKE, INT_MAX, nullptr);
  if (first_missing() >= 0) wait();
}

bool ShmTransport::arrived(int worker) const {
  const auto lead = static_cast<int32_t>(status(worker).step.load() - step_);
  if (lead < -1 || lead > 1) throw malformed(names()[worker], "a step number that is out of turn");
  return lead >= 0;
}

int ShmTransport::first_missing() const {
  for (int worker = 0; worker < size(); ++worker) {
    if (!arrived(worker)) return worker;
  }
  return -1;
}

void ShmTransport::record_wait(int worker, Clock::time_point& since) {
  const Clock::time_point now = Clock::now();
  add_waiting(worker, std::chrono::nanoseconds(now - since).count());
  since = now;
}

void ShmTransport::wait() {
  const Clock::time_point start = Clock::now();
  Clock::time_point now = start;
  for (int missing, tries = 0; (missing = first_missing()) >= 0; ++tries) {
    if (now - start > kYieldFor) return sleep_until_all_arrive(start);
    if (tries == 0 || has_own_core) {
      for (int i = 0; i < kPauses && !arrived(missing); ++i) pause_core();
    } else {
      sched_yield();
    }
    record_wait(missing, now);
  }
}

void ShmTransport::sleep_until_all_arrive(Clock::time_point start) {
  std::optional<InterruptWatch> watch;
  if (interruptible_) watch.emplace();
  double warn_at = std::isinf(timeout_.load()) ? INFINITY : std::min(kWarnEverySeconds, timeout_ / 2);
  Clock::time_point now = Clock::now();

  for (int missing; (missing = first_missing()) >= 0;) {
    if (auto failed = failure()) throw *failed;
    throw_if_a_missing_worker_is_gone();
    if (watch && watch->interrupted()) throw interruption();
    const double waited = std::chrono::duration<double>(now - start).count();
    if (waited >= timeout_) {
      const Failure late = lateness(waited, true);
      const char* advice = "\nSee what holds it up; if it is only slow, pass a larger `timeout`.";
      throw Failure(late.fault, std::string(late.what()) + advice, late.ranks);
    }
    if (waited >= warn_at) {
      std::fprintf(stderr, "tf_crossdev: %s\n", lateness(waited, false).what());
      warn_at += kWarnEverySeconds;
    }

    Status& theirs = status(missing);
    ++theirs.sleepers;
    futex(theirs.step, FUTEX_WAIT, step_ - 1, &kSleep);  // Returns at once if the step has moved.
    --theirs.sleepers;
    record_wait(missing, now);
  }
}

void ShmTransport::throw_if_a_missing_worker_is_gone() const {
  // A worker that failed may be another's victim, so it is reported only when no cause is found.
  std::optional<Failure> passed_on;
  for (int worker = 0; worker < size(); ++worker) {
    if (arrived(worker)) continue;
    // In this order: a worker announces its last step, then sets its state, then dies.
    const bool alive = alive_(worker);
    const State state = status(worker).state.load();
    if (arrived(worker) || (alive && state == State::kRunning)) continue;

    const std::string waiting = names()[rank()] + " needs it for " + place() + ".";
    if (state == State::kRunning) {
      throw Failure(Fault::kLost, names()[worker] + " died in or after " + place_of(worker) + "; " +
                    waiting + "\nIt was killed or crashed: see its output, and the system's log "
                    "for a lack of memory.", {job_rank(worker)});
    }
    if (state == State::kLeft) {
      throw Failure(Fault::kLost, names()[worker] + " has exited, or closed its strategy, after " +
                    place_of(worker) + "; " + waiting +
                    "\nEvery worker must run the same reductions; see its output for an error.", {job_rank(worker)});
    }
    if (!passed_on) passed_on = passed_on_from(worker);
  }
  if (passed_on) throw *passed_on;
}

// Follows the rule of error_from() in cluster/control/messages.py.
Failure ShmTransport::passed_on_from(int worker) const {
  const Status& theirs = status(worker);
  const Fault fault = theirs.fault;
  const uint32_t count = theirs.ranks_at_fault;
  const bool is_common = fault == Fault::kMismatch || fault == Fault::kTimeout || fault == Fault::kConfig;
  std::vector<int> ranks{job_rank(worker)};
  if (count > 0 && count <= std::size(theirs.ranks)) ranks.assign(theirs.ranks, theirs.ranks + count);
  return Failure(is_common ? fault : Fault::kLost, names()[worker] + " has given up: " + load_text(theirs.reason), ranks);
}

std::string ShmTransport::place_of(int worker) const {
  const Status& theirs = status(worker);
  return describe_place(theirs.collective.load(), theirs.operation.load(), load_text(theirs.label));
}

Failure ShmTransport::lateness(double seconds, bool with_notes) const {
  std::vector<int> ranks;
  std::ostringstream text;
  text.precision(1);
  text << names()[rank()] << " has waited " << std::fixed << seconds << " s in " << place()
       << " for:";
  for (int worker = 0; worker < size(); ++worker) {
    if (arrived(worker)) continue;
    text << "\n  " << names()[worker] << ", alive and last seen at " << place_of(worker);
    if (with_notes && ranks.size() < kMostNotes && status(worker).noted_before.load() == step_) text << load_text(status(worker).note);
    ranks.push_back(job_rank(worker));
  }
  return Failure(Fault::kTimeout, text.str(), ranks);
}

void ShmTransport::stopped(const Failure& failure, bool left) {
  Status& mine = status(rank());
  mine.fault = failure.fault;
  mine.ranks_at_fault = static_cast<uint32_t>(std::min(failure.ranks.size(), std::size(mine.ranks)));
  std::copy_n(failure.ranks.begin(), mine.ranks_at_fault, mine.ranks);
  store_text(mine.reason, failure.what());
  mine.state.store(left ? State::kLeft : State::kFailed);
}

}  // namespace crossdev
