/* What every command uses: options, output, and requests to the daemon. launch.h adds running
 * ranks, and analysis.h adds finding out what happened at a barrier. */
#ifndef CLI_LIB_CLI_H
#define CLI_LIB_CLI_H

#include <getopt.h>
#include <jansson.h>
#include <limits.h>
#include <stdbool.h>

#include "common/ipc/socket.h"
#include "common/shm/ranks.h"
#include "common/util/clock.h"
#include "common/util/text.h"
#include "proto/limit.h"

/* -1, 0 or 1, for qsort(). */
#define COMPARE(a, b) (((a) > (b)) - ((a) < (b)))

/* command.c: options and arguments */

enum exit_status {
    EXIT_OK = 0,
    EXIT_FAILED = 1, /* A barrier is broken or late, or the work itself failed. */
    EXIT_USAGE = 2,
    EXIT_NO_DAEMON = 3,
    EXIT_DENIED = 4,
    EXIT_SIGNAL_BASE = 128
};

struct command {
    const char *name;
    const char *summary;
    const char *help;
    int (*run)(int argc, char **argv); /* argv[0] is the name. Returns the exit status. */
};

/* Runs the command, and remembers it for --help and for usage errors. */
int command_run(const struct command *command, int argc, char **argv);

/* The entry for --help in a command's table of long options. */
#define COMMAND_HELP_OPTION                                                                        \
    {                                                                                              \
        "help", no_argument, NULL, 'h'                                                             \
    }

/* getopt_long(), except that it exits on --help and on a wrong option. `letters` starts with ":",
 * or with "+:" to stop at the first argument. `options` must include COMMAND_HELP_OPTION. */
int command_option(int argc, char **argv, const char *letters, const struct option *options);

/* Exits with EXIT_USAGE, saying what is wrong and where the help is. */
__attribute__((format(printf, 1, 2), noreturn)) void command_usage_error(const char *format, ...);

/* Parses `text`, the value of `option`, as a whole number from `least` to `most`. Any other text is
 * a usage error. */
int command_number(const char *option, const char *text, int least, int most);

/* As command_number(), for a duration such as "10m". `range` gives the limits in words, for the
 * error message. */
uint64_t command_duration_ms(const char *option, const char *text, uint64_t least_ms,
                             uint64_t most_ms, const char *range);

/* The next argument after the options, or NULL. */
char *command_argument(int argc, char **argv);

/* Exits with a usage error if an argument is left that command_argument() has not taken. */
void command_end(int argc, char **argv);

/* output.c: memory. These never return NULL: if memory runs out, they say so and exit. */

__attribute__((returns_nonnull)) void *allocated(void *memory); /* Wraps strdup() and the like. */
__attribute__((returns_nonnull)) void *allocate(size_t count, size_t size); /* Zeroed. */
__attribute__((returns_nonnull)) void *reallocate(void *array, size_t count, size_t size);

/* output.c: lines. These functions escape control characters, so callers pass users' text as it
 * is. */

#define PRINT_LINE_SIZE 4096

enum colour {
    COLOUR_NONE,
    COLOUR_BOLD,
    COLOUR_GREEN,
    COLOUR_YELLOW,
    COLOUR_RED
};

/* One line on stderr, after "muster: ". */
__attribute__((format(printf, 1, 2))) void print_stderr(const char *format, ...);

/* One line on stdout. Only a terminal gets the colour. */
__attribute__((format(printf, 2, 3))) void print_line(enum colour colour, const char *format, ...);

/* As print_line(), but cuts the text to `width` terminal columns. */
void print_line_within(enum colour colour, size_t width, const char *text);

/* Prints text that the caller has escaped already on stdout, and adds no line end. */
void print_coloured(enum colour colour, const char *escaped);

/* Flushes stdout. Returns status, or EXIT_FAILED if output was lost. */
int print_finish(int status);

/* output.c: JSON. Throughout cli/, the caller owns what a function named *_json() returns. */

/* Prints the document on stdout, and frees it. */
void print_json(json_t *document);

/* A JSON string of the text. Text that is not UTF-8 is escaped first, since JSON cannot hold it. */
json_t *text_json(const char *text);

/* A 64-bit number as a decimal string, since many readers keep only 53 bits. 0 is null. */
json_t *wide_json(uint64_t number);

json_t *number_or_null_json(bool is_known, uint64_t number);
json_t *ranks_json(const uint32_t *ranks, size_t count);

/* Sets the key. The object then owns `value`. */
void object_set(json_t *object, const char *key, json_t *value);
void object_set_number(json_t *object, const char *key, uint64_t number);
void object_set_text(json_t *object, const char *key, const char *text); /* "" is null. */

/* output.c: short strings that are returned by value, so that several fit in one printf(). What
 * does not fit is cut. */

struct string {
    char text[2 * RANK_SET_TEXT_SIZE]; /* Room for a set of ranks within a sentence. */
};

__attribute__((format(printf, 1, 2))) struct string string_format(const char *format, ...);
#define STRING_APPEND(string, ...) text_append((string)->text, sizeof(string)->text, __VA_ARGS__)

struct string string_duration(uint64_t ns);

/* Local time, to the second. */
struct string string_time(uint64_t ns);

/* rank_set_phrase(): "rank 3" or "ranks 0-5,7". */
struct string string_ranks(const struct rank_set *ranks);

