/* Chooses the daemon for the job of a `muster exec`. Where the job spans hosts and the usual daemon
 * has no store, that is one of the job's own, with a private store.
 *
 * The hosts must agree on which of them runs the store, and on a name to find it by. A launcher
 * around `muster exec` gives both: rank 0, and the job's name. Otherwise the job has an address at
 * which its hosts meet. Only one job at a time can have that, but hosts may spell it differently.
 * So the first host lists its store under each spelling that it knows. */
#include <ifaddrs.h>
#include <netdb.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "cli/lib/exec.h"
#include "client/binding.h"

#define STATIC_PORT "29500" /* torchrun's defaults. */
#define RENDEZVOUS_PORT "29400"

static const char *variable_text(const char *name)
{
    const char *text = getenv(name);
    return text && *text ? text : NULL;
}

/* torchrun's command line */

static bool is_torchrun(const char *word)
{
    const char *name = strrchr(word, '/') ? strrchr(word, '/') + 1 : word;
    return !strcmp(name, "torchrun") || !strcmp(name, "torch.distributed.run") ||
           !strcmp(name, "torch.distributed.launch");
}

/* The rest of the word after "--NAME", in which torchrun takes "_" for "-". NULL if it is not that.
 */
static const char *option_skip(const char *word, const char *name)
{
    if (strncmp(word, "--", 2) != 0)
        return NULL;
    for (word += 2; *name; word++, name++)
        if (*word != *name && !(*word == '_' && *name == '-'))
            return NULL;
    return word;
}

static const char *torchrun_option(char *const *argv, const char *name, const char *variable,
                                   const char *otherwise)
{
    for (; *argv; argv++) {
        const char *rest = option_skip(*argv, name);
        if (rest && *rest == '=')
            return rest + 1;
        if (rest && !*rest && argv[1])
            return argv[1];
    }
    return variable_text(variable) ? variable_text(variable) : otherwise;
}

/* Takes HOST, HOST:PORT or [IPV6]:PORT. */
static void address_take(struct meeting *meeting, const char *address, const char *port)
{
    const char *colon = strrchr(address, ':');
    bool has_brackets = address[0] == '[';
    bool has_port = colon && (has_brackets ? colon[-1] == ']' : colon == strchr(address, ':'));
    int length = has_port ? (int)(colon - address) : (int)strlen(address);
    snprintf(meeting->host, sizeof meeting->host, "%.*s", length - 2 * has_brackets,
             address + has_brackets);
    snprintf(meeting->name, sizeof meeting->name, "%s", has_port ? colon + 1 : port);
}

static bool torchrun_read(char *const *argv, struct meeting *meeting)
{
    while (*argv && !is_torchrun(*argv))
        argv++;
    const char *nodes = *argv ? torchrun_option(argv, "nnodes", "PET_NNODES", "1") : "1";
    if (strtol(strchr(nodes, ':') ? strchr(nodes, ':') + 1 : nodes, NULL, 10) < 2)
        return false;
    const char *endpoint = torchrun_option(argv, "rdzv-endpoint", "PET_RDZV_ENDPOINT", "");
    bool is_static =
        !strcmp(torchrun_option(argv, "rdzv-backend", "PET_RDZV_BACKEND", "static"), "static");
    if (*endpoint || !is_static)
        address_take(meeting, *endpoint ? endpoint : "localhost", RENDEZVOUS_PORT);
    else
        address_take(meeting, torchrun_option(argv, "master-addr", "PET_MASTER_ADDR", "localhost"),
                     torchrun_option(argv, "master-port", "PET_MASTER_PORT", STATIC_PORT));
    if (is_static)
        meeting->rank =
            (int32_t)strtol(torchrun_option(argv, "node-rank", "PET_NODE_RANK", "0"), NULL, 10);
    return true;
}

struct meeting meeting_find(char *const *argv, const char *first_host)
{
    struct meeting meeting = { .rank = -1 };
    const char *named = variable_text("MUSTER_SOCKET");
    if (named && !socket_is_of_job(named))
        return meeting;
    struct binding_place place = binding_launcher_place();
    const char *port = variable_text("MASTER_PORT"), *job = variable_text("MUSTER_JOB");
    const char *master = variable_text("MASTER_ADDR");
    meeting.is_launched = place.ranks > 1 && place.host_ranks < place.ranks;
    if (meeting.is_launched) {
        meeting.rank = place.rank;
        address_take(&meeting, master && port ? master : "",
                     master && port ? port
                     : job          ? job
                                    : "");
    }
    meeting.spans_hosts = meeting.is_launched || torchrun_read(argv, &meeting) || first_host;
    if (first_host) {
        char name[sizeof meeting.name];
        snprintf(name, sizeof name, "%s",
                 *meeting.name ? meeting.name
                 : job         ? job
                 : port        ? port
                               : "");
        address_take(&meeting, first_host, name);
        meeting.is_host_given = true;
    }
    return meeting;
}

/* Names for the store */

static bool is_loopback(const char *host)
{
    return !strcmp(host, "localhost") || !strncmp(host, "127.", 4) || !strcmp(host, "::1") ||
           !strcmp(host, "0.0.0.0");
}

