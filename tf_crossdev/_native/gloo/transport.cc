#include "transport.h"

#include <fcntl.h>
#include <gloo/transport/tcp/context.h>
#include <gloo/transport/tcp/pair.h>
#include <gloo/transport/tcp/unbound_buffer.h>
#include <poll.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "../network/messages.h"
#include "device.h"

namespace crossdev {
namespace {

namespace tcp = gloo::transport::tcp;

constexpr uint64_t kSlot = 0;          // Messages of one slot are matched in order.
constexpr int kPollMilliseconds = 50;  // Between checks of whether the group has been stopped.

// A pair of Gloo's own would take whoever connects first. This one gets a finished connection, and
// checks each header before Gloo acts on it.
class Connection : public tcp::Pair {
 public:
  // The watchdog enforces the timeout. Gloo's Context::getTimeout() is of no use for this: it
  // returns uninitialized memory, and a negative value fails the socket's setup.
  Connection(tcp::Context* context, tcp::Device* device, int peer, int socket, std::string name)
      : tcp::Pair(context, device, peer, gloo::kNoTimeout), name_(std::move(name)) {
    ::close(fd_);
    fd_ = fcntl(socket, F_DUPFD_CLOEXEC, 0);
    if (fd_ < 0) throw std::system_error(errno, std::generic_category(), "cannot keep the connection to " + name_);
    try {
      handleConnected();
    } catch (const std::exception& error) {
      throw Failure(Fault::kLost, "the connection to " + name_ + " is broken: " + error.what());
    }
  }

  void start(const Message& out, const Message& in) {
    if (in.bytes) {
      ++receives_;
      incoming_ = context_->createUnboundBuffer(in.data, in.bytes);
      recv(incoming_.get(), kSlot, 0, in.bytes);
    }
    if (out.bytes) {
      ++sends_;
      outgoing_ = context_->createUnboundBuffer(out.data, out.bytes);
      send(outgoing_.get(), kSlot, 0, out.bytes);
    }
  }

  // What to poll for; a negative descriptor once both messages are through. Throws if they never will be.
  pollfd awaited() {
    if (!busy()) return {-1, 0, 0};
    throwIfException();
    return {fd_, static_cast<short>(tx_.empty() ? POLLIN : POLLIN | POLLOUT), 0};
  }

  void advance(int events) {
    // Reading is what reports a hang-up or an error.
    handleEvents((events & POLLOUT ? int{EPOLLOUT} : 0) | (events & ~POLLOUT ? int{EPOLLIN} : 0));
  }

 private:
  bool busy() const { return !localPendingRecv_.empty() || !localPendingSend_.empty() || !tx_.empty() || rx_.ubuf; }

  bool read() override {
    if (state_ == CLOSED || !busy()) return false;
    auto& header = rx_.preamble;
    if (rx_.nread < sizeof header) {
      const ssize_t count = ::recv(fd_, reinterpret_cast<char*>(&header) + rx_.nread, sizeof header - rx_.nread, 0);
      if (count < 0 && (errno == EAGAIN || errno == EINTR)) return false;
      if (count < 0) throw std::system_error(errno, std::generic_category(), "cannot read from " + name_);
      if (count == 0) throw std::runtime_error(name_ + " has closed its end");
      rx_.nread += static_cast<size_t>(count);
      if (rx_.nread < sizeof header) return false;
      if (!accepts_header()) throw malformed(name_, "a message that does not fit the collective");
    }
    return tcp::Pair::read();
  }

  // A peer announces a message only after the one before it is through, so it is at most one ahead.
  bool accepts_header() {
    const auto& header = rx_.preamble;
    if (header.slot != kSlot) return false;
    if (header.opcode == tcp::Op::NOTIFY_SEND_READY) return their_sends_++ <= receives_;
    if (header.opcode == tcp::Op::NOTIFY_RECV_READY) return their_receives_++ <= sends_;
    return header.opcode == tcp::Op::SEND_UNBOUND_BUFFER && !localPendingRecv_.empty() &&
           their_sends_ >= receives_ && header.length == incoming_->size;
  }

  const std::string name_;
  std::unique_ptr<gloo::transport::UnboundBuffer> incoming_, outgoing_;
  uint64_t sends_ = 0, receives_ = 0, their_sends_ = 0, their_receives_ = 0;
};

class GlooTransport : public MessageTransport {
 public:
  GlooTransport(int own, std::vector<std::string> workers, const int* sockets)
      : MessageTransport(own, std::move(workers)),
        device_(make_device()),
        context_(std::make_shared<tcp::Context>(device_, own, size())),
        connections_(size()) {
    for (int peer = 0; peer < size(); ++peer) {
      if (peer == own) continue;
      connections_[peer] = std::make_unique<Connection>(context_.get(), device_.get(), peer, sockets[peer], names()[peer]);
    }
  }

 private:
  void exchange(const std::vector<Message>& sends, const std::vector<Message>& receives) override {
    // Each worker starts with another peer, so that not all send to the same one at once.
    std::vector<Connection*> peers;
    for (int hop = 1; hop < size(); ++hop) {
      const int peer = (rank() + hop) % size();
      peers.push_back(connections_[peer].get());
      peers.back()->start(sends[peer], receives[peer]);
    }
    std::vector<pollfd> awaited(peers.size());
    while (true) {
      bool done = true;
      for (size_t i = 0; i < peers.size(); ++i) done &= (awaited[i] = peers[i]->awaited()).fd < 0;
      if (done) return;
      if (auto failed = failure()) throw *failed;
      if (poll(awaited.data(), awaited.size(), kPollMilliseconds) < 0 && errno != EINTR) {
        throw std::system_error(errno, std::generic_category(), "poll");
      }
      for (size_t i = 0; i < peers.size(); ++i) {
        if (awaited[i].revents) peers[i]->advance(awaited[i].revents);
      }
    }
  }

  const std::shared_ptr<tcp::Device> device_;
  const std::shared_ptr<tcp::Context> context_;
  std::vector<std::unique_ptr<Connection>> connections_;  // By rank. They end before their context.
};

}  // namespace

std::unique_ptr<Transport> make_gloo_transport(int rank, std::vector<std::string> names, const int* connections) {
  return std::make_unique<GlooTransport>(rank, std::move(names), connections);
}

}  // namespace crossdev
