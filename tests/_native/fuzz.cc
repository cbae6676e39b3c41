// Feeds a worker drawn headers from its peers, without TensorFlow: headers and counts of rows,
// Gloo's headers, and the statuses in shared memory. A collective must succeed or throw, and the sanitizers
// see the rest. Takes the first seed and the number of seeds. Gloo needs -DWITH_GLOO.
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <numeric>
#include <random>
#include <thread>

#include "../../tf_crossdev/_native/core/group.h"
#include "../../tf_crossdev/_native/gloo/transport.h"
#include "../../tf_crossdev/_native/shm/transport.h"

using namespace crossdev;

namespace {

using Random = std::mt19937_64;

constexpr Dtype kInt32{"int32", 4, Number::kI32};
constexpr uint64_t kLargestResult = 1 << 16;

// Mostly small, or at the edge of a power of two.
uint64_t edge_case(Random& random) {
  switch (random() % 5) {
    case 0: return random();
    case 1: return (uint64_t{1} << random() % 64) + random() % 3 - 1;
    case 2: return -(random() % 4);
    default: return random() % 40;
  }
}

// Changes one word in `odds`.
void damage(Random& random, char* bytes, uint64_t count, uint64_t odds) {
  for (uint64_t at = 0; at + 8 <= count; at += 8) {
    if (random() % odds) continue;
    const uint64_t word = edge_case(random);
    std::memcpy(bytes + at, &word, 8);
  }
}

std::vector<std::string> names_of(size_t workers) { return std::vector<std::string>(workers, "worker"); }

// Every peer shows a damaged copy of this worker's outbox, in a buffer that ends where its route does.
class DamagedPeers : public Transport {
 public:
  DamagedPeers(Random& random, size_t workers)
      : Transport(static_cast<int>(random() % workers), names_of(workers), 256 << 10),
        random_(random), outbox_(outbox_bytes()), inboxes_(workers), headers_(workers) {}

  char* outbox() override { return outbox_.data(); }
  const char* inbox(int from) const override { return inboxes_[from].data(); }
  Header header_of(int from) const override { return headers_[from]; }

  void step(const Route& route, const Header* header) override {
    if (++steps_ > 200) throw Failure(Fault::kLost, "gone");
    for (int peer = 0; peer < size(); ++peer) {
      if (header) headers_[peer] = *header;
      if (peer == rank()) continue;
      if (header) damage(random_, reinterpret_cast<char*>(&headers_[peer]), sizeof(Header), 100);
      const Span in = route(peer, rank()), out = route(rank(), peer);
      if (in.offset + in.bytes > outbox_bytes() || out.offset + out.bytes > outbox_bytes()) std::abort();
      inboxes_[peer] = std::vector<char>(outbox(), outbox() + in.offset + in.bytes);
      damage(random_, inboxes_[peer].data() + in.offset, std::min<uint64_t>(in.bytes, 1024), 12);
    }
  }

