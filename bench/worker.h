/* What all workers of `muster bench` share: their arguments, interleaved rounds, and the JSON lines
 * that rank 0 prints. Header only, and valid as C and C++, so any vendor's compiler can take it. */
#ifndef BENCH_WORKER_H
#define BENCH_WORKER_H

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define BENCH_EXIT_CANNOT_RUN 77 /* An exit status. One line on stderr says why. */

/* Holds musterd's path, for a worker that starts a daemon of its own. */
#define BENCH_DAEMON_VARIABLE "MUSTER_BENCH_DAEMON"
/* Holds the path of mpi_peers.c's module, for GPU workers that mpirun starts. */
#define BENCH_MPI_VARIABLE "MUSTER_BENCH_MPI"

/* Whether the suite is in the comma-separated list. */
static inline bool bench_list_has(const char *list, const char *suite)
{
    for (const char *at = list; *at; at += *at == ',') {
        size_t length = strcspn(at, ",");
        if (length == strlen(suite) && strncmp(at, suite, length) == 0)
            return true;
        at += length;
    }
    return false;
}

#define BENCH_AGAINST_MAX 8

struct bench {
    int rank;
    int ranks;
    int rounds;
    const char *only; /* Suites, with commas between. */
};

enum bench_role {
    BENCH_MUSTER,
    BENCH_PEER
};

struct bench_form {
    const char *suite;
    const char *name;
    enum bench_role role;
    /* Runs one batch, on all ranks at once. Returns the mean cost of one barrier in nanoseconds,
     * or, having said why on stderr, a negative number. */
    double (*batch)(void *context);
    void *context;
    /* The names of forms in the same suite. The report gives this form's cost as a ratio to
     * each. */
    const char *against[BENCH_AGAINST_MAX];
};

static inline int bench_number(const char *text, int otherwise)
{
    char *end = NULL;
    long number = text ? strtol(text, &end, 10) : -1;
    return number < 0 || number > 1000000 || end == text || *end ? otherwise : (int)number;
}

/* Reads `--rounds N --only SUITE,...` and the launcher's variables. Exits on wrong usage. */
static inline struct bench bench_parse(int argc, char **argv)
{
    struct bench bench;
    bench.rank =
        bench_number(getenv("MUSTER_RANK"), bench_number(getenv("OMPI_COMM_WORLD_RANK"), 0));
    bench.ranks =
        bench_number(getenv("MUSTER_RANKS"), bench_number(getenv("OMPI_COMM_WORLD_SIZE"), 1));
    bench.rounds = 1;
    bench.only = NULL;
    int i = 1;
    for (; i + 1 < argc; i += 2) {
        if (strcmp(argv[i], "--rounds") == 0)
            bench.rounds = bench_number(argv[i + 1], 0);
        else if (strcmp(argv[i], "--only") == 0)
            bench.only = argv[i + 1];
        else
            break;
    }
    if (i < argc || bench.rounds < 1 || !bench.only) {
        fprintf(stderr, "usage: %s --rounds N --only SUITE,...; 'muster bench' runs it\n", argv[0]);
        exit(2);
    }
    return bench;
}

static inline bool bench_wants(const struct bench *bench, const char *suite)
{
    return bench_list_has(bench->only, suite);
}

static inline void bench_print_text(const char *before, const char *text)
{
    printf("%s\"", before);
    for (; *text; text++) {
        if (*text == '"' || *text == '\\' || *text < ' ' || *text > '~')
            printf("\\u%04x", (unsigned char)*text);
        else
            putchar(*text);
    }
    putchar('"');
}

/* Rank 0 prints the CPU's or card's name as one JSON line. Call it before bench_print_form(), since
 * the line applies to the forms after it. cards is how many cards the ranks use in all. */
static inline void bench_print_hardware(const struct bench *bench, const char *hardware, int cards)
{
    if (bench->rank != 0)
        return;
    bench_print_text("{\"hardware\":", hardware);
    printf(",\"cards\":%d}\n", cards);
    fflush(stdout);
}

/* The version of a peer, or of other software that the figures depend on. */
static inline void bench_print_version(const struct bench *bench, const char *software,
                                       const char *version)
{
    if (bench->rank != 0)
        return;
    bench_print_text("{\"versions\":{", software);
    bench_print_text(":", version);
    printf("}}\n");
    fflush(stdout);
}

/* Rank 0 prints the form's samples as one JSON line. unit is NULL for nanoseconds. */
static inline void bench_print_form(const struct bench *bench, const struct bench_form *form,
                                    const char *unit, const double *samples, int count)
{
    if (bench->rank != 0)
        return;
    bench_print_text("{\"suite\":", form->suite);
    printf(",\"ranks\":%d", bench->ranks);
    bench_print_text(",\"form\":", form->name);
    bench_print_text(",\"role\":", form->role == BENCH_PEER ? "peer" : "muster");
    if (unit)
        bench_print_text(",\"unit\":", unit);
    printf(",\"against\":[");
    for (int i = 0; i < BENCH_AGAINST_MAX && form->against[i]; i++)
        bench_print_text(i ? "," : "", form->against[i]);
    printf("],\"%s\":[", unit ? "samples" : "samples_ns");
    for (int i = 0; i < count; i++)
        printf("%s%.3f", i ? "," : "", samples[i]);
    printf("]}\n");
    fflush(stdout);
}

/* Runs the forms of the wanted suites, and prints them. Each round runs one batch of every form,
 * and starts one form later than the round before, so that drift and order affect all forms alike.
 * A first round warms up and is not kept. Returns false, with nothing printed, once a batch has
 * failed. */
static inline bool bench_run(const struct bench *bench, const struct bench_form *forms, int count)
{
    size_t stride = (size_t)bench->rounds + 1;
    double *samples = (double *)calloc((size_t)count * stride + 1, sizeof *samples);
    bool succeeded = samples != NULL;
    for (int round = 0; succeeded && round <= bench->rounds; round++) {
        for (int turn = 0; succeeded && turn < count; turn++) {
            int i = (round + turn) % count;
            if (!bench_wants(bench, forms[i].suite))
                continue;
            double sample = forms[i].batch(forms[i].context);
            samples[(size_t)i * stride + (size_t)round] = sample;
            succeeded = sample >= 0;
        }
    }
    for (int i = 0; succeeded && i < count; i++) {
        if (bench_wants(bench, forms[i].suite))
            bench_print_form(bench, &forms[i], NULL, &samples[(size_t)i * stride + 1],
                             bench->rounds);
    }
    free(samples);
    return succeeded;
}

/* The MPI calls that Muster is compared with. The host worker links mpi_peers.c, and the GPU
 * workers load it as a module. Each call returns whether it succeeded. */
struct mpi_peers {
    bool (*start)(const struct bench *bench);
    bool (*barrier)(void *unused);
    bool (*shared_barrier)(void *unused); /* By Open MPI's component "sm". NULL if there is none. */
    bool (*allreduce)(void *unused);      /* Sums one 64-bit word. */
    bool (*finish)(void);                 /* Waits for all ranks, so skip it after a failure. */
};

extern const struct mpi_peers mpi_peers;

#endif
