// A device for Gloo's TCP transport that has neither a thread nor a port.
#pragma once

#include <gloo/transport/tcp/device.h>

#include <memory>

namespace crossdev {

std::shared_ptr<gloo::transport::tcp::Device> make_device();

}  // namespace crossdev
