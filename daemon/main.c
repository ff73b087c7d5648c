/* musterd: reads its options, puts the parts together and runs the loop. */
#include <getopt.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>

#include "common/util/clock.h"
#include "common/util/process.h"
#include "config/quantity.h"
#include "daemon/cluster/cluster.h"
#include "daemon/core/core.h"
#include "daemon/core/log.h"
#include "daemon/server.h"

#define EXIT_USAGE 2
#define GO_ON (-1)

struct options {
    struct settings_given given;
    bool only_checks;
    uint64_t idle_ms;
};

static const char usage[] =
    "Usage: musterd [--config FILE] [--socket PATH] [--state-dir DIR] [--check]\n"
    "\n"
    "Seats the ranks of Muster's barriers and watches them. Stays in the foreground, logs to\n"
    "stderr or the journal, reloads its settings on SIGHUP, and ends on SIGTERM or SIGINT. Open\n"
    "barriers go on without it.\n"
    "\n"
    "  --config FILE    YAML settings. On the system's socket: " SETTINGS_SYSTEM_FILE ",\n"
    "                   and on the user's own: ~/.config/muster/musterd.yaml, if that exists\n"
    "  --socket PATH    Where to listen. Default: the config's, else $MUSTER_SOCKET, else\n"
    "                   " SOCKET_SYSTEM_PATH " for root, else the user's own\n"
    "  --state-dir DIR  The folder for files that outlive a job\n"
    "  --check          Check the config, print the settings and exit\n"
    "  --exit-when-idle TIME\n"
    "                   Exit after this long, such as 10m, without a barrier or a client\n"
    "  --on-demand      Go into the background unless a daemon listens already, as 'muster run'\n"
    "                   and Python do: with the user's settings, and until idle for 10m\n"
    "  --version        Print the version and exit\n"
    "  --help           Print this text and exit\n"
    "\n"
    "Example:\n"
    "  musterd --socket /tmp/mine.sock & MUSTER_SOCKET=/tmp/mine.sock muster status\n";

/* Returns GO_ON, or the exit status. */
static int options_parse(struct options *options, int count, char **arguments)
{
    static const struct option known[] = {
        { "config", required_argument, NULL, 'c' },
        { "socket", required_argument, NULL, 's' },
        { "state-dir", required_argument, NULL, 'd' },
        { "check", no_argument, NULL, 'k' },
        { "exit-when-idle", required_argument, NULL, 'i' },
        { "on-demand", no_argument, NULL, 'o' },
        { "version", no_argument, NULL, 'v' },
        { "help", no_argument, NULL, 'h' },
        { 0 },
    };
    for (int option; (option = getopt_long(count, arguments, ":h", known, NULL)) != -1;) {
        switch (option) {
        case 'c':
            options->given.config = optarg;
            break;
        case 's':
            options->given.socket = optarg;
            break;
        case 'd':
            options->given.state_dir = optarg;
            break;
        case 'k':
            options->only_checks = true;
            break;
        case 'o':
            options->given.is_on_demand = true;
            break;
        case 'i':
            if (!quantity_parse(optarg, QUANTITY_MS, &options->idle_ms) && options->idle_ms)
                break;
            log_error("--exit-when-idle needs a time above 0, such as 10m, not \"%.40s\"", optarg);
            return EXIT_USAGE;
        case 'v':
        case 'h':
            fputs(option == 'h' ? usage : "musterd " MUSTER_VERSION "\n", stdout);
            return EXIT_SUCCESS;
        default:
            log_error("%s %s; see 'musterd --help'", arguments[optind - 1],
                      option == ':' ? "needs a value" : "is no option");
            return EXIT_USAGE;
        }
    }
    if (optind == count)
        return GO_ON;
    log_error("unexpected argument %s; see 'musterd --help'", arguments[optind]);
    return EXIT_USAGE;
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
        log_error("cannot start: %s; check the limits on memory and open files", uv_strerror(err));
    return !err;
}

/* Stopping takes nothing apart. To the ranks it must look just like a crash: seats stay taken and
 * notes stay on disk. So the parts are static, and last until the process is gone. */
static bool daemon_run(struct config *config, const struct options *options, int passed_socket)
{
    static uv_loop_t loop;
    static uv_signal_t terminate, interrupt;
    static struct accounts accounts;
    static struct endpoint endpoint;
    static struct registry registry;
    static struct watch watch;
    static struct listener listener;
    static struct idle idle;
    static struct reload reload;
    static uv_timer_t watchdog;

    counters.started_wall_ns = clock_wall_ns();
    signal(SIGHUP, SIG_IGN); /* Until there is something to reload. */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    open_files_raise();
    if (!has_started(uv_loop_init(&loop)) || !has_started(stop_on(&terminate, &loop, SIGTERM)) ||
        !has_started(stop_on(&interrupt, &loop, SIGINT)) ||
        !has_started(accounts_init(&accounts, &loop, config)) ||
        !cluster_start(&loop, &config->store, &watch))
        return false;
    bool is_on_demand = options->given.is_on_demand;
    enum endpoint_claim claim = endpoint_claim(&endpoint, config->socket, passed_socket);
    if (claim == ENDPOINT_TAKEN && !is_on_demand)
        log_error("another daemon is already running on %s; stop it, or choose another --socket",
                  config->socket);
    if (claim != ENDPOINT_CLAIMED)
        return claim == ENDPOINT_TAKEN && is_on_demand;
    session_setup();
    note_queue_start(&loop, endpoint.state_folder);
    cluster_resume(config->socket, endpoint.state_folder);
    registry_init(&registry, &accounts, endpoint.state_folder);
    watch_init(&watch, &loop, &registry);

    bool serves = has_started(reload_start(&reload, &loop, config, &options->given, &registry)) &&
                  endpoint_listen(&endpoint) &&
                  has_started(listener_start(&listener, &loop, &endpoint, &watch, is_on_demand));
    if (serves) {
        if (is_on_demand)
            on_demand_detach(config);
        log_info("version " MUSTER_VERSION " listens on %s", endpoint.path);
        systemd_notify("READY=1");
        systemd_watchdog_start(&watchdog, &loop);
        idle_start(&idle, &loop, &registry, options->idle_ms);
        uv_run(&loop, UV_RUN_DEFAULT);
        systemd_notify("STOPPING=1");
    }
    registry_finish(&registry);
    endpoint_release(&endpoint);
    return serves;
}

int main(int count, char **arguments)
{
    static struct config config;
    struct options options = { 0 };
    descriptor_reserve_streams();
    int status = options_parse(&options, count, arguments);
    if (status != GO_ON)
        return status;
    if (options.given.is_on_demand && !options.only_checks) {
        options.idle_ms = options.idle_ms ? options.idle_ms : ON_DEMAND_IDLE_MS;
        on_demand_fork();
    }
    int passed_socket;
    char passed_path[SOCKET_PATH_SIZE];
    if (!systemd_socket(&passed_socket, passed_path))
        return EXIT_FAILURE;
    if (passed_socket >= 0)
        options.given.socket = passed_path;
    if (!settings_read(&config, &options.given))
        return EXIT_FAILURE;
    if (!options.only_checks)
        return daemon_run(&config, &options, passed_socket) ? EXIT_SUCCESS : EXIT_FAILURE;
    if (!cluster_start(uv_default_loop(), &config.store, NULL)) /* It connects to nothing yet. */
        return EXIT_FAILURE;
    config_print(&config, stdout);
    return EXIT_SUCCESS;
}
