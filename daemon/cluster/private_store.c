/* A *private store* is a Valkey or Redis for one job, where the site has none. The daemon of the
 * job's first host runs it, with a random password, and lists it in a store file. The others look
 * for a file that has one of their names. `muster exec` chooses the names and the first host.
 *
 * If the server ends, a new one is started, with a new port and password. To barriers that is a
 * store that has lost its data. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <netinet/in.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "common/ipc/store_file.h"
#include "daemon/cluster/internal.h"
#include "daemon/core/log.h"

#define TICK_MS 100
#define NAMES_MOST 256
#define START_TRIES 5 /* Another process may take the port first. */
#define START_NS (5 * NS_PER_S)
#define EXIT_NOT_FOUND 127
#define READY_TEXT "eady to accept connections"
#define USE_RENEW_NS NS_PER_S
#define NO_PROGRAM                                                                                 \
    "a job that spans hosts needs valkey-server or redis-server on its first host; install it "    \
    "with '" STORE_INSTALL_LINE "', or set MUSTER_STORE"

struct private_store {
    char *names[NAMES_MOST]; /* The first is random, and names only this daemon's store. */
    size_t name_count;
    char own_name[17];
    uv_timer_t timer;
    uint64_t unlisted_since_ns; /* Since when no file has been found. 0: one has been. */
    char lack[sizeof((struct store *)0)->error];
    bool is_hopeless; /* `lack` says why the first host cannot run a store. */

    /* Whether other hosts' barriers still use the store. */
    uint64_t used_ns, use_sent_ns, held_until_ns;
    uint64_t known_as_of_ns;  /* When the call was sent that gave others_use_it. */
    uint64_t command_seen_ns; /* When a monitor last had a command running. */
    bool has_told_use, use_is_out, others_use_it;

    /* The rest is only for the first host. */
    bool is_host;
    pid_t server;    /* Or 0. */
    int output;      /* A pipe from the server. */
    char said[2048]; /* The end of what it has printed. */
    unsigned failed_starts;
    uint64_t started_ns;
    uint64_t ready_ns; /* When the server began to listen, or 0. */
    uint16_t port;
    char password[STORE_PASSWORD_SIZE];
    char path[PATH_MAX + 32]; /* Of the store file. Empty: none is written. */
    uint64_t renewed_ns;
    uv_fs_t renewal;
    bool is_renewing;
};

static void random_hex(char *text, size_t size)
{
    uint8_t bytes[STORE_PASSWORD_SIZE];
    if (uv_random(NULL, NULL, bytes, size, 0, NULL))
        abort(); /* A password that can be guessed would be worse. */
    for (size_t i = 0; i < size; i++)
        text[i] = "0123456789abcdef"[bytes[i] % 16];
    text[size - 1] = '\0';
}

/* Finding the store */

static bool file_has_name(const Muster__StoreFile *file, const char *name)
{
    for (size_t i = 0; i < file->n_names; i++)
        if (strcmp(file->names[i], name) == 0)
            return true;
    return false;
}

struct finding {
    struct cluster *cluster;
    uint64_t started_ns; /* Of the newest file so far, or 0. */
};

static void file_consider(void *context, const char *path, const Muster__StoreFile *file)
{
    (void)path;
    struct finding *finding = context;
    struct cluster *cluster = finding->cluster;
    struct private_store *own = cluster->private_store;
    bool has_name = false;
    for (size_t i = 1; i < own->name_count; i++)
        has_name |= file_has_name(file, own->names[i]);
    if (!has_name || file->started_ns <= finding->started_ns)
        return;
    finding->started_ns = file->started_ns;
    struct store *store = &cluster->store;
    snprintf(store->address.host, sizeof store->address.host, "%s",
             cluster->config.first_host ? cluster->config.first_host : file->host);
    store->address.port = (uint16_t)file->port;
    snprintf(store->password, sizeof store->password, "%s", file->password);
    snprintf(own->lack, sizeof own->lack, "%s", file->error);
    own->is_hopeless = file->error[0];
}

static const char *store_find(struct cluster *cluster)
{
    struct private_store *own = cluster->private_store;
    struct finding finding = { cluster, 0 };
    char folder[PATH_MAX] = "the home folder";
    own->is_hopeless = false;
    store_files_visit(file_consider, &finding);
    if (finding.started_ns) {
        own->unlisted_since_ns = 0;
        return own->is_hopeless ? own->lack : NULL;
    }
    if (cluster->store.address.port)
        return STORE_ENDED;
    store_files_folder(folder);
    snprintf(own->lack, sizeof own->lack,
             "the job's first host has listed no store in %.100s; unless its command has ended, "
             "let all hosts share that folder, or set MUSTER_STORE",
             folder);
    own->unlisted_since_ns = own->unlisted_since_ns ? own->unlisted_since_ns : clock_monotonic_ns();
    return own->lack;
}

