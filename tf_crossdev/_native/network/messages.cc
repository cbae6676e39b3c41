#include "messages.h"

#include <sys/mman.h>

#include <algorithm>
#include <chrono>

namespace crossdev {
namespace {

constexpr uint64_t kLargestBox = 4 << 20;
constexpr uint64_t kSmallestBox = 256 << 10;
constexpr uint64_t kAllBoxes = 64 << 20;

// An engine says that a connection broke. The control channel soon says who is to blame.
constexpr double kSecondsForDiagnosis = 5;

uint64_t box_bytes(size_t workers) {
  return std::clamp(kAllBoxes / workers / 4096 * 4096, kSmallestBox, kLargestBox);
}

}  // namespace

MessageTransport::MessageTransport(int rank, std::vector<std::string> names)
    : Transport(rank, names, box_bytes(names.size())), headers_(size()), sends_(size()), receives_(size()) {
  void* memory = mmap(nullptr, size() * outbox_bytes(), PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  boxes_ = static_cast<char*>(memory);
}

MessageTransport::~MessageTransport() { munmap(boxes_, size() * outbox_bytes()); }

template <typename Send, typename Receive>
void MessageTransport::exchange_with_all(Send send, Receive receive) {
  for (int peer = 0; peer < size(); ++peer) {
    sends_[peer] = peer == rank() ? Message{} : send(peer);
    receives_[peer] = peer == rank() ? Message{} : receive(peer);
  }
  try {
    exchange(sends_, receives_);
  } catch (const Failure&) {
    throw;
  } catch (const std::exception& error) {
    throw await_failure(kSecondsForDiagnosis)
        .value_or(Failure(Fault::kLost, names()[rank()] + " lost a connection in " + place() + ": " + error.what()));
  }
}

void MessageTransport::step(const Route& route, const Header* header) {
  if (header) {
    // The headers go first, alone: workers that disagree would send messages of sizes that nobody expects.
    const auto start = std::chrono::steady_clock::now();
    auto of = [&](int worker) { return Message{reinterpret_cast<char*>(&headers_[worker]), sizeof(Header)}; };
    headers_[rank()] = *header;
    exchange_with_all([&](int) { return of(rank()); }, of);
    add_waiting(rank(), std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count());
    if (std::count(headers_.begin(), headers_.end(), *header) != size()) return;
  }
  auto part = [&](int from, int to) {
    const Span span = route(from, to);
    return Message{box(from) + span.offset, span.bytes};
  };
  exchange_with_all([&](int to) { return part(rank(), to); }, [&](int from) { return part(from, rank()); });
}

}  // namespace crossdev
