// The gloo engine: Gloo's TCP transport carries the messages.
#include <gloo/transport/context.h>
#include <gloo/transport/device.h>
#include <gloo/transport/tcp/device.h>
#include <sched.h>

#include <chrono>
#include <cstring>
#include <future>

#include "../binding/library.h"
#include "../network/messages.h"

namespace crossdev {
namespace {

using gloo::transport::UnboundBuffer;

constexpr size_t kAddressBytes = 256;  // The length in the first byte, then Gloo's own form.
static_assert(gloo::transport::Address::kMaxByteSize < kAddressBytes);
constexpr std::chrono::seconds kToConnect(60);
constexpr std::chrono::hours kNever(24 * 365);  // The control channel keeps the time.

// Gloo's thread spins while the caller holds a connection's lock. If it takes the caller's core,
// that lasts a whole time slice. A thread under SCHED_BATCH takes nobody's core when it wakes, and
// Gloo's inherits that from the thread that makes the device.
std::shared_ptr<gloo::transport::Device> make_device(const char* host) {
  return std::async(std::launch::async, [host] {
    const sched_param unused{};
    sched_setscheduler(0, SCHED_BATCH, &unused);
    gloo::transport::tcp::attr where;
    where.hostname = host;
    return gloo::transport::tcp::CreateDevice(where);
  }).get();
}

class GlooMedium : public MessageMedium {
 public:
  // Listens on `host` alone, with one port for each peer, until that peer has connected.
  GlooMedium(int rank, std::vector<std::string> names, const char* host, char* addresses)
      : MessageMedium(rank, std::move(names)) {
    context_ = make_device(host)->createContext(rank, size());
    context_->setTimeout(kToConnect);
    for (int peer = 0; peer < size(); ++peer) {
      if (peer == rank) continue;
      const std::vector<char> address = context_->createPair(peer)->address().bytes();
      char* field = addresses + peer * kAddressBytes;
      field[0] = static_cast<char>(address.size());
      std::memcpy(field + 1, address.data(), address.size());
    }
  }

  // `addresses` holds, for each peer, the address at which it awaits this worker.
  void connect(const char* addresses) {
    for (int peer = 0; peer < size(); ++peer) {
      if (peer == rank()) continue;
      const char* field = addresses + peer * kAddressBytes;
      context_->getPair(peer)->connect({field + 1, field + 1 + static_cast<unsigned char>(field[0])});
    }
  }

 private:
  void exchange(const std::vector<Message>& sends, const std::vector<Message>& receives) override {
    ++slot_;
    {
      std::lock_guard<std::mutex> lock(mutex_);
      if (stopped_) throw std::runtime_error("stopped");
      receiving_.clear();
      sending_.clear();
      // Each worker starts with another peer, so that not all send to the same one at once.
      for (int hop = 1; hop < size(); ++hop) {
        const int from = (rank() + size() - hop) % size();
        const int to = (rank() + hop) % size();
        if (receives[from].bytes) add(receiving_, receives[from]).recv(from, slot_);
        if (sends[to].bytes) add(sending_, sends[to]).send(to, slot_);
      }
    }
    for (const auto& buffer : receiving_) {
      if (!buffer->waitRecv(kNever)) throw std::runtime_error("stopped");
    }
    for (const auto& buffer : sending_) {
      if (!buffer->waitSend(kNever)) throw std::runtime_error("stopped");
    }
  }

  UnboundBuffer& add(std::vector<std::unique_ptr<UnboundBuffer>>& to, const Message& message) {
    return *to.emplace_back(context_->createUnboundBuffer(message.data, message.bytes));
  }

  void stopped(const Failure&, bool) override {
    std::lock_guard<std::mutex> lock(mutex_);
    stopped_ = true;
    for (const auto& buffer : receiving_) buffer->abortWaitRecv();
    for (const auto& buffer : sending_) buffer->abortWaitSend();
  }

  std::mutex mutex_;
  bool stopped_ = false;
  uint64_t slot_ = 0;
  std::shared_ptr<gloo::transport::Context> context_;
  std::vector<std::unique_ptr<UnboundBuffer>> receiving_;
  std::vector<std::unique_ptr<UnboundBuffer>> sending_;
};

}  // namespace

const char* const kOpPrefix = "CrossDevGloo";

void register_own_kernels(const std::string&) {}

CROSSDEV_EXPORT const char* crossdev_open_gloo(int rank, int workers, const char** names, int64_t* id,
                                               const char* host, char* addresses) {
  return error_of([&] {
    *id = add_group(std::make_unique<GlooMedium>(rank, strings(names, workers), host, addresses));
  });
}

CROSSDEV_EXPORT const char* crossdev_connect_gloo(int64_t id, const char* addresses) {
  return error_of([&] { static_cast<GlooMedium&>(find_group(id)->medium()).connect(addresses); });
}

}  // namespace crossdev
