/* What Linux says about other processes. Pids are those of the daemon's namespace. */
#ifndef DAEMON_PROCESS_H
#define DAEMON_PROCESS_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

/* Pids are reused, but not together with their start. It also serves as a point in the order in
 * which processes start. */
struct process {
    uint64_t start_ticks; /* Since boot. 0: unknown. */
    pid_t pid;            /* 0: outside the daemon's namespace. */
};

enum process_state {
    PROCESS_RUNNING, /* Or hidden from the daemon. */
    PROCESS_STOPPED,
    PROCESS_GONE
};

struct process process_identify(pid_t pid);

/* False for processes that cannot be told apart. */
bool process_is_same(struct process a, struct process b);

enum process_state process_state(struct process process);

/* The present, as a point that process_started_by() can compare with. */
struct process process_newest(void);

/* False if that is unknown. */
bool process_started_by(struct process process, struct process point);

#endif
