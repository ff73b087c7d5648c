/* Runs py-spy and eu-stack on ranks, several at a time and each under a timeout. */
#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/lib/exec.h"
#include "common/util/process.h"

#define TOOL_TIMEOUT_S 5
#define ALL_TIMEOUT_NS (15 * NS_PER_S)
#define TOOLS_AT_ONCE_LEAST 4
#define TOOLS_AT_ONCE_MOST 32
#define PYTHON_TRIES 3 /* py-spy does not pause the rank, so a busy rank can spoil a reading. */
#define OUTPUT_SIZE (1U << 20)

/* One stack of one rank. */
struct task {
    const Muster__StackTarget *target;
    Muster__Stack__Kind kind;
    bool is_done;
    bool was_stopped;
    int tries;
    pid_t rank_pid, tool_pid; /* tool_pid is 0 unless the tool runs. */
    int out, errors;          /* The tool's stdout and stderr. */
    uint64_t deadline_ns;
};

static const char *tool_name(const struct task *task)
{
    return task->kind == MUSTER__STACK__KIND__PYTHON ? "py-spy" : "eu-stack";
}

/* What /proc says of a rank */

static struct string proc_path(pid_t pid, const char *name)
{
    return string_format("/proc/%d/%s", pid, name);
}

/* The first record of a file in /proc that has `text`, from that text on. The caller frees it. */
static char *proc_find(pid_t pid, const char *name, int record_end, const char *text, bool at_start)
{
    FILE *file = fopen(proc_path(pid, name).text, "re");
    char *record = NULL, *found = NULL;
    size_t room = 0;
    while (file && !found && getdelim(&record, &room, record_end, file) > 0) {
        const char *at = strstr(record, text);
        found = at && (!at_start || at == record) ? allocated(strdup(at)) : NULL;
    }
    free(record);
    if (file)
        fclose(file);
    return found;
}

/* Empty if it is unknown. */
static char *program_of(pid_t pid, char path[PATH_MAX])
{
    ssize_t length = readlink(proc_path(pid, "exe").text, path, PATH_MAX - 1);
    path[MAX(length, 0)] = '\0';
    return path;
}

static bool runs_python(pid_t pid)
{
    char program[PATH_MAX], *library = proc_find(pid, "maps", '\n', "/libpython", false);
    const char *name = strrchr(program_of(pid, program), '/');
    bool does = library || (name && strncmp(name, "/python", 7) == 0);
    free(library);
    return does;
}

/* The rank's pid in this process's namespace, or 0. */
static pid_t rank_pid_find(const Muster__StackTarget *target)
{
    struct stat about;
    if (!target->watch)
        return 0;
    if (target->watch->pid_namespace == process_namespace("pid"))
        return (pid_t)target->watch->pid;
    /* The daemon's number serves if it leads to the rank here too. */
    pid_t pid = (pid_t)target->pid;
    char *pids = proc_find(pid, "status", '\n', "NSpid:", true);
    const char *innermost = pids ? strrchr(pids, '\t') : NULL;
    bool is_rank = innermost && strtoul(innermost, NULL, 10) == target->watch->pid &&
                   stat(proc_path(pid, "ns/pid").text, &about) == 0 &&
                   about.st_ino == target->watch->pid_namespace;
    free(pids);
    return is_rank ? pid : 0;
}

static bool is_stopped(pid_t pid)
{
    return process_state((struct process){ .pid = pid }) == PROCESS_STOPPED;
}

static bool stop_is_pending(pid_t pid)
{
    char *pending = proc_find(pid, "status", '\n', "SigPnd:", true);
    bool is = pending && (strtoull(strchr(pending, ':') + 1, NULL, 16) >> (SIGSTOP - 1) & 1);
    free(pending);
    return is;
}

/* Finding the tools */

static bool folders_search(const char *folders, const char *name, char path[PATH_MAX])
{
    for (const char *at = folders; at && *at; at += strspn(at, ":")) {
        size_t length = strcspn(at, ":");
        snprintf(path, PATH_MAX, "%.*s/%s", (int)length, at, name);
        if (*at == '/' && access(path, X_OK) == 0)
            return true;
        at += length;
    }
    return false;
}

