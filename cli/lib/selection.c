/* Selects the barriers and watched jobs that why, history, trace and report are about, from the
 * daemon and from incident files. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "cli/lib/analysis.h"
#include "common/ipc/incident.h"

#define LATECOMERS_WITHIN_NS (3600 * NS_PER_S)

static void file_add(struct selection *selection, const char *path)
{
    selection->files = reallocate(selection->files, selection->file_count + 1, sizeof path);
    selection->files[selection->file_count++] = path;
}

void selection_option(struct selection *selection, int option)
{
    if (option == 'N')
        selection->name = optarg;
    else if (option == 'I')
        file_add(selection, optarg);
    else if (option == 'D')
        selection->state_dir = optarg;
    else if (option == 'S')
        selection->socket = optarg;
    selection->is_of_this_host |= option == 'H';
}

static enum scope scope_of(const struct selection *selection)
{
    return selection->is_of_this_host ? SCOPE_HOST : SCOPE_NEAREST;
}

static void state_dirs_read(struct selection *selection, bool has_daemon)
{
    char own[PATH_MAX];
    const char *named = selection->state_dir ? selection->state_dir : getenv("MUSTER_STATE_DIR");
    if (named && *named) {
        incidents_add_state(&selection->incidents, named, selection->job);
        return;
    }
    const char *usual = has_daemon ? selection->response.state_dir : INCIDENT_SYSTEM_STATE;
    if (*usual)
        incidents_add_state(&selection->incidents, usual, selection->job);
    /* The daemons of single jobs write there, and end with their jobs. */
    if ((!has_daemon || !daemon_is_named(selection->socket)) && incident_user_state(own) &&
        strcmp(own, usual) != 0)
        incidents_add_state(&selection->incidents, own, selection->job);
}

static int files_read(struct selection *selection)
{
    selection->fetcher.no_daemon_reason = "add each host's file with another --incident";
    for (size_t i = 0; i < selection->file_count; i++)
        if (!incidents_add_file(&selection->incidents, selection->files[i]))
            return EXIT_USAGE;
    return EXIT_OK;
}

static int sources_read(struct selection *selection)
{
    if (selection->file_count)
        return files_read(selection);
    if (selection->state_dir && access(selection->state_dir, F_OK) < 0)
        command_usage_error("there is no folder %s", selection->state_dir);

    /* A wait graph may lead through other jobs, so ask for all jobs. A command that wants history
     * asks only for its own job, since histories are large. */
    Muster__Status status = MUSTER__STATUS__INIT;
    status.job = selection->history ? (char *)selection->job : "";
    status.history = selection->history;
    status.with_ended = status.with_watched = true;
    muster_code code = daemons_request_barriers(selection->socket, scope_of(selection),
                                                selection->job, &status, &selection->response);
    if (code == MUSTER_OK || code == MUSTER_E_NO_DAEMON)
        state_dirs_read(selection, code == MUSTER_OK);
    if (code != MUSTER_OK)
        selection->fetcher.no_daemon_reason = "there is no daemon here to ask through";
    if (code != MUSTER_OK && !selection->incidents.count && !selection->incidents.watched_count)
        return response_fail(&selection->response, code);
    for (size_t i = 0; i < selection->response.count; i++) {
        incident_take_ending(selection->response.barriers[i]);
        if (!barrier_is_valid(selection->response.barriers[i])) {
            print_stderr("musterd's answer contradicts itself; check that its version is this one");
            return EXIT_FAILED;
        }
    }
    return EXIT_OK;
}

static int job_compare(const Muster__Barrier *a, const Muster__Barrier *b)
{
    int order = strcmp(a->job, b->job);
    return order ? order : COMPARE(a->uid, b->uid);
}

static int name_compare(const Muster__Barrier *a, const Muster__Barrier *b)
{
    int order = job_compare(a, b);
    return order ? order : strcmp(a->name, b->name);
}

/* Ranks the descriptions of one incarnation, and higher is better. An incident file with a real
 * verdict is best, since it shows the ranks as they were at the break. A file with only a
 * postmortem (is_ending) may be out of date, so the daemon's description beats it. */
