/* The commands of `muster`. To add one, give it a file, and list it here, in main.c and in
 * meson.build. */
#ifndef CLI_COMMANDS_H
#define CLI_COMMANDS_H

#include "cli/lib/cli.h"

extern const struct command abort_command, demo_command, doctor_command, exec_command,
    history_command, metrics_command, report_command, run_command, status_command, top_command,
    trace_command, wait_command, why_command;
extern const struct command bench_command; /* In bench/command.c. */

/* Prints the table of `muster status`, which the demo shows too. It has a row for each barrier.
 * Below it comes a line for each verdict, each skewed clock and each barrier with several
 * channels. */
void status_print_table(const struct response *response);

#endif
