// The Transport of an engine that passes messages, between hosts. The engine does all the moving.
#pragma once

#include "../core/transport.h"

namespace crossdev {

// Shared with Python.
struct Message {
  char* data;
  uint64_t bytes;
};

class MessageTransport : public Transport {
 public:
  MessageTransport(int rank, std::vector<std::string> names);
  ~MessageTransport() override;

  char* outbox() override { return box(rank()); }
  void step(const Route& route, const Header* header) override;
  const char* inbox(int from) const override { return box(from); }
  Header header_of(int from) const override { return headers_[from]; }

 protected:
  // Sends and receives one message for each rank, except where it has no bytes. Throws if the
  // engine fails, and soon after failure() has a value.
  virtual void exchange(const std::vector<Message>& sends, const std::vector<Message>& receives) = 0;

 private:
  char* box(int worker) const { return boxes_ + static_cast<uint64_t>(worker) * outbox_bytes(); }
  template <typename Send, typename Receive>
  void exchange_with_all(Send send, Receive receive);

  char* boxes_;
  std::vector<Header> headers_;
  std::vector<Message> sends_;
  std::vector<Message> receives_;
};

}  // namespace crossdev
