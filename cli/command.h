/* What the commands of `muster` share. To add one, define it and list it in main.c. */
#ifndef CLI_COMMAND_H
#define CLI_COMMAND_H

#include <getopt.h>
#include <stdbool.h>

enum exit_status {
    EXIT_OK = 0,
    EXIT_FAILED = 1, /* A barrier is broken or late, or the work itself failed. */
    EXIT_USAGE = 2,
    EXIT_NO_DAEMON = 3,
    EXIT_DENIED = 4,
    EXIT_SIGNAL_BASE = 128
};

struct command {
    const char *name;
    const char *summary;
    const char *help;
    int (*run)(int argc, char **argv); /* argv[0] is the name. Returns the exit status. */
};

extern const struct command abort_command, bench_command, demo_command, run_command, status_command;
extern const struct command doctor_command, metrics_command, wait_command;
extern const struct command history_command, report_command, top_command, trace_command,
    why_command;

/* Runs the command, and makes it the one that the calls below speak of. */
int command_run(const struct command *command, int argc, char **argv);

/* getopt_long() that deals with --help and with wrong options, by exiting. `letters` starts with
 * ":", or with "+:" to stop at the first word. `options` includes COMMAND_HELP_OPTION. */
#define COMMAND_HELP_OPTION                                                                        \
    {                                                                                              \
        "help", no_argument, NULL, 'h'                                                             \
    }
int command_option(int argc, char **argv, const char *letters, const struct option *options);

/* Exits with EXIT_USAGE, saying what is wrong and where the help is. */
__attribute__((format(printf, 1, 2), noreturn)) void command_usage_error(const char *format, ...);

/* The whole number that `option` was given. Any other text is a misuse. */
int command_number(const char *option, const char *text, int least, int most);

/* The next word after the options, or NULL. A word beyond the last is a misuse. */
char *command_argument(int argc, char **argv);
void command_end(int argc, char **argv);

#endif
