#include "client/launcher.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/socket.h>
#include <unistd.h>

#include "client/binding.h"
#include "client/client.h"
#include "common/util/hash.h"
#include "common/util/process.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))
/* The end of the name of MPICH's proxy, the process that starts a host's ranks. */
#define PROXY_PROGRAM "pmi_proxy"
#define FINGERPRINT_SIZE 10

/* Each string but `name` is the name of an environment variable, or NULL. */
struct launcher {
    const char *name;
    /* A variable that tells this launcher from others that set the same ones. */
    const char *marker;
    const char *rank, *ranks;
    const char *host_rank, *host_ranks;
    const char *node, *nodes;
    const char *node_name; /* For a launcher that does not number its nodes. */
    const char *job[4];    /* Variables whose values together identify one launch. */
    /* Wrappers and programs set this row's variables too, often by copying another launcher's. */
    bool is_copied;
    muster_code (*finish)(struct launch *launch);
    void (*name_job)(const struct launch *launch, const char *socket, struct launch_job *out);
};

static const char *variable_text(const char *variable)
{
    const char *text = variable ? getenv(variable) : NULL;
    return text && text[0] ? text : NULL;
}

static const char *variable_or_empty(const char *variable)
{
    const char *text = variable_text(variable);
    return text ? text : "";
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

/* The count in a variable, or -1 if it holds none. Sets no error, so it suits variables that are
 * only hints. */
static int32_t variable_count(const char *variable)
{
    const char *text = variable_or_empty(variable);
    int32_t count;
    return digits_read(&text, &count) && !*text ? count : -1;
}

static uint64_t hash_text(uint64_t hash, const char *text)
{
    do {
        hash = hash_add(hash, (uint8_t)*text);
    } while (*text++);
    return hash;
}

/* The launchers */

/* Finds host_ranks in Slurm's list of each node's task count, whose runs are folded: "2(x3),1". */
static muster_code slurm_finish(struct launch *launch)
{
    const char *list = variable_text("SLURM_STEP_TASKS_PER_NODE");
    int32_t node = MAX(launch->node, 0);
    if (!list)
        return MUSTER_OK;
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
                     "start the job with srun, or unset it",
                     list);
}

void launcher_slurm_job(char text[SLURM_JOB_SIZE])
{
    const char *job = variable_or_empty("SLURM_JOB_ID");
    const char *array = variable_text("SLURM_ARRAY_JOB_ID");
    if (array)
        snprintf(text, SLURM_JOB_SIZE, "%.12s %.12s_%.12s", job, array,
                 variable_or_empty("SLURM_ARRAY_TASK_ID"));
    else
        snprintf(text, SLURM_JOB_SIZE, "%.12s", job);
}

/* Kubeflow gives each pod one rank, unless the pod runs a launcher of its own. */
static muster_code kubeflow_finish(struct launch *launch)
{
    launch->nodes = variable_count("PET_NNODES"); /* -1 if it is a range, such as "1:4". */
    if (launch->nodes > 1 && launch->nodes == launch->ranks) {
        launch->host_rank = 0;
        launch->host_ranks = 1;
    }
    return MUSTER_OK;
}

static bool is_master_here(void)
{
    const char *address = variable_or_empty("MASTER_ADDR");
    return !address[0] || !strcmp(address, "localhost") || !strncmp(address, "127.", 4) ||
           !strcmp(address, "::1") || !strcmp(address, "0.0.0.0");
}

/* Identifies the network namespace, since containers on one host can each use the same port on
 * their own loopback. */
static uint64_t network_id(void)
{
    return hash_number(HASH_START, process_namespace("net"));
}

/* Adds MASTER_PORT to a hash. Programs that never bind the port can have the same one, so the
 * scheduler's job id is added too. */
static uint64_t port_id(uint64_t hash)
{
    static const char *const variables[] = { "MASTER_PORT", "SLURM_JOB_ID", "PBS_JOBID",
                                             "LSB_JOBID", "LSB_JOBINDEX" };
    for (size_t i = 0; i < COUNT(variables); i++)
        hash = hash_text(hash, variable_or_empty(variables[i]));
    return hash;
}