static int source_preference(const struct barrier_info *info)
{
    return !info->path ? 1 : info->barrier->verdict->is_ending ? 0 : 2;
}

/* Orders by job, name and incarnation. Of one incarnation's descriptions, the best comes last. */
static int info_compare(const void *left, const void *right)
{
    const struct barrier_info *a = left, *b = right;
    uint64_t first = a->barrier->incarnation, second = b->barrier->incarnation;
    int order = name_compare(a->barrier, b->barrier);
    order = order ? order : COMPARE(first, second);
    return order ? order : source_preference(a) - source_preference(b);
}

static bool is_asked_for(const struct selection *selection, const Muster__Barrier *barrier)
{
    return job_is_wanted(selection->job, barrier->job, barrier->slurm_job) &&
           (!selection->name || strcmp(selection->name, barrier->name) == 0);
}

/* Whether this is another host's description of a barrier that `infos` has already. Such a
 * description is not listed again, and remote_fetch() uses only its part. */
static bool is_listed_by_other_host(const struct selection *selection,
                                    const Muster__Barrier *barrier)
{
    for (size_t i = 0; i < selection->count && barrier->part && barrier->part->party; i++) {
        const Muster__Barrier *listed = selection->infos[i].barrier;
        if (listed->part && listed->part->party == barrier->part->party &&
            listed->incarnation != barrier->incarnation)
            return true;
    }
    return false;
}

/* Lists every description of the job and name that were asked for. */
static void candidates_list(struct selection *selection)
{
    const struct response *response = &selection->response;
    const struct incidents *incidents = &selection->incidents;
    selection->infos = allocate(response->count + incidents->count, sizeof *selection->infos);
    for (size_t i = 0; i < response->count; i++) {
        const Muster__Barrier *barrier = response->barriers[i];
        if (is_asked_for(selection, barrier))
            selection->infos[selection->count++] =
                (struct barrier_info){ .barrier = barrier,
                                       .related = response->barriers,
                                       .related_count = response->count,
                                       .is_open = !barrier->ended_ns };
    }
    for (size_t i = 0; i < incidents->count; i++) {
        const struct incident *incident = &incidents->all[i];
        const Muster__Incident *message = incident->message;
        if (!is_asked_for(selection, message->barrier) ||
            is_listed_by_other_host(selection, message->barrier))
            continue;
        selection->infos[selection->count++] =
            (struct barrier_info){ .barrier = message->barrier,
                                   .related = message->related,
                                   .related_count = message->n_related,
                                   .path = incident->path };
    }
    qsort(selection->infos, selection->count, sizeof *selection->infos, info_compare);
}

/* Keeps one description of each incarnation. */
static void keep_best_source(struct selection *selection)
{
    size_t kept = 0;
    for (size_t i = 0; i < selection->count; i++) {
        struct barrier_info *info = &selection->infos[i], *next = info + 1;
        if (i + 1 == selection->count || name_compare(info->barrier, next->barrier) != 0 ||
            next->barrier->incarnation != info->barrier->incarnation) {
            selection->infos[kept++] = *info;
            continue;
        }
        next->is_open |= info->is_open;
        if (!next->path && next->barrier->verdict && next->barrier->verdict->is_ending)
            next->path = info->path;
    }
    selection->count = kept;
}

static bool is_same_family(const Muster__Barrier *a, const Muster__Barrier *b)
{
    return family_admits(family_of(a->family, a->n_family), family_of(b->family, b->n_family));
}

/* Whether the two barriers have as many ranks, and no rank has joined both. Always false if `a`
 * spans hosts. */
static bool have_disjoint_ranks(const Muster__Barrier *a, const Muster__Barrier *b)
{
    bool have = a->n_seats == b->n_seats && !a->spans_hosts;
    for (rank_id rank = 0; have && rank < a->n_seats; rank++)
        have = a->seats[rank]->state == MUSTER__SEAT__STATE__NEVER_JOINED ||
               b->seats[rank]->state == MUSTER__SEAT__STATE__NEVER_JOINED;
    return have;
}

/* Whether `later` holds only latecomers of `first`. Ranks that come after the others have given up
 * start an incarnation of their own, in which the ranks that were on time look missing. */
