/* Checks the parts of a watched job, merges them into one struct watched_job, and reads that. */
#include "cli/lib/jobs.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#define HOSTS_NAMED 4

/* Checking */

static bool log_is_valid(const Muster__WatchedGroup *log, size_t sites, uint32_t size)
{
    size_t length = log->n_times_ns;
    if (log->finished > log->started || log->started > log->entered ||
        log->unseen_end > log->entered || length > log->entered || length > WATCH_LOG_LENGTH ||
        log->n_sites != length || log->n_counts != length || log->entered == UINT64_MAX)
        return false;
    for (size_t i = 0; i < length; i++)
        if (log->sites[i] > sites)
            return false;
    for (size_t i = 0; i < log->n_members; i++)
        if (log->members[i] >= size)
            return false;
    return true;
}

static bool rank_is_valid(const Muster__WatchedRank *rank, uint32_t size)
{
    const Muster__Transfer *transfer = rank->transfer;
    if (rank->rank >= size || !rank->seat ||
        (unsigned)rank->seat->state > MUSTER__SEAT__STATE__DEAD || rank->n_groups > WATCH_GROUPS ||
        rank->n_notices > WATCH_NOTICES || rank->still_ms > UINT64_MAX / NS_PER_MS)
        return false;
    if (transfer &&
        (transfer->site > rank->n_sites || transfer->peer < -1 || transfer->peer >= (int32_t)size))
        return false;
    for (size_t i = 0; i < rank->n_groups; i++)
        if (!log_is_valid(rank->groups[i], rank->n_sites, size))
            return false;
    return true;
}

bool job_part_is_valid(const Muster__WatchedJob *part)
{
    struct rank_set seen = { 0 };
    if (!part->n_ranks || part->size > LIMIT_RANKS || strlen(part->job) > LIMIT_NAME ||
        strlen(part->host) > LIMIT_HOST_NAME || part->warn_after_ms > LIMIT_TIMEOUT_MS)
        return false;
    for (size_t i = 0; i < part->n_ranks; i++) {
        const Muster__WatchedRank *rank = part->ranks[i];
        if (!rank_is_valid(rank, part->size) || rank_set_has(&seen, rank->rank))
            return false;
        rank_set_put(&seen, rank->rank, true);
    }
    return true;
}

/* Merging */

static Muster__WatchedJob *part_copy(const Muster__WatchedJob *part)
{
    uint8_t *bytes = allocated(malloc(muster__watched_job__get_packed_size(part) + 1));
    size_t size = muster__watched_job__pack(part, bytes);
    Muster__WatchedJob *copy = allocated(muster__watched_job__unpack(NULL, size, bytes));
    free(bytes);
    return copy;
}

static void time_shift(uint64_t *time_ns, const Muster__WatchedJob *part)
{
    if (*time_ns)
        *time_ns -= (uint64_t)part->clock_offset_ns;
}

static void part_to_store_clock(Muster__WatchedJob *part)
{
    time_shift(&part->described_ns, part);
    time_shift(&part->opened_ns, part);
    time_shift(&part->ended_ns, part);
    for (size_t i = 0; i < part->n_ranks; i++) {
        Muster__WatchedRank *rank = part->ranks[i];
        time_shift(&rank->opened_ns, part);
        time_shift(&rank->failed_ns, part);
        time_shift(&rank->gone_ns, part);
        if (rank->transfer)
            time_shift(&rank->transfer->time_ns, part);
        for (size_t kind = 0; kind < rank->n_stacks; kind++)
            time_shift(&rank->stacks[kind]->taken_ns, part);
        for (size_t group = 0; group < rank->n_groups; group++)
            for (size_t entry = 0; entry < rank->groups[group]->n_times_ns; entry++)
                time_shift(&rank->groups[group]->times_ns[entry], part);
    }
}

static int member_compare(const void *left, const void *right)
{
    const struct group_member *a = left, *b = right;
    return a->log->id != b->log->id ? COMPARE(a->log->id, b->log->id) : COMPARE(a->rank, b->rank);
}