static bool is_beside(pid_t pid, const char *program, const char *name, char path[PATH_MAX])
{
    const char *slash = strrchr(program, '/');
    snprintf(path, PATH_MAX, "%s%.*s/%s", *program == '/' ? "" : proc_path(pid, "cwd/").text,
             slash ? (int)(slash - program) : 0, program, name);
    return slash && access(path, X_OK) == 0;
}

/* A virtual environment's Python is a link, so only the rank's command line or its PATH leads to
 * what was installed beside it. */
static bool tool_find(const struct task *task, char path[PATH_MAX])
{
    const char *name = tool_name(task);
    pid_t pid = task->rank_pid;
    char program[PATH_MAX];
    if (folders_search(getenv("PATH"), name, path))
        return true;
    path_read_start(proc_path(pid, "cmdline").text, program, sizeof program);
    if (is_beside(pid, program, name, path) || is_beside(pid, program_of(pid, program), name, path))
        return true;
    char *folders = proc_find(pid, "environ", '\0', "PATH=", true);
    bool is_found = folders && folders_search(strchr(folders, '=') + 1, name, path);
    free(folders);
    return is_found;
}

/* Running them */

static void task_give(struct task *task, const struct stack_taker *taker, const char *frames,
                      const char *error)
{
    Muster__Stack stack = MUSTER__STACK__INIT;
    stack.incarnation = task->target->incarnation;
    stack.kind = task->kind;
    stack.frames = (char *)frames;
    stack.error = (char *)error;
    task->is_done = true;
    taker->give(taker->context, &stack);
}

static void outputs_close(const struct task *task)
{
    if (task->out >= 0)
        close(task->out);
    if (task->errors >= 0)
        close(task->errors);
}

/* Returns 0 or -errno. */
static int tool_start(struct task *task, const char *path)
{
    /* Without DEBUGINFOD_URLS, eu-stack downloads no debug information. */
    static const char *const env[] = { "DEBUGINFOD_URLS", "LD_PRELOAD", "RUST_BACKTRACE",
                                       "LC_ALL=C", NULL };
    struct string pid = string_format("%d", task->rank_pid);
    const char *python[] = { path,     "dump",  "--nonblocking", "--full-filenames",
                             "--json", "--pid", pid.text,        NULL };
    const char *native[] = { path, "-1", "-m", "-s", "-n", "128", "-p", pid.text, NULL };
    task->out = memfd_create("stack", MFD_CLOEXEC);
    task->errors = memfd_create("errors", MFD_CLOEXEC);
    pid_t tool = task->out < 0 || task->errors < 0 ? -errno : 0;
    task->was_stopped = is_stopped(task->rank_pid);
    if (!tool)
        tool = child_start(&(struct child_setup){
            .argv = task->kind == MUSTER__STACK__KIND__PYTHON ? python : native,
            .env = { env },
            .streams = { CHILD_DEV_NULL, task->out, task->errors },
            .is_detached = true,
            .dies_with_parent = true });
    if (tool < 0) {
        outputs_close(task);
        return tool;
    }
    task->tool_pid = tool;
    task->tries++;
    task->deadline_ns = clock_monotonic_ns() + TOOL_TIMEOUT_S * NS_PER_S;
    return 0;
}

static void task_start(struct task *task, const struct stack_taker *taker)
{
    bool is_python = task->kind == MUSTER__STACK__KIND__PYTHON;
    char path[PATH_MAX];
    int err;
    task->rank_pid = rank_pid_find(task->target);
    if (task->rank_pid <= 0)
        task_give(task, taker, "",
                  "the rank is in another pid namespace; run muster exec inside its container");
    else if (is_python && !runs_python(task->rank_pid))
        task_give(task, taker, "", "");
    else if (!tool_find(task, path))
        task_give(task, taker, "",
                  is_python ? "py-spy is not installed; run 'pip install py-spy'"
                            : "eu-stack is not installed; install the package elfutils");
    else if ((err = tool_start(task, path)) < 0)
        task_give(task, taker, "",
                  string_format("cannot run %.200s: %s", path, strerror(-err)).text);
}

/* eu-stack attaches by SIGSTOP. If it dies before it has taken that signal, the rank would stop. */
static void attach_undo(const struct task *task)
{
    if (task->kind == MUSTER__STACK__KIND__NATIVE && !task->was_stopped &&
        (stop_is_pending(task->rank_pid) || is_stopped(task->rank_pid)))
        kill(task->rank_pid, SIGCONT);
}