/* Hashed, so that users' text cannot break the list. */
static void name_add(struct job_daemon *daemon, const char *name, const char *host)
{
    if (!is_loopback(host))
        text_append(daemon->names, sizeof daemon->names, "%s%016llx", *daemon->names ? " " : "",
                    (unsigned long long)job_hash_of(string_format("%s@%s", name, host).text));
}

static void address_name_add(struct job_daemon *daemon, const struct sockaddr *address)
{
    char ip[NI_MAXHOST];
    socklen_t size = sizeof(struct sockaddr_in6);
    if (address && (address->sa_family == AF_INET || address->sa_family == AF_INET6) &&
        getnameinfo(address, size, ip, sizeof ip, NULL, 0, NI_NUMERICHOST) == 0)
        name_add(daemon, daemon->meeting.name, ip);
}

static bool address_is_own(const struct addrinfo *address)
{
    int fd = socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    bool is_own = fd >= 0 && bind(fd, address->ai_addr, address->ai_addrlen) == 0;
    if (fd >= 0)
        close(fd);
    return is_own;
}

static void names_by_address(struct job_daemon *daemon)
{
    struct meeting *meeting = &daemon->meeting;
    char own[HOST_NAME_MAX + 1] = "";
    gethostname(own, sizeof own - 1);
    name_add(daemon, meeting->name, is_loopback(meeting->host) ? own : meeting->host);
    if (!*daemon->names) /* This host is called localhost. */
        name_add(daemon, meeting->name, "");
    bool is_here = !strcmp(meeting->host, own);
    struct addrinfo *found = NULL;
    getaddrinfo(meeting->host, NULL, &(struct addrinfo){ .ai_socktype = SOCK_STREAM }, &found);
    for (const struct addrinfo *address = found; address; address = address->ai_next) {
        address_name_add(daemon, address->ai_addr);
        is_here |= address_is_own(address);
    }
    if (found)
        freeaddrinfo(found);
    daemon->hosts_store = meeting->rank < 0 ? is_here : meeting->rank == 0;

    /* Any rank of the first host may be the one that starts its daemon. */
    struct ifaddrs *interfaces = NULL;
    if ((is_here || daemon->hosts_store) && getifaddrs(&interfaces) == 0) {
        name_add(daemon, meeting->name, own);
        for (const struct ifaddrs *each = interfaces; each; each = each->ifa_next)
            address_name_add(daemon, each->ifa_addr);
        freeifaddrs(interfaces);
    }
    if (is_loopback(meeting->host))
        meeting->host[0] = '\0';
}

static void names_choose(struct job_daemon *daemon)
{
    struct meeting *meeting = &daemon->meeting;
    char job[LIMIT_NAME + 1];
    if (meeting->is_launched && !meeting->is_host_given && binding_launcher_job(job)) {
        snprintf(meeting->name, sizeof meeting->name, "%s", job);
        meeting->host[0] = '\0';
    }
    daemon->hosts_store = meeting->rank == 0;
    if (*meeting->host)
        names_by_address(daemon);
    else if (*meeting->name)
        name_add(daemon, meeting->name, "");
}

/* The daemon */

static bool usual_daemon_has_store(bool *is_sites)
{
    char socket[SOCKET_PATH_SIZE];
    struct response response;
    int fd;
    if (socket_connect(NULL, clock_monotonic_ns() + NS_PER_S, &fd, socket, response.error))
        return *is_sites = false;
    close(fd);
    *is_sites = !strcmp(socket, SOCKET_SYSTEM_PATH);
    muster_code code = request_probe(socket, &response);
    /* Under Slurm, a user's daemon may be another job's, and end with that. */
    return (code == MUSTER_OK ? *response.error != 0
                              : code == MUSTER_PENDING || code == MUSTER_E_UNSUPPORTED) &&
           (*is_sites || !variable_text("SLURM_JOB_ID"));
}

void job_daemon_choose(struct job_daemon *daemon, const struct meeting *meeting)
{
    *daemon = (struct job_daemon){ .meeting = *meeting };
    bool is_sites, is_under_slurm = variable_text("SLURM_JOB_ID");
    if (variable_text("MUSTER_SOCKET") || (!meeting->spans_hosts && !is_under_slurm))
        return;
    bool has_store = usual_daemon_has_store(&is_sites);
    if (meeting->spans_hosts ? has_store && !variable_text("MUSTER_STORE") : is_sites)
        return;
    if (meeting->spans_hosts)
        names_choose(daemon);
    const char *store = variable_text("MUSTER_STORE");
    uint64_t hash = hash_bytes(daemon->names, strcspn(daemon->names, " "));
    socket_beside_users(SOCKET_JOB_PREFIX,
                        slurm_step_hash(hash_number(hash, job_hash_of(store ? store : ""))),
                        daemon->socket);
}

muster_code job_daemon_get(const struct job_daemon *daemon, int *fd, char error[SOCKET_ERROR_SIZE])
{
    /* The idle time only matters if the last monitor is killed. */
    const char *options[DAEMON_OPTIONS_MOST] = { "--for-job", "--exit-when-idle", "10s" };
    if (*daemon->names) {
        options[3] = "--private-store";
        options[4] = daemon->names;
        options[5] = *daemon->meeting.host ? "--first-host" : NULL;
        options[6] = daemon->meeting.host;
    }
    return daemon_get_at(daemon->socket, daemon->meeting.spans_hosts ? options : NULL, NULL, fd,
                         error);
}