static int group_compare(const void *left, const void *right)
{
    const struct job_group *a = left, *b = right;
    int order = COMPARE(b->size, a->size);
    order = order ? order : strverscmp(a->name, b->name);
    order = order ? order : COMPARE(a->members[0].rank, b->members[0].rank);
    return order ? order : COMPARE(a->id, b->id);
}

/* Makes a group of logs that have one id, and are sorted by rank. */
static struct job_group group_of(const struct group_member *logs, size_t count, uint32_t job_size)
{
    struct job_group group = { .id = logs->log->id,
                               .name = "",
                               .members = allocate(count, sizeof *logs) };
    for (const struct group_member *member = logs; member < logs + count; member++) {
        const Muster__WatchedGroup *log = member->log;
        if (member > logs && member->rank == member[-1].rank)
            continue;
        group.members[group.count++] = *member;
        group.name = *group.name ? group.name : log->name;
        group.size = MAX(group.size, log->size);
        rank_set_put(&group.ranks, member->rank, true);
        for (size_t i = 0; i < log->n_members; i++)
            rank_set_put(&group.ranks, log->members[i], true);
    }
    for (rank_id rank = 0; rank < job_size && group.size == job_size; rank++)
        rank_set_put(&group.ranks, rank, true);
    group.size = MAX(group.size, rank_set_count(&group.ranks));
    return group;
}

static void groups_merge(struct watched_job *job)
{
    size_t count = 0, ids = 0;
    struct group_member *logs = allocate((size_t)job->size * WATCH_GROUPS, sizeof *logs);
    for (rank_id rank = 0; rank < job->size; rank++)
        for (size_t i = 0; job->ranks[rank].log && i < job->ranks[rank].log->n_groups; i++)
            logs[count++] = (struct group_member){ rank, job->ranks[rank].log->groups[i] };
    qsort(logs, count, sizeof *logs, member_compare);
    for (size_t i = 0; i < count; i++)
        ids += !i || logs[i].log->id != logs[i - 1].log->id;
    job->groups = allocate(ids, sizeof *job->groups);
    for (size_t first = 0, end = 0; first < count; first = end) {
        while (end < count && logs[end].log->id == logs[first].log->id)
            end++;
        job->groups[job->group_count++] = group_of(logs + first, end - first, job->size);
    }
    qsort(job->groups, job->group_count, sizeof *job->groups, group_compare);
    free(logs);
}

struct watched_job job_merge(const struct job_source *sources, size_t count)
{
    const Muster__WatchedJob *own = sources->part;
    struct watched_job job = { .uid = own->uid,
                               .size = own->size,
                               .incarnation = own->incarnation,
                               .opened_ns = UINT64_MAX,
                               .warn_after_ns = own->warn_after_ms * NS_PER_MS,
                               .hosts = allocate(count, sizeof *job.hosts),
                               .host_count = count,
                               .ranks = allocate(own->size, sizeof *job.ranks) };
    bool has_ended = true;
    for (size_t i = 0; i < count; i++) {
        struct job_host *host = &job.hosts[i];
        Muster__WatchedJob *part = host->part = part_copy(sources[i].part);
        host->path = sources[i].path ? allocated(strdup(sources[i].path)) : NULL;
        host->is_open = job_source_is_open(&sources[i]);
        if (count > 1) {
            part_to_store_clock(part);
            host->error_ns = part->clock_error_us * NS_PER_US;
        }
        for (size_t index = 0; index < part->n_ranks; index++)
            job.ranks[part->ranks[index]->rank] = (struct job_rank){ part->ranks[index], host };
        job.name = part->job;
        job.is_open |= host->is_open;
        job.opened_ns = MIN(job.opened_ns, part->opened_ns);
        job.time_ns = MAX(job.time_ns, part->ended_ns ? part->ended_ns : part->described_ns);
        has_ended &= part->ended_ns != 0;
    }
    job.ended_ns = has_ended ? job.time_ns : 0;
    for (rank_id rank = 0; rank < job.size; rank++)
        rank_set_put(&job.unseen, rank, !job.ranks[rank].log);
    groups_merge(&job);
    return job;
}