static bool has_only_latecomers(const struct barrier_info *first, const struct barrier_info *later)
{
    return first->barrier->verdict && info_is_blocked(later) &&
           have_disjoint_ranks(first->barrier, later->barrier) &&
           later->barrier->opened_ns < first->barrier->broken_ns + LATECOMERS_WITHIN_NS;
}

/* Keeps the open incarnations, and the newest of each name. If the newest has only latecomers, the
 * broken one before it takes its place. */
static void keep_newest_incarnation(struct selection *selection)
{
    struct barrier_info *all = selection->infos;
    size_t kept = 0;
    for (size_t i = 0; i < selection->count; i++) {
        struct barrier_info *next = NULL;
        for (size_t j = i + 1;
             j < selection->count && !next && !name_compare(all[i].barrier, all[j].barrier); j++)
            next = is_same_family(all[i].barrier, all[j].barrier) ? &all[j] : NULL;
        if (next && !all[i].is_open && has_only_latecomers(&all[i], next)) {
            all[i].latecomers = next->barrier;
            all[i].is_open = next->is_open;
            *next = all[i];
        } else if (!next || all[i].is_open) {
            all[kept++] = all[i];
        }
    }
    selection->count = kept;
}

static uint64_t last_time_ns(const struct barrier_info *info)
{
    return barrier_time_ns(info->latecomers ? info->latecomers : info->barrier);
}

/* Whether the two barriers belong to one run of a job. Users may give two runs the same job name.
 * So unless the name is known to be of one launch, an incident counts only if it came after `other`
 * was opened. */
static bool is_of_same_run(const struct barrier_info *info, const struct barrier_info *other)
{
    return job_compare(info->barrier, other->barrier) == 0 &&
           is_same_family(info->barrier, other->barrier) &&
           (!info->path || (info->barrier->is_one_launch && other->barrier->is_one_launch) ||
            last_time_ns(info) >= other->barrier->opened_ns);
}

static bool is_split_from(const Muster__Barrier *a, const Muster__Barrier *b)
{
    return !name_compare(a, b) && !is_same_family(a, b) && have_disjoint_ranks(a, b) &&
           a->opened_ns <= barrier_time_ns(b) && b->opened_ns <= barrier_time_ns(a);
}

bool selection_has_split_job(const struct selection *selection, const Muster__Barrier *barrier)
{
    bool has = false;
    for (size_t i = 0; i < selection->response.count; i++)
        has |= is_split_from(barrier, selection->response.barriers[i]);
    for (size_t i = 0; i < selection->incidents.count; i++)
        has |= is_split_from(barrier, selection->incidents.all[i].message->barrier);
    return has;
}

/* Keeps the runs that have an open barrier, or else the run that ended last. */
static void keep_current_run(struct selection *selection)
{
    const struct barrier_info *all = selection->infos, *last = all;
    bool any_is_open = false;
    for (size_t i = 0; i < selection->count; i++) {
        any_is_open |= all[i].is_open;
        if (last_time_ns(&all[i]) > last_time_ns(last))
            last = &all[i];
    }
    struct barrier_info *chosen = allocate(selection->count, sizeof *chosen);
    size_t count = 0;
    for (size_t i = 0; i < selection->count; i++) {
        bool counts =
            any_is_open ? all[i].is_open : &all[i] == last || is_of_same_run(&all[i], last);
        for (size_t j = 0; j < selection->count && !counts; j++)
            counts = all[j].is_open && is_of_same_run(&all[i], &all[j]);
        if (counts)
            chosen[count++] = all[i];
    }
    free(selection->infos);
    selection->infos = chosen;
    selection->count = count;
}

/* Watched jobs */

static bool part_is_asked_for(const struct selection *selection, const Muster__WatchedJob *part)
{
    bool has_name = !selection->name;
    for (size_t i = 0; i < part->n_ranks && !has_name; i++)
        for (size_t group = 0; group < part->ranks[i]->n_groups; group++)
            has_name |= strcmp(selection->name, part->ranks[i]->groups[group]->name) == 0;
    return has_name && job_is_wanted(selection->job, part->job, part->slurm_job);
}

