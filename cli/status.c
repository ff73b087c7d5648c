/* muster status */
#include "cli/command.h"
#include "cli/print.h"
#include "cli/view.h"

static void print_details(const Muster__Barrier *barrier, const char *what,
                          void (*view)(const Muster__Barrier *))
{
    putchar('\n');
    print_line(COLOUR_BOLD, "%s of %s/%s", what, barrier->job, barrier->name);
    view(barrier);
}

static void print_tables(const struct answer *answer, bool with_seats, bool with_channels)
{
    view_barriers(answer);
    for (size_t i = 0; i < answer->count; i++) {
        if (with_seats)
            print_details(answer->barriers[i], "Ranks", view_seats);
        if (with_channels && answer->barriers[i]->n_channels)
            print_details(answer->barriers[i], "Channels", view_channels);
    }
}

static int status_main(int argc, char **argv)
{
    static const struct option options[] = {
        { "json", no_argument, NULL, 'j' },
        { "ranks", no_argument, NULL, 'r' },
        { "channels", no_argument, NULL, 'c' },
        { "socket", required_argument, NULL, 's' },
        COMMAND_HELP_OPTION,
        { 0 },
    };
    bool as_json = false, with_seats = false, with_channels = false;
    const char *socket = NULL;
    for (int option; (option = command_option(argc, argv, ":h", options)) != -1;) {
        as_json |= option == 'j';
        with_seats |= option == 'r';
        with_channels |= option == 'c';
        if (option == 's')
            socket = optarg;
    }
    const char *job = command_word(argc, argv);
    command_end(argc, argv);

    struct answer answer;
    muster_code code = ask_status(socket, job ? job : "", &answer);
    if (code != MUSTER_OK)
        return answer_fail(&answer, code);
    if (as_json)
        print_json(view_json(&answer));
    else if (answer.count)
        print_tables(&answer, with_seats, with_channels);
    else
        print_line(COLOUR_NONE, "No barrier is open%s%s.", job ? " in job " : "", job ? job : "");
    answer_free(&answer);
    return EXIT_FINE;
}

const struct command status_command = {
    .name = "status",
    .summary = "Show the open barriers, and who is missing",
    .help = "Usage: muster status [JOB] [OPTION...]\n\n"
            "Shows your open barriers, or those of one job. Administrators see everyone's.\n\n"
            "  --ranks        add a table of each barrier's ranks\n"
            "  --channels     add a table of each barrier's channels\n"
            "  --json         print everything as JSON\n"
            "  --socket PATH  ask the daemon there\n\n"
            "Example:\n"
            "  muster status train-7 --ranks\n",
    .run = status_main,
};
