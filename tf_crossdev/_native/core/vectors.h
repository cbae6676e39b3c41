// Compiles a function for several sets of vector instructions, and picks one when it is loaded.
#pragma once

#include <cstdint>  // For __GLIBC__.

// The dispatcher of target_clones runs before ThreadSanitizer has started, and musl has none.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__SANITIZE_THREAD__)
#define CROSSDEV_DISPATCHED 1
#define CROSSDEV_CLONES __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define CROSSDEV_CLONES
#endif
// Forced, because only what is inlined into a clone is compiled for that clone's instructions.
#define CROSSDEV_INLINE inline __attribute__((always_inline))