/* Whether a watched job had this barrier too. */
static bool has_barrier(const struct job_source *source, const struct barrier_info *info)
{
    const Muster__Barrier *barrier = info->barrier;
    return barrier->uid == source->part->uid && strcmp(barrier->job, source->part->job) == 0 &&
           barrier->opened_ns <= job_source_time_ns(source) &&
           source->part->opened_ns <= (info->is_open ? UINT64_MAX : last_time_ns(info));
}

/* Drops the selected barriers, which have all ended, unless they belong to a selected job. */
static void keep_barriers_of_jobs(struct selection *selection)
{
    size_t kept = 0;
    for (size_t i = 0; i < selection->count; i++) {
        bool belongs = false;
        for (size_t job = 0; job < selection->jobs.count; job++) {
            struct job_source own = { .part = selection->jobs.all[job].hosts->part };
            belongs |= has_barrier(&own, &selection->infos[i]);
        }
        if (belongs)
            selection->infos[kept++] = selection->infos[i];
    }
    selection->count = kept;
}

/* Applies the rule of keep_current_run() to barriers and watched jobs together. */
static void jobs_select(struct selection *selection)
{
    struct job_fetcher *fetcher = &selection->job_fetcher;
    *fetcher = (struct job_fetcher){ .socket = selection->socket,
                                     .scope = scope_of(selection),
                                     .no_daemon_reason = selection->fetcher.no_daemon_reason,
                                     .incidents = &selection->incidents,
                                     .history = selection->history };
    struct job_source *all;
    size_t count = job_sources_list(fetcher, &selection->response, &all);
    bool barrier_is_open = false;
    uint64_t last_ns = 0;
    for (size_t i = 0; i < selection->count; i++) {
        barrier_is_open |= selection->infos[i].is_open;
        last_ns = MAX(last_ns, last_time_ns(&selection->infos[i]));
    }
    const struct job_source *last = NULL;
    for (const struct job_source *source = all; source < all + count; source++) {
        if (!part_is_asked_for(selection, source->part))
            continue;
        if (job_source_is_open(source))
            jobs_add(&selection->jobs, fetcher, source, all, count);
        if (job_source_time_ns(source) > last_ns) {
            last = source;
            last_ns = job_source_time_ns(source);
        }
    }
    if (last && !barrier_is_open && !selection->jobs.count)
        jobs_add(&selection->jobs, fetcher, last, all, count);
    if (selection->jobs.count && !barrier_is_open)
        keep_barriers_of_jobs(selection);
    for (const struct job_source *source = all; source < all + count; source++)
        for (size_t i = 0; i < selection->count; i++)
            if (part_is_asked_for(selection, source->part) &&
                has_barrier(source, &selection->infos[i]))
                jobs_add(&selection->jobs, fetcher, source, all, count);
    free(all);
}

/* The casts are safe: the barriers belong to the selection, and are const only for the commands. */
static void fetch_from_other_hosts(struct selection *selection)
{
    struct remote_fetcher *fetcher = &selection->fetcher;
    struct barrier_info *end = selection->infos + selection->count;
    fetcher->socket = selection->socket;
    fetcher->incidents = &selection->incidents;
    fetcher->history = selection->history;
    for (struct barrier_info *info = selection->infos; info < end; info++)
        if (selection->history || info_is_blocked(info))
            info->remote = remote_fetch(fetcher, (Muster__Barrier *)info->barrier, true);

    /* Also fetch each other barrier at which a missing rank may wait. */
    for (const struct barrier_info *info = selection->infos; info < end; info++) {
        for (size_t i = 0; i < info->related_count && info_is_blocked(info); i++) {
            Muster__Barrier *other = info->related[i];
            bool may_wait = info->barrier->verdict
                                ? info->path || other->stall
                                : !other->verdict && other->state != MUSTER__BARRIER__STATE__IDLE;
            if (may_wait && other->uid == info->barrier->uid)
                remote_fetch(fetcher, other, false);
        }
    }
}

