/* The commands of `muster`. To add one, give it a file, and list it here and in main.c. */
#ifndef CLI_COMMANDS_H
#define CLI_COMMANDS_H

#include "cli/lib/cli.h"

extern const struct command abort_command, demo_command, doctor_command, history_command,
    metrics_command, report_command, run_command, status_command, top_command, trace_command,
    wait_command, why_command;
extern const struct command bench_command; /* In bench/command.c. */

/* The table of `muster status`, which the demo shows too: a row for each barrier, and then a line
 * for each verdict, skewed clock and set of channels. */
void status_print_table(const struct response *response);

#endif
