/* Checking and reading the daemon's description of a barrier, a Muster__Barrier. */

#include "cli/lib/analysis.h"

const char *barrier_state_name(const Muster__Barrier *barrier)
{
    static const char *const names[] = {
        [MUSTER__BARRIER__STATE__IDLE] = "idle",
        [MUSTER__BARRIER__STATE__WAITING] = "waiting",
        [MUSTER__BARRIER__STATE__LATE] = "late",
        [MUSTER__BARRIER__STATE__BROKEN] = "broken",
    };
    size_t state = (size_t)barrier->state;
    return state < sizeof names / sizeof *names ? names[state] : "unknown";
}

const char *barrier_rows_name(const Muster__Barrier *barrier)
{
    return barrier->is_watched ? "collectives" : "generations";
}

const char *rank_state_name(const Muster__Seat *seat)
{
    static const char *const names[] = {
        [MUSTER__SEAT__STATE__NEVER_JOINED] = "never_joined",
        [MUSTER__SEAT__STATE__RUNNING] = "running",
        [MUSTER__SEAT__STATE__STOPPED] = "stopped",
        [MUSTER__SEAT__STATE__LEFT] = "left",
        [MUSTER__SEAT__STATE__DEAD] = "dead",
    };
    size_t state = (size_t)seat->state;
    return state < sizeof names / sizeof *names ? names[state] : "unknown";
}

const Muster__Arrival *barrier_arrival(const Muster__Barrier *barrier, rank_id rank)
{
    const Muster__Generation *current = barrier->current;
    return rank < current->n_arrivals && current->arrivals[rank]->stamp ? current->arrivals[rank]
                                                                        : NULL;
}

enum colour barrier_state_colour(const Muster__Barrier *barrier)
{
    if (barrier->state == MUSTER__BARRIER__STATE__BROKEN)
        return COLOUR_RED;
    return barrier->state == MUSTER__BARRIER__STATE__LATE ? COLOUR_YELLOW : COLOUR_GREEN;
}

json_t *barrier_name_json(const Muster__Barrier *barrier)
{
    return allocated(
        json_pack("{s:o,s:o}", "job", text_json(barrier->job), "name", text_json(barrier->name)));
}

json_t *verdict_json(const Muster__Verdict *verdict)
{
    if (!verdict)
        return json_null();
    json_t *object = json_object();
    object_set_text(object, "code", code_name((muster_code)verdict->code));
    object_set_number(object, "generation", verdict->generation);
    object_set_number(object, "channel", verdict->channel);
    object_set(object, "missing", ranks_json(verdict->missing, verdict->n_missing));
    object_set_text(object, "reason", verdict->reason);
    object_set(object, "text", text_json(verdict->text));
    return object;
}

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
    for (rank_id rank = 0; rank < ranks; rank++) {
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
    /* Only the command itself describes watched groups, and it does not check its own work. */
    return !barrier->is_watched && !barrier->n_members && ranks && ranks <= LIMIT_RANKS &&
           current->n_arrivals == ranks && all_below(current->missing, current->n_missing, ranks) &&
           (!verdict || all_below(verdict->missing, verdict->n_missing, ranks)) &&
           (!barrier->first_to_go || barrier->first_to_go->rank < ranks) &&
           (!stall || stall_is_valid(stall, ranks)) &&
           (!barrier->history || history_is_valid(barrier->history, ranks));
}

rank_id barrier_rank_number(const Muster__Barrier *barrier, rank_id rank)
{
    return barrier->n_members ? barrier->members[rank] : rank;
}

struct rank_set barrier_rank_numbers(const Muster__Barrier *barrier, const uint32_t *ranks,
                                     size_t count)
{
    struct rank_set numbers = { 0 };
    for (size_t i = 0; i < count; i++)
        if (ranks[i] < barrier->n_seats)
            rank_set_put(&numbers, barrier_rank_number(barrier, ranks[i]), true);
    return numbers;
}

struct string barrier_rank_string(const Muster__Barrier *barrier, rank_id rank)
{
    const char *host = barrier->seats[rank]->host;
    return string_format("rank %u%s%s", barrier_rank_number(barrier, rank), *host ? " on " : "",
                         host);
}

bool info_rank_is_silent(const struct barrier_info *info, rank_id rank)
{
    if (info->job)
        return rank_set_has(&info->job->unseen, barrier_rank_number(info->barrier, rank));
    return info->remote && rank_set_has(&info->remote->silent, rank);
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

bool info_is_blocked(const struct barrier_info *info)
{
    return info->barrier->verdict ||
           (info->is_open && info->barrier->state != MUSTER__BARRIER__STATE__IDLE);
}