static void tool_kill(struct task *task)
{
    kill(-task->tool_pid, SIGKILL);
    child_await(task->tool_pid, clock_monotonic_ns() + 200 * NS_PER_MS, NULL);
    attach_undo(task);
    outputs_close(task);
    task->tool_pid = 0;
}

static struct string failure_text(const struct task *task, int wait_status)
{
    char said[1024];
    file_read_start(task->errors, said, sizeof said);
    if (strstr(said, "ermission") || strstr(said, "not permitted"))
        return string_format("%s may not inspect the rank; end any debugger on it, and check that "
                             "kernel.yama.ptrace_scope is at most 1 and that ptrace is allowed",
                             tool_name(task));
    if (*first_line(said))
        return string_format("%s failed: %.200s", tool_name(task), said);
    return string_format("%s gave no frame, and status %d", tool_name(task),
                         child_status(wait_status));
}

static void tool_finish(struct task *task, int wait_status, const struct stack_taker *taker)
{
    char frames[FRAMES_SIZE], program[PATH_MAX], *output = allocated(malloc(OUTPUT_SIZE));
    file_read_start(task->out, output, OUTPUT_SIZE);
    bool is_python = task->kind == MUSTER__STACK__KIND__PYTHON;
    if (is_python) {
        json_t *threads = json_loads(output, 0, NULL);
        frames_of_python(threads, task->rank_pid, frames);
        json_decref(threads);
    } else {
        frames_of_native(output, program_of(task->rank_pid, program), frames);
    }
    if (WIFSIGNALED(wait_status))
        attach_undo(task);
    if (*frames || !is_python || task->tries == PYTHON_TRIES)
        task_give(task, taker, frames, *frames ? "" : failure_text(task, wait_status).text);
    free(output);
    outputs_close(task);
    task->tool_pid = 0;
}

static void tool_check(struct task *task, const struct stack_taker *taker)
{
    int wait_status = 0;
    if (waitpid(task->tool_pid, &wait_status, WNOHANG) != 0) {
        tool_finish(task, wait_status, taker);
    } else if (clock_monotonic_ns() >= task->deadline_ns) {
        tool_kill(task);
        task_give(task, taker, "",
                  string_format("%s did not finish in %d s; the rank may be stuck in the kernel",
                                tool_name(task), TOOL_TIMEOUT_S)
                      .text);
    }
}

void stacks_take(Muster__StackTarget *const *targets, size_t count, const struct stack_taker *taker)
{
    /* Python's stacks come first, since they are quicker to take and tell more. */
    struct task *tasks = allocate(2 * count, sizeof *tasks), *end = tasks + 2 * count;
    for (size_t i = 0; i < count; i++) {
        tasks[i] = (struct task){ .target = targets[i], .kind = MUSTER__STACK__KIND__PYTHON };
        tasks[count + i] =
            (struct task){ .target = targets[i], .kind = MUSTER__STACK__KIND__NATIVE };
    }
    int most = MIN(MAX(cores_allowed(), TOOLS_AT_ONCE_LEAST), TOOLS_AT_ONCE_MOST);
    uint64_t last_start_ns = clock_monotonic_ns() + ALL_TIMEOUT_NS;
    for (bool is_busy = count > 0; is_busy && !taker->is_called_off(taker->context);) {
        int running = 0;
        for (struct task *task = tasks; task < end; task++) {
            if (task->tool_pid)
                tool_check(task, taker);
            running += task->tool_pid != 0;
        }
        for (struct task *task = tasks; task < end && running < most; task++) {
            if (task->is_done || task->tool_pid)
                continue;
            if (clock_monotonic_ns() < last_start_ns)
                task_start(task, taker);
            else
                task_give(task, taker, "", "the other ranks' stacks took too long; ask again");
            running += task->tool_pid != 0;
        }
        is_busy = running > 0;
        if (is_busy)
            clock_sleep(2 * NS_PER_MS);
    }
    for (struct task *task = tasks; task < end; task++)
        if (task->tool_pid)
            tool_kill(task);
    for (struct task *task = tasks; task < end; task++)
        if (!task->is_done)
            task_give(
                task, taker, "",
                string_format("%s had not finished when the job was ended", tool_name(task)).text);
    free(tasks);
}