static const char *locate(struct cluster *cluster)
{
    const struct private_store *own = cluster->private_store;
    struct store *store = &cluster->store;
    const char *lack = !own->is_host                                       ? store_find(cluster)
                       : own->is_hopeless                                  ? own->lack
                       : own->ready_ns                                     ? NULL
                       : clock_monotonic_ns() - own->started_ns < START_NS ? ""
                                                                           : "it is slow to start";
    if (!lack && own->is_host) {
        store->address = (struct store_address){ "127.0.0.1", own->port, NULL };
        memcpy(store->password, own->password, sizeof store->password);
    }
    if (!lack)
        snprintf(cluster->config.address, sizeof cluster->config.address, "%.200s:%u",
                 store->address.host, store->address.port);
    return lack;
}

/* The store file */

static void file_remove_if_outdated(void *context, const char *path, const Muster__StoreFile *file)
{
    const struct private_store *own = context;
    if (file->n_names > 1 && strcmp(file->names[1], own->names[1]) == 0 &&
        strcmp(file->names[0], own->names[0]) != 0)
        unlink(path); /* A daemon of this job was killed. */
}

/* Others never see half of the file. Returns 0 or -errno. */
static int file_replace(const char *folder, const char *name, const Muster__StoreFile *file)
{
    char temporary[32];
    snprintf(temporary, sizeof temporary, ".%s", name);
    int dir = state_dir_open(folder);
    if (dir < 0)
        return dir;
    size_t size = muster__store_file__get_packed_size(file);
    uint8_t *bytes = malloc(size);
    int fd = bytes ? openat(dir, temporary, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600) : -1;
    bool is_written =
        fd >= 0 && write(fd, bytes, muster__store_file__pack(file, bytes)) == (ssize_t)size;
    is_written &= fd >= 0 && close(fd) == 0;
    int err = is_written && renameat(dir, temporary, dir, name) == 0 ? 0 : -errno;
    unlinkat(dir, temporary, 0);
    close(dir);
    free(bytes);
    return err;
}

static void file_write(struct cluster *cluster)
{
    struct private_store *own = cluster->private_store;
    char folder[PATH_MAX] = "the home folder", host[HOST_NAME_MAX + 1] = "";
    gethostname(host, sizeof host - 1);
    Muster__StoreFile file = MUSTER__STORE_FILE__INIT;
    file.names = own->names;
    file.n_names = own->name_count;
    file.host = cluster->config.first_host ? (char *)cluster->config.first_host : host;
    file.port = own->port;
    file.password = own->password;
    file.started_ns = clock_wall_ns();
    file.error = own->is_hopeless ? own->lack : "";
    store_files_visit(file_remove_if_outdated, own);
    int err = store_files_folder(folder) ? file_replace(folder, own->own_name, &file) : -ENOENT;
    own->renewed_ns = clock_monotonic_ns();
    if (!err) {
        snprintf(own->path, sizeof own->path, "%s/%s", folder, own->own_name);
    } else if (!own->is_hopeless) {
        own->is_hopeless = true;
        snprintf(own->lack, sizeof own->lack,
                 "the job's store cannot be listed in %.100s: %s; set XDG_STATE_HOME to a folder "
                 "that all hosts share, or set MUSTER_STORE",
                 folder, strerror(-err));
    }
}

static void file_remove(struct private_store *own)
{
    if (own->path[0])
        unlink(own->path);
    own->path[0] = '\0';
}

static void on_renewed(uv_fs_t *renewal)
{
    struct cluster *cluster = renewal->data;
    bool is_gone = renewal->result == UV_ENOENT && cluster->private_store->path[0];
    uv_fs_req_cleanup(renewal);
    cluster->private_store->is_renewing = false;
    if (is_gone)
        file_write(cluster);
}

/* On a worker thread, since a slow file server must not hold up barriers. */
static void file_renew(struct cluster *cluster)
{
    struct private_store *own = cluster->private_store;
    if (!own->path[0] || own->is_renewing ||
        clock_monotonic_ns() - own->renewed_ns < STORE_FILE_RENEW_S * NS_PER_S)
        return;
    double now = (double)time(NULL);
    own->renewed_ns = clock_monotonic_ns();
    own->renewal.data = cluster;
    own->is_renewing =
        !uv_fs_utime(cluster->core->loop, &own->renewal, own->path, now, now, on_renewed);
}

/* The server */

/* 0 if there is none. */
static uint16_t free_port_find(void)
{
    struct sockaddr_in address = { .sin_family = AF_INET };
    socklen_t size = sizeof address;
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd >= 0 && bind(fd, (struct sockaddr *)&address, size) == 0)
        getsockname(fd, (struct sockaddr *)&address, &size);
    if (fd >= 0)
        close(fd);
    return ntohs(address.sin_port);
}

