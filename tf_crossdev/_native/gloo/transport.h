// The gloo engine's Transport: Gloo's TCP transport carries the messages.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "../core/transport.h"

namespace crossdev {

// `connections` are connected TCP sockets, by rank. They stay the caller's.
std::unique_ptr<Transport> make_gloo_transport(int rank, std::vector<std::string> names, const int* connections);

}  // namespace crossdev
