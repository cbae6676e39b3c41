// An engine whose messages are passed by a Python function. It serves MPI, through mpi4py.
#include <signal.h>

#include "../binding/library.h"
#include "messages.h"

namespace crossdev {
namespace {

enum class Outcome : int { kRaised = 0, kDone = 1, kFailed = 2, kInterrupted = 3 };

// It must itself watch for the group's failure.
using Relay = void (*)(const Message* sends, const Message* receives, Outcome* outcome);

class RelayTransport : public MessageTransport {
 public:
  RelayTransport(int rank, std::vector<std::string> names, Relay relay)
      : MessageTransport(rank, std::move(names)), relay_(relay) {}

 private:
  void exchange(const std::vector<Message>& sends, const std::vector<Message>& receives) override {
    Outcome outcome = Outcome::kRaised;
    relay_(sends.data(), receives.data(), &outcome);
    if (outcome == Outcome::kDone) return;
    if (outcome != Outcome::kFailed) fail(interruption());
    if (outcome == Outcome::kInterrupted) raise(SIGINT);  // Again, for Python to see outside of the callback.
    throw std::runtime_error("MPI failed");
  }

  const Relay relay_;
};

}  // namespace

CROSSDEV_EXPORT const char* crossdev_open_relay(int rank, int workers, const char** names,
                                                int64_t* id, Relay relay) {
  return error_of([&] { *id = add_group(std::make_unique<RelayTransport>(rank, strings(names, workers), relay)); });
}

}  // namespace crossdev