/* In the child. uv_spawn() cannot make a child die with its parent. */
__attribute__((noreturn)) static void server_exec(pid_t parent, int input, int output)
{
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) < 0 || getppid() != parent ||
        dup2(input, STDIN_FILENO) < 0 || dup2(output, STDOUT_FILENO) < 0 ||
        dup2(output, STDERR_FILENO) < 0)
        _exit(EXIT_FAILURE);
    execlp("valkey-server", "valkey-server", "-", NULL);
    execlp("redis-server", "redis-server", "-", NULL);
    _exit(EXIT_NOT_FOUND);
}

/* The settings go through a pipe, since anyone can read a command line. The password gives only the
 * rights that daemons need, so it is no way into the user's files. */
static void server_start(struct private_store *own)
{
    int input[2], output[2];
    own->started_ns = clock_monotonic_ns();
    own->port = free_port_find();
    own->said[0] = '\0';
    random_hex(own->password, sizeof own->password);
    if (pipe2(input, O_CLOEXEC) < 0)
        return;
    dprintf(input[1],
            "port %u\nsave \"\"\ndbfilename %s.rdb\ndir /\n"
            "user default on >%s ~muster:* &muster:* +@read +@write +@scripting +@pubsub +time "
            "+ping +client|reply -@dangerous\n",
            own->port, own->own_name, own->password);
    close(input[1]);
    if (pipe2(output, O_CLOEXEC | O_NONBLOCK) == 0) {
        pid_t parent = getpid(), child = fork();
        if (child == 0)
            server_exec(parent, input[0], output[1]);
        close(output[1]);
        own->server = MAX(child, 0);
        own->output = output[0];
        if (child < 0)
            close(output[0]);
    }
    close(input[0]);
}

static void output_read(struct private_store *own)
{
    char more[sizeof own->said / 2];
    for (ssize_t count; (count = read(own->output, more, sizeof more - 1)) > 0;) {
        size_t length = strlen(own->said), kept = MIN(length, sizeof more);
        memmove(own->said, own->said + length - kept, kept);
        snprintf(own->said + kept, sizeof more, "%.*s", (int)count, more);
        /* Only now is the port known to be this server's, and not another program's. */
        if (!own->ready_ns && strstr(own->said, READY_TEXT))
            own->ready_ns = clock_monotonic_ns();
    }
}

static void server_bury(struct cluster *cluster, int status)
{
    struct private_store *own = cluster->private_store;
    close(own->output);
    file_remove(own);
    own->failed_starts = own->ready_ns ? 0 : own->failed_starts + 1;
    own->server = 0;
    own->ready_ns = 0;
    bool is_missing = WIFEXITED(status) && WEXITSTATUS(status) == EXIT_NOT_FOUND && !own->said[0];
    size_t length = strlen(own->said);
    own->said[length - (length > 0)] = '\0'; /* The last line's end. */
    const char *line = strrchr(own->said, '\n');
    if (is_missing)
        snprintf(own->lack, sizeof own->lack, NO_PROGRAM);
    else
        snprintf(own->lack, sizeof own->lack,
                 "the job's store ended with \"%.120s\"; it must be Valkey, or Redis 6.2 or later",
                 line ? line + 1 : own->said);
    log_error("%s", own->lack);
    own->is_hopeless = is_missing || own->failed_starts == START_TRIES;
    if (own->is_hopeless)
        file_write(cluster);
}

static void server_tend(struct cluster *cluster)
{
    struct private_store *own = cluster->private_store;
    int status;
    bool has_ended = own->server && waitpid(own->server, &status, WNOHANG) == own->server;
    if (own->server)
        output_read(own);
    if (has_ended)
        server_bury(cluster, status);
    if (!own->server && !own->is_hopeless)
        server_start(own);
    if (own->ready_ns && !own->path[0] && !own->is_hopeless)
        file_write(cluster);
    file_renew(cluster);
    if (own->ready_ns)
        store_poll(&cluster->store);
}

/* Who still uses the store. The first host's ranks may end before barriers among the others do. */

/* KEYS[1] has the daemons that use the store, each until a time. ARGV: this daemon, and for how
 * many more seconds it does. Gives how many do. */
static const char use_script[] = "local now = redis.call('TIME')[1]\n"
                                 "redis.call('ZADD', KEYS[1], now + ARGV[2], ARGV[1])\n"
                                 "return redis.call('ZCOUNT', KEYS[1], now + 1, '+inf')";

