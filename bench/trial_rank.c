/* One rank of a made-up MPI job, for trials.py, which explains the arguments. It knows nothing of
 * Muster. Its work is sleep, as a rank's is while its GPU computes. */
#include <math.h>
#include <mpi.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define COUNT_MOST 4096
#define PAUSE_CHANCE                                                                               \
    0.02 /* That a rank loses up to a step's time in a step, as to other programs. */
#define LIFETIME_S 120

static char **arguments;
static unsigned short random_state[3];
static float sent[COUNT_MOST], received[COUNT_MOST];

/* The value of the argument NAME=VALUE, or "". */
static const char *text_of(const char *name)
{
    size_t length = strlen(name);
    for (char **each = arguments; *each; each++)
        if (strncmp(*each, name, length) == 0 && (*each)[length] == '=')
            return *each + length + 1;
    return "";
}

static double number_of(const char *name)
{
    return strtod(text_of(name), NULL);
}

static bool fault_is(const char *name)
{
    return strcmp(text_of("fault"), name) == 0;
}

static double random_normal(void)
{
    double radius = sqrt(-2 * log(1 - erand48(random_state)));
    return radius * cos(2 * M_PI * erand48(random_state));
}

static void sleep_ms(double ms)
{
    long ns = lround(fmax(ms, 0) * 1e6);
    struct timespec left = { ns / 1000000000, ns % 1000000000 };
    while (nanosleep(&left, &left) != 0)
        continue;
}

static void announce(int line)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    printf("planted %lld.%09ld trial_rank.c:%d\n", (long long)now.tv_sec, now.tv_nsec, line);
    fflush(stdout);
}

/* It returns only for a mismatch, which the caller makes. */
static void fault_begin(void)
{
    static volatile unsigned long spins;
    /* Each hang and its announcement share a line, which its stack must then show. */
    /* clang-format off */
    if (fault_is("sleep"))
        for (announce(__LINE__);;) pause();
    if (fault_is("spin"))
        for (announce(__LINE__);;) spins++;
    /* clang-format on */
    announce(0);
    if (fault_is("kill"))
        raise(SIGKILL);
    if (fault_is("abort"))
        abort();
    if (fault_is("exit"))
        exit(3);
}

static void collective(char operation, int count, MPI_Comm comm)
{
    if (operation == 'r')
        MPI_Allreduce(sent, received, count, MPI_FLOAT, MPI_SUM, comm);
    else if (operation == 'g')
        MPI_Allgather(sent, count, MPI_FLOAT, received, count, MPI_FLOAT, comm);
    else if (operation == 'c')
        MPI_Bcast(received, count, MPI_FLOAT, 0, comm);
    else
        MPI_Barrier(comm);
}

int main(int argc, char **argv)
{
    int rank;
    MPI_Comm row, column;
    alarm(LIFETIME_S); /* In case the script is gone. */
    MPI_Init(&argc, &argv);
    arguments = argv;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    int width = (int)fmax(number_of("width"), 1);
    MPI_Comm_split(MPI_COMM_WORLD, rank / width, rank, &row);
    MPI_Comm_split(MPI_COMM_WORLD, rank % width, rank, &column);
    MPI_Comm_set_name(row, "row");
    MPI_Comm_set_name(column, "column");
    random_state[1] = (unsigned short)rank;
    random_state[2] = (unsigned short)number_of("seed");
    erand48(random_state); /* The first numbers of similar seeds are similar. */

    const char *groups = text_of("groups"), *operations = text_of("operations");
    int phases = (int)strnlen(groups, strlen(operations)), steps = (int)number_of("steps");
    double step_ms = number_of("step_ms");
    bool is_chosen = rank == (int)number_of("rank");
    sleep_ms(100 * erand48(random_state)); /* Ranks start unevenly. */
    for (int step = 0; step < steps; step++) {
        for (int phase = 0; phase < phases; phase++) {
            bool is_place = is_chosen && phase == (int)number_of("phase");
            double ms = step_ms / phases * (1 + number_of("jitter") * random_normal());
            if (erand48(random_state) < PAUSE_CHANCE / phases)
                ms += step_ms * erand48(random_state);
            if (rank == 0 && phase == 0 && step == (int)number_of("checkpoint"))
                ms += 150;
            sleep_ms(ms + (is_place ? step_ms * number_of("delay") : 0));

            char operation = operations[phase];
            int count = 16 * (1 + phase % 8);
            if (is_place && step == (int)number_of("step") && *text_of("fault")) {
                fault_begin();
                if (fault_is("skip"))
                    continue;
                if (fault_is("operation"))
                    operation = operation == 'b' ? 'r' : 'b';
                count *= fault_is("count") ? 2 : 1;
            }
            MPI_Comm sub = groups[phase] == 'r' ? row : column;
            collective(operation, count, groups[phase] == 'w' ? MPI_COMM_WORLD : sub);
        }
    }
    MPI_Finalize();
    return 0;
}
