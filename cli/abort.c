/* muster abort: has the daemon break a job's barriers. */
#include <limits.h>
#include <pwd.h>
#include <string.h>

#include "cli/commands.h"

static uint32_t user_id(const char *user)
{
    const struct passwd *entry = getpwnam(user);
    if (entry)
        return entry->pw_uid;
    if (user[strspn(user, "0123456789")])
        command_usage_error("there is no user '%s'", user);
    return (uint32_t)command_number("--user", user, 0, INT_MAX);
}

static void check_length(const char *what, const char *text, size_t limit)
{
    if (strlen(text) > limit)
        command_usage_error("the %s has %zu bytes, and at most %zu fit", what, strlen(text), limit);
}

static int abort_main(int argc, char **argv)
{
    static const struct option options[] = {
        { "reason", required_argument, NULL, 'r' },
        { "user", required_argument, NULL, 'u' },
        { "socket", required_argument, NULL, 's' },
        SCOPE_OPTION,
        COMMAND_HELP_OPTION,
        { 0 },
    };
    Muster__Abort abort = MUSTER__ABORT__INIT;
    const char *socket = NULL;
    enum scope scope = SCOPE_ALL;
    for (int option; (option = command_option(argc, argv, ":h", options)) != -1;) {
        if (option == 'r') {
            abort.reason = optarg;
        } else if (option == 'u') {
            abort.has_uid = true;
            abort.uid = user_id(optarg);
        } else if (option == 'H') {
            scope = SCOPE_HOST;
        } else {
            socket = optarg;
        }
    }
    abort.job = command_argument(argc, argv);
    char *name = command_argument(argc, argv);
    command_end(argc, argv);
    if (!abort.job || !*abort.job)
        command_usage_error("name the job to abort, as 'muster status' shows it");
    if (name && !*name)
        command_usage_error("the barrier's name is empty; leave it out to abort the whole job");
    if (name)
        abort.name = name;
    check_length("job", abort.job, LIMIT_NAME);
    check_length("name", abort.name, LIMIT_NAME);
    check_length("reason", abort.reason, LIMIT_REASON);

    struct response response;
    muster_code code = daemons_request_abort(socket, scope, &abort, &response);
    if (code != MUSTER_OK)
        return response_fail(&response, code);
    print_line(COLOUR_NONE, "Aborted %s%s%s.", abort.job, name ? "/" : "", abort.name);
    return EXIT_OK;
}

const struct command abort_command = {
    .name = "abort",
    .summary = "Break a job's barriers, so that its ranks stop waiting",
    .help = "Usage: muster abort JOB [NAME] [OPTION...]\n\n"
            "Breaks the barrier NAME, or all of the job's. Every rank's wait fails, and gives the\n"
            "reason. A barrier that is already broken keeps its verdict. JOB may be Slurm's\n"
            "number, and may run on other hosts.\n\n"
            "  --reason TEXT  what to tell the ranks\n"
            "  --user USER    the job's owner, by name or number; for administrators\n"
            "  --this-host    look for no job on other hosts\n"
            "  --socket PATH  ask the daemon there\n\n"
            "Example:\n"
            "  muster abort train-7 --reason 'node is being drained'\n",
    .run = abort_main,
};