/* Names the job by MASTER_PORT. Ranks may spell MASTER_ADDR in different ways, so on one host the
 * network namespace is used in its place. */
static void name_by_port(const struct launch *launch, const char *socket, struct launch_job *out)
{
    (void)socket;
    if (!variable_text("MASTER_PORT"))
        return;
    uint64_t by_address = port_id(hash_text(HASH_START, variable_or_empty("MASTER_ADDR")));
    bool is_here = is_master_here() || launch_is_on_one_host(launch);
    uint64_t id = is_here ? port_id(network_id()) : by_address;
    snprintf(out->name, sizeof out->name, "torch-%.16s-%08" PRIx32, getenv("MASTER_PORT"),
             (uint32_t)id);
    /* If the user names the job, ranks in different containers meet by the master's address. */
    out->family = (struct family){ { id | 1, is_here && !is_master_here() ? by_address | 1 : 0 } };
}

/* Identifies one attempt of torchrun on one host. torchrun makes a new folder for its workers'
 * error files at each attempt, so this hashes that folder's path. */
static uint64_t torchrun_attempt_id(void)
{
    const char *file = variable_or_empty("TORCHELASTIC_ERROR_FILE");
    const char *end = strrchr(file, '/');
    end = end ? memrchr(file, '/', (size_t)(end - file)) : NULL;
    return hash_text(end ? hash_bytes(file, (size_t)(end - file)) : network_id(),
                     variable_or_empty("TORCHELASTIC_RESTART_COUNT"));
}

/* No variable of torchrun's names a job across hosts: each node counts its own restarts and spells
 * MASTER_ADDR in its own way, and the run's id and the port are often the defaults. So the nodes
 * agree on a random number in torchrun's store. If torchrun does not share that store with its
 * workers, it has chosen MASTER_PORT at random, which is enough. */
static void name_by_torchrun(const struct launch *launch, const char *socket,
                             struct launch_job *out)
{
    (void)socket;
    static uint64_t agreed; /* Every thread that stores it stores the same, so relaxed is enough. */
    const char *port = variable_or_empty("MASTER_PORT");
    const char *error = "";
    uint64_t id = 0;
    out->is_shared = true;
    if (!launch_spans_hosts(launch)) {
        id = torchrun_attempt_id();
    } else if (!strcmp(variable_or_empty("TORCHELASTIC_USE_AGENT_STORE"), "True")) {
        id = __atomic_load_n(&agreed, __ATOMIC_RELAXED);
        id = id ? id : torch_store_agree(variable_or_empty("MASTER_ADDR"), port, &error);
        __atomic_store_n(&agreed, id, __ATOMIC_RELAXED);
        out->is_shared = id != 0;
    }
    if (!out->is_shared)
        snprintf(out->error, sizeof out->error,
                 "torchrun's store at MASTER_ADDR=%.80s, MASTER_PORT=%.16s did not answer (%s)",
                 variable_or_empty("MASTER_ADDR"), port, error);
    snprintf(out->name, sizeof out->name, "torchrun-%.64s-%.16s-%012" PRIx64,
             variable_or_empty("TORCHELASTIC_RUN_ID"), port, (id ^ id >> 48) & 0xffffffffffff);
}

static void name_by_variables(const struct launch *launch, const char *socket,
                              struct launch_job *out)
{
    (void)socket;
    for (const char *const *variable = launch->job_source->job; *variable; variable++) {
        size_t used = strlen(out->name);
        if (variable_text(*variable))
            snprintf(out->name + used, sizeof out->name - used, "%s-%s",
                     used ? "" : launch->job_source->name, getenv(*variable));
    }
    out->is_shared = out->name[0];
}

static void name_by_muster_run(const struct launch *launch, const char *socket,
                               struct launch_job *out)
{
    (void)launch, (void)socket;
    snprintf(out->name, sizeof out->name, "%s", variable_or_empty("MUSTER_JOB"));
    /* The user may have changed MUSTER_JOB, but MUSTER_INHERITED still has the fingerprint of the
     * name that `muster run` gave, and so identifies the launch. */
    out->family.id[0] = hash_text(HASH_START, variable_or_empty(BINDING_INHERITED)) | 1;
}