/* A label with its file and line, as in "save" at train.c:12. An empty label or file is left
 * out. */
struct string string_site(const char *label, const char *file, uint32_t line);

/* The user's name, or else the uid as text. The string is valid until the next call. */
const char *user_name(uint32_t uid);

/* "12%", but "<1%" or ">99%" where rounding would mislead. */
struct string string_percent(uint64_t part, uint64_t whole);

/* output.c: a table whose columns are as wide as their widest cell */

struct table {
    size_t columns;
    size_t count; /* Of cells. */
    size_t room;
    struct table_cell *cells;
};

/* titles ends with NULL. */
void table_init(struct table *table, const char *const *titles);

/* Adds the next cell, row by row. An empty one shows as "-". */
__attribute__((format(printf, 3, 4))) void table_add(struct table *table, enum colour colour,
                                                     const char *format, ...);

/* Prints the table on stdout, and frees its cells. */
void table_finish(struct table *table);

/* As table_finish(), within `width` terminal columns and `lines` lines. To fit, it cuts the first
 * column's text, leaves out the last columns, and puts "and N more" in place of the last rows.
 * Returns how many lines it printed. */
size_t table_finish_within(struct table *table, size_t width, size_t lines);

/* request.c: requests to the daemon */

/* An initializer for a Muster__Request, as in REQUEST_OF(STATUS, .status = &status). */
#define REQUEST_OF(kind, body)                                                                     \
    {                                                                                              \
        PROTOBUF_C_MESSAGE_INIT(&muster__request__descriptor),                                     \
            .body_case = MUSTER__REQUEST__BODY_##kind, body                                        \
    }

/* All replies to one request. */
struct response {
    size_t count;
    Muster__Barrier **barriers; /* Sorted by job, name and incarnation. */
    size_t watched_count;
    Muster__WatchedJob **watched; /* This host's parts, unchecked: see jobs_of_response(). */
    char state_dir[PATH_MAX];
    char *metrics;
    char error[SOCKET_ERROR_SIZE]; /* The last reply's message, or why there was no reply. */
};

/* socket may be NULL for the usual one, and job "" for all. After MUSTER_OK from request_status(),
 * request_barriers() or request_metrics(), the caller calls response_free(). A failure comes with
 * one line in response->error. */
muster_code request_status(const char *socket, const char *job, struct response *response);
muster_code request_barriers(const char *socket, Muster__Status *status, struct response *response);
muster_code request_metrics(const char *socket, struct response *response);
muster_code request_abort(const char *socket, Muster__Abort *abort, struct response *response);
muster_code request_probe(const char *socket, struct response *response);
void response_free(struct response *response);

/* Prints the response's error, and returns the exit status for the code. */
int response_fail(const struct response *response, muster_code code);

int exit_status_of(muster_code failure);

/* Sorts the barriers again, after some were added. */
void response_sort(struct response *response);

/* Whether a daemon is still fetching other hosts' arrivals, after a pause to let it. False a second
 * after start_ns. *pause_ns starts at 0. */
bool response_awaits_fetch(const struct response *response, uint64_t start_ns, uint64_t *pause_ns);

/* canvass.c: asking other hosts */

#define CANVASS_TIMEOUT_NS (3 * NS_PER_S) /* The usual one, since the last piece. */

/* Takes the answers to a Canvass. */
struct canvass_reader {
    void (*take)(void *context, const uint8_t *bytes, size_t size); /* One host's, unchecked. */
    uint64_t (*timeout_ns)(void *context); /* How long to wait for more. 0: all have come. */
    void *context;
    size_t hosts_max;
    bool is_for_every_daemon; /* It ends once all have answered, or the store fails. */
};

/* Asks the other hosts through the daemon. Returns false if the daemon did not take the request.
 * *error says what went wrong, or is empty. */
bool canvass_run(const char *socket, Muster__Canvass *asked, const struct canvass_reader *reader,
                 struct string *error);

/* daemons.c: the user's jobs, wherever they run. Without a socket of the user's choice, that means
 * the usual daemon, those of single jobs on this host, and other hosts through any store. */

enum scope {
    SCOPE_DAEMON,  /* Only the one daemon, as request_barriers(). */
    SCOPE_HOST,    /* No other hosts. */
    SCOPE_NEAREST, /* Other hosts only if nothing that is wanted is open on this one. */
    SCOPE_ALL
};

#define SCOPE_OPTION                                                                               \
    {                                                                                              \
        "this-host", no_argument, NULL, 'H'                                                        \
    }

/* Whether the user has named a daemon, so that no other of this host is asked. */
bool daemon_is_named(const char *socket);

/* Other hosts are asked only about the job `wanted`, which may be "". */
muster_code daemons_request_barriers(const char *socket, enum scope scope, const char *wanted,
                                     Muster__Status *status, struct response *response);
muster_code daemons_request_abort(const char *socket, enum scope scope, Muster__Abort *abort,
                                  struct response *response);

/* The daemon through which to ask about the barrier of this Part.party, or the watched job of this
 * job_hash_of(). It is `socket`, unless another daemon gave the description. */
const char *daemon_route(const char *socket, uint64_t key);

/* Gets a daemon through which the store of $MUSTER_STORE is asked. False if that is unset, or after
 * printing an error. */
bool daemon_for_named_store(char socket[SOCKET_PATH_SIZE]);

#endif
