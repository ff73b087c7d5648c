/* Starts one worker program's ranks, and takes in what they print. Only for the guard. */
#ifndef CLI_BENCH_ATTEMPT_H
#define CLI_BENCH_ATTEMPT_H

#include "cli/bench/worker.h"
#include "cli/print.h"

#define WORDS_MAX 24

enum outcome {
    OUTCOME_RAN,
    OUTCOME_CANNOT_RUN,
    OUTCOME_FAILED
};

struct invocation {
    const char *launcher[WORDS_MAX]; /* The words before the program's. */
    const char *env[WORDS_MAX];
    bool starts_own_ranks;
    bool is_under_mps;
    bool hides_failures; /* The launcher exits with 0 whatever its ranks do. */
};

/* Any outcome but OUTCOME_RAN leaves its cause in workers->reason. */
enum outcome invocation_run(struct runner *runner, const struct run *run, const char *program,
                            struct invocation invocation);

/* Sets workers->reason. Returns outcome. */
enum outcome give_up(struct runner *runner, enum outcome outcome, const char *reason);

/* Adds words to the end of a launcher or env. They are not copied. */
#define WORDS_ADD(words, ...) words_add(words, (const char *[]){ __VA_ARGS__, NULL })
void words_add(const char *words[WORDS_MAX], const char *const *more);

#endif
