/* Finds the user's jobs, on this host and on others, and merges what their daemons say.
 *
 * The command never talks to a store. For one that no daemon here uses, it starts a daemon of its
 * own, which exits when it has been idle for a moment. */
#include <dirent.h>
#include <errno.h>
#include <libgen.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/lib/analysis.h"
#include "cli/lib/launch.h"
#include "common/ipc/incident.h"
#include "common/ipc/store_file.h"

#define ANSWER_TIMEOUT_NS NS_PER_S

struct daemon {
    char socket[SOCKET_PATH_SIZE]; /* Empty: the usual one. */
    bool is_private; /* Its store is a job's, and may have ended, which is no fault. */
};

struct daemons {
    struct daemon *all;
    size_t count;
};

static void daemon_add(struct daemons *daemons, const char *socket, bool is_private)
{
    daemons->all = reallocate(daemons->all, daemons->count + 1, sizeof *daemons->all);
    struct daemon *added = &daemons->all[daemons->count++];
    snprintf(added->socket, sizeof added->socket, "%s", socket);
    added->is_private = is_private;
}

bool daemon_is_named(const char *socket)
{
    const char *named = getenv("MUSTER_SOCKET");
    return socket || (named && *named);
}

/* Listing the daemons */

static void job_daemons_add(struct daemons *daemons, char own[SOCKET_PATH_SIZE])
{
    const char *folder = socket_check_folder(own) == 0 ? dirname(own) : NULL;
    DIR *listing = folder ? opendir(folder) : NULL;
    for (const struct dirent *entry; listing && (entry = readdir(listing));) {
        struct string path = string_format("%s/%s", folder, entry->d_name);
        if (socket_is_named(path.text, SOCKET_JOB_PREFIX) ||
            socket_is_named(path.text, SOCKET_SLURM_PREFIX))
            daemon_add(daemons, path.text, true);
    }
    if (listing)
        closedir(listing);
}

/* The usual daemon comes first. */
static struct daemons daemons_of_host(const char *socket)
{
    char own[SOCKET_PATH_SIZE];
    struct daemons daemons = { 0 };
    daemon_add(&daemons, "", false);
    if (daemon_is_named(socket))
        return daemons;
    socket_user_path(own);
    job_daemons_add(&daemons, own);
    if (socket_fallback_path(own))
        job_daemons_add(&daemons, own);
    return daemons;
}

/* `name` is that of a private store, or NULL for the store of the user's settings. */
static bool viewer_get(const char *name, uint64_t key, char socket[SOCKET_PATH_SIZE])
{
    char error[SOCKET_ERROR_SIZE];
    const char *options[] = { "--exit-when-idle",
                              "10s",
                              name ? "--config" : NULL,
                              "/dev/null",
                              "--private-store",
                              name,
                              NULL };
    int fd;
    socket_user_path(socket);
    socket_rename(socket, SOCKET_VIEW_PREFIX, key);
    if (daemon_get_at(socket, options, (const char *[]){ name ? "MUSTER_STORE" : NULL, NULL }, &fd,
                      error) != MUSTER_OK) {
        print_stderr("other hosts are left out: %s", error);
        return false;
    }
    close(fd);
    return true;
}

bool daemon_for_named_store(char socket[SOCKET_PATH_SIZE])
{
    const char *store = getenv("MUSTER_STORE"), *file = getenv("MUSTER_STORE_PASSWORD_FILE");
    const char *user = getenv("MUSTER_STORE_USER");
    return store && *store &&
           viewer_get(
               NULL,
               job_hash_of(
                   string_format("%s %s %s", store, user ? user : "", file ? file : "").text),
               socket);
}

static void private_store_add(void *daemons, const char *path, const Muster__StoreFile *file)
{
    char socket[SOCKET_PATH_SIZE];
    (void)path;
    if (!*file->error && viewer_get(file->names[0], job_hash_of(file->names[0]), socket))
        daemon_add(daemons, socket, true);
}

static bool user_has_settings(void)
{
    char path[PATH_MAX];
    return user_settings_path(path) && access(path, R_OK) == 0;
}

