/* muster doctor: checks the daemon, limits and clock itself, and then has worker programs test
 * barriers and cards. Only those workers, in workers/, load GPU code. */
#include <errno.h>
#include <libgen.h>
#include <signal.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/timex.h>
#include <unistd.h>

#include "cli/commands.h"
#include "cli/lib/launch.h"
#include "cli/workers/protocol.h"
#include "common/ipc/store_file.h"

/* Findings: one for each check */

enum grade {
    GRADE_OK,
    GRADE_SKIPPED,
    GRADE_WARNING, /* Muster works, but not in every way. */
    GRADE_FAILED
};

struct findings {
    json_t *checks; /* For --json. NULL: each finding is printed as it comes. */
    int failures;
    int warnings;
};

static const struct {
    const char *word;
    enum colour colour;
} grades[] = {
    [GRADE_OK] = { "ok", COLOUR_GREEN },
    [GRADE_SKIPPED] = { "skipped", COLOUR_NONE },
    [GRADE_WARNING] = { "warning", COLOUR_YELLOW },
    [GRADE_FAILED] = { "failed", COLOUR_RED },
};

/* fix may be NULL. */
__attribute__((format(printf, 5, 6))) static void findings_add(struct findings *findings,
                                                               const char *check, enum grade grade,
                                                               const char *fix, const char *format,
                                                               ...)
{
    char text[PRINT_LINE_SIZE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    findings->failures += grade == GRADE_FAILED;
    findings->warnings += grade == GRADE_WARNING;
    if (findings->checks) {
        json_array_append_new(findings->checks,
                              json_pack("{ss ss so ss?}", "check", check, "result",
                                        grades[grade].word, "text", text_json(text), "fix", fix));
        return;
    }
    char word[16];
    snprintf(word, sizeof word, "%-9s", grades[grade].word);
    print_coloured(grades[grade].colour, word);
    print_line(COLOUR_NONE, "%-17s %s", check, text);
    if (fix)
        print_line(COLOUR_NONE, "%26s fix: %s", "", fix);
    fflush(stdout);
}

/* Prints the summary or the JSON, and returns the exit status. */
static int findings_finish(struct findings *findings)
{
    if (findings->checks) {
        print_json(
            json_pack("{sb so}", "is_healthy", !findings->failures, "checks", findings->checks));
    } else {
        putchar('\n');
        if (findings->failures)
            print_line(COLOUR_RED, "%d %s failed.", findings->failures,
                       findings->failures == 1 ? "check" : "checks");
        else
            print_line(COLOUR_GREEN, "Nothing failed%s.",
                       findings->warnings ? ", but see the warnings" : "");
    }
    return findings->failures ? EXIT_FAILED : EXIT_OK;
}

/* Checks that need no barrier and no GPU code */

#define CONNECT_TIMEOUT_NS (2 * NS_PER_S)
#define STORE_TIMEOUT_NS (10 * NS_PER_S)
#define STORE_RETRY_NS (20 * NS_PER_MS)
#define VERSION_PREFIX "muster_build_info{version=\""
#define LOCKED_BYTES_WANTED (8U << 20) /* Enough for the segments of a few barriers. */
#define OPEN_FILES_WANTED 1024
#define RESOLUTION_WANTED_NS 1000
#define CLOCK_SOURCE "/sys/devices/system/clocksource/clocksource0/current_clocksource"

static void check_permissions(struct findings *findings, char *socket)
{
    const char *folder = dirname(socket);
    struct stat about;
    if (stat(folder, &about) == 0 && (about.st_mode & S_IWOTH) && !(about.st_mode & S_ISVTX))
        findings_add(findings, "permissions", GRADE_WARNING,
                     "take the others' right to write away, with 'chmod o-w'",
                     "any user can replace the socket in %s", folder);
    else
        findings_add(findings, "permissions", GRADE_OK, NULL, "uid %u may use the socket",
                     geteuid());
}

static void check_version(struct findings *findings, const char *socket, const char *metrics)
{
    const char *line = metrics ? strstr(metrics, VERSION_PREFIX) : NULL;
    char version[32] = "?";
    if (line)
        sscanf(line, VERSION_PREFIX "%31[^\"]", version);
    if (strcmp(version, MUSTER_VERSION) == 0)
        findings_add(findings, "daemon", GRADE_OK, NULL, "musterd %s answers at %s", version,
                     socket);
    else
        findings_add(findings, "daemon", GRADE_WARNING,
                     "install both from one release, and restart musterd; open barriers go on",
                     "musterd at %s is version %s, and this is " MUSTER_VERSION, socket, version);
}

static bool is_on_path(const char *program)
{
    char unused[64];
    return child_capture((const char *[]){ program, "--version", NULL }, NULL, "", unused,
                         sizeof unused) == 0;
}

static void check_private_store(struct findings *findings)
{
    const char *program = is_on_path("valkey-server")  ? "valkey-server"
                          : is_on_path("redis-server") ? "redis-server"
                                                       : NULL;
    if (program)
        findings_add(findings, "store", GRADE_OK, NULL,
                     "none is set, so 'muster exec' starts %s for a job that spans hosts", program);
    else
        findings_add(findings, "store", GRADE_OK, NULL,
                     "none is set, and a job on one host needs none; for more hosts, run "
                     "'" STORE_INSTALL_LINE "'");
}

/* `socket` is the usual daemon's, or NULL if none runs. */
static void check_store(struct findings *findings, const char *socket)
{
    char viewer[SOCKET_PATH_SIZE];
    const char *named = getenv("MUSTER_STORE");
    if (named && *named)
        socket = daemon_for_named_store(viewer) ? viewer : NULL;
    if (!socket && named && *named)
        findings_add(findings, "store", GRADE_FAILED, "mend or unset MUSTER_STORE",
                     "no daemon starts with the store %s", named);
    else if (!socket)
        check_private_store(findings);
    if (!socket)
        return;
    struct response response;
    uint64_t deadline_ns = clock_monotonic_ns() + STORE_TIMEOUT_NS;
    muster_code code;
    while ((code = request_probe(socket, &response)) == MUSTER_PENDING &&
           clock_monotonic_ns() < deadline_ns)
        clock_sleep(STORE_RETRY_NS);
    if (code != MUSTER_OK) {
        findings_add(findings, "store", GRADE_FAILED,
                     "check that it runs, and its address, user and password in MUSTER_STORE's "
                     "variables or the section 'store' of musterd's config; until then no barrier "
                     "can span hosts",
                     "%s%s", response.error, code == MUSTER_PENDING ? " does not answer" : "");
        return;
    }
    struct string address = string_format("%s", response.error);
    if (!*address.text) {
        check_private_store(findings);
        return;
    }
    bool is_open = *address.text != '/' && request_metrics(socket, &response) == MUSTER_OK &&
                   response.metrics && strstr(response.metrics, "\nmuster_store_authenticated 0");
    response_free(&response);
    findings_add(findings, "store", is_open ? GRADE_WARNING : GRADE_OK,
                 is_open ? "give it one, since whoever reaches it can release any barrier" : NULL,
                 "%s answers, and runs scripts%s", address.text,
                 is_open ? ", but needs no password" : "");
}

/* Returns whether a daemon answers where clients look for one. */
static bool check_daemon(struct findings *findings)
{
    char socket[SOCKET_PATH_SIZE] = "";
    struct response response;
    int fd;
    muster_code code = socket_connect(NULL, clock_monotonic_ns() + CONNECT_TIMEOUT_NS, &fd, socket,
                                      response.error);
    const char *named = getenv("MUSTER_SOCKET");
    if (code == MUSTER_E_NO_DAEMON && !(named && named[0])) {
        findings_add(findings, "daemon", GRADE_WARNING,
                     "for other jobs start musterd, as with 'systemctl enable --now musterd'",
                     "none runs; 'muster run', 'muster exec' and the Python package start one");
        const char *store = getenv("MUSTER_STORE");
        if (!(store && *store) && access(SETTINGS_SYSTEM_FILE, F_OK) == 0)
            findings_add(findings, "store", GRADE_WARNING,
                         "if it should run, 'sudo musterd --check' may say why it does not",
                         "not tested, since the daemon of " SETTINGS_SYSTEM_FILE " does not run");
        else
            check_store(findings, NULL);
        return false;
    }
    if (code == MUSTER_OK) {
        close(fd);
        code = request_metrics(socket, &response);
    }
    if (code != MUSTER_OK) {
        findings_add(findings, code == MUSTER_E_DENIED ? "permissions" : "daemon", GRADE_FAILED,
                     NULL, "%s", response.error);
        return false;
    }
    check_version(findings, socket, response.metrics);
    check_store(findings, socket);
    check_permissions(findings, socket);
    response_free(&response);
    return true;
}

static void check_limit(struct findings *findings, const char *check, rlim_t limit, rlim_t wanted,
                        const char *unit, const char *fix)
{
    if (limit == RLIM_INFINITY)
        findings_add(findings, check, GRADE_OK, NULL, "no limit");
    else
        findings_add(findings, check, limit < wanted ? GRADE_WARNING : GRADE_OK,
                     limit < wanted ? fix : NULL, "the limit is %llu%s", (unsigned long long)limit,
                     unit);
}

static void check_limits(struct findings *findings)
{
    struct rlimit locked = { 0 }, files = { 0 };
    getrlimit(RLIMIT_MEMLOCK, &locked);
    getrlimit(RLIMIT_NOFILE, &files);
    check_limit(findings, "locked memory", locked.rlim_cur, LOCKED_BYTES_WANTED, " bytes",
                "GPU ranks pin memory; if that fails, raise 'ulimit -l', LimitMEMLOCK in the job's "
                "unit, or --ulimit memlock of its container");
    check_limit(findings, "open files", files.rlim_cur, OPEN_FILES_WANTED, "",
                "each open barrier takes two; raise 'ulimit -n'");
}

static void check_clock(struct findings *findings)
{
    char source[64];
    struct timespec tick = { 0 };
    struct timex state = { 0 };
    first_line(path_read_start(CLOCK_SOURCE, source, sizeof source));
    clock_getres(CLOCK_REALTIME, &tick);
    int sync_state = adjtimex(&state);
    if (tick.tv_sec || tick.tv_nsec > RESOLUTION_WANTED_NS || !strcmp(source, "hpet") ||
        !strcmp(source, "acpi_pm"))
        findings_add(findings, "clock", GRADE_WARNING,
                     "see 'dmesg | grep clocksource' for why Linux chose no better one",
                     "the source %s is coarse or slow to read, and every arrival reads it", source);
    else
        findings_add(
            findings, "clock", GRADE_OK, NULL, "source %s%s", source[0] ? source : "unknown",
            sync_state == TIME_ERROR ? "; not synchronized, which matters only across hosts" : "");
}

/* Checks that a worker runs */

#define CHECK_SIZE 64
#define NUMBER_SIZE 12
#define FIX_TEST "use another mode until it is fixed, and report this output as a bug"

struct vendor {
    const char *name;
    const char *worker;
    const char *device; /* The driver's file, which every process that uses a card must open. */
    const char *fix_build, *fix_access, *fix_driver, *fix_peers, *fix_data;
};

static const struct vendor vendors[] = {
    { "cuda", "cli/workers/muster-doctor-cuda", "/dev/nvidiactl",
      "install the CUDA toolkit, and build Muster with -Dcuda=enabled",
      "join the group that owns /dev/nvidia*, and log in again",
      "check that 'nvidia-smi' works, and what CUDA_VISIBLE_DEVICES hides",
      "mode auto falls back to pinned; for peer, look for NVLink in 'nvidia-smi topo -m'",
      "pass no data between these cards until that is fixed; check the IOMMU, PCI access control "
      "(ACS) and 'nvidia-smi nvlink -s'" },
    { "hip", "cli/workers/muster-doctor-hip", "/dev/kfd",
      "install ROCm, and build Muster with -Dhip=enabled",
      "join the groups render and video, and log in again",
      "check that 'rocminfo' lists the card, that -Darchs_hip had its target, and what "
      "HIP_VISIBLE_DEVICES hides",
      "pass data through host memory, or look for XGMI in 'rocm-smi --showtopo'",
      "share only fine-grained memory, from hipExtMallocWithFlags; if the line does not name "
      "hipMalloc, check the IOMMU and PCI access control (ACS)" },
};

struct doctor {
    struct findings findings;
    bool wants_only_host;
};

struct test_result {
    int status;
    char output[PRINT_LINE_SIZE / 2];
};

/* Takes the worker's line from its stdout. A driver may write to stderr, so stderr is only used if
 * the worker printed nothing. */
static void test_read_output(struct test_result *result, int out, int error)
{
    char first_error[512];
    if (first_line(file_read_start(out, result->output, sizeof result->output))[0])
        return;
    first_line(file_read_start(error, first_error, sizeof first_error));
    if (result->status == EXIT_SIGNAL_BASE + SIGALRM)
        snprintf(result->output, sizeof result->output, "the test hung for %d s", TEST_TIMEOUT_S);
    else
        snprintf(result->output, sizeof result->output, "the test ended with status %d%s%s",
                 result->status, first_error[0] ? ": " : "", first_error);
    result->status = TEST_FAILED;
}

static struct test_result test_run(const char *const *argv)
{
    struct test_result result = { .status = TEST_FAILED };
    char job[LAUNCH_JOB_SIZE];
    int ranks = strcmp(argv[1], "pair") == 0 ? 2 : 1;
    if (supervisor_stop_signal())
        return result;
    struct launch launch = launch_of(argv, launch_name_job("doctor", job), ranks);
    launch.out_fd = memfd_create("out", MFD_CLOEXEC);
    launch.error_fd = memfd_create("error", MFD_CLOEXEC);
    launch.is_quiet = true;
    launch.is_under_mps = mps_may_be_on();
    result.status = launch_run(&launch);
    test_read_output(&result, launch.out_fd, launch.error_fd);
    close(launch.error_fd);
    close(launch.out_fd);
    return result;
}

static bool check_by_worker(struct findings *findings, const char *check, const char *const *argv,
                            const char *fix_failure, const char *fix_unsupported)
{
    struct test_result result = test_run(argv);
    if (supervisor_stop_signal())
        return false;
    if (result.status == TEST_PASSED)
        findings_add(findings, check, GRADE_OK, NULL, "%s", result.output);
    else if (result.status == TEST_UNSUPPORTED)
        findings_add(findings, check, GRADE_WARNING, fix_unsupported, "%s", result.output);
    else
        findings_add(findings, check, GRADE_FAILED, fix_failure, "%s", result.output);
    return result.status == TEST_PASSED;
}

/* Finds the vendor's worker, and returns how many cards it can use. If that is 0, adds a finding
 * that says why. The finding is a failure only if both the worker and the vendor's driver are
 * there. */
static int cards_count(struct findings *findings, const struct vendor *vendor,
                       char worker[PATH_MAX])
{
    bool has_driver = access(vendor->device, F_OK) == 0;
    if (!program_find(vendor->worker, worker)) {
        findings_add(findings, vendor->name, has_driver ? GRADE_WARNING : GRADE_SKIPPED,
                     has_driver ? vendor->fix_build : NULL,
                     "Muster was built without it, and %s %s", vendor->device,
                     has_driver ? "is there" : "is absent");
        return 0;
    }
    struct test_result result = test_run((const char *[]){ worker, "count", NULL });
    if (result.status == TEST_PASSED)
        return (int)strtol(result.output, NULL, 10);
    if (supervisor_stop_signal())
        return 0;
    if (!has_driver)
        findings_add(findings, vendor->name, GRADE_SKIPPED, NULL, "no card: %s", result.output);
    else if (access(vendor->device, R_OK | W_OK) < 0)
        findings_add(findings, vendor->name, GRADE_FAILED, vendor->fix_access, "cannot use %s: %s",
                     vendor->device, strerror(errno));
    else
        findings_add(findings, vendor->name, GRADE_FAILED, vendor->fix_driver, "%s", result.output);
    return 0;
}

static void check_vendor(struct findings *findings, const struct vendor *vendor)
{
    static const char *const modes[] = { "peer", "pinned", "parked" };
    char worker[PATH_MAX], check[CHECK_SIZE], first[NUMBER_SIZE], second[NUMBER_SIZE];
    int cards = cards_count(findings, vendor, worker);
    bool all_work = true;
    for (int card = 0; card < cards; card++) {
        snprintf(check, sizeof check, "%s card %d", vendor->name, card);
        snprintf(first, sizeof first, "%d", card);
        all_work &=
            check_by_worker(findings, check, (const char *[]){ worker, "card", first, NULL },
                            vendor->fix_driver, NULL);
    }
    if (!all_work && !supervisor_stop_signal())
        findings_add(findings, vendor->name, GRADE_SKIPPED, NULL,
                     "pairs and modes are tested once every visible card works");
    if (!all_work || cards <= 0)
        return;
    for (int card = 0; card < cards; card++) {
        for (int other = cards > 1 ? card + 1 : card; other < cards; other++) {
            snprintf(check, sizeof check, "%s pair %d-%d", vendor->name, card, other);
            snprintf(first, sizeof first, "%d", card);
            snprintf(second, sizeof second, "%d", other);
            check_by_worker(findings, check,
                            (const char *[]){ worker, "pair", first, second, NULL },
                            vendor->fix_data, vendor->fix_peers);
        }
    }
    for (size_t i = 0; i < sizeof modes / sizeof *modes; i++) {
        snprintf(check, sizeof check, "%s mode %s", vendor->name, modes[i]);
        check_by_worker(findings, check, (const char *[]){ worker, "mode", modes[i], NULL },
                        FIX_TEST, "none is needed: mode auto avoids it");
    }
}

static int check_barriers(void *context)
{
    struct doctor *doctor = context;
    char worker[PATH_MAX];
    if (!program_require("cli/workers/muster-doctor-host", worker))
        return EXIT_FAILED;
    check_by_worker(&doctor->findings, "mode host",
                    (const char *[]){ worker, "mode", "host", NULL },
                    "if the line above names no cause, report this output as a bug", NULL);
    for (size_t i = 0; !doctor->wants_only_host && i < sizeof vendors / sizeof *vendors; i++)
        check_vendor(&doctor->findings, &vendors[i]);
    if (supervisor_stop_signal())
        return EXIT_SIGNAL_BASE + supervisor_stop_signal();
    return findings_finish(&doctor->findings);
}

/* Runs check_barriers() when no daemon answers. It has a daemon started in a temporary folder,
 * since the usual socket's folder may be what is wrong. */
static int check_barriers_privately(struct doctor *doctor)
{
    char folder[TEMP_DIR_SIZE], socket[PATH_MAX];
    if (!temp_dir_create(folder))
        return EXIT_FAILED;
    snprintf(socket, sizeof socket, "%s/muster.sock", folder);
    setenv("MUSTER_SOCKET", socket, true);
    int status = supervisor_run(check_barriers, doctor);
    temp_dir_remove(folder);
    return status;
}

static int doctor_main(int argc, char **argv)
{
    static const struct option options[] = {
        { "host", no_argument, NULL, 'H' },
        { "json", no_argument, NULL, 'j' },
        { "socket", required_argument, NULL, 's' },
        COMMAND_HELP_OPTION,
        { 0 },
    };
    struct doctor doctor = { 0 };
    bool as_json = false;
    for (int option; (option = command_option(argc, argv, ":h", options)) != -1;) {
        doctor.wants_only_host |= option == 'H';
        as_json |= option == 'j';
        if (option == 's')
            setenv("MUSTER_SOCKET", optarg, true);
    }
    command_end(argc, argv);

    json_t *checks = as_json ? allocated(json_array()) : NULL;
    doctor.findings.checks = checks;
    bool has_daemon = check_daemon(&doctor.findings);
    check_limits(&doctor.findings);
    check_clock(&doctor.findings);
    int status =
        has_daemon ? supervisor_run(check_barriers, &doctor) : check_barriers_privately(&doctor);
    json_decref(checks);
    return status;
}

const struct command doctor_command = {
    .name = "doctor",
    .summary = "Check that Muster works here, and say how to fix what does not",
    .help =
        "Usage: muster doctor [OPTION...]\n\n"
        "Checks the daemon, permissions, limits, clocks, and each GPU. For each pair of GPUs it\n"
        "prints the mode and the latency, and checks that data arrives. Then it runs a short\n"
        "correctness test in each mode. The status is 1 if a check failed.\n\n"
        "  --host         leave the GPUs alone\n"
        "  --json         print the findings as JSON\n"
        "  --socket PATH  check the daemon there\n\n"
        "Example:\n"
        "  muster doctor\n",
    .run = doctor_main,
};
