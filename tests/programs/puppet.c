/* Reads commands, runs them and writes the replies. */
#include "puppet.h"

#include <ctype.h>
#include <errno.h>
#include <jansson.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#define HANDLES 2048
#define ARGUMENTS 32
#define EXIT_MISUSE 70

struct argument {
    const char *key;
    const char *value;
    bool was_read;
};

struct puppet_call {
    char *line; /* The arguments point into it. */
    const struct puppet_command *command;
    struct argument argument[ARGUMENTS];
    size_t arguments;
    muster_barrier **handle;
    json_t *reply;
};

static muster_barrier *handles[HANDLES];

/* Keeps replies whole. It also orders a command after every one that has been answered. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static size_t unanswered;

void puppet_die(const char *format, ...)
{
    char text[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "puppet: %s\n", text);
    _exit(EXIT_MISUSE);
}

const char *puppet_text(struct puppet_call *call, const char *key, const char *fallback)
{
    for (size_t i = 0; i < call->arguments; i++) {
        if (!strcmp(call->argument[i].key, key)) {
            call->argument[i].was_read = true;
            return call->argument[i].value;
        }
    }
    return fallback;
}

uint64_t puppet_uint(struct puppet_call *call, const char *key, uint64_t fallback)
{
    const char *text = puppet_text(call, key, NULL);
    if (!text)
        return fallback;
    char *end;
    errno = 0;
    uint64_t value = strtoull(text, &end, 10);
    if (errno || end == text || *end)
        puppet_die("%s=%s is no number", key, text);
    return value;
}

int64_t puppet_int(struct puppet_call *call, const char *key, int64_t fallback)
{
    /* strtoull() wraps a negative number, and the cast undoes that. */
    return (int64_t)puppet_uint(call, key, (uint64_t)fallback);
}

static muster_mode mode_argument(struct puppet_call *call)
{
    const char *name = puppet_text(call, "mode", "auto");
    for (int mode = MUSTER_MODE_AUTO; mode <= MUSTER_MODE_MIXED; mode++)
        if (!strcmp(name, muster_mode_name((muster_mode)mode)))
            return (muster_mode)mode;
    return (muster_mode)puppet_int(call, "mode", 0);
}

muster_options puppet_options(struct puppet_call *call)
{
    muster_options options = MUSTER_OPTIONS_INIT;
    options.rank = (int32_t)puppet_int(call, "rank", options.rank);
    options.ranks = (int32_t)puppet_int(call, "ranks", options.ranks);
    options.mode = mode_argument(call);
    options.name = puppet_text(call, "name", NULL);
    options.job = puppet_text(call, "job", NULL);
    options.socket = puppet_text(call, "socket", NULL);
    options.timeout_ms = puppet_uint(call, "timeout_ms", 0);
    options.first_generation = puppet_uint(call, "first_generation", 0);
    options.channels = (uint32_t)puppet_uint(call, "channels", 0);
    options.this_host = (uint32_t)puppet_uint(call, "this_host", 0);
    options.fatal = (uint32_t)puppet_uint(call, "fatal", 0);
    options.recover = (uint32_t)puppet_uint(call, "recover", 0);
    options.host_rank = (int32_t)puppet_int(call, "host_rank", 0);
    options.host_ranks = (int32_t)puppet_int(call, "host_ranks", 0);
    options.launch_id = puppet_uint(call, "launch_id", 0);
    options.node = puppet_uint(call, "node", 0);
    return options;
}

muster_barrier **puppet_handle_at(uint64_t index)
{
    if (index >= HANDLES)
        puppet_die("there are only %d handles", HANDLES);
    return &handles[index];
}

muster_barrier **puppet_handle(struct puppet_call *call)
{
    return call->handle;
}

void puppet_put_text(struct puppet_call *call, const char *key, const char *text)
{
    char *encoded = malloc(3 * strlen(text) + 1);
    if (!encoded)
        puppet_die("out of memory");
    size_t used = 0;
    for (const unsigned char *at = (const unsigned char *)text; *at; at++) {
        if (*at < ' ' || *at > '~' || *at == '%')
            used += (size_t)snprintf(encoded + used, 4, "%%%02X", *at);
        else
            encoded[used++] = (char)*at;
    }
    json_object_set_new(call->reply, key, json_stringn(encoded, used));
    free(encoded);
}

void puppet_put_int(struct puppet_call *call, const char *key, int64_t value)
{
    json_object_set_new(call->reply, key, json_integer(value));
}

void puppet_put_uint(struct puppet_call *call, const char *key, uint64_t value)
{
    puppet_put_int(call, key, (int64_t)value);
}

