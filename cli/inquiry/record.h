/* What is known of one barrier, whether the daemon told it or an incident file. */
#ifndef CLI_INQUIRY_RECORD_H
#define CLI_INQUIRY_RECORD_H

#include <jansson.h>
#include <stdbool.h>

#include "cli/inquiry/gather.h"

/* It owns nothing. All its barriers have passed barrier_is_valid(). */
struct barrier_info {
    const Muster__Barrier *barrier;
    Muster__Barrier *const *related; /* Where its missing ranks may wait. May hold it, too. */
    size_t related_count;
    const char *path; /* Of the incident file, or NULL. */
    bool is_open;
    const struct remote_result *remote; /* NULL on one host. */
    const Muster__Barrier
        *latecomers; /* Where ranks that came too late for it waited in vain, or NULL. */
};

/* Whether every list has the length, and every index the range, that the schema promises. */
bool barrier_is_valid(const Muster__Barrier *barrier);
bool history_is_valid(const Muster__History *history, size_t ranks);
bool stall_is_valid(const Muster__Stall *stall, size_t ranks);

/* "rank 3", or across hosts "rank 3 on node2". */
struct string barrier_rank_string(const Muster__Barrier *barrier, size_t rank);

/* Whether the rank's host gave no part. */
bool info_rank_is_silent(const struct barrier_info *info, size_t rank);

/* Never NULL: what is unknown reads as empty. */
const Muster__History *barrier_history(const Muster__Barrier *barrier);
const Muster__Site *history_site(const Muster__History *history, uint32_t site);

/* When it broke, ended or was described, whichever came first. */
uint64_t barrier_time_ns(const Muster__Barrier *barrier);

/* "ended" where it ended whole, else as in status. */
const char *info_state_name(const struct barrier_info *info);

/* The fields that every command's JSON starts a barrier with. */
json_t *info_json(const struct barrier_info *info);

#endif
