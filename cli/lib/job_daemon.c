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
    const char *name = basename(word);
    return !strcmp(name, "torchrun") || !strcmp(name, "torch.distributed.run") ||
           !strcmp(name, "torch.distributed.launch");
}

/* Whether the word is --NAME or --NAME=VALUE. torchrun also takes "_" for "-", and the start of a
 * name. It refuses a start that several names share. */
static bool option_is(const char *word, const char *name)
{
    size_t length = strcspn(word, "=");
    bool is = length > 2 && !strncmp(word, "--", 2) && length - 2 <= strlen(name);
    for (size_t i = 2; is && i < length; i++)
        is = (word[i] == '_' ? '-' : word[i]) == name[i - 2];
    return is;
}

static bool option_takes_next_word(const char *word)
{
    static const char *const flags[] = { "standalone", "module",  "no-python",
                                         "run-path",   "use-env", "virtual-local-rank" };
    bool takes =
        word[1] == '-' ? word[2] && !strchr(word, '=') : word[1] != 'm' && strlen(word) == 2;
    for (size_t i = 0; i < sizeof flags / sizeof *flags; i++)
        takes &= !option_is(word, flags[i]);
    return takes;
}

/* argv[0] is torchrun. Its options end at the script's name, and of two values the last counts. */
static const char *torchrun_option(char *const *argv, const char *name, const char *variable,
                                   const char *otherwise)
{
    const char *value = variable_text(variable) ? variable_text(variable) : otherwise;
    for (argv++; *argv && **argv == '-'; argv++) {
        const char *word = *argv, *equals = strchr(word, '=');
        argv += argv[1] && option_takes_next_word(word);
        if (option_is(word, name))
            value = equals ? equals + 1 : *argv;
    }
    return value;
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
    const char *backend = torchrun_option(argv, "rdzv-backend", "PET_RDZV_BACKEND", "static");
    bool is_static = !strcmp(backend, "static");
    if (!is_static && strcmp(backend, "c10d") != 0)
        return true; /* The endpoint is a server such as etcd, and no host of the job. */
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
    if (named && !socket_is_named(named, SOCKET_JOB_PREFIX))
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
    struct addrinfo *found = NULL;
    if (getaddrinfo(meeting->host, NULL, &(struct addrinfo){ .ai_socktype = SOCK_STREAM }, &found))
        found = NULL;
    /* A new pod may start before its name can be looked up. */
    size_t label = strcspn(own, ".");
    bool is_here = !strcmp(meeting->host, own) || (!found && strcspn(meeting->host, ".") == label &&
                                                   !strncmp(meeting->host, own, label));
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

/* A user's own daemon does not count. It may run on only some of the hosts, which must all choose
 * alike. */
static bool site_has_store(void)
{
    struct response response;
    muster_code code = request_probe(SOCKET_SYSTEM_PATH, &response);
    return code == MUSTER_OK ? *response.error != 0
                             : code == MUSTER_PENDING || code == MUSTER_E_UNSUPPORTED;
}

/* The steps of a Slurm job share its daemon. That ends with the step that started it, and then
 * another step's monitor starts it again. */
static void slurm_daemon_choose(char socket[SOCKET_PATH_SIZE])
{
    char error[SOCKET_ERROR_SIZE];
    int fd;
    muster_code code = socket_connect(NULL, clock_monotonic_ns() + NS_PER_S, &fd, socket, error);
    if (code == MUSTER_OK)
        close(fd);
    else if (code == MUSTER_E_NO_DAEMON)
        socket_on_demand_path(socket);
    if (!socket_is_named(socket, SOCKET_SLURM_PREFIX))
        socket[0] = '\0';
}

void job_daemon_choose(struct job_daemon *daemon, const struct meeting *meeting)
{
    *daemon = (struct job_daemon){ .meeting = *meeting };
    const char *store = variable_text("MUSTER_STORE");
    const char *job = variable_text("SLURM_JOB_ID"), *step = variable_text("SLURM_STEP_ID");
    if (variable_text("MUSTER_SOCKET"))
        return;
    if (!meeting->spans_hosts && job)
        slurm_daemon_choose(daemon->socket);
    if (!meeting->spans_hosts || (!store && site_has_store()))
        return;
    names_choose(daemon);
    struct string rest =
        string_format("%s.%s %s", job ? job : "", step ? step : "", store ? store : "");
    socket_user_path(daemon->socket);
    socket_rename(daemon->socket, SOCKET_JOB_PREFIX,
                  hash_number(hash_bytes(daemon->names, strcspn(daemon->names, " ")),
                              job_hash_of(rest.text)));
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
