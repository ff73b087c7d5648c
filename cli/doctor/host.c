#include "cli/doctor/host.h"

#include <libgen.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/timex.h>
#include <unistd.h>

#include "cli/ask.h"
#include "cli/scratch.h"
#include "common/util/clock.h"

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

static void check_store(struct findings *findings, const char *socket)
{
    struct response response;
    uint64_t deadline_ns = clock_monotonic_ns() + STORE_TIMEOUT_NS;
    muster_code code;
    while ((code = request_probe(socket, &response)) == MUSTER_PENDING &&
           clock_monotonic_ns() < deadline_ns)
        clock_sleep(STORE_RETRY_NS);
    if (code != MUSTER_OK)
        findings_add(findings, "store", GRADE_FAILED,
                     "start it, or mend the section 'store' of musterd's config; until then no "
                     "barrier can span hosts",
                     "%s%s", response.error, code == MUSTER_PENDING ? " does not answer" : "");
    else if (response.error[0])
        findings_add(findings, "store", GRADE_OK, NULL, "%s answers, and runs scripts",
                     response.error);
}

bool check_daemon(struct findings *findings)
{
    char socket[SOCKET_PATH_SIZE] = "";
    struct response response;
    int fd;
    muster_code code = socket_connect(NULL, clock_monotonic_ns() + CONNECT_TIMEOUT_NS, &fd, socket,
                                      response.error);
    const char *named = getenv("MUSTER_SOCKET");
    if (code == MUSTER_E_NO_DAEMON && !(named && named[0])) {
        findings_add(findings, "daemon", GRADE_WARNING,
                     "run 'systemctl enable --now musterd', or start musterd",
                     "none runs, so only jobs under 'muster run' will work");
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

void check_limits(struct findings *findings)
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

void check_clock(struct findings *findings)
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
