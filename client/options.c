/* Turns a caller's options and the launcher's variables into settings. */
#include "client/client.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "client/launcher.h"

/* The size of muster_options in the first release. Later releases only add fields. */
#define FIRST_OPTIONS_SIZE offsetof(muster_options, host_rank)
#define LONGEST_OPTIONS_SIZE 4096

muster_code options_copy(const muster_options *given, muster_options *out)
{
    *out = (muster_options)MUSTER_OPTIONS_INIT;
    if (!given)
        return MUSTER_OK;
    if (given->size < FIRST_OPTIONS_SIZE || given->size > LONGEST_OPTIONS_SIZE)
        return error_set(MUSTER_E_INVALID,
                         "options.size is %u; start from 'muster_options o = MUSTER_OPTIONS_INIT'",
                         given->size);
    memcpy(out, given, given->size < sizeof *out ? given->size : sizeof *out);
    for (size_t at = sizeof *out; at < given->size; at++)
        if (((const char *)given)[at])
            return error_set(
                MUSTER_E_UNSUPPORTED,
                "an option is set that libmuster %s does not know; upgrade the library",
                MUSTER_VERSION);
    return MUSTER_OK;
}

muster_code option_text_copy(const char *what, const char *text, char *out, size_t size)
{
    size_t length = strlen(text);
    if (length == 0)
        return error_set(MUSTER_E_INVALID, "the %s is empty; give one, or leave it unset", what);
    if (length >= size)
        return error_set(MUSTER_E_LIMIT, "the %s is %zu bytes long; keep it to %zu", what, length,
                         size - 1);
    memcpy(out, text, length + 1);
    return MUSTER_OK;
}

const char *options_job(const muster_options *o)
{
    if (o->job)
        return o->job;
    const char *variable = getenv("MUSTER_JOB");
    return variable && variable[0] ? variable : NULL;
}

void name_append(char name[LIMIT_NAME + 1], const char *suffix)
{
    size_t length = strlen(suffix);
    size_t kept = strnlen(name, LIMIT_NAME - length);
    while (kept > 0 && (name[kept] & 0xc0) == 0x80)
        kept--;
    memcpy(name + kept, suffix, length + 1);
}

/* An open's rank, size and job, as they are worked out. */
struct identity {
    muster_options o;
    struct launch launch;
    struct launch_job launch_job;
    struct family family;
    uint32_t node;
    bool is_launchers_size; /* `ranks` was taken from the launcher, and not given by the caller. */
    bool is_rank_given;
    bool is_runs_job; /* `muster run` named the job. */
    bool is_one_launch;
};

static bool identity_spans_hosts(const struct identity *id)
{
    return id->o.host_ranks && id->o.host_ranks < id->o.ranks;
}

/* Takes host_rank, host_ranks and the node from the launcher, where the job may span hosts. Refuses
 * if they are in doubt, since a barrier of only this host's ranks must never be mistaken for one of
 * the whole job. */
static muster_code hosts_take(struct identity *id)
{
    muster_options *o = &id->o;
    const struct launch *launch = &id->launch;
    bool is_given = o->rank != -1 && o->ranks != 0;
    bool is_unrelated =
        is_given && o->ranks != launch->ranks && (o->job || launch->multi_host_hint);
    if (o->this_host && (!o->ranks || o->ranks == launch->host_ranks))
        id->node = (uint32_t)MAX(launch->node, 0);
    if (o->host_ranks || is_unrelated || (o->this_host && is_given) ||
        (!launch->multi_host_hint && !launch_spans_hosts(launch)))
        return MUSTER_OK;
    muster_code code = launcher_check_hosts(launch);
    if (code == MUSTER_OK && !o->this_host &&
        ((o->rank != -1 && o->rank != launch->rank) || (o->ranks && o->ranks != launch->ranks)))
        return error_set(
            MUSTER_E_UNSUPPORTED,
            "this job spans hosts (%d of its %d ranks are here), but rank and ranks are "
            "not the launcher's; leave them unset, or set %s" ADVICE_THIS_HOST_END,
            launch->host_ranks, launch->ranks, error_term(TERM_THIS_HOST));
    o->host_rank = launch->host_rank;
    o->host_ranks = launch->host_ranks;
    id->node = (uint32_t)MAX(launch->node, 0);
    return code;
}

static muster_code numbers_take(struct identity *id)
{
    muster_options *o = &id->o;
    const struct launch *launch = &id->launch;
    muster_code code = MUSTER_OK;
    if (o->this_host && o->host_ranks) {
        o->rank = o->rank == -1 ? o->host_rank : o->rank;
        o->ranks = o->ranks ? o->ranks : o->host_ranks;
        id->is_launchers_size = o->ranks == launch->host_ranks;
        o->host_ranks = 0;
        return MUSTER_OK;
    }
    id->is_launchers_size = !o->ranks;
    if (!o->ranks)
        code = launcher_check_size(launch, NULL);
    if (code == MUSTER_OK && o->rank == -1)
        code = launcher_check_rank(launch);
    o->rank = o->rank == -1 ? launch->rank : o->rank;
    o->ranks = o->ranks ? o->ranks : launch->ranks;
    if (code == MUSTER_OK && !launch->launcher && (o->rank == -1 || id->is_launchers_size))
        return error_set(MUSTER_E_INVALID,
                         "rank and ranks are not both known; give %s, or start the "
                         "program with 'muster run -n N --', torchrun, srun or mpirun",
                         error_term(TERM_RANK_AND_RANKS));
    return code;
}

