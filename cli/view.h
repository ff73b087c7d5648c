/* The daemon's account of barriers, as tables and as JSON. */
#ifndef CLI_VIEW_H
#define CLI_VIEW_H

#include <jansson.h>
#include <stdbool.h>

#include "cli/ask.h"
#include "cli/print.h"

/* One row for each barrier, then a line for each verdict, skewed clock and set of channels. */
void status_print_table(const struct response *response);

enum colour barrier_state_colour(const Muster__Barrier *barrier);

void print_rank_table(const Muster__Barrier *barrier);
void print_channel_table(const Muster__Barrier *barrier);

/* The caller owns the document. */
json_t *status_json(const struct response *response);

/* As a decimal string, since many readers keep only 53 bits of a number. 0 is null. */
json_t *wide_json(uint64_t number);
json_t *text_or_null_json(const char *text); /* "" is null. */
json_t *verdict_json(const Muster__Verdict *verdict);

/* The words that both forms use. The user's name lasts until the next call. */
const char *barrier_state_name(const Muster__Barrier *barrier);
const char *rank_state_name(const Muster__Seat *seat);
const char *user_name(uint32_t uid);

/* The rank's arrival at the current generation, or NULL. */
const Muster__Arrival *barrier_arrival(const Muster__Barrier *barrier, size_t rank);

#endif
