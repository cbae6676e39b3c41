// The gloo engine's Medium: Gloo's TCP transport carries the messages.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "../core/medium.h"

namespace crossdev {

// `connections` are connected TCP sockets, by rank. They stay the caller's.
std::unique_ptr<Medium> make_gloo_medium(int rank, std::vector<std::string> names, const int* connections);

}  // namespace crossdev
