/* Starting and watching child processes. */
#ifndef CLI_PROCESS_H
#define CLI_PROCESS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#define PROCESS_NULL (-1) /* As a stream: /dev/null. */

struct process_setup {
    const char *const *argv;
    const char *const *env[2]; /* Changes, in order: "NAME=VALUE" sets, "NAME" unsets. Or NULL. */
    int streams[3];            /* Its stdin, stdout and stderr. */
    pid_t group;               /* The process group to join. 0: this one's. */
    bool is_detached;          /* In a session of its own, with no other descriptors. */
    bool dies_with_parent;
};

/* Returns the pid, or -errno if the program could not be started. */
pid_t process_start(const struct process_setup *setup);

/* The exit status, or 128 plus the signal, as a shell gives it. */
int process_status(int wait_status);

/* Waits for any process to end, and reaps it if it is a child. Then *status, unless status is NULL,
 * is as process_status() gives it. Returns false at the deadline. */
bool process_await(pid_t pid, uint64_t deadline_ns, int *status);

/* Runs a short program on the given input, and keeps the start of its stdout and stderr. Returns
 * its status, or -errno. */
int process_ask(const char *const *argv, const char *const *env, const char *input, char *output,
                size_t size);

/* Stores up to `room` of this process's living children. Returns how many it stored. */
size_t process_children(pid_t *children, size_t room);

/* How many hardware threads this process may run on. */
int process_cores(void);

#endif
