#include "cli/ask.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "cli/command.h"
#include "cli/print.h"
#include "common/util/clock.h"
#include "proto/limit.h"

#define PATIENCE_NS (10 * NS_PER_S) /* For each reply. */
#define FETCH_PATIENCE_NS NS_PER_S
#define FETCH_PAUSE_MOST_NS (50 * NS_PER_MS)

static uint64_t deadline(void)
{
    return clock_monotonic_ns() + PATIENCE_NS;
}

static void keep_barrier(struct answer *answer, Muster__Reply *reply)
{
    if (reply->body_case != MUSTER__REPLY__BODY_BARRIER || !reply->barrier->current)
        return;
    if ((answer->count & (answer->count + 1)) == 0) /* Doubles the room when it is full. */
        answer->barriers =
            allocated(reallocarray(answer->barriers, 2 * answer->count + 1, sizeof(void *)));
    answer->barriers[answer->count++] = reply->barrier;
    reply->body_case = MUSTER__REPLY__BODY__NOT_SET; /* So that it outlives the reply. */
}

static muster_code ask(const char *socket, Muster__Request *request, struct answer *answer)
{
    char path[SOCKET_PATH_SIZE];
    int fd;
    *answer = (struct answer){ 0 };
    muster_code code = socket_connect(socket, deadline(), &fd, path, answer->error);
    if (code != MUSTER_OK)
        return code;

    /* A daemon that refuses us says why and hangs up, so read even if the request was not sent. */
    if (socket_send(fd, request, -1, deadline()) == -EMSGSIZE) {
        snprintf(answer->error, sizeof answer->error, "no job's name is longer than %d bytes",
                 LIMIT_NAME);
        code = MUSTER_E_LIMIT;
    }
    for (bool more = true; more && code == MUSTER_OK;) {
        Muster__Reply *reply;
        int err = socket_receive(fd, &reply, NULL, deadline());
        if (err < 0) {
            snprintf(answer->error, sizeof answer->error,
                     "musterd at %s did not answer: %s; see its log, and try again", path,
                     strerror(-err));
            code = MUSTER_E_NO_DAEMON;
            break;
        }
        code = (muster_code)reply->code;
        more = reply->more;
        snprintf(answer->error, sizeof answer->error, "%s", reply->message);
        snprintf(answer->state_dir, sizeof answer->state_dir, "%s", reply->state_dir);
        keep_barrier(answer, reply);
        if (reply->body_case == MUSTER__REPLY__BODY_METRICS && !answer->metrics)
            answer->metrics = allocated(strdup(reply->metrics));
        muster__reply__free_unpacked(reply, NULL);
    }
    close(fd);
    if (code != MUSTER_OK)
        answer_free(answer);
    return code;
}

static int compare_barriers(const void *left, const void *right)
{
    const Muster__Barrier *a = *(Muster__Barrier *const *)left,
                          *b = *(Muster__Barrier *const *)right;
    int order = strcmp(a->job, b->job);
    if (!order)
        order = strcmp(a->name, b->name);
    return order ? order : (a->incarnation > b->incarnation) - (a->incarnation < b->incarnation);
}

muster_code ask_status(const char *socket, const char *job, struct answer *answer)
{
    Muster__Status status = MUSTER__STATUS__INIT;
    status.job = (char *)job;
    return ask_barriers(socket, &status, answer);
}

static bool is_being_fetched(const struct answer *answer)
{
    for (size_t i = 0; i < answer->count; i++)
        if (answer->barriers[i]->is_being_fetched)
            return true;
    return false;
}

muster_code ask_barriers(const char *socket, Muster__Status *status, struct answer *answer)
{
    Muster__Request request = MUSTER__REQUEST__INIT;
    request.body_case = MUSTER__REQUEST__BODY_STATUS;
    request.status = status;
    muster_code code = ask(socket, &request, answer);
    uint64_t until_ns = clock_monotonic_ns() + FETCH_PATIENCE_NS;
    for (uint64_t pause_ns = NS_PER_MS; is_being_fetched(answer) && clock_monotonic_ns() < until_ns;
         pause_ns = MIN(2 * pause_ns, FETCH_PAUSE_MOST_NS)) {
        answer_free(answer);
        clock_sleep(pause_ns);
        code = ask(socket, &request, answer);
    }
    if (answer->count)
        qsort(answer->barriers, answer->count, sizeof(void *), compare_barriers);
    return code;
}

muster_code ask_abort(const char *socket, Muster__Abort *abort, struct answer *answer)
{
    Muster__Request request = MUSTER__REQUEST__INIT;
    request.body_case = MUSTER__REQUEST__BODY_ABORT;
    request.abort = abort;
    muster_code code = ask(socket, &request, answer);
    answer_free(answer);
    return code;
}

muster_code ask_metrics(const char *socket, struct answer *answer)
{
    Muster__Metrics metrics = MUSTER__METRICS__INIT;
    Muster__Request request = MUSTER__REQUEST__INIT;
    request.body_case = MUSTER__REQUEST__BODY_METRICS;
    request.metrics = &metrics;
    return ask(socket, &request, answer);
}

muster_code ask_probe(const char *socket, struct answer *answer)
{
    Muster__Probe probe = MUSTER__PROBE__INIT;
    Muster__Request request = MUSTER__REQUEST__INIT;
    request.body_case = MUSTER__REQUEST__BODY_PROBE;
    request.probe = &probe;
    return ask(socket, &request, answer);
}

void answer_free(struct answer *answer)
{
    free(answer->metrics);
    answer->metrics = NULL;
    for (size_t i = 0; i < answer->count; i++)
        muster__barrier__free_unpacked(answer->barriers[i], NULL);
    free(answer->barriers);
    answer->barriers = NULL;
    answer->count = 0;
}

int answer_fail(const struct answer *answer, muster_code code)
{
    print_error("%s", answer->error);
    return exit_status_of(code);
}

int exit_status_of(muster_code failure)
{
    switch (failure) {
    case MUSTER_E_INVALID:
        return EXIT_USAGE;
    case MUSTER_E_NO_DAEMON:
        return EXIT_NO_DAEMON;
    case MUSTER_E_DENIED:
        return EXIT_DENIED;
    default:
        return EXIT_FAILED;
    }
}
