/* What Linux says about other processes, and guards for this process's descriptors. Pids are those
 * of the caller's pid namespace. */
#ifndef COMMON_UTIL_PROCESS_H
#define COMMON_UTIL_PROCESS_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

/* Identifies a process. Pids are reused, but never with the same start time. The pair also marks a
 * point in the order in which processes start: see process_started_by(). */
struct process {
    uint64_t start_ticks; /* Since boot. 0: unknown. */
    pid_t pid;            /* 0: the process is outside the caller's pid namespace. */
};

enum process_state {
    PROCESS_RUNNING, /* Also for a process that the caller cannot see. */
    PROCESS_STOPPED,
    PROCESS_GONE
};

/* As gettid(), which glibc has only from 2.30. */
pid_t process_thread_id(void);

struct process process_identify(pid_t pid);

/* Whether both are one process. False if the pids are 0, since processes outside the caller's
 * namespace cannot be told apart. */
bool process_is_same(struct process a, struct process b);

enum process_state process_state(struct process process);

/* The inode number of this process's namespace of a kind, such as "pid". 0: unknown. */
uint64_t process_namespace(const char *kind);

bool process_ignores(pid_t pid, int signal_number);

/* 0 if the process is gone or hidden, or its parent is outside the caller's pid namespace. */
pid_t process_parent(pid_t pid);

/* The nearest ancestor of `pid` whose name contains `name`, or whose pid is `or_pid`. 0 if there is
 * none. */
pid_t process_ancestor(pid_t pid, const char *name, pid_t or_pid);

/* The present, as a point that process_started_by() can compare with. */
struct process process_newest(void);

/* Whether the process had started by that point. False if that is unknown. */
bool process_started_by(struct process process, struct process point);

/* Call it before making or receiving a descriptor. A new one takes the lowest free number, and if
 * that is a closed standard stream's, the program's output would land in it. So each closed stream
 * gets a placeholder, on which reads and writes still fail and which no exec inherits. */
void descriptor_reserve_streams(void);

/* A number that identifies the file behind fd, or 0 if fd is closed. The library needs it because a
 * program may close all descriptors, as closefrom() does, and then use their numbers again. */
uint64_t descriptor_identity(int fd);

/* Closes fd only if its descriptor_identity() is still `identity`. */
void descriptor_close(int fd, uint64_t identity);

#endif
