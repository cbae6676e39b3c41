#include "lockstep.h"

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
constexpr int kPauses = 64;
constexpr auto kYieldFor = std::chrono::microseconds(500);
constexpr timespec kNap = {0, 50'000'000};  // Between looks at whether the peers still live.
constexpr double kWarnEverySeconds = 30;

constexpr uint64_t kDeskBytes = 4096;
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

}  // namespace

// A worker's public state. Only `sleepers` is written by others.
struct Lockstep::Desk {
  std::atomic<uint32_t> step;
  std::atomic<uint32_t> sleepers;
  Opening openings[2];

  alignas(128) std::atomic<State> state;
  std::atomic<uint64_t> round;
  std::atomic<Operation> operation;
  std::atomic<char> label[96];
  Fault fault;        // Both are written before `state` turns kFailed, and read after.
  char reason[3072];
};

uint64_t Lockstep::memory_bytes(int workers) {
  static_assert(sizeof(Desk) <= kDeskBytes);
  return static_cast<uint64_t>(workers) * (kDeskBytes + 2 * kOutboxBytes);
}

Lockstep::Lockstep(char* memory, int rank, std::vector<std::string> names,
                   std::function<bool(int)> alive)
    : Medium(rank, std::move(names), kOutboxBytes), memory_(memory), alive_(std::move(alive)) {}

Lockstep::Desk& Lockstep::desk(int worker) const {
  return *reinterpret_cast<Desk*>(memory_ + memory_bytes(worker));
}

char* Lockstep::outbox_of(int worker, uint32_t step) const {
  if (size() == 2) return memory_ + kDeskBytes + (step + static_cast<uint32_t>(worker)) % 2 * kOutboxBytes;
  return memory_ + memory_bytes(worker) + kDeskBytes + step % 2 * kOutboxBytes;
}

Opening Lockstep::opening_of(int from) const { return desk(from).openings[step_ % 2]; }

void Lockstep::set_waiting(double timeout, bool interruptible) {
  timeout_ = timeout;
  interruptible_ = interruptible;
}

void Lockstep::enter(uint64_t number, const Round& round) {
  Medium::enter(number, round);
  Desk& mine = desk(rank());
  mine.round.store(number, std::memory_order_relaxed);
  mine.operation.store(round.operation, std::memory_order_relaxed);
  const size_t length = std::min(round.label.size(), std::size(mine.label) - 1);
  for (size_t i = 0; i <= length; ++i) {
    mine.label[i].store(i < length ? round.label[i] : '\0', std::memory_order_relaxed);
  }
}

void Lockstep::step(const Route&, const Opening* opening) {
  Desk& mine = desk(rank());
  if (opening) mine.openings[(step_ + 1) % 2] = *opening;
  // Publishes the outbox to the load in arrived(). It is sequentially consistent so that either
  // we see a sleeper below, or that sleeper sees this step before it sleeps.
  mine.step.store(++step_);
  if (mine.sleepers.load() != 0) futex(mine.step, FUTEX_WAKE, INT_MAX, nullptr);
  if (first_missing() >= 0) wait();
}

bool Lockstep::arrived(int worker) const {
  const auto lead = static_cast<int32_t>(desk(worker).step.load() - step_);
  if (lead < -1 || lead > 1) throw malformed(names()[worker], "a step number that is out of turn");
  return lead >= 0;
}

int Lockstep::first_missing() const {
  for (int worker = 0; worker < size(); ++worker) {
    if (!arrived(worker)) return worker;
  }
  return -1;
}

void Lockstep::charge(int worker, Clock::time_point& since) {
  const Clock::time_point now = Clock::now();
  add_waiting(worker, std::chrono::nanoseconds(now - since).count());
  since = now;
}

void Lockstep::wait() {
  const Clock::time_point start = Clock::now();
  Clock::time_point now = start;
  for (int missing, tries = 0; (missing = first_missing()) >= 0; ++tries) {
    if (now - start > kYieldFor) return sleep_until_all_arrive(start);
    if (tries == 0) {
      for (int i = 0; i < kPauses && !arrived(missing); ++i) pause_core();
    } else {
      sched_yield();
    }
    charge(missing, now);
  }
}