/* The daemons through which other hosts are asked: one for each store. */
static struct daemons daemons_of_stores(const char *socket, bool has_usual)
{
    char viewer[SOCKET_PATH_SIZE];
    struct daemons daemons = { 0 };
    if (has_usual)
        daemon_add(&daemons, "", false);
    if (!socket &&
        (daemon_for_named_store(viewer) || (!has_usual && !daemon_is_named(socket) &&
                                            user_has_settings() && viewer_get(NULL, 0, viewer))))
        daemon_add(&daemons, viewer, false);
    if (!daemon_is_named(socket))
        store_files_visit(private_store_add, &daemons);
    return daemons;
}

static const char *daemon_socket(const struct daemon *daemon, const char *usual)
{
    return *daemon->socket ? daemon->socket : usual;
}

/* Routes */

static json_t *routes; /* Each key's socket, for as long as the command runs. */

static void route_set(uint64_t key, const struct daemon *daemon)
{
    routes = routes ? routes : allocated(json_object());
    json_object_set_new(routes, string_format("%llx", (unsigned long long)key).text,
                        json_string_nocheck(daemon->socket));
}

const char *daemon_route(const char *socket, uint64_t key)
{
    const char *found = json_string_value(
        json_object_get(routes, string_format("%llx", (unsigned long long)key).text));
    return found && *found ? found : socket;
}

/* Merging */

static bool is_same_barrier(const Muster__Barrier *a, const Muster__Barrier *b)
{
    return a->uid == b->uid && strcmp(a->job, b->job) == 0 && strcmp(a->name, b->name) == 0 &&
           (a->incarnation == b->incarnation ||
            (a->part && b->part && a->part->party && a->part->party == b->part->party));
}

/* Takes over the barrier. Of two descriptions the first counts, unless only the second is open. */
static void barrier_merge(struct response *into, Muster__Barrier *barrier,
                          const struct daemon *from)
{
    size_t at = 0;
    while (at < into->count && !is_same_barrier(into->barriers[at], barrier))
        at++;
    if (at < into->count && (barrier->ended_ns || !into->barriers[at]->ended_ns)) {
        muster__barrier__free_unpacked(barrier, NULL);
        return;
    }
    if (at < into->count)
        muster__barrier__free_unpacked(into->barriers[at], NULL);
    else
        into->barriers = reallocate(into->barriers, ++into->count, sizeof(void *));
    into->barriers[at] = barrier;
    if (barrier->part)
        route_set(barrier->part->party, from);
}

/* Takes over the part. job_sources_list() leaves out those that come twice. */
static void job_merge_part(struct response *into, Muster__WatchedJob *part,
                           const struct daemon *from)
{
    into->watched = reallocate(into->watched, into->watched_count + 1, sizeof(void *));
    into->watched[into->watched_count++] = part;
    if (!part->ended_ns || !daemon_route(NULL, job_hash_of(part->job)))
        route_set(job_hash_of(part->job), from);
}

static void response_merge(struct response *into, struct response *other, const struct daemon *from)
{
    for (size_t i = 0; i < other->count; i++)
        barrier_merge(into, other->barriers[i], from);
    for (size_t i = 0; i < other->watched_count; i++)
        job_merge_part(into, other->watched[i], from);
    other->count = other->watched_count = 0;
    response_free(other);
}

/* Asking other hosts */

struct survey {
    const struct daemon *daemon;
    struct response found;
    bool has_aborted;
};

/* A barrier of one host does not say which that is. */
static void seats_name_host(Muster__Barrier *barrier, const char *host)
{
    for (size_t rank = 0; rank < barrier->n_seats && !barrier->spans_hosts; rank++)
        if (!*barrier->seats[rank]->host && barrier->seats[rank]->state && *host)
            barrier->seats[rank]->host = allocated(strdup(host));
}

