// Linked in place of Gloo's transport/tcp/device.cc and loop.cc.
//
// Gloo's own device runs an event loop on a thread where any exception ends the process, and its
// unregisterDescriptor() throws from destructors. Here the thread that waits for a message polls
// the sockets itself (transport.cc), so there is nothing to register and every exception has a caller.
#include "device.h"

#include <gloo/transport/tcp/context.h>

namespace gloo::transport::tcp {

Device::Device(const struct attr& attr) : attr_(attr), interfaceSpeedMbps_(0) {}
Device::~Device() = default;

std::string Device::str() const { return "tcp"; }
const std::string& Device::getPCIBusID() const { return pciBusID_; }
int Device::getInterfaceSpeed() const { return interfaceSpeedMbps_; }

std::shared_ptr<transport::Context> Device::createContext(int rank, int size) {
  return std::make_shared<Context>(shared_from_this(), rank, size);
}

void Device::registerDescriptor(int, int, Handler*) {}
void Device::unregisterDescriptor(int, Handler*) {}

}  // namespace gloo::transport::tcp

namespace crossdev {

// Every pair of Gloo's starts by listening at its device's address. This one is an unnamed Unix
// socket, which the pair closes at once without accepting anybody.
std::shared_ptr<gloo::transport::tcp::Device> make_device() {
  gloo::transport::tcp::attr where;
  where.ai_family = AF_UNIX;
  where.ai_socktype = SOCK_STREAM | SOCK_CLOEXEC;
  where.ai_protocol = 0;
  where.ai_addr = {};
  where.ai_addr.ss_family = AF_UNIX;
  where.ai_addrlen = sizeof(sa_family_t);
  return std::make_shared<gloo::transport::tcp::Device>(where);
}

}  // namespace crossdev
