/* Running ranks and other programs, for run, demo, doctor and bench. */
#ifndef CLI_LIB_LAUNCH_H
#define CLI_LIB_LAUNCH_H

#include <sys/types.h>

#include "cli/lib/cli.h"

/* system.c: files */

/* Short enough that a socket's path inside the folder still fits. */
#define TEMP_DIR_SIZE 72

/* Makes a fresh 0700 folder, or says on stderr why not. */
bool temp_dir_create(char folder[TEMP_DIR_SIZE]);

/* Removes the folder with all that is in it. Follows no links. */
void temp_dir_remove(const char *folder);

/* Read the start of a file as text, which is empty after an error. Return text. */
char *file_read_start(int fd, char *text, size_t size);
char *path_read_start(const char *path, char *text, size_t size);

/* Cuts the text at its first line end. Returns text. */
char *first_line(char *text);

/* system.c: child processes */

#define CHILD_DEV_NULL (-1) /* As a stream. */

struct child_setup {
    const char *const *argv;
    const char *const *env[2]; /* Changes, in order: "NAME=VALUE" sets, "NAME" unsets. Or NULL. */
    int streams[3];            /* Its stdin, stdout and stderr. */
    pid_t group;               /* The process group to join. 0: the caller's. */
    bool is_detached;          /* In a session of its own, with no other descriptors. */
    bool dies_with_parent;
};

/* Returns the pid, or -errno if the program could not be started. */
pid_t child_start(const struct child_setup *setup);

/* The exit status, or 128 plus the signal, as a shell gives it. */
int child_status(int wait_status);

/* Waits for the process to end, and reaps it. Then *status, unless status is NULL, is as
 * child_status() gives it. Returns false at the deadline. */
bool child_await(pid_t pid, uint64_t deadline_ns, int *status);

/* Runs a short program on the given input, and keeps the start of its stdout and stderr. Returns
 * its status, or -errno. */
int child_capture(const char *const *argv, const char *const *env, const char *input, char *output,
                  size_t size);

/* Stores up to `room` of this process's living children. Returns how many it stored. */
size_t children_list(pid_t *children, size_t room);

/* How many hardware threads this process may run on. */
int cores_allowed(void);

/* system.c: Muster's other programs. They are found from this program's folder, so a build or an
 * install can be moved. `built` is a path in the build folder, such as "daemon/musterd". */

bool program_find(const char *built, char path[PATH_MAX]);

/* The same, but says so on stderr if the program is not there. */
bool program_require(const char *built, char path[PATH_MAX]);

/* Finds a worker, and asks how many cards it can use. -1: it is not there, or does not load. */
int worker_count_cards(const char *built, char path[PATH_MAX]);

/* supervisor.c: lets a command clean up however it is ended, even by SIGKILL.
 *
 * The process that the user started forks, and as the parent only forwards signals through a pipe.
 * The work runs in the child, the supervisor, which has a process group of its own and blocks all
 * signals. */

/* Runs work() in the supervisor, with a daemon at $MUSTER_SOCKET, which is started if none runs.
 * Returns work()'s exit status. Only work() may call the next three functions and launch_run(). */
int supervisor_run(int (*work)(void *context), void *context);

struct forwarded_signal {
    int number;              /* 0: none. SIGKILL: the parent is gone. */
    bool is_for_whole_group; /* From the terminal, so ranks in the parent's group got it too. */
};

/* Sleeps until a child ends, the parent gets a signal, or the deadline. */
struct forwarded_signal supervisor_wait(uint64_t deadline_ns);

/* The signal that asked the command to end, or 0. */
int supervisor_stop_signal(void);

/* The process group for ranks to join: the parent's, which may use the terminal. 0 without a
 * terminal: then the parent's group is usually orphaned, and if a rank ended in it, Linux would
 * send SIGHUP to its stopped members. */
pid_t supervisor_terminal_group(void);

/* launch.c: the ranks of one job */

#define LAUNCH_GRACE_S 10
#define LAUNCH_JOB_SIZE 64

struct launch {
    const char *const *argv;
    const char *const *env; /* Changes to each rank's variables, as in child_setup. Or NULL. */
    const char *job;
    int ranks;
    int out_fd;
    int error_fd;
    uint64_t grace_ns; /* How long ranks may go on after one has failed. UINT64_MAX: forever. */
    bool is_under_mps; /* No rank gets a signal, whatever happens: a kill can hang the card. */
    bool is_quiet;     /* Failed ranks are not reported. */
    /* Called often while ranks run, unless NULL. A rank that has ended has pid 0. */
    void (*watch)(void *context, const pid_t *pids);
    void *context;
};

/* A launch with the usual settings, and this process's stdout and stderr. */
struct launch launch_of(const char *const *argv, const char *job, int ranks);

/* Makes a job name that starts with `stem` and that no other job has. Returns job. */
char *launch_name_job(const char *stem, char job[LAUNCH_JOB_SIZE]);

/* Returns once the ranks, and all that they started, have ended: 0, or a failed rank's status. */
int launch_run(const struct launch *launch);

/* launch.c: NVIDIA's Multi-Process Service, which lets processes on one card run kernels at once */

#define MPS_CONTROL "nvidia-cuda-mps-control"

struct mps {
    char folder[TEMP_DIR_SIZE];
    char pipe_is[TEMP_DIR_SIZE + 32]; /* The variables for its clients, as NAME=VALUE. */
    char log_is[TEMP_DIR_SIZE + 32];
};

/* Whether CUDA processes that start now might join someone's MPS. If so, never kill them. */
bool mps_may_be_on(void);

/* Starts a private MPS. Returns 0, and the caller must call mps_stop(); or -ENOENT if MPS is not
 * installed; or another error, having said why. */
int mps_start(struct mps *mps);
void mps_stop(const struct mps *mps);

#endif
