/* musterd: reads its options, sets up the one struct server, and runs the loop. */
#include <getopt.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>

#include "common/util/clock.h"
#include "common/util/process.h"
#include "config/quantity.h"
#include "daemon/cluster/cluster.h"
#include "daemon/core/log.h"
#include "daemon/server.h"

#define ON_DEMAND_IDLE_MS 600000
#define EXIT_USAGE 2
#define GO_ON (-1)

static const char usage[] =
    "Usage: musterd [--config FILE] [--socket PATH] [--state-dir DIR] [--check]\n"
    "\n"
    "Lets ranks open Muster's barriers, and watches them. Stays in the foreground, logs to\n"
    "stderr or systemd's journal, reloads its settings on SIGHUP, and ends on SIGTERM or SIGINT.\n"
    "Open barriers on one host go on without it.\n"
    "\n"
    "  --config FILE    YAML settings. On the system's socket: " SETTINGS_SYSTEM_FILE ",\n"
    "                   and on the user's own: ~/.config/muster/musterd.yaml, if that exists\n"
    "  --socket PATH    Where to listen. Default: the config's, else $MUSTER_SOCKET, else\n"
    "                   " SOCKET_SYSTEM_PATH " for root, else the user's own\n"
    "  --state-dir DIR  The folder for files that outlive a job\n"
    "  --check          Check the config, print the settings and exit\n"
    "  --exit-when-idle TIME\n"
    "                   Exit after this long, such as 10m, without a barrier or a client\n"
    "  --on-demand      Unless a daemon listens already, run in the background with the user's\n"
    "                   settings, until idle for 10m. 'muster run' and Python use this\n"
    "  --for-job, --private-store NAMES, --first-host HOST\n"
    "                   How 'muster exec' starts a daemon for one job\n"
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
        { "for-job", no_argument, NULL, 'j' },
        { "private-store", required_argument, NULL, 'p' },
        { "first-host", required_argument, NULL, 'f' },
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
        case 'o':
            options->is_on_demand = true;
            break;
        case 'j':
            options->is_for_job = true;
            break;
        case 'p':
            options->private_store = optarg;
            break;
        case 'f':
            options->first_host = optarg;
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

#if !HAVE_CLUSTER
bool cluster_init(struct core *core)
{
    core->no_cluster_reason = "musterd was built without hiredis";
    if (core->config->store.address[0])
        log_error("store.address: %s; build it with -Dcluster=enabled, or remove the key",
                  core->no_cluster_reason);
    return !core->config->store.address[0];
}
#endif

/* Sets up the loop, the core and the cluster. It touches neither the socket nor the store, so
 * --check also uses it to test the settings. */
static bool server_init(struct server *server)
{
    return has_started(uv_loop_init(&server->loop)) &&
           has_started(core_init(&server->core, &server->loop, &server->config)) &&
           cluster_init(&server->core);
}

static bool server_run(struct server *server, int passed_socket, int to_parent)
{
    uv_loop_t *loop = &server->loop;
    struct endpoint *endpoint = &server->endpoint;
    bool is_on_demand = server->options.is_on_demand;
    server->started_wall_ns = clock_wall_ns();
    signal(SIGHUP, SIG_IGN); /* reload_start() installs the handler. */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    open_files_raise();
    if (!server_init(server) || !has_started(stop_on(&server->terminate, loop, SIGTERM)) ||
        !has_started(stop_on(&server->interrupt, loop, SIGINT)))
        return false;
    enum endpoint_claim claim = endpoint_claim(endpoint, server->config.socket, passed_socket);
    if (claim == ENDPOINT_TAKEN && !is_on_demand)
        log_error("another daemon is already running on %s; stop it, or choose another --socket",
                  server->config.socket);
    if (claim != ENDPOINT_CLAIMED)
        return claim == ENDPOINT_TAKEN && is_on_demand;
    sessions_init(server);
    core_start(&server->core, endpoint->state_folder);

    bool serves = has_started(reload_start(server)) && endpoint_listen(endpoint) &&
                  has_started(listener_start(server));
    if (serves) {
        if (is_on_demand)
            on_demand_detach(&server->config, to_parent);
        log_info("version " MUSTER_VERSION " listens on %s", endpoint->path);
        systemd_notify("READY=1");
        systemd_watchdog_start(&server->watchdog, loop);
        idle_start(server);
        uv_run(loop, UV_RUN_DEFAULT);
        systemd_notify("STOPPING=1");
    }
    core_finish(&server->core);
    endpoint_release(endpoint);
    return serves;
}

int main(int count, char **arguments)
{
    /* Static, since nothing is freed at the end. To the ranks a stop must look like a crash: seats
     * stay taken, and state files stay on disk. */
    static struct server server;
    struct options *options = &server.options;
    descriptor_reserve_streams();
    int status = options_parse(options, count, arguments);
    if (status != GO_ON)
        return status;
    int to_parent = -1;
    if (options->is_on_demand && !options->only_checks) {
        options->idle_ms = options->idle_ms ? options->idle_ms : ON_DEMAND_IDLE_MS;
        to_parent = on_demand_fork();
    }
    int passed_socket;
    if (!systemd_socket(&passed_socket, server.passed_path))
        return EXIT_FAILURE;
    if (passed_socket >= 0)
        options->socket = server.passed_path;
    if (!settings_read(&server.config, options))
        return EXIT_FAILURE;
    if (!options->only_checks)
        return server_run(&server, passed_socket, to_parent) ? EXIT_SUCCESS : EXIT_FAILURE;
    if (!server_init(&server))
        return EXIT_FAILURE;
    config_print(&server.config, stdout);
    return EXIT_SUCCESS;
}
