/* Fetches what other hosts know of a barrier that spans hosts: one Muster__Part from each. Parts
 * come from incident files or through the daemon. Either way they come unchecked, so this file
 * validates them. */
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "cli/lib/analysis.h"

/* Checking and keeping parts */

/* The most sites in a part, and marks of a rank. Both are well above what a daemon keeps. */
#define SITES_MAX 4096
#define MARKS_MAX 16384

static void parts_free(struct parts *parts)
{
    for (size_t i = 0; i < parts->count; i++)
        muster__part__free_unpacked(parts->all[i], NULL);
    free(parts->all);
}

static bool part_history_is_valid(const Muster__History *history, size_t ranks)
{
    size_t rows = history->n_generations;
    if (!history_is_valid(history, ranks) || history->n_releases != rows ||
        history->n_sites > SITES_MAX)
        return false;
    for (size_t row = 1; row < rows; row++)
        if (history->generations[row] <= history->generations[row - 1])
            return false;
    for (size_t i = 0; i < ranks; i++)
        if (history->tracks[i]->n_clock_errors_us != rows ||
            history->tracks[i]->n_marks > MARKS_MAX)
            return false;
    return true;
}

static bool part_is_valid(const Muster__Part *part, const Muster__Barrier *barrier)
{
    size_t count = part->n_ranks;
    return count && count <= LIMIT_SEATS && part->n_seats == count && part->n_arrivals == count &&
           part->party == barrier->part->party && strlen(part->host) <= LIMIT_HOST_NAME &&
           (!part->stall || stall_is_valid(part->stall, barrier->n_seats)) &&
           (!part->history || part_history_is_valid(part->history, count));
}

/* Adds the part's ranks to parts->ranks. Adds none and returns false if one is out of range, is
 * there already, or belongs to another host. That happens if a job has one host too many, which
 * uses another host's rank numbers. */
static bool ranks_claim(struct parts *parts, const Muster__Part *part)
{
    struct rank_set claimed = parts->ranks;
    for (size_t i = 0; i < part->n_ranks; i++) {
        rank_id rank = part->ranks[i];
        if (rank >= parts->barrier->n_seats || rank_set_has(&claimed, rank))
            return false;
        const char *host = parts->barrier->seats[rank]->host;
        if (*host && strcmp(host, part->host) != 0)
            return false;
        rank_set_put(&claimed, rank, true);
    }
    parts->ranks = claimed;
    return true;
}

/* Keeps the part, unless it is invalid, of another barrier, or known already. */
static void parts_add_packed(struct parts *parts, const uint8_t *bytes, size_t size)
{
    Muster__Part *part = muster__part__unpack(NULL, size, bytes);
    if (!part || !part_is_valid(part, parts->barrier) || !ranks_claim(parts, part)) {
        muster__part__free_unpacked(part, NULL);
        return;
    }
    parts->all = reallocate(parts->all, parts->count + 1, sizeof(void *));
    parts->all[parts->count++] = part;
}

static void parts_add(struct parts *parts, const Muster__Part *part)
{
    if (!part || part->party != parts->barrier->part->party)
        return;
    uint8_t *bytes = allocated(malloc(muster__part__get_packed_size(part) + 1));
    parts_add_packed(parts, bytes, muster__part__pack(part, bytes));
    free(bytes);
}

/* Whether the rank has joined on a host whose part is missing. */
static bool parts_lack(const struct parts *parts, rank_id rank)
{
    return !rank_set_has(&parts->ranks, rank) && *parts->barrier->seats[rank]->host;
}

/* Asking for a barrier's parts */

#define SILENT_HOST_TIMEOUT_NS (100 * NS_PER_MS)

struct asking {
    struct parts *parts;
    const json_t *silent;
};

static void asking_take(void *context, const uint8_t *bytes, size_t size)
{
    parts_add_packed(((struct asking *)context)->parts, bytes, size);
}

/* How long to wait for the next piece. It is 0 if no host's part is missing, and short if the only
 * hosts missing are in `silent`, the hosts that were silent last time. */
static uint64_t asking_timeout_ns(void *context)
{
    const struct parts *parts = ((struct asking *)context)->parts;
    const json_t *silent = ((struct asking *)context)->silent;
    uint64_t timeout_ns = 0;
    for (rank_id rank = 0; rank < parts->barrier->n_seats; rank++) {
        if (!parts_lack(parts, rank))
            continue;
        if (!json_object_get(silent, parts->barrier->seats[rank]->host))
            return CANVASS_TIMEOUT_NS;
        timeout_ns = SILENT_HOST_TIMEOUT_NS;
    }
    return timeout_ns;
}

static void silent_hosts_update(const struct parts *parts, json_t *silent)
{
    for (size_t i = 0; i < parts->count; i++)
        json_object_del(silent, parts->all[i]->host);
    for (rank_id rank = 0; rank < parts->barrier->n_seats; rank++)
        if (parts_lack(parts, rank))
            json_object_set_new_nocheck(silent, parts->barrier->seats[rank]->host, json_true());
}

/* Asks the other hosts through the daemon, adds the parts that come in time, and updates `silent`.
 * Returns why the daemon could not ask, or an empty string. */
static struct string parts_query(const char *socket, Muster__Canvass *asked, struct parts *parts,
                                 json_t *silent)
{
    struct string error = { "" };
    struct asking asking = { parts, silent };
    struct canvass_reader reader = { asking_take, asking_timeout_ns, &asking,
                                     parts->barrier->n_seats, false };
    if (asking_timeout_ns(&asking) &&
        canvass_run(daemon_route(socket, asked->party), asked, &reader, &error))
        silent_hosts_update(parts, silent);
    return error;
}

