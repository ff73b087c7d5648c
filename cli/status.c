/* muster status */
#include "cli/command.h"
#include "cli/print.h"
#include "cli/view.h"

static void print_details(const Muster__Barrier *barrier, const char *what,
                          void (*print_table)(const Muster__Barrier *))
{
    putchar('\n');
    print_line(COLOUR_BOLD, "%s of %s/%s", what, barrier->job, barrier->name);
    print_table(barrier);
}

static void print_tables(const struct response *response, bool with_ranks, bool with_channels)
{
    status_print_table(response);
    for (size_t i = 0; i < response->count; i++) {
        if (with_ranks)
            print_details(response->barriers[i], "Ranks", print_rank_table);
        if (with_channels && response->barriers[i]->n_channels)
            print_details(response->barriers[i], "Channels", print_channel_table);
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
    bool as_json = false, with_ranks = false, with_channels = false;
    const char *socket = NULL;
    for (int option; (option = command_option(argc, argv, ":h", options)) != -1;) {
        as_json |= option == 'j';
        with_ranks |= option == 'r';
        with_channels |= option == 'c';
        if (option == 's')
            socket = optarg;
    }
    const char *job = command_argument(argc, argv);
    command_end(argc, argv);

    struct response response;
    muster_code code = request_status(socket, job ? job : "", &response);
    if (code != MUSTER_OK)
        return response_fail(&response, code);
    if (as_json)
        print_json(status_json(&response));
    else if (response.count)
        print_tables(&response, with_ranks, with_channels);
    else
        print_line(COLOUR_NONE, "No barrier is open%s%s.", job ? " in job " : "", job ? job : "");
    response_free(&response);
    return EXIT_OK;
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
