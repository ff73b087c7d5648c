/* Lets a command clean up however it is ended, even by SIGKILL.
 *
 * The process that the user started stays in front, and only passes signals on. The work runs in a
 * child, the guard, which has a process group of its own and is interrupted by no signal. */
#ifndef CLI_GUARD_H
#define CLI_GUARD_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

/* Runs work() in the guard, with a daemon at $MUSTER_SOCKET. Returns its exit status. */
int supervisor_run(int (*work)(void *context), void *context);

/* The rest is for the guard. */

struct forwarded_signal {
    int number;              /* 0: none. SIGKILL: the front is gone. */
    bool is_for_whole_group; /* From the terminal, so the front's process group has it already. */
};

/* Sleeps until a child ends, the front gets a signal, or the deadline. */
struct forwarded_signal supervisor_wait(uint64_t deadline_ns);

/* The signal that asked the command to end, or 0. */
int supervisor_stop_signal(void);

/* The front's process group, which is the one that may use the terminal; or 0 without one. A
 * group with no terminal is usually orphaned, and if a rank ended in it, Linux would hang up on its
 * stopped members. */
pid_t supervisor_terminal_group(void);

#endif
