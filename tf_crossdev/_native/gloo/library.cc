// The gloo engine's entry points.
#include "../binding/library.h"

#include "transport.h"

namespace crossdev {

const char* const kOpPrefix = "CrossDevGloo";

void register_own_kernels(const std::string&) {}

// `connections` are sockets, by rank. They stay the caller's.
CROSSDEV_EXPORT const char* crossdev_open_gloo(int rank, int workers, const char** names, int64_t* id,
                                               const int* connections) {
  return error_of([&] { *id = add_group(make_gloo_transport(rank, strings(names, workers), connections)); });
}

}  // namespace crossdev