 private:
  Random& random_;
  std::vector<char> outbox_;
  std::vector<std::vector<char>> inboxes_;
  std::vector<Header> headers_;
  int steps_ = 0;
};

// Sizes the results as the kernels do, with arithmetic that would wrap around if it could.
void run_collective(Random& random, Group& group) {
  const Operation operations[] = {Operation::kAllGather, Operation::kAllToAll, Operation::kAllReduce, Operation::kBroadcast};
  Collective collective{operations[random() % 4], "fuzz", {}};
  const size_t count = 1 + random() % 3, workers = static_cast<size_t>(group.size());
  std::vector<std::vector<char>> ins(count), outs(count);
  std::vector<int64_t> counts;
  for (size_t t = 0; t < count; ++t) {
    int64_t rows = 0;
    for (size_t rank = 0; rank < workers; ++rank) rows += counts.emplace_back(random() % 4);
    Tensor& tensor = collective.tensors.emplace_back(Tensor{kInt32, {rows, static_cast<int64_t>(random() % 5)}});
    ins[t] = outs[t] = std::vector<char>(tensor.bytes());
    tensor.in = ins[t].data();
    tensor.out = outs[t].data();
  }
  auto allocate = [&](const std::vector<int64_t>& rows) {
    for (size_t t = 0; t < count; ++t) {
      const int64_t all = std::accumulate(&rows[t * workers], &rows[t * workers] + workers, int64_t{0});
      const uint64_t bytes = static_cast<uint64_t>(std::max<int64_t>(0, all)) * collective.tensors[t].bytes(1);
      if (bytes > kLargestResult) throw Failure(Fault::kOther, "no memory");
      collective.tensors[t].out = (outs[t] = std::vector<char>(bytes)).data();
    }
  };
  collective.optional = collective.operation == Operation::kAllGather && random() % 2;
  if (collective.operation == Operation::kAllGather) group.all_gather(collective, allocate);
  if (collective.operation == Operation::kAllToAll) group.all_to_all(collective, counts, allocate);
  if (collective.operation == Operation::kAllReduce) group.all_reduce(collective);
  if (collective.operation == Operation::kBroadcast) group.broadcast(collective);
}

// Returns how the collectives ended.
const char* run_collectives(Random& random, Group& group) {
  group.set_chunk_bytes(64 << random() % 5);
  try {
    for (int i = 0; i < 3; ++i) run_collective(random, group);
    return "completed";
  } catch (const Failure& failure) {
    if (failure.fault == Fault::kNone || failure.fault > Fault::kMalformed) std::abort();
    return failure.fault == Fault::kMalformed ? "refused as malformed" : "failed otherwise";
  }
}

const char* fuzz_counts(Random& random) {
  Group group(std::make_unique<DamagedPeers>(random, 2 + random() % 3));
  return run_collectives(random, group);
}

#ifdef WITH_GLOO
// The peer sends back what it gets, damaged, until either side has nothing more to say.
const char* fuzz_gloo(Random& random) {
  static const int listener = [] {
    const int fd = socket(AF_INET, SOCK_STREAM, 0);
    const sockaddr_in loopback{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
    if (bind(fd, reinterpret_cast<const sockaddr*>(&loopback), sizeof loopback) || listen(fd, 1)) std::abort();
    return fd;
  }();
  sockaddr address;
  socklen_t length = sizeof address;
  const int sockets[] = {-1, socket(AF_INET, SOCK_STREAM, 0)}, on = 1;
  if (getsockname(listener, &address, &length) || connect(sockets[1], &address, length)) std::abort();
  const int theirs = accept(listener, nullptr, nullptr);
  const timeval patience{0, 10'000};
  setsockopt(theirs, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
  setsockopt(theirs, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);

  Group group(make_gloo_transport(0, names_of(2), sockets));
  close(sockets[1]);
  std::thread peer([&group, theirs, own = Random(random())]() mutable {
    char bytes[4096];
    for (ssize_t count; (count = read(theirs, bytes, sizeof bytes)) > 0;) {
      damage(own, bytes, static_cast<uint64_t>(count), 150);
      const ssize_t first = static_cast<ssize_t>(own() % count);  // Headers may arrive in pieces.
      if (write(theirs, bytes, first) < 0 || write(theirs, bytes + first, count - first) < 0) break;
    }
    group.transport().fail(Failure(Fault::kLost, "gone"));  // As the watchdog would.
  });
  const char* outcome = run_collectives(random, group);
  shutdown(theirs, SHUT_RD);
  peer.join();
  const linger reset{1, 0};  // Leaves no port waiting.
  setsockopt(theirs, SOL_SOCKET, SO_LINGER, &reset, sizeof reset);
  close(theirs);
  return outcome;
}
#endif

// The peer has died, and has left anything at all in its status and in its outboxes.
const char* fuzz_shared_memory(Random& random) {
  static char* const memory = static_cast<char*>(std::aligned_alloc(4096, ShmTransport::memory_bytes(2)));
  char* peers_status = memory + ShmTransport::memory_bytes(1);
  std::memset(memory, 0, 8192);
  std::memset(peers_status, static_cast<int>(random() % 2 * random()), 4096);
  damage(random, peers_status, 512, 3);
  const auto step = static_cast<uint32_t>(random() % 4 ? random() % 3 : edge_case(random));
  std::memcpy(peers_status, &step, sizeof step);
  if (random() % 2) std::memset(peers_status + 8, 0, 2 * sizeof(Header));
  Group group(std::make_unique<ShmTransport>(memory, 0, names_of(2), [](int) { return false; }));
  return run_collectives(random, group);
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 3) return 2;
  std::signal(SIGPIPE, SIG_IGN);  // As in Python.
  const uint64_t first = std::strtoull(arguments[1], nullptr, 10), seeds = std::strtoull(arguments[2], nullptr, 10);
  std::map<std::string, int> outcomes;
  for (uint64_t seed = first; seed < first + seeds; ++seed) {
    Random random(seed);
    ++outcomes[std::string("counts: ") + fuzz_counts(random)];
    if (seed % 4 == 0) ++outcomes[std::string("shared memory: ") + fuzz_shared_memory(random)];
#ifdef WITH_GLOO
    if (seed % 4 == 1) ++outcomes[std::string("gloo: ") + fuzz_gloo(random)];
#endif
  }
  for (const auto& [outcome, times] : outcomes) std::printf("%s: %d\n", outcome.c_str(), times);
}