void job_free(struct watched_job *job)
{
    for (size_t i = 0; i < job->host_count; i++) {
        muster__watched_job__free_unpacked(job->hosts[i].part, NULL);
        free(job->hosts[i].path);
    }
    for (size_t i = 0; i < job->group_count; i++)
        free(job->groups[i].members);
    free(job->hosts);
    free(job->ranks);
    free(job->groups);
}

/* Reading */

uint64_t log_first_number(const Muster__WatchedGroup *log)
{
    return log->entered - log->n_times_ns + 1;
}

const Muster__Site *rank_site(const Muster__WatchedRank *rank, uint32_t site)
{
    static const Muster__Site unknown = MUSTER__SITE__INIT;
    return site ? rank->sites[site - 1] : &unknown;
}

bool member_call(const struct watched_job *job, const struct group_member *member, uint64_t number,
                 struct call *out)
{
    const Muster__WatchedGroup *log = member->log;
    if (number < log_first_number(log) || number > log->entered)
        return false;
    size_t index = number - log_first_number(log);
    *out = (struct call){ log->times_ns[index], log->counts[index],
                          rank_site(job->ranks[member->rank].log, log->sites[index]) };
    return true;
}

static int member_rank_compare(const void *rank, const void *member)
{
    return COMPARE(*(const rank_id *)rank, ((const struct group_member *)member)->rank);
}

const struct group_member *group_member_find(const struct job_group *group, rank_id rank)
{
    return bsearch(&rank, group->members, group->count, sizeof *group->members,
                   member_rank_compare);
}

struct string job_ranks_string(const struct watched_job *job, const struct rank_set *ranks)
{
    struct string out = string_ranks(ranks);
    if (job->host_count == 1 && (!job->hosts->part->has_store || rank_set_is_empty(&job->unseen)))
        return out;
    bool *is_named = allocate(job->host_count, sizeof *is_named);
    size_t count = 0;
    RANK_SET_FOR_EACH (rank, ranks) {
        const struct job_host *host = rank < job->size ? job->ranks[rank].host : NULL;
        if (!host || is_named[host - job->hosts])
            continue;
        is_named[host - job->hosts] = true;
        if (count++ < HOSTS_NAMED)
            STRING_APPEND(&out, "%s%s", count == 1 ? " on " : ", ", host->part->host);
    }
    if (count > HOSTS_NAMED)
        STRING_APPEND(&out, " and %zu more", count - HOSTS_NAMED);
    free(is_named);
    return out;
}

struct string job_rank_string(const struct watched_job *job, rank_id rank)
{
    struct rank_set one = { 0 };
    rank_set_put(&one, rank, true);
    return job_ranks_string(job, &one);
}

struct string job_unseen_text(const struct watched_job *job)
{
    uint32_t count = rank_set_count(&job->unseen);
    if (!count)
        return string_format("%s", "");
    struct string out =
        string_format("Nothing is known of %s: %s not joined, or ", string_ranks(&job->unseen).text,
                      count == 1 ? "it has" : "they have");
    if (*job->ask_error.text)
        STRING_APPEND(&out, "%s on another host (%s).", count == 1 ? "is" : "are",
                      job->ask_error.text);
    else
        STRING_APPEND(&out, "%s host did not answer.", count == 1 ? "its" : "their");
    return out;
}

json_t *job_json(const struct watched_job *job)
{
    json_t *object = allocated(json_object()), *unseen = json_array();
    RANK_SET_FOR_EACH (rank, &job->unseen)
        json_array_append_new(unseen, json_integer(rank));
    object_set_text(object, "job", job->name);
    object_set_text(object, "user", user_name(job->uid));
    object_set_number(object, "uid", job->uid);
    object_set(object, "incarnation", wide_json(job->incarnation));
    object_set_number(object, "size", job->size);
    object_set(object, "is_open", json_boolean(job->is_open));
    object_set_text(object, "incident", job->hosts->path ? job->hosts->path : "");
    object_set(object, "unseen", unseen);
    return object;
}
