#include "cli/inquiry/gather.h"

#include <stdlib.h>
#include <sys/param.h>

#include "cli/inquiry/canvass.h"
#include "cli/inquiry/merge.h"
#include "cli/print.h"

/* Each is shared among the job's ranks, so that a large job's answers stay within the limit. */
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
    /* A running job has moved on by the time that the others answer. */
    if (own->history && own->history->n_generations && !own->dropped_at)
        asked.until_generation = own->history->generations[own->history->n_generations - 1];
    return asked;
}

static void parts_from_files(const struct incidents *incidents, struct parts *parts)
{
    for (size_t i = 0; i < incidents->count; i++)
        parts_add(parts, incidents->all[i].message->barrier->part);
    /* These have no history, so they come second. */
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
    remote = allocated(calloc(1, sizeof *remote + barrier->n_seats * sizeof(bool)));
    remote->barrier = barrier;
    remote->next = fetcher->done;
    fetcher->done = remote;

    Muster__Canvass asked = canvass_request(barrier, with_history ? fetcher->history : 0);
    struct parts parts = parts_new(barrier);
    parts_add(&parts, barrier->part);
    remote->error = parts_from_other_hosts(fetcher, &asked, &parts);
    for (size_t rank = 0; rank < barrier->n_seats; rank++)
        remote->is_silent[rank] = parts_lack(&parts, rank);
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

/* The ranks of each such host, under its name as it is. */
static json_t *silent_ranks_by_host(const struct remote_result *remote)
{
    json_t *hosts = allocated(json_object());
    for (size_t rank = 0; rank < remote->barrier->n_seats; rank++) {
        const char *host = remote->barrier->seats[rank]->host;
        if (!remote->is_silent[rank])
            continue;
        if (!json_object_get(hosts, host))
            json_object_set_new_nocheck(hosts, host, json_array());
        json_array_append_new(json_object_get(hosts, host), json_integer((json_int_t)rank));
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
            string_append(&out, ", %s", host);
    }
    json_decref(hosts);
    if (count > HOSTS_NAMED)
        string_append(&out, " and %zu more", count - HOSTS_NAMED);
    if (count)
        string_append(&out, ", so %s ranks' times and places are left out%s%s.",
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
