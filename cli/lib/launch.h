/* Running ranks and other programs, for run, exec, demo, doctor and bench. */
#ifndef CLI_LIB_LAUNCH_H
#define CLI_LIB_LAUNCH_H

#include <signal.h>
#include <sys/types.h>

#include "cli/lib/cli.h"

/* system.c: files */

/* Room for a temporary folder's path. It is small, so that the path of a socket in that folder
 * stays within the limit for Unix sockets. */
#define TEMP_DIR_SIZE 72

/* Makes a fresh 0700 folder, or says on stderr why not. */
bool temp_dir_create(char folder[TEMP_DIR_SIZE]);

/* Removes the folder with all that is in it. Follows no links. */
void temp_dir_remove(const char *folder);

/* Both read the start of a file into `text`, and return `text`. It is empty after an error. */
char *file_read_start(int fd, char *text, size_t size);
char *path_read_start(const char *path, char *text, size_t size);

/* Cuts the text at its first line end. Returns text. */
char *first_line(char *text);

/* system.c: child processes */

#define CHILD_DEV_NULL (-1) /* In child_setup.streams: /dev/null. */

struct child_setup {
    const char *const *argv;
    /* Two lists of changes to the environment, applied in order. "NAME=VALUE" sets a variable, and
     * "NAME" unsets it. Each list ends with NULL, or is NULL. */
    const char *const *env[2];
    int streams[3];   /* Descriptors for the child's stdin, stdout and stderr. */
    pid_t group;      /* The process group to join. 0: the caller's. */
    bool is_detached; /* The child gets a new session, and inherits only `streams`. */
    bool dies_with_parent;
    const sigset_t *blocked; /* The child's signal mask. NULL: it blocks none. */
};

/* Returns the pid, or -errno if the program could not be started. */
pid_t child_start(const struct child_setup *setup);

/* The exit status, or 128 plus the signal, as a shell gives it. */
int child_status(int wait_status);

/* Waits for the process to end, and reaps it. Then *status, unless status is NULL, is as
 * child_status() gives it. Returns false at the deadline. */
bool child_await(pid_t pid, uint64_t deadline_ns, int *status);

/* Runs a short-lived program with `input` as its stdin, and stores the start of its stdout and
 * stderr in `output`. Returns its status as child_status() gives it, or -errno. */
int child_capture(const char *const *argv, const char *const *env, const char *input, char *output,
                  size_t size);

/* Stores up to `room` of this process's living children. Returns how many it stored. */
size_t children_list(pid_t *children, size_t room);

/* Closes every descriptor but stderr and those that are `kept`. Stdin and stdout become
 * /dev/null. */
void descriptors_let_go(const int *kept, size_t count);

/* How many hardware threads this process may run on. */
int cores_allowed(void);

/* system.c: Muster's other programs. They are found from this program's folder, so a build or an
 * install can be moved. `built` is a path in the build folder, such as "daemon/musterd". */

bool program_find(const char *built, char path[PATH_MAX]);

/* As program_find(), for a library or a folder. The path has no link or ".." in it. */
bool installed_find(const char *built, bool is_folder, char path[PATH_MAX]);

/* As program_find(), but prints an error on stderr if the program is not there. */
bool program_require(const char *built, char path[PATH_MAX]);

/* Finds a worker as program_find() does, and runs it to ask how many cards it can use. Returns -1
 * if the worker is not there, or fails to run. */
int worker_count_cards(const char *built, char path[PATH_MAX]);

/* autostart.c: getting a daemon */

/* Connects to the daemon. If none runs, one is started where clients look: at $MUSTER_SOCKET, or
 * else at socket_on_demand_path(). may_move allows a temporary folder if that fails. After
 * MUSTER_OK the caller closes *fd, and until then the daemon does not exit for being idle. */
muster_code daemon_get(bool may_move, int *fd, char socket[SOCKET_PATH_SIZE],
                       char error[SOCKET_ERROR_SIZE]);

/* The same for a socket from socket_rename(). A new daemon gets these options and changes to
 * its environment. Both lists end with NULL, or are NULL. */
#define DAEMON_OPTIONS_MOST 8 /* With the NULL. */
muster_code daemon_get_at(const char *socket, const char *const *options, const char *const *env,
                          int *fd, char error[SOCKET_ERROR_SIZE]);

/* supervisor.c: lets a command clean up however it is ended, even by SIGKILL.
 *
 * The process that the user started forks, and as the parent only forwards signals through a pipe.
 * The work runs in the child, the supervisor, which has a process group of its own and blocks all
 * signals. */

/* Runs work() in the supervisor, and returns its exit status. Meanwhile $MUSTER_SOCKET names a
 * running daemon, which is started if there is none. Only work() may call launch_run() and the
 * other supervisor_*() functions. */
int supervisor_run(int (*work)(void *context), void *context);

struct forwarded_signal {
    int number;              /* 0: no signal. SIGKILL: the parent is gone. */
    bool is_for_whole_group; /* From the terminal, so ranks in the parent's group got it too. */
};

/* Sleeps until a child ends, the parent gets a signal, or the deadline. */
struct forwarded_signal supervisor_wait(uint64_t deadline_ns);

/* The signal that asked the command to end, or 0. */
int supervisor_stop_signal(void);

/* The process group for ranks to join: the parent's, so that they may use the terminal. Without a
 * terminal it is 0, and ranks stay in the supervisor's group. The parent's group is then usually an
 * orphaned process group, and if a rank ended in it, Linux would send SIGHUP to its stopped
 * members. */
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
    bool is_under_mps; /* Never signal a rank, since a kill under MPS can hang the card. */
    bool is_quiet;     /* Print nothing about ranks that fail. */
    /* Called often while ranks run, unless NULL. A rank that has ended has pid 0. */
    void (*watch)(void *context, const pid_t *pids);
    void *context;
};

/* A launch with the usual settings, and this process's stdout and stderr. */
struct launch launch_of(const char *const *argv, const char *job, int ranks);

/* Makes a job name that starts with `stem` and that no other job has. Returns job. */
char *launch_name_job(const char *stem, char job[LAUNCH_JOB_SIZE]);

/* Starts the ranks, and waits for them to end. Then it ends their orphans, except under MPS.
 * Returns 0, or the exit status of a rank that failed. */
int launch_run(const struct launch *launch);

/* launch.c: NVIDIA's Multi-Process Service, which lets processes on one card run kernels at once */

#define MPS_CONTROL "nvidia-cuda-mps-control"

struct mps {
    char folder[TEMP_DIR_SIZE];
    char pipe_is[TEMP_DIR_SIZE + 32]; /* For processes that join this MPS, as NAME=VALUE. */
    char log_is[TEMP_DIR_SIZE + 32];
};

/* Whether CUDA processes that start now might join someone's MPS. If so, never kill them. */
bool mps_may_be_on(void);

/* Starts an MPS that only this command uses. Returns 0, after which the caller must call
 * mps_stop(). Returns -ENOENT if MPS is not installed, and -EIO after printing any other error. */
int mps_start(struct mps *mps);
void mps_stop(const struct mps *mps);

#endif
