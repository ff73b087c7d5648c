/* muster metrics: the daemon's totals, in Prometheus's text format or as JSON. */
#include <string.h>

#include "cli/commands.h"

/* A line of the text is `name value`, or `name{key="label"} value`. */
static void sample_add(json_t *samples, const char *line)
{
    char name[128], key[64], label[64];
    int fields = sscanf(line, "%127[a-z0-9_]{%63[a-z_]=\"%63[^\"]", name, key, label);
    const char *space = strrchr(line, ' ');
    json_t *value = fields >= 1 && space ? json_loads(space, JSON_DECODE_ANY, NULL) : NULL;
    if (!value)
        return;
    json_t *labels = fields == 3 ? json_pack("{so}", key, text_json(label)) : json_object();
    json_array_append_new(samples,
                          json_pack("{ss so so}", "name", name, "labels", labels, "value", value));
}

static void metrics_print(char *text, bool as_json)
{
    json_t *samples = as_json ? json_array() : NULL;
    for (const char *line; (line = strsep(&text, "\n"));) {
        if (as_json)
            sample_add(samples, line);
        else if (line[0])
            print_line(COLOUR_NONE, "%s", line);
    }
    if (as_json)
        print_json(json_pack("{so}", "metrics", samples));
}

static int metrics_main(int argc, char **argv)
{
    static const struct option options[] = {
        { "json", no_argument, NULL, 'j' },
        { "socket", required_argument, NULL, 's' },
        COMMAND_HELP_OPTION,
        { 0 },
    };
    const char *socket = NULL;
    bool as_json = false;
    for (int option; (option = command_option(argc, argv, ":h", options)) != -1;) {
        if (option == 's')
            socket = optarg;
        else
            as_json = true;
    }
    command_end(argc, argv);

    struct response response;
    muster_code code = request_metrics(socket, &response);
    if (code != MUSTER_OK)
        return response_fail(&response, code);
    metrics_print(response.metrics, as_json);
    response_free(&response);
    return EXIT_OK;
}

const struct command metrics_command = {
    .name = "metrics",
    .summary = "Print the host's totals for Prometheus",
    .help = "Usage: muster metrics [OPTION...]\n\n"
            "Prints the daemon's metrics in Prometheus's text format. They are totals over all\n"
            "users, and name no user, job or barrier.\n\n"
            "  --json         print the samples as JSON\n"
            "  --socket PATH  ask the daemon there\n\n"
            "Example:\n"
            "  muster metrics | grep muster_barriers\n",
    .run = metrics_main,
};
