/* The parts of `muster exec`. The process that the user starts only passes signals on and waits.
 * All that may block or fail runs in a second process, the monitor, so that it cannot harm the
 * job. */
#ifndef CLI_LIB_EXEC_H
#define CLI_LIB_EXEC_H

#include "cli/lib/launch.h"

/* adapters.c: the variables that load the adapters into a job */

/* Sets them in this process's environment. Returns why an adapter that is there, or that the
 * command needs, is not used. Otherwise an empty string. */
struct string adapters_enable(const char *command);

/* The adapters that this build or install lacks, as in "NCCL and MPI", or an empty string. */
struct string adapters_lacking(void);

/* job_daemon.c: a daemon for one job */

/* What the command and its environment say about the job's other hosts. */
struct meeting {
    bool spans_hosts;
    bool is_launched;   /* A launcher around `muster exec` says so. */
    bool is_host_given; /* By --first-host. */
    int32_t rank;       /* 0 on the first host. -1: the first host is the one that has `host`. */
    char host[256];     /* The first host, or empty. */
    char name[LIMIT_NAME + 1]; /* A port or a name, which tells the job from others of that host. */
};

/* It asks nobody, and so never blocks. first_host may be NULL. With a $MUSTER_SOCKET of the user's
 * choice, nothing counts as spanning hosts. */
struct meeting meeting_find(char *const *argv, const char *first_host);

struct job_daemon {
    struct meeting meeting;
    char socket[SOCKET_PATH_SIZE]; /* Empty: the job uses the usual daemon. */
    char names[17 * 128];          /* Of its private store. */
    bool hosts_store;
};

void job_daemon_choose(struct job_daemon *daemon, const struct meeting *meeting);

/* As daemon_get(), for a job that has a socket. */
muster_code job_daemon_get(const struct job_daemon *daemon, int *fd, char error[SOCKET_ERROR_SIZE]);

/* stacks.c: taking ranks' stacks with py-spy and eu-stack */

struct stack_taker {
    void (*give)(void *context, Muster__Stack *stack); /* Gets both kinds for each target. */
    bool (*is_called_off)(void *context);              /* Asked every few milliseconds. */
    void *context;
};

/* Returns once every stack has been given, if only as an error. No tool is left then. */
void stacks_take(Muster__StackTarget *const *targets, size_t count,
                 const struct stack_taker *taker);

/* frames.c: the text of a Stack. Each line is "FUNCTION (PLACE)", and a library's place starts with
 * ".../". Python's other threads follow the main one, each below a line "Thread NAME:". */

#define FRAMES_SIZE (LIMIT_REQUEST_BYTES - 64) /* Leaves room for the rest of a request. */

/* From the output of `py-spy dump --json`, and of `eu-stack -1 -m -s`. `out` is empty if that has
 * no frame. `program` is the path of the process's executable. */
void frames_of_python(const json_t *threads, pid_t pid, char out[FRAMES_SIZE]);
void frames_of_native(const char *output, const char *program, char out[FRAMES_SIZE]);

/* Where the first thread's frames end. */
const char *frames_first_thread_end(const char *frames);

/* The first thread's innermost frame in the user's own code. Failing that, it is the innermost that
 * is not Python's or PyTorch's, or else the innermost. NULL if there is no frame. */
const char *frames_own_line(const char *frames);

/* monitor.c */

/* What the wrapper sends on the monitor's connection, as one byte. */
enum monitor_order {
    ORDER_TERMINATING = 'T', /* SIGTERM is about to be passed on. The monitor answers when ready. */
    ORDER_ENDED_WELL = 'W',
    ORDER_ENDED_BADLY = 'B',
    ORDER_NOT_STARTED = 'N'
};

/* After ORDER_ENDED_WELL, the monitor sends a byte whenever other hosts still need this one. That
 * keeps the wrapper from ending, since a scheduler would then kill the daemon and its store. */

/* The longest that the wrapper awaits the answer to ORDER_TERMINATING. */
#define EXEC_SIGTERM_DELAY_NS (2 * NS_PER_S)

struct monitor_link {
    int fd;
    pid_t pid;
    char variable[64]; /* The value for MUSTER_EXEC. */
    /* The daemon's socket, if clients would not find it by themselves. Otherwise empty. */
    char socket[SOCKET_PATH_SIZE];
};

struct monitor_setup {
    bool expects_ranks; /* Say so if none was ever watched. */
    struct meeting meeting;
    pid_t attached; /* Not 0: there is no wrapper, and the monitor lives as long as this. */
};

/* Starts a monitor, and gives it a few seconds to get a daemon. A signal that makes `signals`
 * readable cuts that short, and it may be -1. Says on stderr why it returns false. */
bool monitor_start(const struct monitor_setup *setup, int signals, struct monitor_link *out);

/* Whether MUSTER_EXEC names a monitor that runs on this host. */
bool monitor_is_inherited(void);

/* Prints the text on stderr, unless the `muster exec` of another rank on this host has. */
void monitor_say_once(const char *text);

#endif