/* MPICH names no job, but each host's ranks descend from one pmi_proxy process, whose pid can name
 * it. The daemon is asked for that pid first, since it sees the process from outside any rank's pid
 * namespace. */
static void name_by_proxy(const struct launch *launch, const char *socket, struct launch_job *out)
{
    name_by_variables(launch, socket, out);
    out->is_shared = false;
    if (out->name[0])
        return;
    pid_t proxy = connection_find_ancestor(socket, PROXY_PROGRAM, launch->daemon_timeout_ms);
    out->lacks_daemon = proxy < 0;
    if (proxy > 0)
        snprintf(out->name, sizeof out->name, "mpich-%d", proxy);
    if (proxy)
        return;
    struct ucred peer = { 0 };
    getsockopt(variable_count("PMI_FD"), SOL_SOCKET, SO_PEERCRED, &peer,
               &(socklen_t){ sizeof peer });
    proxy = process_ancestor(getpid(), PROXY_PROGRAM, peer.pid);
    if (proxy)
        snprintf(out->name, sizeof out->name, "mpich-%d-%" PRIx64, proxy, process_namespace("pid"));
    else
        snprintf(out->error, sizeof out->error,
                 "PMI_RANK is set, but neither this process nor musterd can see MPICH's proxy");
}

/* Innermost first: torchrun is started by mpirun or srun, and mpirun from a Slurm job. Of the rows
 * with the same `ranks` variable, only the first whose variables are set counts. */
static const struct launcher launchers[] = {
    { .name = "muster", .rank = "MUSTER_RANK", .ranks = "MUSTER_RANKS", .is_copied = true },
    { .name = "torchrun",
      .marker = "TORCHELASTIC_RUN_ID",
      .rank = "RANK",
      .ranks = "WORLD_SIZE",
      .host_rank = "LOCAL_RANK",
      .host_ranks = "LOCAL_WORLD_SIZE",
      .node = "GROUP_RANK",
      .nodes = "GROUP_WORLD_SIZE",
      .job = { "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_ERROR_FILE" },
      .name_job = name_by_torchrun },
    { .name = "deepspeed",
      .marker = "LOCAL_SIZE",
      .rank = "RANK",
      .ranks = "WORLD_SIZE",
      .host_rank = "LOCAL_RANK",
      .host_ranks = "LOCAL_SIZE",
      .node = "CROSS_RANK",
      .nodes = "CROSS_SIZE",
      .is_copied = true,
      .name_job = name_by_port },
    { .name = "kubeflow",
      .marker = "PET_NNODES",
      .rank = "RANK",
      .ranks = "WORLD_SIZE",
      .host_rank = "LOCAL_RANK",
      .host_ranks = "LOCAL_WORLD_SIZE",
      .node = "PET_NODE_RANK",
      .is_copied = true,
      .finish = kubeflow_finish,
      .name_job = name_by_port },
    { .name = "torch",
      .rank = "RANK",
      .ranks = "WORLD_SIZE",
      .host_rank = "LOCAL_RANK",
      .host_ranks = "LOCAL_WORLD_SIZE",
      .node = "NODE_RANK",
      .is_copied = true,
      .name_job = name_by_port },
    { .name = "lightning",
      .rank = "LOCAL_RANK", /* Right on the first node. On others the rank cannot be known. */
      .ranks = "WORLD_SIZE",
      .node = "NODE_RANK",
      .is_copied = true,
      .name_job = name_by_port },
    { .name = "openmpi",
      .rank = "OMPI_COMM_WORLD_RANK",
      .ranks = "OMPI_COMM_WORLD_SIZE",
      .host_rank = "OMPI_COMM_WORLD_LOCAL_RANK",
      .host_ranks = "OMPI_COMM_WORLD_LOCAL_SIZE",
      .node_name = "PMIX_HOSTNAME",
      /* In Open MPI 4, PMIX_NAMESPACE alone is not unique: it has only 16 bits of mpirun's pid. */
      .job = { "PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports" },
      .name_job = name_by_variables },
    { .name = "mpich",
      .marker = "MPI_LOCALNRANKS",
      .rank = "PMI_RANK",
      .ranks = "PMI_SIZE",
      .host_rank = "MPI_LOCALRANKID",
      .host_ranks = "MPI_LOCALNRANKS",
      .node_name = "PMI_HOSTNAME",
      .job = { "PMI_PORT" },
      .name_job = name_by_proxy },
    { .name = "slurm",
      .rank = "SLURM_PROCID",
      .ranks = "SLURM_STEP_NUM_TASKS", /* A batch script has SLURM_PROCID too, but is no step. */
      .host_rank = "SLURM_LOCALID",
      .node = "SLURM_NODEID",
      .nodes = "SLURM_STEP_NUM_NODES",
      .job = { "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT" },
      .finish = slurm_finish,
      .name_job = name_by_variables },
};