int selection_load(struct selection *selection, int argc, char **argv)
{
    const char *job = command_argument(argc, argv);
    command_end(argc, argv);
    selection->job = job ? job : "";
    int status = sources_read(selection);
    if (status != EXIT_OK)
        return status;
    candidates_list(selection);
    keep_best_source(selection);
    keep_newest_incarnation(selection);
    keep_current_run(selection);
    jobs_select(selection);
    fetch_from_other_hosts(selection);
    return EXIT_OK;
}

void selection_free(struct selection *selection)
{
    remote_fetcher_free(&selection->fetcher);
    job_fetcher_free(&selection->job_fetcher);
    jobs_free(&selection->jobs);
    free(selection->files);
    free(selection->infos);
    response_free(&selection->response);
    incidents_free(&selection->incidents);
}

const char *selection_empty_text(const struct selection *selection)
{
    static char text[PRINT_LINE_SIZE];
    snprintf(text, sizeof text,
             "No barrier%s%s%s%s is open, has just ended or has left an incident.",
             selection->name ? " named " : "", selection->name ? selection->name : "",
             *selection->job ? " of job " : "", selection->job);
    return text;
}

json_t *info_json(const struct barrier_info *info)
{
    json_t *object = barrier_name_json(info->barrier);
    object_set_text(object, "state", info_state_name(info));
    object_set_text(object, "user", user_name(info->barrier->uid));
    object_set_number(object, "uid", info->barrier->uid);
    object_set(object, "incarnation", wide_json(info->barrier->incarnation));
    object_set(object, "is_open", json_boolean(info->is_open));
    object_set_text(object, "incident", info->path ? info->path : "");
    if (info->remote)
        object_set(object, "silent_hosts", remote_silent_json(info->remote));
    return object;
}

/* Writing the selection to a file */

static int export_write(const struct export_format *format, const struct selection *selection,
                        const char *path)
{
    if (!selection->count && !selection->jobs.count) {
        print_stderr("%s", selection_empty_text(selection));
        return EXIT_FAILED;
    }
    for (size_t i = 0; i < selection->count; i++) {
        const struct barrier_info *info = &selection->infos[i];
        struct string silent = remote_silent_text(info->remote);
        if (*silent.text)
            print_stderr("%s/%s: %s", info->barrier->job, info->barrier->name, silent.text);
    }
    for (size_t i = 0; i < selection->jobs.count; i++) {
        struct string unseen = job_unseen_text(&selection->jobs.all[i]);
        if (*unseen.text)
            print_stderr("%s: %s", selection->jobs.all[i].name, unseen.text);
    }
    if (strcmp(path, "-") == 0) {
        format->write(stdout, selection);
        return EXIT_OK;
    }
    FILE *out = fopen(path, "we");
    if (out)
        format->write(out, selection);
    bool has_failed = !out || ferror(out);
    if ((out && fclose(out) != 0) || has_failed) {
        print_stderr("cannot write %s: %s; choose another file with -o", path, strerror(errno));
        return EXIT_FAILED;
    }
    size_t barriers = selection->count, jobs = selection->jobs.count;
    struct string contents = { "" };
    if (barriers)
        STRING_APPEND(&contents, "%zu barrier%s%s", barriers, barriers == 1 ? "" : "s",
                      jobs ? " and " : "");
    if (jobs)
        STRING_APPEND(&contents, "%zu watched job%s", jobs, jobs == 1 ? "" : "s");
    print_line(COLOUR_NONE, "Wrote %s, with %s. %s", path, contents.text, format->how_to_open);
    return EXIT_OK;
}

int export_main(const struct export_format *format, int argc, char **argv)
{
    static const struct option options[] = {
        { "output", required_argument, NULL, 'o' },
        SELECTION_OPTIONS,
        { 0 },
    };
    struct selection selection = { .history = UINT32_MAX };
    const char *path = format->usual_path;
    for (int option; (option = command_option(argc, argv, ":ho:", options)) != -1;) {
        if (option == 'o')
            path = optarg;
        selection_option(&selection, option);
    }
    int status = selection_load(&selection, argc, argv);
    if (status == EXIT_OK)
        status = export_write(format, &selection, path);
    selection_free(&selection);
    return status;
}