void Lockstep::sleep_until_all_arrive(Clock::time_point start) {
  std::optional<InterruptWatch> watch;
  if (interruptible_) watch.emplace();
  double warn_at = std::isinf(timeout_.load()) ? INFINITY : std::min(kWarnEverySeconds, timeout_ / 2);
  Clock::time_point now = Clock::now();

  for (int missing; (missing = first_missing()) >= 0;) {
    if (auto failed = failure()) throw *failed;
    throw_if_a_missing_worker_is_gone();
    if (watch && watch->interrupted()) {
      throw Failure(Fault::kOther, names()[rank()] + " was interrupted in " + place() + ".");
    }
    const double waited = std::chrono::duration<double>(now - start).count();
    if (waited >= timeout_) {
      throw Failure(Fault::kTimeout, late_report(waited) +
                    "\nSee what holds it up; if it is only slow, pass a larger `timeout`.");
    }
    if (waited >= warn_at) {
      std::fprintf(stderr, "tf_crossdev: %s\n", late_report(waited).c_str());
      warn_at += kWarnEverySeconds;
    }

    Desk& theirs = desk(missing);
    ++theirs.sleepers;
    futex(theirs.step, FUTEX_WAIT, step_ - 1, &kNap);  // Returns at once if the step has moved.
    --theirs.sleepers;
    charge(missing, now);
  }
}

void Lockstep::throw_if_a_missing_worker_is_gone() const {
  // A worker that failed may be another's victim, so it is reported only when no cause is found.
  std::optional<Failure> second_hand;
  for (int worker = 0; worker < size(); ++worker) {
    if (arrived(worker)) continue;
    // In this order: a worker announces its last step, then sets its state, then dies.
    const bool alive = alive_(worker);
    const State state = desk(worker).state.load();
    if (arrived(worker) || (alive && state == State::kRunning)) continue;

    const std::string waiting = names()[rank()] + " needs it for " + place() + ".";
    if (state == State::kRunning) {
      throw Failure(Fault::kLost, names()[worker] + " died in or after " + place_of(worker) + "; " +
                    waiting + "\nIt was killed or crashed: see its output, and the system's log "
                    "for a lack of memory.");
    }
    if (state == State::kLeft) {
      throw Failure(Fault::kLost, names()[worker] + " has exited, or closed its strategy, after " +
                    place_of(worker) + "; " + waiting +
                    "\nEvery worker must run the same reductions; see its output for an error.");
    }
    if (!second_hand) {
      const Fault fault = desk(worker).fault;
      second_hand.emplace(fault == Fault::kMismatch || fault == Fault::kTimeout ? fault : Fault::kLost,
                          names()[worker] + " has given up: " + load_text(desk(worker).reason));
    }
  }
  if (second_hand) throw *second_hand;
}

std::string Lockstep::place_of(int worker) const {
  const Desk& theirs = desk(worker);
  std::string label;
  for (const std::atomic<char>& letter : theirs.label) {
    const char c = letter.load();
    if (c == '\0') break;
    label += c;
  }
  return describe_place(theirs.round.load(), theirs.operation.load(), label);
}

std::string Lockstep::late_report(double seconds) const {
  std::ostringstream text;
  text.precision(1);
  text << names()[rank()] << " has waited " << std::fixed << seconds << " s in " << place()
       << " for:";
  for (int worker = 0; worker < size(); ++worker) {
    if (arrived(worker)) continue;
    text << "\n  " << names()[worker] << ", alive and last seen at " << place_of(worker);
  }
  return text.str();
}

void Lockstep::stopped(const Failure& failure, bool left) {
  Desk& mine = desk(rank());
  mine.fault = failure.fault;
  store_text(mine.reason, failure.what());
  mine.state.store(left ? State::kLeft : State::kFailed);
}

}  // namespace crossdev
