/* Requests to the daemon. Each has a connection of its own, and reads all of its replies. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "cli/lib/cli.h"

#define REPLY_TIMEOUT_NS (10 * NS_PER_S) /* For each reply. */
#define FETCH_TIMEOUT_NS NS_PER_S
#define FETCH_PAUSE_MAX_NS (50 * NS_PER_MS)

static uint64_t reply_deadline_ns(void)
{
    return clock_monotonic_ns() + REPLY_TIMEOUT_NS;
}

static void keep_barrier(struct response *response, Muster__Reply *reply)
{
    if (reply->body_case != MUSTER__REPLY__BODY_BARRIER || !reply->barrier->current)
        return;
    if ((response->count & (response->count + 1)) == 0) /* Doubles the room when it is full. */
        response->barriers =
            reallocate(response->barriers, 2 * response->count + 1, sizeof(void *));
    response->barriers[response->count++] = reply->barrier;
    reply->body_case = MUSTER__REPLY__BODY__NOT_SET; /* So that the barrier outlives the reply. */
}

static void keep_watched_job(struct response *response, Muster__Reply *reply)
{
    if (reply->body_case != MUSTER__REPLY__BODY_WATCHED_JOB)
        return;
    response->watched = reallocate(response->watched, response->watched_count + 1, sizeof(void *));
    response->watched[response->watched_count++] = reply->watched_job;
    reply->body_case = MUSTER__REPLY__BODY__NOT_SET;
}

static muster_code request_send(const char *socket, Muster__Request *request,
                                struct response *response)
{
    char path[SOCKET_PATH_SIZE];
    int fd;
    *response = (struct response){ 0 };
    muster_code code = socket_connect(socket, reply_deadline_ns(), &fd, path, response->error);
    if (code != MUSTER_OK)
        return code;

    /* A daemon that refuses a client says why and hangs up, so read even if the send failed. */
    if (socket_send(fd, request, -1, reply_deadline_ns()) == -EMSGSIZE) {
        snprintf(response->error, sizeof response->error, "no job's name is longer than %d bytes",
                 LIMIT_NAME);
        code = MUSTER_E_LIMIT;
    }
    for (bool more = true; more && code == MUSTER_OK;) {
        Muster__Reply *reply;
        int err = socket_receive(fd, &reply, NULL, reply_deadline_ns());
        if (err < 0) {
            snprintf(response->error, sizeof response->error,
                     "musterd at %s did not answer: %s; see its log, and try again", path,
                     strerror(-err));
            code = MUSTER_E_NO_DAEMON;
            break;
        }
        code = (muster_code)reply->code;
        more = reply->more;
        snprintf(response->error, sizeof response->error, "%s", reply->message);
        snprintf(response->state_dir, sizeof response->state_dir, "%s", reply->state_dir);
        keep_barrier(response, reply);
        keep_watched_job(response, reply);
        if (reply->body_case == MUSTER__REPLY__BODY_METRICS && !response->metrics)
            response->metrics = allocated(strdup(reply->metrics));
        muster__reply__free_unpacked(reply, NULL);
    }
    close(fd);
    if (code != MUSTER_OK)
        response_free(response);
    return code;
}

static int compare_barriers(const void *left, const void *right)
{
    const Muster__Barrier *a = *(Muster__Barrier *const *)left,
                          *b = *(Muster__Barrier *const *)right;
    int order = strcmp(a->job, b->job);
    if (!order)
        order = strcmp(a->name, b->name);
    return order ? order : COMPARE(a->incarnation, b->incarnation);
}

muster_code request_status(const char *socket, const char *job, struct response *response)
{
    Muster__Status status = MUSTER__STATUS__INIT;
    status.job = (char *)job;
    status.with_watched = true;
    return request_barriers(socket, &status, response);
}

void response_sort(struct response *response)
{
    if (response->count)
        qsort(response->barriers, response->count, sizeof(void *), compare_barriers);
}

bool response_awaits_fetch(const struct response *response, uint64_t start_ns, uint64_t *pause_ns)
{
    bool is_fetching = false;
    for (size_t i = 0; i < response->count; i++)
        is_fetching |= response->barriers[i]->is_being_fetched;
    if (!is_fetching || clock_monotonic_ns() - start_ns > FETCH_TIMEOUT_NS)
        return false;
    *pause_ns = MIN(MAX(2 * *pause_ns, NS_PER_MS), FETCH_PAUSE_MAX_NS);
    clock_sleep(*pause_ns);
    return true;
}

muster_code request_barriers(const char *socket, Muster__Status *status, struct response *response)
{
    Muster__Request request = REQUEST_OF(STATUS, .status = status);
    muster_code code = request_send(socket, &request, response);
    for (uint64_t start_ns = clock_monotonic_ns(), pause_ns = 0;
         response_awaits_fetch(response, start_ns, &pause_ns);) {
        response_free(response);
        code = request_send(socket, &request, response);
    }
    response_sort(response);
    return code;
}

muster_code request_abort(const char *socket, Muster__Abort *abort, struct response *response)
{
    Muster__Request request = REQUEST_OF(ABORT, .abort = abort);
    muster_code code = request_send(socket, &request, response);
    response_free(response);
    return code;
}

muster_code request_metrics(const char *socket, struct response *response)
{
    Muster__Metrics metrics = MUSTER__METRICS__INIT;
    Muster__Request request = REQUEST_OF(METRICS, .metrics = &metrics);
    return request_send(socket, &request, response);
}

muster_code request_probe(const char *socket, struct response *response)
{
    Muster__Probe probe = MUSTER__PROBE__INIT;
    Muster__Request request = REQUEST_OF(PROBE, .probe = &probe);
    return request_send(socket, &request, response);
}

void response_free(struct response *response)
{
    free(response->metrics);
    response->metrics = NULL;
    for (size_t i = 0; i < response->count; i++)
        muster__barrier__free_unpacked(response->barriers[i], NULL);
    free(response->barriers);
    response->barriers = NULL;
    response->count = 0;
    for (size_t i = 0; i < response->watched_count; i++)
        muster__watched_job__free_unpacked(response->watched[i], NULL);
    free(response->watched);
    response->watched = NULL;
    response->watched_count = 0;
}

int response_fail(const struct response *response, muster_code code)
{
    print_stderr("%s", response->error);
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
