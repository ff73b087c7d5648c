/* Who keeps a barrier waiting, what each of them is doing, and who keeps those waiting in turn. */
#ifndef CLI_INQUIRY_BLOCKAGE_H
#define CLI_INQUIRY_BLOCKAGE_H

#include "cli/inquiry/record.h"

#define WAIT_GRAPH_NODES_MAX 16

enum missing_state {
    MISSING_DEAD,
    MISSING_LEFT,
    MISSING_STOPPED,
    MISSING_NEVER_JOINED,
    MISSING_WAITING_ELSEWHERE,
    MISSING_ENQUEUED,
    MISSING_NOT_ENQUEUED,
    MISSING_NOT_ARRIVED /* A host rank that runs. */
};

struct missing_rank {
    uint32_t rank;
    enum missing_state state;
    const Muster__Barrier *elsewhere; /* Where its process waits, or NULL. */
};

/* The wait at one barrier: the present one, or the one at the time of a break. */
struct wait_node {
    const Muster__Barrier *barrier;
    uint32_t channel;
    uint64_t generation;
    uint64_t since_ns; /* 0: nobody waited. */
    struct missing_rank *missing;
    size_t count;
};

struct cycle_step {
    const Muster__Barrier *barrier;
    uint32_t rank; /* Is missing there, and waits at the next step's barrier. */
};

struct wait_graph {
    uint64_t since_error_ns; /* Of the first one's since_ns, if that is by another host's clock. */
    struct wait_node nodes[WAIT_GRAPH_NODES_MAX]; /* The first is the record's own. */
    size_t count;
    struct cycle_step cycle[WAIT_GRAPH_NODES_MAX];
    size_t cycle_length;
};

/* Whether the barrier is broken, or open with someone waiting. Only then it has a chain. */
bool info_is_blocked(const struct barrier_info *info);

void wait_graph_build(struct wait_graph *graph, const struct barrier_info *info);
void wait_graph_free(struct wait_graph *graph);

/* The rank's arrival at the blockage's generation, or NULL. */
const Muster__Arrival *wait_node_arrival(const struct wait_node *node, size_t rank);

/* As JSON has it, and as people read it. */
const char *missing_state_name(enum missing_state state);
const char *missing_state_text(enum missing_state state);

#endif
