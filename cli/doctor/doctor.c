/* muster doctor */
#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "cli/command.h"
#include "cli/doctor/host.h"
#include "cli/doctor/trial.h"
#include "cli/guard.h"
#include "cli/launch.h"
#include "cli/locate.h"
#include "cli/mps.h"
#include "cli/print.h"
#include "cli/scratch.h"

#define CHECK_SIZE 64
#define NUMBER_SIZE 12
#define FIX_TEST "use another mode until it is fixed, and report this output as a bug"

struct vendor {
    const char *name;
    const char *worker;
    const char *device; /* The driver's own, which every process that uses a card must open. */
    const char *fix_build, *fix_access, *fix_driver, *fix_peers, *fix_data;
};

static const struct vendor vendors[] = {
    { "cuda", "cli/doctor/muster-doctor-cuda", "/dev/nvidiactl",
      "install the CUDA toolkit, and build Muster with -Dcuda=enabled",
      "join the group that owns /dev/nvidia*, and log in again",
      "check that 'nvidia-smi' works, and what CUDA_VISIBLE_DEVICES hides",
      "mode auto falls back to pinned; for peer, look for NVLink in 'nvidia-smi topo -m'",
      "pass no data between these cards until that is fixed; check the IOMMU, PCI access control "
      "(ACS) and 'nvidia-smi nvlink -s'" },
    { "hip", "cli/doctor/muster-doctor-hip", "/dev/kfd",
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

/* The worker's line. A driver may chatter on stderr, which counts only if there is no such line. */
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

/* With no cards, a finding says why. That is a fault only if the vendor's driver is there. */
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
    if (!program_require("cli/doctor/muster-doctor-host", worker))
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

/* In a folder of its own, since the usual place may be what is wrong. */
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
