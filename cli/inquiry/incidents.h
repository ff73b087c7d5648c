/* Reads incident files. One that cannot be read gets a line on stderr. */
#ifndef CLI_INQUIRY_INCIDENTS_H
#define CLI_INQUIRY_INCIDENTS_H

#include <stdbool.h>

#include "proto/muster.pb-c.h"

struct incident {
    Muster__Incident *message;
    char *path;
};

/* Starts zeroed. */
struct incidents {
    struct incident *all;
    size_t count;
};

bool incidents_add_file(struct incidents *incidents, const char *path);

/* Adds those in a state folder that the caller may read. job is "" for all. */
void incidents_add_state(struct incidents *incidents, const char *state_dir, const char *job);

void incidents_free(struct incidents *incidents);

#endif
