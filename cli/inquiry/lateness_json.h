/* Lateness as JSON. */
#ifndef CLI_INQUIRY_LATENESS_JSON_H
#define CLI_INQUIRY_LATENESS_JSON_H

#include <jansson.h>

#include "cli/inquiry/lateness.h"

/* Adds the figures of all ranks to the object, and returns that. */
json_t *lateness_json(json_t *object, const struct lateness *lateness);

#endif