/* Under `muster run` this replaces the table's first row, and counts as the outermost launcher. */
static const struct launcher muster_run = {
    .name = "muster", .rank = "MUSTER_RANK", .ranks = "MUSTER_RANKS", .name_job = name_by_muster_run
};

/* Other variables that give a job's size. They only serve to cast doubt on a size of 1. */
static const char *const other_sizes[] = { "LOCAL_WORLD_SIZE", "MV2_COMM_WORLD_SIZE",
                                           "HOROVOD_SIZE", "FLUX_JOB_SIZE" };

/* What `muster run` inherited */

/* A short hash of a variable and its value, or empty if text is NULL. Returns out. */
static char *fingerprint(const char *variable, const char *text, char out[FINGERPRINT_SIZE])
{
    out[0] = '\0';
    if (text)
        snprintf(out, FINGERPRINT_SIZE, "%08" PRIx32 ",",
                 (uint32_t)hash_text(hash_text(HASH_START, variable), text));
    return out;
}

/* Whether the variable is set, other than by a launcher outside `muster run`. */
static bool is_set_inside(const char *variable)
{
    char print[FINGERPRINT_SIZE];
    const char *text = variable_text(variable);
    return text &&
           !strstr(variable_or_empty(BINDING_INHERITED), fingerprint(variable, text, print));
}

static void inherited_add(const char *variable, char text[BINDING_INHERITED_SIZE])
{
    char print[FINGERPRINT_SIZE];
    size_t used = strlen(text);
    if (!strstr(text, fingerprint(variable, variable_text(variable), print)))
        snprintf(text + used, BINDING_INHERITED_SIZE - used, "%s", print);
}

char *binding_list_inherited(const char *job, char text[BINDING_INHERITED_SIZE])
{
    fingerprint("MUSTER_JOB", job, text);
    for (const struct launcher *row = launchers + 1; row < launchers + COUNT(launchers); row++) {
        const char *variables[] = { row->marker, row->rank, row->ranks, row->host_ranks,
                                    row->node };
        for (size_t i = 0; i < COUNT(variables); i++)
            inherited_add(variables[i], text);
        for (const char *const *variable = row->job; *variable; variable++)
            inherited_add(*variable, text);
    }
    for (size_t i = 0; i < COUNT(other_sizes); i++)
        inherited_add(other_sizes[i], text);
    inherited_add("MUSTER_HOST_RANKS", text);
    return text;
}

/* Reading all launchers */

/* Whether the row takes its rank from LOCAL_RANK. That is weak evidence, since wrappers set
 * LOCAL_RANK too, without meaning that it is the rank in the whole job. */
static bool row_has_local_rank(const struct launcher *row)
{
    return !strcmp(row->rank, "LOCAL_RANK");
}

static bool row_is_set(const struct launcher *row)
{
    /* Some programs mean "not distributed" by LOCAL_RANK=-1. */
    return variable_text(row->rank) && variable_text(row->ranks) &&
           (!row->marker || variable_text(row->marker)) &&
           (!row_has_local_rank(row) || strcmp(variable_or_empty(row->rank), "-1") != 0);
}

