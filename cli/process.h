/* Starting and watching child processes. */
#ifndef CLI_PROCESS_H
#define CLI_PROCESS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#define CHILD_DEV_NULL (-1) /* As a stream: /dev/null. */

struct child_setup {
    const char *const *argv;
    const char *const *env[2]; /* Changes, in order: "NAME=VALUE" sets, "NAME" unsets. Or NULL. */
    int streams[3];            /* Its stdin, stdout and stderr. */
    pid_t group;               /* The process group to join. 0: this one's. */
    bool is_detached;          /* In a session of its own, with no other descriptors. */
    bool dies_with_parent;
};

/* Returns the pid, or -errno if the program could not be started. */
pid_t child_start(const struct child_setup *setup);

/* The exit status, or 128 plus the signal, as a shell gives it. */
int child_status(int wait_status);

/* Waits for any process to end, and reaps it if it is a child. Then *status, unless status is NULL,
 * is as child_status() gives it. Returns false at the deadline. */
bool child_await(pid_t pid, uint64_t deadline_ns, int *status);

/* Runs a short program on the given input, and keeps the start of its stdout and stderr. Returns
 * its status, or -errno. */
int child_capture(const char *const *argv, const char *const *env, const char *input, char *output,
                  size_t size);

/* Stores up to `room` of this process's living children. Returns how many it stored. */
size_t children_list(pid_t *children, size_t room);

/* How many hardware threads this process may run on. */
int cores_allowed(void);

#endif