static void on_use_reply(redisAsyncContext *context, void *raw, void *data)
{
    struct private_store *own = data;
    const redisReply *reply = store_reply(context, raw, REDIS_REPLY_INTEGER);
    own->use_is_out = false;
    own->has_told_use |= !reply;
    if (!reply)
        return;
    own->others_use_it = reply->integer > own->has_told_use;
    own->known_as_of_ns = own->use_sent_ns;
}

void private_store_tell_use(struct cluster *cluster)
{
    struct private_store *own = cluster->private_store;
    uint64_t now_ns = clock_monotonic_ns();
    bool has_ranks = false;
    if (!own)
        return;
    for (struct proxy *proxy = TAILQ_FIRST(&cluster->proxies); proxy;
         proxy = TAILQ_NEXT(proxy, link)) {
        has_ranks |= !proxy_deserted_for_ms(proxy);
        if (group_can_go_on(proxy))
            own->used_ns = now_ns;
    }
    /* Ranks that have just split off may be about to open their group. */
    bool uses = has_ranks && now_ns - own->used_ns < USE_RENEW_NS;
    if (own->use_is_out || !(own->is_host || uses != own->has_told_use ||
                             (uses && now_ns - own->use_sent_ns > USE_RENEW_NS)))
        return;
    struct store_call call = { 0 };
    store_call_text(&call, "EVAL");
    store_call_text(&call, use_script);
    store_call_text(&call, "1");
    store_call_text(&call, STORE_PREFIX "users");
    store_call_number(&call, cluster->store.daemon_id);
    store_call_number(&call, uses ? cluster->config.lost_after_ms / 1000 + 3 : 0);
    own->use_is_out = store_send(&cluster->store, &call, on_use_reply, own);
    if (own->use_is_out) {
        own->has_told_use = uses;
        own->use_sent_ns = now_ns;
    }
    /* A new server has yet to hear from the others. */
    if (own->others_use_it && (!own->ready_ns || now_ns - own->ready_ns < 2 * USE_RENEW_NS))
        own->held_until_ns = now_ns + 2 * USE_RENEW_NS;
}

static void on_tick(uv_timer_t *timer)
{
    struct cluster *cluster = timer->data;
    if (cluster->private_store->is_host)
        server_tend(cluster);
    private_store_tell_use(cluster);
}

bool private_store_init(struct cluster *cluster)
{
    struct private_store *own = cluster->private_store = calloc(1, sizeof *own);
    char *names = own ? strdup(cluster->config.private_names) : NULL;
    if (!names)
        return false;
    own->has_told_use = true; /* An earlier daemon of this host may have. */
    random_hex(own->own_name, sizeof own->own_name);
    own->names[own->name_count++] = own->own_name;
    do
        own->names[own->name_count++] = strsep(&names, " ");
    while (names && own->name_count < NAMES_MOST);
    snprintf(cluster->config.address, sizeof cluster->config.address, "the job's first host");
    cluster->store.locate = locate;
    uv_timer_init(cluster->core->loop, &own->timer);
    own->timer.data = cluster;
    uv_timer_start(&own->timer, on_tick, TICK_MS, TICK_MS);
    return true;
}

const char *private_store_serve_monitor(struct cluster *cluster, const Muster__Monitor *request,
                                        Muster__Monitored *reply)
{
    struct private_store *own = cluster->private_store;
    if (!own)
        return "";
    if (request->hosts_store && !own->is_host) {
        own->is_host = true;
        own->is_hopeless = false;
        own->unlisted_since_ns = 0;
        server_tend(cluster);
    }
    if (!request->is_leaving)
        own->command_seen_ns = clock_monotonic_ns();
    reply->hosts_store = own->is_host;
    bool is_overdue = own->unlisted_since_ns && clock_monotonic_ns() - own->unlisted_since_ns >
                                                    cluster->config.lost_after_ms * NS_PER_MS;
    return (own->is_host && own->is_hopeless) || is_overdue ? own->lack : "";
}

bool private_store_is_hopeless(const struct cluster *cluster)
{
    return cluster->private_store && cluster->private_store->is_hopeless &&
           strcmp(cluster->store.error, cluster->private_store->lack) == 0;
}

bool private_store_is_used(struct cluster *cluster)
{
    struct private_store *own = cluster->private_store;
    if (!own || own->is_hopeless)
        return false;
    private_store_tell_use(cluster);
    if (!own->is_host) /* Or the first host would wait for this one after it has gone. */
        return own->use_is_out && !own->has_told_use;
    return own->others_use_it || clock_monotonic_ns() < own->held_until_ns ||
           (own->use_is_out && own->known_as_of_ns < own->command_seen_ns);
}

void private_store_finish(struct cluster *cluster)
{
    struct private_store *own = cluster->private_store;
    if (!own)
        return;
    file_remove(own);
    if (own->server && kill(own->server, SIGKILL) == 0)
        waitpid(own->server, NULL, 0);
}