static bool row_is_set_inside(const struct launcher *row)
{
    for (const char *const *variable = row->job; *variable; variable++)
        if (is_set_inside(*variable))
            return true;
    /* For torchrun only the job's variables above count, since a wrapper inside `muster run` may
     * set RANK and WORLD_SIZE anew without being torchrun. */
    return row->name_job != name_by_torchrun &&
           ((is_set_inside(row->rank) && !row_has_local_rank(row)) || is_set_inside(row->ranks) ||
            is_set_inside(row->marker) || is_set_inside(row->host_ranks) ||
            is_set_inside(row->node));
}

static muster_code row_read(const struct launcher *row, struct launch *out)
{
    *out = (struct launch){
        row, row->name_job ? row : NULL, -1, -1, -1, -1, -1, -1, -1, NULL, { 0 }, 0
    };
    const char *variables[] = { row->rank,       row->ranks, row->host_rank,
                                row->host_ranks, row->node,  row->nodes };
    int32_t *numbers[] = { &out->rank,       &out->ranks, &out->host_rank,
                           &out->host_ranks, &out->node,  &out->nodes };
    muster_code code = MUSTER_OK;
    for (size_t i = 0; i < COUNT(variables) && code == MUSTER_OK; i++)
        code = launcher_number(variables[i], numbers[i]);
    out->job_source_ranks = out->ranks;
    if (variable_text(row->node_name))
        out->node =
            (int32_t)(hash_text(HASH_START, variable_or_empty(row->node_name)) % LIMIT_RANKS);
    if (code == MUSTER_OK && row->finish)
        code = row->finish(out);
    if (code == MUSTER_OK && out->nodes == 1 && launch_spans_hosts(out) && row->host_ranks)
        return error_set(MUSTER_E_INVALID,
                         "%s is %d, but %s is %d on the only node; unset the one that is stale",
                         row->ranks, out->ranks, row->host_ranks, out->host_ranks);
    return code;
}

/* For a launch that does not say how many of its ranks are on this host: the name of a variable
 * which suggests that it spans hosts, or NULL. `outer` is the launch around it, or NULL. */
static const char *multi_host_hint_find(const struct launch *launch, const struct launch *outer)
{
    const struct launcher *row = launch->launcher;
    bool has_master = !strcmp(row->ranks, "WORLD_SIZE");
    if (launch->ranks == 1 || launch->nodes == 1 || row == &muster_run)
        return NULL;
    if (launch->node > 0 && row->node)
        return row->node;
    if (launch->nodes > 1)
        return row->nodes ? row->nodes : row->marker;
    if (has_master && !is_master_here()) {
        bool is_on_one_node = outer && outer->host_ranks >= outer->ranks && outer->ranks > 1;
        return is_on_one_node || variable_count("SLURM_JOB_NUM_NODES") == 1 ? NULL : "MASTER_ADDR";
    }
    /* Even if the outer launch spans hosts, a launch that fits among this host's ranks may be
     * local. One with more ranks than that is suspect. */
    bool is_outer_wider = outer && outer->host_ranks < outer->ranks;
    return is_outer_wider && !has_master && launch->ranks > outer->host_ranks
               ? outer->launcher->ranks
               : NULL;
}

/* Fills in what a launch lacks from the `count` outer launches, the nearest first. */
static void launch_nest(struct launch *launch, const struct launch *outer, size_t count)
{
    const struct launch *original = NULL;
    for (size_t i = 0; i < count && !original && launch->launcher->is_copied; i++)
        original = outer[i].ranks == launch->ranks ? &outer[i] : NULL;
    if (original && (original->rank == launch->rank || (row_has_local_rank(launch->launcher) &&
                                                        original->host_rank == launch->rank))) {
        const struct launch copy = *launch;
        *launch = *original;
        launch->launcher = copy.launcher;
        if (original->host_ranks >= 0 || copy.host_ranks < 0)
            return;
        launch->host_rank = copy.host_rank;
        launch->host_ranks = copy.host_ranks;
        launch->multi_host_hint = NULL;
        return;
    }
    if (original) {
        launch->conflict[0] = launch->launcher->rank;
        launch->conflict[1] = original->launcher->rank;
        /* Take the outer launch's job. A rank whose two numbers happen to agree did so above, and
         * all ranks must have the same job. */
        launch->job_source = NULL;
        outer = original;
    }
    if (!launch->job_source && count) {
        launch->job_source = outer->job_source;
        launch->job_source_ranks = outer->job_source_ranks;
    }
    if (launch->host_ranks < 0)
        launch->multi_host_hint = multi_host_hint_find(launch, count ? outer : NULL);
    if ((launch->host_ranks < 0 && !launch->multi_host_hint) ||
        launch->host_ranks >= launch->ranks) {
        launch->host_rank = launch->rank;
        launch->host_ranks = launch->ranks;
    }
}

