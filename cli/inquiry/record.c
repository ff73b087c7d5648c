#include "cli/inquiry/record.h"

#include "cli/print.h"
#include "cli/view.h"

static bool all_below(const uint32_t *list, size_t count, size_t limit)
{
    for (size_t i = 0; i < count; i++)
        if (list[i] >= limit)
            return false;
    return true;
}

bool history_is_valid(const Muster__History *history, size_t ranks)
{
    size_t rows = history->n_generations;
    if (history->n_channels != rows || history->n_tracks != ranks)
        return false;
    for (size_t rank = 0; rank < ranks; rank++) {
        const Muster__Track *track = history->tracks[rank];
        if (track->n_stamps != rows || track->n_times_ns != rows || track->n_sites != rows)
            return false;
    }
    return true;
}

bool stall_is_valid(const Muster__Stall *stall, size_t ranks)
{
    return all_below(stall->missing, stall->n_missing, ranks) &&
           all_below(stall->waiting, stall->n_waiting, ranks);
}

bool barrier_is_valid(const Muster__Barrier *barrier)
{
    if (!barrier || !barrier->current)
        return false;
    size_t ranks = barrier->n_seats;
    const Muster__Generation *current = barrier->current;
    const Muster__Verdict *verdict = barrier->verdict;
    const Muster__Stall *stall = barrier->stall;
    return ranks && current->n_arrivals == ranks &&
           all_below(current->missing, current->n_missing, ranks) &&
           (!verdict || all_below(verdict->missing, verdict->n_missing, ranks)) &&
           (!barrier->first_to_go || barrier->first_to_go->rank < ranks) &&
           (!stall || stall_is_valid(stall, ranks)) &&
           (!barrier->history || history_is_valid(barrier->history, ranks));
}

struct string barrier_rank_string(const Muster__Barrier *barrier, size_t rank)
{
    const char *host = barrier->seats[rank]->host;
    return string_format("rank %zu%s%s", rank, *host ? " on " : "", host);
}

bool info_rank_is_silent(const struct barrier_info *info, size_t rank)
{
    return info->remote && info->remote->is_silent[rank];
}

const Muster__History *barrier_history(const Muster__Barrier *barrier)
{
    static const Muster__History none = MUSTER__HISTORY__INIT;
    return barrier->history ? barrier->history : &none;
}

const Muster__Site *history_site(const Muster__History *history, uint32_t site)
{
    static const Muster__Site none = MUSTER__SITE__INIT;
    return site && site <= history->n_sites ? history->sites[site - 1] : &none;
}

uint64_t barrier_time_ns(const Muster__Barrier *barrier)
{
    if (barrier->broken_ns)
        return barrier->broken_ns;
    return barrier->ended_ns ? barrier->ended_ns : barrier->described_ns;
}

const char *info_state_name(const struct barrier_info *info)
{
    return info->is_open || info->barrier->verdict ? barrier_state_name(info->barrier) : "ended";
}

json_t *info_json(const struct barrier_info *info)
{
    const Muster__Barrier *barrier = info->barrier;
    json_t *object = allocated(
        json_pack("{s:o,s:o,s:s,s:o,s:I,s:o,s:b,s:o}", "job", text_json(barrier->job), "name",
                  text_json(barrier->name), "state", info_state_name(info), "user",
                  text_json(user_name(barrier->uid)), "uid", (json_int_t)barrier->uid,
                  "incarnation", wide_json(barrier->incarnation), "is_open", info->is_open,
                  "incident", text_or_null_json(info->path ? info->path : "")));
    if (info->remote)
        json_object_set_new(object, "silent_hosts", remote_silent_json(info->remote));
    return object;
}
