/* The emulated machine, which the variables in docs/internals/testing.md describe.
 *
 * A card is a number that means the same in every process. A device is a process's own number for a
 * card that it sees. */
#ifndef TESTS_EMULATOR_MACHINE_H
#define TESTS_EMULATOR_MACHINE_H

#include <stdint.h>

#include <string>
#include <vector>

namespace emulator
{

constexpr int most_cards = 8;

enum class link_kind {
    none,
    pcie, /* Peer access without native atomics. */
    full
};

struct machine {
    bool is_amd;
    bool has_mps;
    bool tells_timer_rate;
    bool has_stale_memory; /* hipMalloc's is not coherent between cards. */
    bool blocks_launches;
    int lanes;
    size_t largest_allocation;
    uint64_t tick_ns; /* 0: the timer stands still. */
    int64_t drift_ppm;
    std::string links;
    std::string lossy;
    std::vector<int> granted; /* The cards in this process's cgroup. */
    std::vector<int> visible; /* By device. */

    link_kind link(int card, int peer) const;
    bool loses_stores(int from, int to) const;
    bool is_granted(int card) const;
    uint64_t timer_ticks(int card) const;
};

constexpr int amd_timer_kilohertz = 100000;

const machine &this_machine();

/* A UUID is this byte 15 times, and then the card. */
constexpr uint8_t uuid_byte = 0xee;

uint64_t monotonic_ns();

} // namespace emulator

#endif