/* Gives the launches, innermost first. */
static muster_code launches_read(struct launch launches[COUNT(launchers)], size_t *count)
{
    bool is_under_muster_run = variable_text(BINDING_INHERITED) && row_is_set(&muster_run);
    muster_code code = MUSTER_OK;
    *count = 0;
    for (size_t i = is_under_muster_run; i < COUNT(launchers) && code == MUSTER_OK; i++) {
        const struct launcher *row = &launchers[i];
        if (row_is_set(row) && (!is_under_muster_run || row_is_set_inside(row)) &&
            (!*count || strcmp(launches[*count - 1].launcher->ranks, row->ranks) != 0))
            code = row_read(row, &launches[(*count)++]);
    }
    if (code == MUSTER_OK && is_under_muster_run)
        code = row_read(&muster_run, &launches[(*count)++]);
    for (size_t i = *count; code == MUSTER_OK && i-- > 0;)
        launch_nest(&launches[i], &launches[i + 1], *count - i - 1);
    return code;
}

muster_code launcher_read(struct launch *out)
{
    struct launch launches[COUNT(launchers)];
    size_t count;
    muster_code code = launches_read(launches, &count);
    *out = count ? launches[0]
                 : (struct launch){ NULL, NULL, -1, -1, -1, -1, -1, -1, -1, NULL, { 0 }, 0 };
    if (code != MUSTER_OK || !count || !is_set_inside("MUSTER_HOST_RANKS"))
        return code;
    out->multi_host_hint = NULL;
    code = launcher_number("MUSTER_HOST_RANKS", &out->host_ranks);
    return code == MUSTER_OK ? launcher_number("MUSTER_HOST_RANK", &out->host_rank) : code;
}

bool binding_launcher_covers(int32_t ranks)
{
    struct launch launches[COUNT(launchers)];
    size_t count;
    if (launches_read(launches, &count) != MUSTER_OK)
        return true; /* The open says what is wrong. */
    for (size_t i = 0; i < count; i++) {
        bool is_by_torch = launches[i].launcher->name_job == name_by_port;
        if (launches[i].ranks > ranks || (launches[i].ranks == ranks && !is_by_torch))
            return true;
    }
    return false;
}

muster_code launcher_check_rank(const struct launch *launch)
{
    const char *const *conflict = launch->conflict;
    if (!conflict[0])
        return MUSTER_OK;
    return error_set(
        MUSTER_E_INVALID,
        "%s is %s, but %s is %s in a job of the same size; unset the one that is stale, "
        "or give %s",
        conflict[0], getenv(conflict[0]), conflict[1], getenv(conflict[1]), error_term(TERM_RANK));
}

/* A barrier of one always passes, so a size of 1 must be beyond doubt. */
muster_code launcher_check_size(const struct launch *launch, const char *variable)
{
    const char *larger = NULL;
    variable = variable || !launch->launcher ? variable : launch->launcher->ranks;
    if (variable_count(variable) != 1)
        return MUSTER_OK;
    for (size_t i = 0; i < COUNT(launchers) + COUNT(other_sizes); i++) {
        const char *size =
            i < COUNT(launchers) ? launchers[i].ranks : other_sizes[i - COUNT(launchers)];
        if (!larger && is_set_inside(size) && variable_count(size) > 1)
            larger = size;
    }
    if (!larger)
        return MUSTER_OK;
    return error_set(MUSTER_E_INVALID,
                     "%s is 1, but %s is %s, so this rank might pass alone; unset the one that is "
                     "stale, or give %s",
                     variable, larger, getenv(larger), error_term(TERM_RANK_AND_RANKS));
}