/* Fetching */

/* The most arrivals and marks to ask for, over all ranks together. They keep a large job's parts
 * within LIMIT_CANVASS_BYTES. */
#define ARRIVALS_ASKED (1U << 19)
#define MARKS_ASKED (1U << 18)

#define HOSTS_NAMED 8

static Muster__Canvass canvass_request(const Muster__Barrier *barrier, uint32_t history)
{
    const Muster__Part *own = barrier->part;
    Muster__Canvass asked = MUSTER__CANVASS__INIT;
    asked.uid = barrier->uid;
    asked.party = own->party;
    asked.known_incarnation = barrier->incarnation;
    asked.generations = (uint32_t)MIN(history, ARRIVALS_ASKED / barrier->n_seats);
    asked.marks = (uint32_t)MIN(history, MARKS_ASKED / barrier->n_seats);
    /* A running job moves on before the other hosts answer, so ask only for the rows that this host
     * has. */
    if (own->history && own->history->n_generations && !own->dropped_at)
        asked.until_generation = own->history->generations[own->history->n_generations - 1];
    return asked;
}

static void parts_from_files(const struct incidents *incidents, struct parts *parts)
{
    for (size_t i = 0; i < incidents->count; i++)
        parts_add(parts, incidents->all[i].message->barrier->part);
    /* An incident's related barriers have parts too, but without history. Use those only if this
     * host's own part has none either. */
    for (size_t i = 0; i < incidents->count && !parts->barrier->part->history; i++)
        for (size_t j = 0; j < incidents->all[i].message->n_related; j++)
            parts_add(parts, incidents->all[i].message->related[j]->part);
}

static struct string parts_from_other_hosts(struct remote_fetcher *fetcher, Muster__Canvass *asked,
                                            struct parts *parts)
{
    if (!asked->party)
        return string_format("this host does not know where they meet");
    if (fetcher->incidents)
        parts_from_files(fetcher->incidents, parts);
    if (fetcher->no_daemon_reason)
        return string_format("%s", fetcher->no_daemon_reason);
    if (!fetcher->silent_hosts)
        fetcher->silent_hosts = allocated(json_object());
    return parts_query(fetcher->socket, asked, parts, fetcher->silent_hosts);
}

const struct remote_result *remote_fetch(struct remote_fetcher *fetcher, Muster__Barrier *barrier,
                                         bool with_history)
{
    if (!barrier->part)
        return NULL;
    struct remote_result *remote = fetcher->done;
    while (remote && remote->barrier != barrier)
        remote = remote->next;
    if (remote)
        return remote;
    remote = allocate(1, sizeof *remote);
    remote->barrier = barrier;
    remote->next = fetcher->done;
    fetcher->done = remote;

    Muster__Canvass asked = canvass_request(barrier, with_history ? fetcher->history : 0);
    struct parts parts = { .barrier = barrier };
    parts_add(&parts, barrier->part);
    remote->error = parts_from_other_hosts(fetcher, &asked, &parts);
    for (rank_id rank = 0; rank < barrier->n_seats; rank++)
        rank_set_put(&remote->silent, rank, parts_lack(&parts, rank));
    remote->since_error_ns = parts_merge_state(barrier, &parts);
    if (asked.generations)
        parts_merge_history(barrier, &parts, &asked);
    parts_free(&parts);
    return remote;
}

void remote_fetcher_clear(struct remote_fetcher *fetcher)
{
    while (fetcher->done) {
        struct remote_result *next = fetcher->done->next;
        free(fetcher->done);
        fetcher->done = next;
    }
}

void remote_fetcher_free(struct remote_fetcher *fetcher)
{
    remote_fetcher_clear(fetcher);
    json_decref(fetcher->silent_hosts);
}

/* A JSON object that maps each silent host's name, not escaped, to an array of its ranks. */
static json_t *silent_ranks_by_host(const struct remote_result *remote)
{
    json_t *hosts = allocated(json_object());
    RANK_SET_FOR_EACH (rank, &remote->silent) {
        const char *host = remote->barrier->seats[rank]->host;
        if (!json_object_get(hosts, host))
            json_object_set_new_nocheck(hosts, host, json_array());
        json_array_append_new(json_object_get(hosts, host), json_integer(rank));
    }
    return hosts;
}

struct string remote_silent_text(const struct remote_result *remote)
{
    struct string out = { "" };
    if (!remote)
        return out;
    json_t *hosts = silent_ranks_by_host(remote), *ranks;
    const char *host;
    size_t count = json_object_size(hosts), named = 0;
    json_object_foreach(hosts, host, ranks)
    {
        if (named++ == 0)
            out = string_format("Nothing came from host%s %s", count == 1 ? "" : "s", host);
        else if (named <= HOSTS_NAMED)
            STRING_APPEND(&out, ", %s", host);
    }
    json_decref(hosts);
    if (count > HOSTS_NAMED)
        STRING_APPEND(&out, " and %zu more", count - HOSTS_NAMED);
    if (count)
        STRING_APPEND(&out, ", so %s ranks' times and places are left out%s%s.",
                      count == 1 ? "its" : "their", *remote->error.text ? ": " : "",
                      remote->error.text);
    return out;
}

json_t *remote_silent_json(const struct remote_result *remote)
{
    json_t *hosts = silent_ranks_by_host(remote), *list = allocated(json_array()), *ranks;
    const char *host;
    json_object_foreach(hosts, host, ranks)
    {
        json_array_append_new(list,
                              json_pack("{s:o,s:O}", "host", text_json(host), "ranks", ranks));
    }
    json_decref(hosts);
    return list;
}
