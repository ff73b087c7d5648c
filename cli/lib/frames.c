/* Turns what py-spy and eu-stack print into the lines of a Stack, and finds the user's own line in
 * those. Nothing that differs between ranks at one place is kept, so equal stacks have equal
 * text. */
#include <stdlib.h>
#include <string.h>

#include "cli/lib/exec.h"

#define LIBRARY_MARK " (.../"
#define THREAD_MARK "Thread "
#define FRAME_SIZE 320
#define FUNCTION_LENGTH_MAX 120 /* C++ templates have names of many kilobytes. */
#define PLACE_LENGTH_MAX 180
#define INNERMOST_KEPT 8

struct thread {
    char (*frame)[FRAME_SIZE];
    size_t count, bytes;
};

static void thread_add(struct thread *thread, const char *function, bool is_library,
                       const char *place)
{
    size_t length = strlen(place), cut = length > PLACE_LENGTH_MAX ? length - PLACE_LENGTH_MAX : 0;
    struct string raw = string_format("%.*s%s%s)", FUNCTION_LENGTH_MAX, function,
                                      is_library ? LIBRARY_MARK : " (", place + cut);
    thread->frame = reallocate(thread->frame, thread->count + 1, FRAME_SIZE);
    thread->bytes += strlen(text_escape(raw.text, thread->frame[thread->count++], FRAME_SIZE)) + 1;
}

static void gap_append(size_t *count, char out[FRAMES_SIZE])
{
    if (*count)
        text_append(out, FRAMES_SIZE, "... %zu more\n", *count);
    *count = 0;
}

/* Appends the frames, and frees them. If they do not all fit, libraries' go first. */
static void thread_finish(struct thread *thread, char out[FRAMES_SIZE])
{
    const size_t room = FRAMES_SIZE - 64; /* Leaves enough for two gaps. */
    bool fits = strlen(out) + thread->bytes < room;
    size_t left_out = 0;
    for (size_t i = 0; i < thread->count; i++) {
        const char *frame = thread->frame[i];
        if (strlen(out) + strlen(frame) >= room ||
            (!fits && i >= INNERMOST_KEPT && strstr(frame, LIBRARY_MARK))) {
            left_out++;
            continue;
        }
        gap_append(&left_out, out);
        text_append(out, FRAMES_SIZE, "%s\n", frame);
    }
    gap_append(&left_out, out);
    free(thread->frame);
}

/* Python */

