#include "client/launcher.h"

#include <ctype.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "client/error.h"

struct launcher {
    const char *name;
    const char *sign; /* With rank, tells this launcher from others that set the same names. */
    const char *rank;
    const char *ranks;
    const char *host_rank;
    const char *host_ranks;
    const char *job[5]; /* Together they differ between jobs, and between a job's attempts. */
    muster_code (*finish)(struct launch *launch);
};

static const char *variable_text(const char *variable)
{
    const char *text = variable ? getenv(variable) : NULL;
    return text && text[0] ? text : NULL;
}

/* Reads the digits at *text, and moves it past them. */
static bool digits_read(const char **text, int32_t *out)
{
    if (!isdigit((unsigned char)**text))
        return false;
    char *end;
    long long value = strtoll(*text, &end, 10);
    *text = end;
    *out = (int32_t)value;
    return value <= INT32_MAX;
}

muster_code launcher_number(const char *variable, int32_t *out)
{
    const char *text = variable_text(variable);
    const char *rest = text;
    if (text && (!digits_read(&rest, out) || *rest))
        return error_set(MUSTER_E_INVALID, "%s is \"%s\"; set it to a whole number, or unset it",
                         variable, text);
    return MUSTER_OK;
}

static void job_append(struct launch *launch, const char *part)
{
    size_t used = strlen(launch->job);
    snprintf(launch->job + used, sizeof launch->job - used, "-%s", part);
}

/* Slurm lists the tasks of every node, with runs folded: "2(x3),1". */
static muster_code slurm_finish(struct launch *launch)
{
    const char *list = variable_text("SLURM_STEP_TASKS_PER_NODE");
    int32_t node = 0;
    muster_code code = launcher_number("SLURM_NODEID", &node);
    if (code != MUSTER_OK || !list)
        return code;
    for (const char *at = list;; at++) {
        int32_t repeats = 1;
        if (!digits_read(&at, &launch->host_ranks))
            break;
        if (!strncmp(at, "(x", 2)) {
            at += 2;
            if (!digits_read(&at, &repeats) || *at++ != ')')
                break;
        }
        if (node < repeats)
            return MUSTER_OK;
        node -= repeats;
        if (*at != ',')
            break;
    }
    return error_set(MUSTER_E_INVALID,
                     "SLURM_STEP_TASKS_PER_NODE is \"%s\", which has no count for SLURM_NODEID; "
                     "start the job with srun, or set MUSTER_RANK, MUSTER_RANKS and MUSTER_JOB",
                     list);
}

/* MPICH's launcher names no job. But all ranks of a host hold a socket that its proxy made. */
static muster_code mpich_finish(struct launch *launch)
{
    int32_t fd = -1;
    struct ucred proxy;
    socklen_t size = sizeof proxy;
    if (launcher_number("PMI_FD", &fd) != MUSTER_OK ||
        getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &proxy, &size) < 0)
        proxy.pid = getppid();
    launch->job_is_local = true;
    char pid[16];
    snprintf(pid, sizeof pid, "%d", (int)proxy.pid);
    job_append(launch, variable_text("PMI_PORT") ? variable_text("PMI_PORT") : pid);
    return MUSTER_OK;
}

/* Innermost first: torchrun is started by mpirun or srun, and mpirun from a Slurm job. */
static const struct launcher launchers[] = {
    { .name = "torchrun",
      .sign = "WORLD_SIZE",
      .rank = "RANK",
      .ranks = "WORLD_SIZE",
      .host_rank = "LOCAL_RANK",
      .host_ranks = "LOCAL_WORLD_SIZE",
      .job = { "TORCHELASTIC_RESTART_COUNT", "MASTER_PORT", "TORCHELASTIC_RUN_ID",
               "MASTER_ADDR" } },
    { .name = "openmpi",
      .sign = "OMPI_COMM_WORLD_SIZE",
      .rank = "OMPI_COMM_WORLD_RANK",
      .ranks = "OMPI_COMM_WORLD_SIZE",
      .host_rank = "OMPI_COMM_WORLD_LOCAL_RANK",
      .host_ranks = "OMPI_COMM_WORLD_LOCAL_SIZE",
      /* The namespace alone has only 16 bits of mpirun's pid in Open MPI 4. */
      .job = { "PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports" } },
    { .name = "mpich",
      .sign = "MPI_LOCALNRANKS",
      .rank = "PMI_RANK",
      .ranks = "PMI_SIZE",
      .host_rank = "MPI_LOCALRANKID",
      .host_ranks = "MPI_LOCALNRANKS",
      .finish = mpich_finish },
    { .name = "slurm",
      .sign = "SLURM_STEP_NUM_TASKS", /* A batch script has SLURM_PROCID too, but is no step. */
      .rank = "SLURM_PROCID",
      .ranks = "SLURM_STEP_NUM_TASKS",
      .host_rank = "SLURM_LOCALID",
      .job = { "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT" },
      .finish = slurm_finish },
};

static muster_code launch_fill(const struct launcher *launcher, struct launch *out)
{
    out->launcher = launcher->name;
    snprintf(out->job, sizeof out->job, "%s", launcher->name);
    for (const char *const *variable = launcher->job; *variable; variable++)
        if (variable_text(*variable))
            job_append(out, variable_text(*variable));

    muster_code code = launcher_number(launcher->rank, &out->rank);
    if (code == MUSTER_OK)
        code = launcher_number(launcher->ranks, &out->ranks);
    if (code == MUSTER_OK)
        code = launcher_number(launcher->host_rank, &out->host_rank);
    if (code == MUSTER_OK)
        code = launcher_number(launcher->host_ranks, &out->host_ranks);
    return code == MUSTER_OK && launcher->finish ? launcher->finish(out) : code;
}

muster_code launcher_read(struct launch *out)
{
    *out = (struct launch){ .rank = -1, .ranks = -1, .host_rank = -1, .host_ranks = -1 };
    for (size_t i = 0; i < sizeof launchers / sizeof *launchers; i++)
        if (variable_text(launchers[i].rank) && variable_text(launchers[i].sign))
            return launch_fill(&launchers[i], out);
    return MUSTER_OK;
}