void puppet_put_list(struct puppet_call *call, const char *key, const uint64_t *values,
                     size_t count)
{
    json_t *list = json_array();
    for (size_t i = 0; i < count; i++)
        json_array_append_new(list, json_integer((json_int_t)values[i]));
    json_object_set_new(call->reply, key, list);
}

void puppet_put_result(struct puppet_call *call, const muster_result *result)
{
    puppet_put_uint(call, "generation", result->generation);
    puppet_put_uint(call, "release", result->release);
    puppet_put_uint(call, "arrival", result->arrival);
    puppet_put_uint(call, "waited_ns", result->waited_ns);
}

static void percent_decode(char *text)
{
    char *out = text;
    for (const char *in = text; *in; in++) {
        if (in[0] == '%' && isxdigit((unsigned char)in[1]) && isxdigit((unsigned char)in[2])) {
            const char digits[] = { in[1], in[2], '\0' };
            *out++ = (char)strtol(digits, NULL, 16);
            in += 2;
        } else {
            *out++ = *in;
        }
    }
    *out = '\0';
}

static const struct puppet_command *command_find(const struct puppet_command *extra,
                                                 const char *name)
{
    const struct puppet_command *tables[] = { extra,
                                              puppet_barrier_commands,
                                              puppet_process_commands,
                                              puppet_run_commands,
                                              puppet_marks_commands,
                                              puppet_collectives_commands,
                                              puppet_words_commands };
    for (size_t i = 0; i < sizeof tables / sizeof tables[0]; i++)
        for (const struct puppet_command *command = tables[i]; command && command->name; command++)
            if (!strcmp(command->name, name))
                return command;
    puppet_die("there is no command '%s'", name);
}

/* The call owns the line. call_run() frees both. */
static struct puppet_call *call_parse(const struct puppet_command *extra, char *line)
{
    struct puppet_call *call = calloc(1, sizeof *call);
    if (!call)
        puppet_die("out of memory");
    char *rest;
    const char *name = strtok_r(line, " \n", &rest);
    call->line = line;
    call->command = command_find(extra, name ? name : "");
    for (char *word; (word = strtok_r(NULL, " \n", &rest));) {
        char *value = strchr(word, '=');
        if (!value || call->arguments == ARGUMENTS)
            puppet_die("'%s' is not key=value, or one too many", word);
        *value++ = '\0';
        percent_decode(value);
        call->argument[call->arguments++] = (struct argument){ .key = word, .value = value };
    }
    call->handle = puppet_handle_at(puppet_uint(call, "h", 0));
    call->reply = json_object();
    puppet_put_int(call, "id", puppet_int(call, "id", 0));
    return call;
}

static void *call_run(void *argument)
{
    struct puppet_call *call = argument;
    muster_code code = call->command->run(call);
    if (!json_object_get(call->reply, "error"))
        puppet_put_text(call, "error", code == MUSTER_OK ? "" : muster_last_error());
    puppet_put_text(call, "code", muster_code_name(code));
    for (size_t i = 0; i < call->arguments; i++)
        if (!call->argument[i].was_read)
            puppet_die("%s takes no '%s'", call->command->name, call->argument[i].key);

    pthread_mutex_lock(&lock);
    json_dumpf(call->reply, stdout, JSON_COMPACT);
    putchar('\n');
    fflush(stdout);
    json_decref(call->reply);
    free(call->line);
    free(call);
    unanswered--;
    pthread_mutex_unlock(&lock);
    return NULL;
}

static void call_start(struct puppet_call *call)
{
    pthread_mutex_lock(&lock);
    unanswered++;
    pthread_mutex_unlock(&lock);

    pthread_t thread;
    if (!puppet_int(call, "thread", 0))
        call_run(call);
    else if (pthread_create(&thread, NULL, call_run, call) || pthread_detach(thread))
        puppet_die("cannot start a thread");
}

/* NULL at the end of input. The caller frees the line. */
static char *line_read(void)
{
    char *line = NULL;
    size_t room = 0;
    while (getline(&line, &room, stdin) < 0) {
        if (feof(stdin) || errno != EINTR) {
            free(line);
            return NULL;
        }
        clearerr(stdin);
    }
    return line;
}

int puppet_main(const struct puppet_command *extra)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL); /* A test run that is killed leaves no rank behind. */
    for (char *line; (line = line_read());)
        call_start(call_parse(extra, line));

    pthread_mutex_lock(&lock);
    if (unanswered)
        _exit(0); /* Exit handlers must not run under the threads that still wait. */
    pthread_mutex_unlock(&lock);
    return 0;
}
