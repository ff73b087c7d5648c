/* What `muster doctor` has found. */
#ifndef CLI_DOCTOR_FINDINGS_H
#define CLI_DOCTOR_FINDINGS_H

#include <jansson.h>
#include <stdbool.h>

enum grade {
    GRADE_OK,
    GRADE_SKIPPED,
    GRADE_WARNING, /* Muster works, but not in every way. */
    GRADE_FAILED
};

struct findings {
    json_t *checks; /* NULL: each is printed as it comes. */
    int failures;
    int warnings;
};

/* fix may be NULL. */
__attribute__((format(printf, 5, 6))) void findings_add(struct findings *findings,
                                                        const char *check, enum grade grade,
                                                        const char *fix, const char *format, ...);

/* Prints what is left to print, and returns the exit status. */
int findings_finish(struct findings *findings);

#endif