static const char *field_text(const json_t *object, const char *key)
{
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

/* The file's path within its package or the standard library. NULL if it is the user's. */
static const char *library_path(const char *file)
{
    const char *at = strstr(file, "/site-packages/");
    at = at ? at : strstr(file, "/dist-packages/");
    if (at)
        return strchr(at + 1, '/') + 1;
    at = strstr(file, "/lib/python3");
    at = at ? at : strstr(file, "/lib64/python3");
    if (at)
        return strchr(at + 1, '/') + 1;
    return strncmp(file, "<frozen ", 8) == 0 ? file : strstr(file, "muster/_");
}

static void python_thread_append(const json_t *frames, char out[FRAMES_SIZE])
{
    struct thread thread = { 0 };
    for (size_t i = 0; i < json_array_size(frames); i++) {
        const json_t *frame = json_array_get(frames, i);
        const char *file = field_text(frame, "filename"), *within = library_path(file);
        struct string place = string_format("%s:%lld", within ? within : file,
                                            json_integer_value(json_object_get(frame, "line")));
        thread_add(&thread, field_text(frame, "name"), within != NULL, place.text);
    }
    thread_finish(&thread, out);
}

void frames_of_python(const json_t *threads, pid_t pid, char out[FRAMES_SIZE])
{
    size_t count = json_array_size(threads);
    size_t main_thread = count - 1; /* py-spy lists the newest first. */
    out[0] = '\0';
    for (size_t i = 0; i < count; i++)
        if (json_integer_value(json_object_get(json_array_get(threads, i), "os_thread_id")) == pid)
            main_thread = i;
    python_thread_append(json_object_get(json_array_get(threads, main_thread), "frames"), out);
    for (size_t i = count;
         i-- > 0 && out[0] && strlen(out) + 2 * (size_t)FRAME_SIZE < FRAMES_SIZE;) {
        const json_t *thread = json_array_get(threads, i),
                     *frames = json_object_get(thread, "frames");
        const char *name = field_text(thread, "thread_name");
        char escaped[64];
        if (i == main_thread || !json_array_size(frames))
            continue;
        text_append(out, FRAMES_SIZE, THREAD_MARK "%s:\n",
                    text_escape(*name ? name : "without a name", escaped, sizeof escaped));
        python_thread_append(frames, out);
    }
}

/* Native code */

static bool module_is_library(const char *module, const char *program, bool has_source)
{
    static const char *const names[] = { "python",  "libpython", "libmuster", "libmpi", "libopen-",
                                         "libnccl", "librccl",   "libtorch",  "libc." };
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        if (strncmp(basename(module), names[i], strlen(names[i])) == 0)
            return true;
    return strcmp(module, program) != 0 &&
           (!has_source || strncmp(module, "/usr/lib", 8) == 0 || strncmp(module, "/lib", 4) == 0 ||
            strstr(module, "-packages/"));
}

/* Cuts the column off "FILE:LINE:COLUMN". */
static void column_cut(char *source)
{
    char *last = strrchr(source, ':'),
         *before = last ? memrchr(source, ':', (size_t)(last - source)) : NULL;
    if (before && before + 1 + strspn(before + 1, "0123456789") == last)
        *last = '\0';
}

/* `line` is "#N  ADDRESS FUNCTION - MODULE", in which function and module may be absent. */
static void native_frame_add(struct thread *thread, char *line, char *source, const char *program)
{
    char *function = strstr(line, " 0x");
    if (!function)
        return;
    function += 3 + strspn(function + 3, "0123456789abcdef");
    char *dash = strstr(function, " - ");
    const char *module = dash ? dash + 3 : "?";
    if (dash)
        *dash = '\0';
    function += strspn(function, " ");
    function[strcspn(function, "@")] = '\0'; /* A symbol's version. */
    bool is_library = module_is_library(module, program, source != NULL);
    if (source)
        column_cut(source);
    thread_add(thread, *function ? function : "?", is_library,
               source && !is_library ? source : basename(module));
}

void frames_of_native(const char *output, const char *program, char out[FRAMES_SIZE])
{
    struct thread thread = { 0 };
    char *copy = allocated(strdup(output)), *rest = copy;
    for (char *line; (line = strsep(&rest, "\n"));) {
        if (*line != '#')
            continue;
        char *source = rest && *rest == ' ' ? strsep(&rest, "\n") : NULL;
        native_frame_add(&thread, line, source ? source + strspn(source, " ") : NULL, program);
    }
    out[0] = '\0';
    thread_finish(&thread, out);
    free(copy);
}

/* Reading */

const char *frames_first_thread_end(const char *frames)
{
    const char *next = strstr(frames, "\n" THREAD_MARK);
    return next ? next + 1 : frames + strlen(frames);
}

static bool line_has(const char *line, const char *text)
{
    return memmem(line, strcspn(line, "\n"), text, strlen(text)) != NULL;
}

const char *frames_own_line(const char *frames)
{
    const char *end = frames_first_thread_end(frames), *installed = NULL;
    for (const char *line = frames; line < end; line += strcspn(line, "\n") + 1) {
        if (!line_has(line, " ("))
            continue;
        if (!line_has(line, LIBRARY_MARK) && strncmp(line, "_start (", 8) != 0)
            return line;
        if (!installed && line_has(line, ".py:") && !line_has(line, LIBRARY_MARK "torch/") &&
            !line_has(line, LIBRARY_MARK "python3") && !line_has(line, LIBRARY_MARK "muster/"))
            installed = line;
    }
    return installed ? installed : *frames ? frames : NULL;
}
