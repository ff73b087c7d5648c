/* The line that muster_last_error() gives. */
#ifndef CLIENT_ERROR_H
#define CLIENT_ERROR_H

#include <muster.h>

/* Exports an inner function to the GPU libraries, the command and the Python package of this very
 * version, and to nobody else. */
#define PRIVATE_EXPORT(name) __asm__("muster_private_" #name) __attribute__((visibility("default")))

/* Sets this thread's error line. The whole line is escaped, so arguments may be users' text. */
void error_say(const char *format, ...) PRIVATE_EXPORT(error_say)
    __attribute__((format(printf, 1, 2)));

/* For `return error_set(code, "cause; fix")`. */
#define error_set(code, ...) (error_say(__VA_ARGS__), (code))

/* The calls and options that an error's advice names, and that each language spells in its own way.
 * A message takes one as a "%s" argument, so the users' text beside it is never rewritten. */
enum term {
    TERM_ARRIVE,
    TERM_AWAIT,
    TERM_STREAM_AWAIT,
    TERM_HOST_OPEN,
    TERM_GPU_OPEN,
    TERM_ANY_RANK,
    TERM_RANK,
    TERM_RANK_AND_RANKS,
    TERM_THIS_HOST,
    TERMS,
};

/* The term as the binding spells it, or else as C does. */
const char *error_term(enum term term) PRIVATE_EXPORT(error_term);

/* The error for an output pointer that is NULL. `what` is a string literal. */
#define error_set_no_place(what)                                                                   \
    error_set(MUSTER_E_INVALID, "there is no place for the " what "; pass its address")

/* The error for a resource that the system refused. `number` is a positive errno. Gives
 * MUSTER_E_LIMIT. */
#define error_set_exhausted(action, number) (error_say_exhausted(action, number), MUSTER_E_LIMIT)
void error_say_exhausted(const char *action, int number) PRIVATE_EXPORT(error_say_exhausted);

#endif
