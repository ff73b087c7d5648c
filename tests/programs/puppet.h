/* A puppet is a rank that a test drives. It reads one command a line, as in
 *
 *     wait label=a%20b h=1 id=7
 *
 * and answers each with one line of JSON: "id", "code", "error", and the command's own fields. Text
 * is percent-encoded both ways. Every command takes h=N (which handle, 0 if absent), id=N, and
 * thread=1, which runs it in a new thread while the puppet reads on.
 *
 * A wrong command, or an argument that the command never asked for, ends the puppet. */
#ifndef TESTS_PUPPET_H
#define TESTS_PUPPET_H

#include <muster.h>
#include <stdbool.h>

#ifdef __cplusplus
extern "C" {
#endif

struct puppet_call;

/* A table of these ends with a NULL name. */
struct puppet_command {
    const char *name;
    muster_code (*run)(struct puppet_call *call);
};

/* Serves stdin until it ends, and gives the exit status. `extra` may be NULL, and is searched
 * before the host commands. */
int puppet_main(const struct puppet_command *extra);

/* Arguments. Text lasts until the command returns. */
const char *puppet_text(struct puppet_call *call, const char *key, const char *fallback);
int64_t puppet_int(struct puppet_call *call, const char *key, int64_t fallback);
uint64_t puppet_uint(struct puppet_call *call, const char *key, uint64_t fallback);

/* One argument for each field of muster_options. mode is a name or a number. */
muster_options puppet_options(struct puppet_call *call);

/* Where the handle that h=N names is kept, and any other one. They start as NULL. */
muster_barrier **puppet_handle(struct puppet_call *call);
muster_barrier **puppet_handle_at(uint64_t index);

/* Fields of the reply. */
void puppet_put_text(struct puppet_call *call, const char *key, const char *text);
void puppet_put_int(struct puppet_call *call, const char *key, int64_t value);
void puppet_put_uint(struct puppet_call *call, const char *key, uint64_t value);
void puppet_put_list(struct puppet_call *call, const char *key, const uint64_t *values,
                     size_t count);
void puppet_put_result(struct puppet_call *call, const muster_result *result);

/* For a mistake in the test, or a failure of the puppet's own. Prints it and exits. */
__attribute__((noreturn, format(printf, 1, 2))) void puppet_die(const char *format, ...);

/* The host commands. */
extern const struct puppet_command puppet_barrier_commands[];
extern const struct puppet_command puppet_process_commands[];
extern const struct puppet_command puppet_run_commands[];
extern const struct puppet_command puppet_collectives_commands[];
extern const struct puppet_command puppet_marks_commands[];
extern const struct puppet_command puppet_words_commands[];

#ifdef __cplusplus
}
#endif

#endif