static muster_code job_take(struct identity *id)
{
    muster_options *o = &id->o;
    const struct launch *launch = &id->launch;
    struct launch_job *job = &id->launch_job;
    bool spans = identity_spans_hosts(id);
    bool is_launchers = id->is_launchers_size || (spans && o->ranks == launch->ranks);
    bool repeats_launcher = !o->this_host && o->rank == launch->rank && o->ranks == launch->ranks;
    if (o->job && !is_launchers && !repeats_launcher && !id->is_runs_job)
        return MUSTER_OK;
    /* A process that gives its own rank may belong to a torch job inside the launch: see
     * inner_port(). If the user names the job too, MASTER_PORT must not keep its ranks apart. */
    bool may_be_inner = id->is_rank_given && (!o->job || id->is_runs_job);
    launcher_job(launch, may_be_inner ? o->ranks : 0, o->socket, job);
    if (job->lacks_daemon)
        return error_set(
            MUSTER_E_NO_DAEMON,
            "cannot reach musterd; start it, or set MUSTER_SOCKET to a daemon's socket");

    /* A job name that is written in a program is the same for all its runs, so the family must keep
     * overlapping runs apart. */
    if (o->job) {
        if (launch->job_source && job->name[0] && (job->is_shared || !spans) &&
            (launch->job_source_ranks == launch->ranks || id->is_runs_job)) {
            id->family = job->family;
            id->is_one_launch = job->is_unique;
        }
        return MUSTER_OK;
    }
    if (spans && (!job->is_shared || !is_launchers))
        return error_set(MUSTER_E_UNSUPPORTED,
                         "this job spans hosts, but %s; set MUSTER_JOB to a name that only this "
                         "run has, or set %s" ADVICE_THIS_HOST_END,
                         job->error[0] ? job->error
                                       : "its launcher gives it no name that all hosts share",
                         error_term(TERM_THIS_HOST));
    if (!spans && job->error[0] && !job->name[0])
        return error_set(MUSTER_E_UNSUPPORTED,
                         "%s; set MUSTER_JOB to a name that only this run has", job->error);
    /* Unrelated programs can get the same job name: they may share a MASTER_PORT that they never
     * bind, run in a launcher's single task, or have no name at all. So only ranks that share a
     * process or a parent may meet. */
    if (!job->name[0] || !launch->job_source || (launch->job_source_ranks == 1 && o->ranks > 1))
        id->family = launcher_family_by_parent();
    id->is_one_launch = job->is_unique;
    o->job = job->name[0] ? job->name : "default";
    return MUSTER_OK;
}

/* Fills in rank, ranks and job, and for a barrier that spans hosts host_rank and host_ranks. */
static muster_code identity_resolve(struct identity *id)
{
    muster_options *o = &id->o;
    const char *job = options_job(o);
    bool is_whole = o->job && o->rank != -1 && o->ranks && o->host_ranks;
    bool has_variable = !o->job && job;
    o->job = job;
    if (is_whole) {
        o->host_ranks = o->this_host ? 0 : o->host_ranks;
        return MUSTER_OK;
    }
    muster_code code = launcher_read(&id->launch);
    id->is_runs_job = has_variable && launcher_gave_job(&id->launch);
    id->is_rank_given = o->rank != -1;

    /* MUSTER_RANK or MUSTER_RANKS alone makes no launcher, and only fills in the unset option. */
    bool has_both = id->launch.launcher && getenv("MUSTER_RANK") && getenv("MUSTER_RANKS");
    if (code == MUSTER_OK && !has_both && o->rank == -1)
        code = launcher_number("MUSTER_RANK", &o->rank);
    if (code == MUSTER_OK && !has_both && !o->ranks)
        code = launcher_check_size(&id->launch, "MUSTER_RANKS");
    if (code == MUSTER_OK && !has_both && !o->ranks)
        code = launcher_number("MUSTER_RANKS", &o->ranks);
    if (code == MUSTER_OK)
        code = hosts_take(id);
    if (code == MUSTER_OK)
        code = numbers_take(id);
    return code == MUSTER_OK ? job_take(id) : code;
}

static muster_code place_check(int32_t rank, int32_t ranks, int32_t most)
{
    if (ranks < 1)
        return error_set(MUSTER_E_INVALID, "ranks is %d; a barrier needs at least 1", ranks);
    if (ranks > most)
        return error_set(MUSTER_E_LIMIT, "ranks is %d; a barrier takes at most %d", ranks, most);
    if (rank < 0 || rank >= ranks)
        return error_set(MUSTER_E_INVALID, "rank %d is out of range for %d ranks; use 0 to %d",
                         rank, ranks, ranks - 1);
    return MUSTER_OK;
}