static void survey_take(void *context, const uint8_t *bytes, size_t size)
{
    struct survey *survey = context;
    Muster__HostStatus *answer = muster__host_status__unpack(NULL, size, bytes);
    if (!answer)
        return;
    survey->has_aborted |= answer->has_aborted;
    for (size_t i = 0; i < answer->n_barriers; i++) {
        Muster__Barrier *barrier = answer->barriers[i];
        if (barrier->uid != geteuid() || !barrier->current || !barrier_is_valid(barrier))
            continue;
        seats_name_host(barrier, answer->host);
        barrier_merge(&survey->found, barrier, survey->daemon);
        answer->barriers[i] = NULL;
    }
    for (size_t i = 0; i < answer->n_watched_jobs; i++) {
        if (answer->watched_jobs[i]->uid != geteuid())
            continue;
        job_merge_part(&survey->found, answer->watched_jobs[i], survey->daemon);
        answer->watched_jobs[i] = NULL;
    }
    muster__host_status__free_unpacked(answer, NULL);
}

static uint64_t survey_timeout_ns(void *unused)
{
    (void)unused;
    return ANSWER_TIMEOUT_NS;
}

/* False if the daemon has no store, or that fails. The caller frees survey->found either way. */
static bool survey_run(struct survey *survey, const char *usual, Muster__Status *status,
                       Muster__Abort *abort)
{
    static bool has_warned;
    Muster__Canvass asked = MUSTER__CANVASS__INIT;
    asked.uid = geteuid();
    asked.status = status;
    asked.abort = abort;
    struct canvass_reader reader = { survey_take, survey_timeout_ns, survey, LIMIT_RANKS, true };
    struct string error;
    if (!canvass_run(daemon_socket(survey->daemon, usual), &asked, &reader, &error))
        return false;
    bool has_ended = survey->daemon->is_private && (strstr(error.text, strerror(ECONNREFUSED)) ||
                                                    strstr(error.text, STORE_ENDED));
    if (*error.text && !has_ended && !has_warned) {
        print_stderr("other hosts are left out: %s", error.text);
        has_warned = true;
    }
    return !*error.text;
}

static bool has_open(const struct response *response, const char *wanted)
{
    bool has = false;
    for (size_t i = 0; i < response->count; i++) {
        const Muster__Barrier *barrier = response->barriers[i];
        has |= !barrier->ended_ns && job_is_wanted(wanted, barrier->job, barrier->slurm_job);
    }
    for (size_t i = 0; i < response->watched_count; i++) {
        const Muster__WatchedJob *job = response->watched[i];
        has |= !job->ended_ns && job_is_wanted(wanted, job->job, job->slurm_job);
    }
    return has;
}

/* Returns whether any store could be asked. */
static bool other_hosts_request(const char *socket, bool has_usual, Muster__Status *status,
                                struct response *response)
{
    bool has_asked = false;
    struct daemons daemons = daemons_of_stores(socket, has_usual);
    for (const struct daemon *daemon = daemons.all; daemon < daemons.all + daemons.count;
         daemon++) {
        struct survey survey = { .daemon = daemon };
        uint64_t start_ns = clock_monotonic_ns(), pause_ns = 0;
        has_asked |= survey_run(&survey, socket, status, NULL);
        while (response_awaits_fetch(&survey.found, start_ns, &pause_ns)) {
            response_free(&survey.found);
            survey_run(&survey, socket, status, NULL);
        }
        response_merge(response, &survey.found, daemon);
    }
    free(daemons.all);
    return has_asked;
}

muster_code daemons_request_barriers(const char *socket, enum scope scope, const char *wanted,
                                     Muster__Status *status, struct response *response)
{
    muster_code usual = request_barriers(socket, status, response), code = usual;
    if (scope == SCOPE_DAEMON || (code != MUSTER_OK && code != MUSTER_E_NO_DAEMON))
        return code;
    struct daemons daemons = daemons_of_host(socket);
    for (size_t i = 1; i < daemons.count; i++) {
        struct response more;
        if (request_barriers(daemons.all[i].socket, status, &more) != MUSTER_OK)
            continue;
        response_merge(response, &more, &daemons.all[i]);
        code = MUSTER_OK;
    }
    free(daemons.all);
    Muster__Status remote = *status;
    remote.job = (char *)wanted;
    if ((scope == SCOPE_ALL || (scope == SCOPE_NEAREST && !has_open(response, wanted))) &&
        other_hosts_request(socket, usual == MUSTER_OK, &remote, response))
        code = MUSTER_OK;
    response_sort(response);
    return response->count || response->watched_count ? MUSTER_OK : code;
}

