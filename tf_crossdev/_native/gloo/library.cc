// The gloo engine: Gloo's TCP transport carries the messages.
#include <fcntl.h>
#include <gloo/transport/tcp/context.h>
#include <gloo/transport/tcp/device.h>
#include <gloo/transport/tcp/pair.h>
#include <sched.h>
#include <unistd.h>

#include <chrono>
#include <future>

#include "../binding/library.h"
#include "../network/messages.h"

namespace crossdev {
namespace {

namespace tcp = gloo::transport::tcp;
using gloo::transport::UnboundBuffer;

constexpr std::chrono::hours kNever(24 * 365);  // The control channel keeps the time.

// Gloo's thread spins while the caller holds a connection's lock. If it takes the caller's core,
// that lasts a whole time slice. A thread under SCHED_BATCH takes nobody's core when it wakes, and
// Gloo's inherits that from the thread that makes the device.
std::shared_ptr<gloo::transport::Device> make_device(const char* host) {
  return std::async(std::launch::async, [host] {
    const sched_param unused{};
    sched_setscheduler(0, SCHED_BATCH, &unused);
    tcp::attr where;
    where.hostname = host;
    return tcp::CreateDevice(where);
  }).get();
}

// A pair of Gloo's own would take whoever connects first. This one gets a finished connection.
class GivenPair : public tcp::Pair {
 public:
  GivenPair(tcp::Context* context, tcp::Device* device, int peer, int connection)
      : tcp::Pair(context, device, peer, context->getTimeout()) {
    std::lock_guard<std::mutex> lock(m_);
    if (state_ != LISTENING) throw std::runtime_error("a stranger connected while it started; start it again");
    ::close(fd_);  // Nobody has been told of that port.
    fd_ = fcntl(connection, F_DUPFD_CLOEXEC, 0);
    handleConnected();
  }
};

class GivenContext : public tcp::Context {
 public:
  GivenContext(const char* host, int own, int workers, const int* connections)
      : tcp::Context(std::static_pointer_cast<tcp::Device>(make_device(host)), own, workers) {
    for (int peer = 0; peer < workers; ++peer) {
      if (peer != own) pairs_[peer] = std::make_unique<GivenPair>(this, device_.get(), peer, connections[peer]);
    }
  }
};

class GlooMedium : public MessageMedium {
 public:
  GlooMedium(int rank, std::vector<std::string> names, const char* host, const int* connections)
      : MessageMedium(rank, std::move(names)), context_(std::make_shared<GivenContext>(host, rank, size(), connections)) {}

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

// `connections` are sockets, by rank. They stay the caller's.
CROSSDEV_EXPORT const char* crossdev_open_gloo(int rank, int workers, const char** names, int64_t* id,
                                               const char* host, const int* connections) {
  return error_of([&] {
    *id = add_group(std::make_unique<GlooMedium>(rank, strings(names, workers), host, connections));
  });
}

}  // namespace crossdev
