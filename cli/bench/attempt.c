#include "cli/bench/attempt.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/bench/report.h"
#include "cli/bench/terms.h"
#include "cli/command.h"
#include "cli/launch.h"

/* For a shell that runs one rank, and notes its status in the workers' folder if it fails. */
#define NOTE_FAILURE "\"$0\" \"$@\" || echo $? >>\"$TMPDIR/failures\""

void words_add(const char *words[WORDS_MAX], const char *const *more)
{
    size_t count = 0;
    while (words[count])
        count++;
    while (*more && count < WORDS_MAX - 1)
        words[count++] = *more++;
}

enum outcome give_up(struct runner *runner, enum outcome outcome, const char *reason)
{
    snprintf(runner->reason, sizeof runner->reason, "%s", reason);
    return outcome;
}

static FILE *open_output(const struct runner *runner, const char *name)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", runner->folder, name);
    unlink(path);
    return fopen(path, "a+e");
}

static int first_failure(FILE *failures)
{
    char text[32];
    return (int)strtol(file_read_start(fileno(failures), text, sizeof text), NULL, 10);
}

static enum outcome outcome_of(struct runner *runner, int status, size_t forms, FILE *errors)
{
    char line[PRINT_LINE_SIZE];
    if (status == BENCH_EXIT_CANNOT_RUN)
        return give_up(runner, OUTCOME_CANNOT_RUN,
                       first_line(file_read_start(fileno(errors), line, sizeof line)));
    for (rewind(errors); fgets(line, sizeof line, errors);)
        print_error("%s", first_line(line));
    if (status == 0 && forms)
        return OUTCOME_RAN;
    if (status == 0)
        return give_up(runner, OUTCOME_CANNOT_RUN, "the worker has no form for that");
    snprintf(line, sizeof line, "the worker failed with status %d", status);
    return give_up(runner, OUTCOME_FAILED, line);
}

enum outcome invocation_run(struct runner *runner, const struct run *run, const char *program,
                            struct invocation invocation)
{
    char rounds[16], job[LAUNCH_JOB_SIZE], temp_is[TEMP_DIR_SIZE + 16];
    snprintf(rounds, sizeof rounds, "%d", run->rounds);
    snprintf(temp_is, sizeof temp_is, "TMPDIR=%s", runner->folder); /* So that nothing is left. */
    if (invocation.hides_failures)
        WORDS_ADD(invocation.launcher, "/bin/sh", "-c", NOTE_FAILURE);
    WORDS_ADD(invocation.launcher, program, "--rounds", rounds, "--only", run->suite_names);
    WORDS_ADD(invocation.env, temp_is);

    enum outcome outcome;
    FILE *out = open_output(runner, "out"), *errors = open_output(runner, "errors");
    FILE *failures = open_output(runner, "failures");
    if (out && errors && failures) {
        struct launch launch = launch_of(invocation.launcher, launch_name_job("bench", job),
                                         invocation.starts_own_ranks ? 1 : run->ranks);
        launch.env = invocation.env;
        launch.out_fd = fileno(out);
        launch.error_fd = fileno(errors);
        launch.is_under_mps = invocation.is_under_mps;
        launch.is_quiet = true;
        int status = launch_run(&launch);
        rewind(out);
        size_t forms = report_add_run(runner->report, out, run->ranks, invocation.is_under_mps);
        outcome = outcome_of(runner, status ? status : first_failure(failures), forms, errors);
    } else {
        outcome = give_up(runner, OUTCOME_FAILED, strerror(errno));
    }
    if (out)
        fclose(out);
    if (errors)
        fclose(errors);
    if (failures)
        fclose(failures);
    return outcome;
}
