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

#define CONNECT_PATIENCE_NS (2 * NS_PER_S)
#define STORE_PATIENCE_NS (10 * NS_PER_S)
#define STORE_NAP_NS (20 * NS_PER_MS)
#define VERSION_MARK "muster_build_info{version=\""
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
    const char *mark = metrics ? strstr(metrics, VERSION_MARK) : NULL;
    char version[32] = "?";
    if (mark)
        sscanf(mark, VERSION_MARK "%31[^\"]", version);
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
    struct answer answer;
    uint64_t deadline_ns = clock_monotonic_ns() + STORE_PATIENCE_NS;
    muster_code code;
    while ((code = ask_probe(socket, &answer)) == MUSTER_PENDING &&
           clock_monotonic_ns() < deadline_ns)
        clock_sleep(STORE_NAP_NS);
    if (code != MUSTER_OK)
        findings_add(findings, "store", GRADE_FAILED,
                     "start it, or mend the section 'store' of musterd's config; until then no "
                     "barrier can span hosts",
                     "%s%s", answer.error, code == MUSTER_PENDING ? " does not answer" : "");
    else if (answer.error[0])
        findings_add(findings, "store", GRADE_OK, NULL, "%s answers, and runs scripts",
                     answer.error);
}

bool host_check_daemon(struct findings *findings)
{
    char socket[SOCKET_PATH_SIZE] = "";
    struct answer answer;
    int fd;
    muster_code code =
        socket_connect(NULL, clock_monotonic_ns() + CONNECT_PATIENCE_NS, &fd, socket, answer.error);
    const char *named = getenv("MUSTER_SOCKET");
    if (code == MUSTER_E_NO_DAEMON && !(named && named[0])) {
        findings_add(findings, "daemon", GRADE_WARNING,
                     "run 'systemctl enable --now musterd', or start musterd",
                     "none runs, so only jobs under 'muster run' will work");
        return false;
    }
    if (code == MUSTER_OK) {
        close(fd);
        code = ask_metrics(socket, &answer);
    }
    if (code != MUSTER_OK) {
        findings_add(findings, code == MUSTER_E_DENIED ? "permissions" : "daemon", GRADE_FAILED,
                     NULL, "%s", answer.error);
        return false;
    }
    check_version(findings, socket, answer.metrics);
    check_store(findings, socket);
    check_permissions(findings, socket);
    answer_free(&answer);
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

void host_check_limits(struct findings *findings)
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

void host_check_clock(struct findings *findings)
{
    char source[64];
    struct timespec tick = { 0 };
    struct timex state = { 0 };
    scratch_first_line(scratch_read_path(CLOCK_SOURCE, source, sizeof source));
    clock_getres(CLOCK_REALTIME, &tick);
    int kept = adjtimex(&state);
    if (tick.tv_sec || tick.tv_nsec > RESOLUTION_WANTED_NS || !strcmp(source, "hpet") ||
        !strcmp(source, "acpi_pm"))
        findings_add(findings, "clock", GRADE_WARNING,
                     "see 'dmesg | grep clocksource' for why Linux chose no better one",
                     "the source %s is coarse or slow to read, and every arrival reads it", source);
    else
        findings_add(
            findings, "clock", GRADE_OK, NULL, "source %s%s", source[0] ? source : "unknown",
            kept == TIME_ERROR ? "; not synchronized, which matters only across hosts" : "");
}
