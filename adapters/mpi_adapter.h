/* The adapter for MPI: a preloaded library that stands between a program and its MPI.
 *
 * It may land in a process with any MPI, or none. So it links none, and passes every argument on as
 * a whole word, which holds an int, a pointer or either kind of handle. */
#ifndef ADAPTERS_MPI_ADAPTER_H
#define ADAPTERS_MPI_ADAPTER_H

#include <stdbool.h>
#include <stdint.h>

typedef uintptr_t word;
#define MOST_ARGUMENTS 12

/* mpi_symbols.c */

/* Where a call would have gone without the adapter. */
struct target {
    struct target *next;
    uintptr_t callers_start, callers_end; /* It holds for calls from these addresses. */
    int (*function)(word, word, word, word, word, word, word, word, word, word, word, word);
    void *mpi; /* The dlopen() handle of the MPI that lies behind it, or NULL. */
};

struct symbol {
    const char *name;
    struct target *targets; /* Atomic. They are never freed. */
};

/* Its `function` is NULL if the process has none of that name. */
struct target target_find(struct symbol *symbol, const void *caller);

/* Whether the library itself defines the name, and not one that it needs. */
bool library_defines(void *library, const char *name);

/* mpi_watch.c */

enum call_kind {
    CALL_INIT,
    CALL_FINALIZE,
    CALL_ABORT,
    CALL_SET_NAME,
    CALL_BLOCKING,    /* A collective. */
    CALL_NONBLOCKING, /* A collective. */
    CALL_TRANSFER
};

enum call_result {
    MAKES_NOTHING,
    MAKES_COPY, /* A communicator with the same members. */
    MAKES_PART, /* One with some of them, as the last argument. */
    MAKES_GROUP /* The same, but only its members call. The tag comes before the last argument. */
};

/* What a function of MPI means. The numbers are places among its arguments, from 1. 0: none. */
struct call {
    const char *label;
    enum call_kind kind;
    enum call_result result;
    uint8_t last, comm, peer;
    uint8_t count; /* With the datatype after it, it gives the bytes that ranks must agree on. */
    uint8_t count_in_place; /* Is used instead if the buffer before `count` is MPI_IN_PLACE. */
};

/* Makes the call, and records it. `arguments` begins at index 1. */
int call_pass_on(const struct call *call, struct symbol *symbol, const void *caller,
                 const word arguments[1 + MOST_ARGUMENTS]);

#endif