/* Aborting */

static bool is_slurm_number(const char *job)
{
    return !job[strspn(job, "0123456789_")];
}

/* Jobs of different stores are unrelated, even if they have one name. Returns false, with the
 * reason, if the name fits several, or one of a Slurm job other than the caller's. */
static bool name_is_clear(const char *socket, const struct daemons *stores, char *name,
                          struct response *response)
{
    Muster__Status status = MUSTER__STATUS__INIT;
    status.job = name;
    const char *own = getenv("SLURM_JOB_ID");
    char numbers[256] = "";
    size_t count = 0;
    bool is_anothers = false;
    struct response all = { 0 };
    for (size_t i = 0; i < stores->count; i++) {
        struct survey survey = { .daemon = &stores->all[i] };
        survey_run(&survey, socket, &status, NULL);
        size_t known = all.count; /* Two daemons may lead to one store. */
        response_merge(&all, &survey.found, survey.daemon);
        if (all.count == known)
            continue;
        const char *slurm_job = all.barriers[known]->slurm_job;
        count++;
        is_anothers |= own && *own && *slurm_job && !job_is_wanted(own, "", slurm_job);
        if (*slurm_job)
            text_append(numbers, sizeof numbers, "%s%.*s", *numbers ? " or " : "",
                        (int)strcspn(slurm_job, " "), slurm_job);
    }
    response_free(&all);
    if (count < 2 && !is_anothers)
        return true;
    snprintf(
        response->error, sizeof response->error,
        "nothing was aborted, since %.255s is the name of %s; run this on a host of the job%s%s",
        name, count < 2 ? "another Slurm job" : "several jobs",
        *numbers ? ", or give Slurm's number: " : "", numbers);
    return false;
}

/* Returns whether any host had such a barrier. */
static bool other_hosts_abort(const char *socket, const struct daemons *daemons,
                              Muster__Abort *abort, bool *has_asked)
{
    bool has_found = false;
    for (size_t i = 0; i < daemons->count; i++) {
        struct survey survey = { .daemon = &daemons->all[i] };
        *has_asked |= survey_run(&survey, socket, NULL, abort);
        has_found |= survey.has_aborted;
        response_free(&survey.found);
    }
    return has_found;
}

muster_code daemons_request_abort(const char *socket, enum scope scope, Muster__Abort *abort,
                                  struct response *response)
{
    muster_code code = request_abort(socket, abort, response);
    if ((abort->has_uid && abort->uid != geteuid()) ||
        (code != MUSTER_OK && code != MUSTER_E_NO_DAEMON && code != MUSTER_E_INVALID))
        return code;
    bool has_asked = false;
    struct daemons here = daemons_of_host(socket), asked = { 0 };
    for (size_t i = 0; i < here.count; i++) {
        struct response more;
        muster_code its = i ? request_abort(here.all[i].socket, abort, &more) : code;
        if (its == MUSTER_OK)
            daemon_add(&asked, here.all[i].socket, here.all[i].is_private);
        has_asked |= its == MUSTER_E_INVALID;
    }
    free(here.all);
    /* A name that this host knows means this host's job, so only that job's store is asked. */
    bool has_found = asked.count, is_number = is_slurm_number(abort->job), is_clear = true;
    if (scope == SCOPE_ALL && (!has_found || is_number)) {
        free(asked.all);
        asked = daemons_of_stores(socket, code != MUSTER_E_NO_DAEMON);
        is_clear = is_number || name_is_clear(socket, &asked, abort->job, response);
    }
    if (scope == SCOPE_ALL && is_clear)
        has_found |= other_hosts_abort(socket, &asked, abort, &has_asked);
    free(asked.all);
    if (!is_clear)
        return MUSTER_E_INVALID;
    if (has_found || !has_asked || code != MUSTER_E_NO_DAEMON)
        return has_found ? MUSTER_OK : code;
    snprintf(response->error, sizeof response->error,
             "you have no open barrier %.255s/%.255s; see 'muster status'", abort->job,
             *abort->name ? abort->name : "*");
    return MUSTER_E_INVALID;
}
