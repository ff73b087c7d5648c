/* musterd: reads its options, puts the parts together and runs the loop. */
#include <getopt.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "config/quantity.h"
#include "daemon/endpoint.h"
#include "daemon/idle.h"
#include "daemon/listener.h"
#include "daemon/log.h"

#define SYSTEM_CONFIG "/etc/muster/musterd.yaml"
#define EXIT_USAGE 2
#define GO_ON (-1)

struct options {
    const char *config;
    const char *socket;
    const char *state_dir;
    bool only_checks;
    uint64_t idle_ms;
};

static const char usage[] =
    "Usage: musterd [--config FILE] [--socket PATH] [--state-dir DIR] [--check]\n"
    "\n"
    "Seats the ranks of Muster's barriers and watches them. Stays in the foreground, logs to\n"
    "stderr, and ends on SIGTERM or SIGINT. Open barriers go on without it.\n"
    "\n"
    "  --config FILE    YAML settings. On the system's socket: " SYSTEM_CONFIG ",\n"
    "                   if that exists\n"
    "  --socket PATH    Where to listen. Default: the config's, else $MUSTER_SOCKET, else\n"
    "                   " CALL_SYSTEM_SOCKET " for root, else the user's own\n"
    "  --state-dir DIR  The folder for files that outlive a job\n"
    "  --check          Check the config, print the settings and exit\n"
    "  --exit-when-idle TIME\n"
    "                   Exit after this long, such as 10m, without a barrier or a client\n"
    "  --version, --help\n"
    "\n"
    "Example: musterd --socket /tmp/mine.sock & MUSTER_SOCKET=/tmp/mine.sock muster status\n";

/* Returns GO_ON, or the exit status. */
static int options_parse(struct options *options, int count, char **arguments)
{
    static const struct option known[] = {
        { "config", required_argument, NULL, 'c' },
        { "socket", required_argument, NULL, 's' },
        { "state-dir", required_argument, NULL, 'd' },
        { "check", no_argument, NULL, 'k' },
        { "exit-when-idle", required_argument, NULL, 'i' },
        { "version", no_argument, NULL, 'v' },
        { "help", no_argument, NULL, 'h' },
        { 0 },
    };
    for (int option; (option = getopt_long(count, arguments, ":h", known, NULL)) != -1;) {
        switch (option) {
        case 'c':
            options->config = optarg;
            break;
        case 's':
            options->socket = optarg;
            break;
        case 'd':
            options->state_dir = optarg;
            break;
        case 'k':
            options->only_checks = true;
            break;
        case 'i':
            if (!quantity_parse(optarg, QUANTITY_MS, &options->idle_ms) && options->idle_ms)
                break;
            log_line("--exit-when-idle needs a time above 0, such as 10m, not \"%.40s\"", optarg);
            return EXIT_USAGE;
        case 'v':
        case 'h':
            fputs(option == 'h' ? usage : "musterd " MUSTER_VERSION "\n", stdout);
            return EXIT_SUCCESS;
        default:
            log_line("%s %s; see 'musterd --help'", arguments[optind - 1],
                     option == ':' ? "needs a value" : "is no option");
            return EXIT_USAGE;
        }
    }
    if (optind == count)
        return GO_ON;
    log_line("unexpected argument %s; see 'musterd --help'", arguments[optind]);
    return EXIT_USAGE;
}

static bool path_set(char *field, size_t size, const char *path, const char *what)
{
    if (path[0] && (size_t)snprintf(field, size, "%s", path) < size)
        return true;
    log_line("the %s \"%.200s\" has %zu bytes; choose one of 1 to %zu", what, path, strlen(path),
             size - 1);
    return false;
}

static bool config_settle(struct config *config, const struct options *options)
{
    char own[CALL_PATH_SIZE];
    call_user_socket(own);
    const char *socket = options->socket ? options->socket : getenv("MUSTER_SOCKET");
    if (!options->socket && (!socket || !socket[0]))
        socket = geteuid() == 0 ? CALL_SYSTEM_SOCKET : own;

    const char *file = options->config;
    if (!file && strcmp(socket, CALL_SYSTEM_SOCKET) == 0 && access(SYSTEM_CONFIG, F_OK) == 0)
        file = SYSTEM_CONFIG;
    char error[CONFIG_ERROR_SIZE];
    config_init(config);
    if (file && !config_load(config, file, error)) {
        log_line("%s", error);
        return false;
    }
    if ((options->socket || !config->socket[0]) &&
        !path_set(config->socket, sizeof config->socket, socket, "socket path"))
        return false;
    return !options->state_dir || path_set(config->state_dir, sizeof config->state_dir,
                                           options->state_dir, "state folder");
}

static void open_files_raise(void)
{
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) == 0) {
        files.rlim_cur = files.rlim_max;
        setrlimit(RLIMIT_NOFILE, &files);
    }
}

static void on_stop(uv_signal_t *handle, int number)
{
    (void)number;
    uv_stop(handle->loop);
}

static int stop_on(uv_signal_t *handle, uv_loop_t *loop, int number)
{
    int err = uv_signal_init(loop, handle);
    return err ? err : uv_signal_start(handle, on_stop, number);
}

static bool has_started(int err)
{
    if (err)
        log_line("cannot start: %s; check the limits on memory and open files", uv_strerror(err));
    return !err;
}

/* Stopping takes nothing apart. To the ranks it must look just like a crash: seats stay taken and
 * notes stay on disk. So the parts are static, and last until the process is gone. */
static bool daemon_run(const struct config *config, uint64_t idle_ms)
{
    static uv_loop_t loop;
    static uv_signal_t terminate, interrupt;
    static struct accounts accounts;
    static struct endpoint endpoint;
    static struct registry registry;
    static struct watch watch;
    static struct listener listener;
    static struct idle idle;

    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    open_files_raise();
    if (!has_started(uv_loop_init(&loop)) || !has_started(stop_on(&terminate, &loop, SIGTERM)) ||
        !has_started(stop_on(&interrupt, &loop, SIGINT)) ||
        !has_started(accounts_init(&accounts, &loop, config)) ||
        !endpoint_claim(&endpoint, config->socket))
        return false;
    registry_init(&registry, &accounts, endpoint.notes_folder);
    watch_init(&watch, &loop, &registry);

    bool serves = endpoint_listen(&endpoint) &&
                  has_started(listener_start(&listener, &loop, endpoint.socket, &watch));
    if (serves) {
        log_line("version " MUSTER_VERSION " listens on %s", endpoint.path);
        idle_start(&idle, &loop, &registry, idle_ms);
        uv_run(&loop, UV_RUN_DEFAULT);
    }
    endpoint_release(&endpoint);
    return serves;
}

int main(int count, char **arguments)
{
    static struct config config;
    struct options options = { 0 };
    int status = options_parse(&options, count, arguments);
    if (status != GO_ON)
        return status;
    if (!config_settle(&config, &options))
        return EXIT_FAILURE;
    if (!options.only_checks)
        return daemon_run(&config, options.idle_ms) ? EXIT_SUCCESS : EXIT_FAILURE;
    config_print(&config, stdout);
    return EXIT_SUCCESS;
}
