/* The open of <muster/mpi.h>, in which all ranks of a communicator take part.
 *
 * A rank that fails still makes the collectives that the others make, or they would hang in MPI. */
#include <errno.h>
#include <inttypes.h>
#include <muster/detail/communicator.h>
#include <stdio.h>
#include <sys/random.h>

#include "client/binding.h"
#include "client/client.h"

/* Rank 0 chooses these for all. The id keeps apart the barriers of sibling communicators, and of
 * runs that give the same job. */
struct names {
    uint64_t id;
    char job[LIMIT_NAME + 1];
    char name[LIMIT_NAME + 1];
};

static muster_code collective_fail(void)
{
    return error_set(MUSTER_E_INVALID, "a collective of MPI failed while the barrier was being "
                                       "opened; open it on a communicator that works");
}

/* Gives MUSTER_OK if every rank's code is that. Otherwise a rank keeps its own error, or else takes
 * that of the first rank with one. */
static muster_code codes_share(const muster_detail_communicator *c, muster_code code)
{
    int first = code == MUSTER_OK ? c->ranks : c->rank;
    if (c->minimum(c->comm, &first) != 0)
        return collective_fail();
    if (first == c->ranks)
        return code;
    struct {
        muster_code code;
        char line[VERDICT_TEXT_SIZE];
    } error = { .code = code };
    snprintf(error.line, sizeof error.line, "%s", muster_last_error());
    if (c->broadcast(c->comm, &error, sizeof error, first) != 0)
        return collective_fail();
    return code != MUSTER_OK ? code
                             : error_set(error.code, "rank %d of the communicator cannot open: %s",
                                         first, error.line);
}

static muster_code place_take(const muster_detail_communicator *c, muster_options *o)
{
    if (o->rank != -1 || o->ranks || o->host_rank || o->host_ranks || o->node)
        return error_set(MUSTER_E_INVALID, "the communicator says who is who; leave the options "
                                           "rank, ranks, host_rank, host_ranks and node unset");
    o->rank = o->this_host ? c->host_rank : c->rank;
    o->ranks = o->this_host ? c->host_ranks : c->ranks;
    o->host_rank = c->host_rank;
    o->host_ranks = c->host_ranks;
    o->node = (uint32_t)c->first_on_host % LIMIT_RANKS; /* With this_host there may be more. */
    return MUSTER_OK;
}

static muster_code names_choose(const muster_detail_communicator *c, const muster_options *o,
                                struct names *names)
{
    if (getrandom(&names->id, sizeof names->id, 0) != sizeof names->id)
        return error_set_exhausted("draw an id for the barrier", errno);
    names->id |= 1ULL << 63; /* 0 would be no launch_id. */

    const char *name = o->name ? o->name : c->name[0] ? c->name : "default";
    muster_code code = option_text_copy("name", name, names->name, sizeof names->name);
    if (code != MUSTER_OK)
        return code;
    char suffix[32];
    snprintf(suffix, sizeof suffix, "@%" PRIx64, names->id);
    name_append(names->name, suffix);

    const char *job = options_job(o);
    if (job)
        return option_text_copy("job", job, names->job, sizeof names->job);
    binding_launcher_job(names->job);
    if (!names->job[0])
        snprintf(names->job, sizeof names->job, "mpi");
    return MUSTER_OK;
}

muster_code muster_detail_communicator_open(const muster_detail_communicator *c,
                                            const muster_options *options,
                                            muster_detail_gpu_open *gpu_open, int device,
                                            muster_barrier **barrier)
{
    if (barrier)
        *barrier = NULL;
    if (c->refusal)
        return error_set(MUSTER_E_INVALID, "%s", c->refusal);

    muster_options o;
    struct names names = { 0 };
    muster_code code = options_copy(options, &o);
    if (code == MUSTER_OK && !barrier)
        code = error_set_no_place("barrier");
    if (code == MUSTER_OK)
        code = place_take(c, &o);
    if (code == MUSTER_OK && c->rank == 0)
        code = names_choose(c, &o, &names);
    code = codes_share(c, code);
    if (code != MUSTER_OK)
        return code;
    if (c->broadcast(c->comm, &names, sizeof names, 0) != 0)
        return collective_fail();

    o.size = sizeof o;
    o.job = names.job;
    o.name = names.name;
    o.launch_id = names.id;
    muster_barrier *opened = NULL;
    code = codes_share(c, gpu_open ? gpu_open(&o, device, &opened) : muster_open(&o, &opened));
    if (code != MUSTER_OK) {
        muster_close(opened);
        return code;
    }
    opened->member->settings.mpi = (struct mpi_settings){
        .progress = c->progress, .opener = pthread_self(), .is_for_any_thread = c->is_for_any_thread
    };
    *barrier = opened;
    return MUSTER_OK;
}
