/* Replaces clock_gettime() for the whole program, the library included. */
#ifndef TESTS_FAKE_CLOCK_H
#define TESTS_FAKE_CLOCK_H

#include <stdint.h>

/* The wall clock stands at frozen_ns, or with 0 runs, and is then moved by offset_ns. */
void fake_clock_set(uint64_t frozen_ns, int64_t offset_ns);

/* Moves the wall clock further, for the calling thread alone. */
void fake_clock_set_thread(int64_t offset_ns);

#endif