muster_code launcher_check_hosts(const struct launch *launch)
{
    if (launch->multi_host_hint)
        return error_set(
            MUSTER_E_UNSUPPORTED,
            "%s is %s, so the %d ranks of %s may be on several hosts, but nothing says "
            "which are on this one; set MUSTER_HOST_RANK and MUSTER_HOST_RANKS%s",
            launch->multi_host_hint, getenv(launch->multi_host_hint), launch->ranks,
            launch->launcher->ranks,
            strcmp(launch->launcher->name, "lightning") ? "" : ", and RANK");
    if (launch->host_rank < 0 || launch->host_rank >= launch->host_ranks)
        return error_set(
            MUSTER_E_UNSUPPORTED,
            "this job spans hosts (%d of its %d ranks are here), but this rank's place "
            "among them is not known; set MUSTER_HOST_RANK and MUSTER_HOST_RANKS",
            launch->host_ranks, launch->ranks);
    return MUSTER_OK;
}

bool launcher_gave_job(const struct launch *launch)
{
    return launch->job_source == &muster_run && !is_set_inside("MUSTER_JOB");
}

/* Each of a launcher's ranks may start a torch job of its own, on a port of its own. Gives
 * MASTER_PORT if the job's name needs it to keep such jobs apart, and otherwise NULL. */
static const char *inner_port(const struct launch *launch, int32_t given_ranks)
{
    int32_t world_size = variable_count("WORLD_SIZE");
    bool has_port = !launch->job_source || launch->job_source->name_job == name_by_port ||
                    launch->job_source->name_job == name_by_torchrun;
    bool has_rank = variable_text("RANK") || variable_text("LOCAL_RANK");
    bool is_torchs = given_ranks ? world_size < 0 || world_size == given_ranks
                                 : world_size == launch->ranks && has_rank;
    return is_torchs && !has_port ? variable_text("MASTER_PORT") : NULL;
}

void launcher_job(const struct launch *launch, int32_t given_ranks, const char *socket,
                  struct launch_job *out)
{
    *out = (struct launch_job){ 0 };
    (launch->job_source ? launch->job_source->name_job : name_by_port)(launch, socket, out);
    size_t used = strlen(out->name);
    if (!used)
        return;
    out->is_unique = launch->job_source && launch->job_source->name_job != name_by_port;
    if (!out->family.id[0])
        out->family.id[0] = hash_text(HASH_START, out->name) | 1;
    const char *port = inner_port(launch, given_ranks);
    if (port) {
        snprintf(out->name + used, sizeof out->name - used, "-%s", port);
        out->family.id[0] = hash_text(out->family.id[0], port) | 1;
    }
}

bool binding_launcher_job(char job[LIMIT_NAME + 1])
{
    struct launch launch;
    struct launch_job found = { 0 };
    if (launcher_read(&launch) == MUSTER_OK && launch.launcher)
        launcher_job(&launch, 0, NULL, &found);
    memcpy(job, found.name, sizeof found.name);
    return found.is_shared;
}

struct binding_place binding_launcher_place(void)
{
    struct launch launch;
    if (launcher_read(&launch) != MUSTER_OK || launch.conflict[0])
        return (struct binding_place){ -1, -1, -1 };
    return (struct binding_place){ launch.rank, launch.ranks, launch.host_ranks };
}

struct family launcher_family_by_parent(void)
{
    const pid_t pids[FAMILY_SIZE] = { getpid(), getppid() };
    struct family family = { 0 };
    for (size_t i = 0; i < FAMILY_SIZE && pids[i]; i++) {
        /* Pid 1 adopts unrelated processes, so its children count as one family only within a
         * session. */
        uint64_t hash = hash_number(HASH_START, process_namespace("pid"));
        hash = hash_number(hash, (uint64_t)pids[i]);
        family.id[i] = hash_number(hash, pids[i] == 1 ? (uint64_t)getsid(0) : 0) | 1;
    }
    return family;
}
