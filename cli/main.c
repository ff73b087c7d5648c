/* muster: finds the command and runs it. */
#include <locale.h>
#include <stdio.h>
#include <string.h>

#include "cli/commands.h"
#include "common/util/process.h"

static const struct command *const commands[] = {
    &run_command,     &exec_command,    &wait_command,  &status_command, &why_command,
    &top_command,     &history_command, &trace_command, &report_command, &abort_command,
    &metrics_command, &doctor_command,  &demo_command,  &bench_command,  NULL,
};

static void print_help(FILE *to)
{
    fputs("Usage: muster COMMAND [OPTION...]\n\n"
          "Muster is a barrier for GPUs and the processes that drive them.\n\n"
          "Commands:\n",
          to);
    for (const struct command *const *command = commands; *command; command++)
        fprintf(to, "  %-8s %s\n", (*command)->name, (*command)->summary);
    fputs("\n'muster COMMAND --help' explains one, and 'muster --version' gives the version.\n\n"
          "Exit status: 0 fine, 1 failed, 2 wrong usage, 3 no daemon, 4 denied.\n\n"
          "Example:\n"
          "  muster run -n 4 -- ./solver\n",
          to);
}

int main(int argc, char **argv)
{
    descriptor_reserve_streams();
    setlocale(LC_CTYPE, "C.UTF-8"); /* For the width of names in tables. */
    if (argc < 2) {
        print_help(stderr);
        return EXIT_USAGE;
    }
    if (!strcmp(argv[1], "--help") || !strcmp(argv[1], "-h") || !strcmp(argv[1], "help")) {
        print_help(stdout);
        return print_finish(EXIT_OK);
    }
    if (!strcmp(argv[1], "--version")) {
        puts("muster " MUSTER_VERSION);
        return print_finish(EXIT_OK);
    }
    for (const struct command *const *command = commands; *command; command++) {
        if (!strcmp(argv[1], (*command)->name))
            return print_finish(command_run(*command, argc - 1, argv + 1));
    }
    print_stderr("there is no command '%s'; try 'muster --help'", argv[1]);
    return EXIT_USAGE;
}