muster_code settings_place_across_hosts(struct settings *settings, int32_t rank, int32_t ranks,
                                        int32_t host_rank, int32_t host_ranks)
{
    if (host_ranks >= LIMIT_SEATS)
        return error_set(MUSTER_E_LIMIT,
                         "%d ranks of the job are on this host; a barrier that spans hosts takes "
                         "at most %d on each",
                         host_ranks, LIMIT_SEATS - 1);
    if (host_rank < 0 || host_rank >= host_ranks)
        return error_set(MUSTER_E_INVALID, "host_rank %d is out of range for %d ranks on this host",
                         host_rank, host_ranks);
    if (settings->shape.channels > 1)
        return error_set(MUSTER_E_UNSUPPORTED,
                         "this job spans hosts (%d of its %d ranks are here), but channels do not; "
                         "open several barriers, or set %s" ADVICE_THIS_HOST_END,
                         host_ranks, ranks, error_term(TERM_THIS_HOST));
    settings->seat = (seat_id)host_rank;
    settings->rank = (rank_id)rank;
    settings->shape.seats = (uint32_t)host_ranks + 1;
    settings->shape.job_ranks = (uint32_t)ranks;
    return place_check(rank, ranks, LIMIT_RANKS);
}

muster_code settings_place(struct settings *settings, int32_t rank, int32_t ranks)
{
    muster_code code = place_check(rank, ranks, LIMIT_SEATS);
    if (code != MUSTER_OK)
        return code;
    settings->seat = (seat_id)rank;
    settings->rank = (rank_id)rank;
    settings->shape.seats = (uint32_t)ranks;
    settings->shape.job_ranks = 0;
    if (!segment_size(&settings->shape))
        return error_set(MUSTER_E_LIMIT,
                         "%d ranks with %u channels need over %u MiB; use fewer channels", ranks,
                         settings->shape.channels, LIMIT_SEGMENT_BYTES >> 20);
    return MUSTER_OK;
}

static muster_code numbers_check(const muster_options *o)
{
    if ((unsigned)o->mode >= MUSTER_MODE_MIXED)
        return error_set(MUSTER_E_INVALID,
                         "mode %d cannot be asked for; use auto, host, peer, pinned or parked",
                         (int)o->mode);
    if (o->fatal && o->recover)
        return error_set(MUSTER_E_INVALID, "fatal and recover are opposites; set at most one");
    if (o->node >= LIMIT_RANKS)
        return error_set(MUSTER_E_LIMIT, "node is %" PRIu64 "; use less than %d", o->node,
                         LIMIT_RANKS);
    if (o->channels > LIMIT_CHANNELS)
        return error_set(MUSTER_E_LIMIT, "channels is %u; use at most %d", o->channels,
                         LIMIT_CHANNELS);
    if (o->first_generation > LIMIT_FIRST_GENERATION)
        return error_set(MUSTER_E_LIMIT, "first_generation is %" PRIu64 "; use at most 2^52",
                         o->first_generation);
    return MUSTER_OK;
}

muster_code settings_resolve(const muster_options *options, struct settings *out)
{
    struct identity id = { 0 };
    muster_code code = options_copy(options, &id.o);
    if (code == MUSTER_OK)
        code = numbers_check(&id.o);
    if (code == MUSTER_OK)
        code = identity_resolve(&id);
    if (code != MUSTER_OK)
        return code;

    const muster_options o = id.o;
    *out = (struct settings){
        .shape = { .channels = o.channels ? o.channels : 1,
                   .first_generation = o.first_generation ? o.first_generation : 1 },
        .family = o.launch_id ? (struct family){ { o.launch_id } } : id.family,
        .is_one_launch = o.launch_id || id.is_one_launch,
        .node = o.node ? (uint32_t)o.node : id.node,
        .mode = o.mode,
        .recovers = o.recover != 0,
        .is_fatal = o.fatal != 0,
        .timeout_ms = o.timeout_ms < LIMIT_TIMEOUT_MS ? o.timeout_ms : LIMIT_TIMEOUT_MS,
        .groups = 1,
    };
    code = identity_spans_hosts(&id)
               ? settings_place_across_hosts(out, o.rank, o.ranks, o.host_rank, o.host_ranks)
               : settings_place(out, o.rank, o.ranks);
    if (code == MUSTER_OK)
        code = nvtx_is_wanted(&out->has_nvtx);
    if (code == MUSTER_OK)
        code = option_text_copy("name", o.name ? o.name : "default", out->name, sizeof out->name);
    if (code == MUSTER_OK)
        code = option_text_copy("job", o.job, out->job, sizeof out->job);
    if (code == MUSTER_OK && o.socket)
        code = option_text_copy("socket path", o.socket, out->socket, sizeof out->socket);
    return code;
}
