#include "cli/inquiry/inquiry.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/inquiry/blockage.h"
#include "cli/print.h"
#include "common/ipc/incident.h"
#include "common/ipc/socket.h"
#include "common/util/clock.h"

#define SEQUEL_WITHIN_NS (3600 * NS_PER_S)

static void file_add(struct inquiry *inquiry, const char *path)
{
    inquiry->files = allocated(reallocarray(inquiry->files, inquiry->file_count + 1, sizeof path));
    inquiry->files[inquiry->file_count++] = path;
}

void inquiry_option(struct inquiry *inquiry, int option)
{
    if (option == 'N')
        inquiry->name = optarg;
    else if (option == 'I')
        file_add(inquiry, optarg);
    else if (option == 'D')
        inquiry->state_dir = optarg;
    else if (option == 'S')
        inquiry->socket = optarg;
}

static void states_read(struct inquiry *inquiry, bool has_daemon)
{
    char own[PATH_MAX];
    const char *named = inquiry->state_dir ? inquiry->state_dir : getenv("MUSTER_STATE_DIR");
    if (named && *named) {
        incidents_add_state(&inquiry->incidents, named, inquiry->job);
    } else if (has_daemon) {
        if (inquiry->answer.state_dir[0])
            incidents_add_state(&inquiry->incidents, inquiry->answer.state_dir, inquiry->job);
    } else {
        incidents_add_state(&inquiry->incidents, INCIDENT_SYSTEM_STATE, inquiry->job);
        if (incident_user_state(own))
            incidents_add_state(&inquiry->incidents, own, inquiry->job);
    }
}

static int files_read(struct inquiry *inquiry)
{
    inquiry->gatherer.obstacle = "add each host's file with another --incident";
    for (size_t i = 0; i < inquiry->file_count; i++)
        if (!incidents_add_file(&inquiry->incidents, inquiry->files[i]))
            return EXIT_USAGE;
    return EXIT_FINE;
}

static int evidence_read(struct inquiry *inquiry)
{
    if (inquiry->file_count)
        return files_read(inquiry);
    if (inquiry->state_dir && access(inquiry->state_dir, F_OK) < 0)
        command_misuse("there is no folder %s", inquiry->state_dir);

    /* A chain of waits may lead through other jobs. Without history they cost little. */
    Muster__Status status = MUSTER__STATUS__INIT;
    status.job = inquiry->history ? (char *)inquiry->job : "";
    status.history = inquiry->history;
    status.with_ended = true;
    muster_code code = ask_barriers(inquiry->socket, &status, &inquiry->answer);
    if (code == MUSTER_OK || code == MUSTER_E_NO_DAEMON)
        states_read(inquiry, code == MUSTER_OK);
    if (code != MUSTER_OK)
        inquiry->gatherer.obstacle = "there is no daemon here to ask through";
    if (code != MUSTER_OK && !inquiry->incidents.count)
        return answer_fail(&inquiry->answer, code);
    for (size_t i = 0; i < inquiry->answer.count; i++) {
        incident_take_ending(inquiry->answer.barriers[i]);
        if (!record_is_sound(inquiry->answer.barriers[i])) {
            print_error("musterd's answer contradicts itself; check that its version is this one");
            return EXIT_FAILED;
        }
    }
    return EXIT_FINE;
}

static int job_compare(const Muster__Barrier *a, const Muster__Barrier *b)
{
    int order = strcmp(a->job, b->job);
    return order ? order : (a->uid > b->uid) - (a->uid < b->uid);
}

static int name_compare(const Muster__Barrier *a, const Muster__Barrier *b)
{
    int order = job_compare(a, b);
    return order ? order : strcmp(a->name, b->name);
}

/* A verdict's file is the best account of an incarnation, since it shows the ranks as they were at
 * the break. A file without a verdict may be out of date, so the daemon's word is better. */
static int account_worth(const struct record *record)
{
    return !record->path ? 1 : record->barrier->verdict->is_ending ? 0 : 2;
}

/* Of the accounts of one incarnation, the best comes last. */
static int record_compare(const void *left, const void *right)
{
    const struct record *a = left, *b = right;
    uint64_t first = a->barrier->incarnation, second = b->barrier->incarnation;
    int order = name_compare(a->barrier, b->barrier);
    order = order ? order : (first > second) - (first < second);
    return order ? order : account_worth(a) - account_worth(b);
}

static bool is_asked_for(const struct inquiry *inquiry, const Muster__Barrier *barrier)
{
    return (!*inquiry->job || strcmp(inquiry->job, barrier->job) == 0) &&
           (!inquiry->name || strcmp(inquiry->name, barrier->name) == 0);
}

/* Whether it is another host's account of a barrier that is listed. It then serves as a part. */
static bool is_listed_abroad(const struct inquiry *inquiry, const Muster__Barrier *barrier)
{
    for (size_t i = 0; i < inquiry->count && barrier->part && barrier->part->party; i++) {
        const Muster__Barrier *listed = inquiry->records[i].barrier;
        if (listed->part && listed->part->party == barrier->part->party &&
            listed->incarnation != barrier->incarnation)
            return true;
    }
    return false;
}

static void records_list(struct inquiry *inquiry)
{
    const struct answer *answer = &inquiry->answer;
    const struct incidents *incidents = &inquiry->incidents;
    inquiry->records =
        allocated(calloc(answer->count + incidents->count + 1, sizeof *inquiry->records));
    for (size_t i = 0; i < answer->count; i++) {
        const Muster__Barrier *barrier = answer->barriers[i];
        if (is_asked_for(inquiry, barrier))
            inquiry->records[inquiry->count++] = (struct record){
                barrier, answer->barriers, answer->count, NULL, !barrier->ended_ns, NULL, NULL
            };
    }
    for (size_t i = 0; i < incidents->count; i++) {
        const struct incident *incident = &incidents->all[i];
        const Muster__Incident *message = incident->message;
        if (!is_asked_for(inquiry, message->barrier) || is_listed_abroad(inquiry, message->barrier))
            continue;
        inquiry->records[inquiry->count++] = (struct record){ message->barrier,
                                                              message->related,
                                                              message->n_related,
                                                              incident->path,
                                                              false,
                                                              NULL,
                                                              NULL };
    }
    qsort(inquiry->records, inquiry->count, sizeof *inquiry->records, record_compare);
}

static void accounts_merge(struct inquiry *inquiry)
{
    size_t kept = 0;
    for (size_t i = 0; i < inquiry->count; i++) {
        struct record *record = &inquiry->records[i], *next = record + 1;
        if (i + 1 == inquiry->count || name_compare(record->barrier, next->barrier) != 0 ||
            next->barrier->incarnation != record->barrier->incarnation) {
            inquiry->records[kept++] = *record;
            continue;
        }
        next->is_open |= record->is_open;
        if (!next->path && next->barrier->verdict && next->barrier->verdict->is_ending)
            next->path = record->path;
    }
    inquiry->count = kept;
}

static bool is_same_family(const Muster__Barrier *a, const Muster__Barrier *b)
{
    return family_admits(family_of(a->family, a->n_family), family_of(b->family, b->n_family));
}

/* Whether the two have ranks, but none in common. */
static bool are_complementary(const Muster__Barrier *a, const Muster__Barrier *b)
{
    bool are = a->n_seats == b->n_seats && !a->spans_hosts;
    for (size_t rank = 0; are && rank < a->n_seats; rank++)
        are = a->seats[rank]->state == MUSTER__SEAT__STATE__NEVER_JOINED ||
              b->seats[rank]->state == MUSTER__SEAT__STATE__NEVER_JOINED;
    return are;
}

/* Ranks that come after the others have given up start an incarnation of their own, and there blame
 * those who were on time. */
static bool is_sequel(const struct record *first, const struct record *later)
{
    return first->barrier->verdict && record_is_blocked(later) &&
           are_complementary(first->barrier, later->barrier) &&
           later->barrier->opened_ns < first->barrier->broken_ns + SEQUEL_WITHIN_NS;
}

/* Keeps what is open, and the newest of each name; but in place of a sequel, the first break. */
static void records_merge(struct inquiry *inquiry)
{
    struct record *all = inquiry->records;
    size_t kept = 0;
    for (size_t i = 0; i < inquiry->count; i++) {
        struct record *next = NULL;
        for (size_t j = i + 1;
             j < inquiry->count && !next && !name_compare(all[i].barrier, all[j].barrier); j++)
            next = is_same_family(all[i].barrier, all[j].barrier) ? &all[j] : NULL;
        if (next && !all[i].is_open && is_sequel(&all[i], next)) {
            all[i].sequel = next->barrier;
            all[i].is_open = next->is_open;
            *next = all[i];
        } else if (!next || all[i].is_open) {
            all[kept++] = all[i];
        }
    }
    inquiry->count = kept;
}

static uint64_t last_time_ns(const struct record *record)
{
    return record_time_ns(record->sequel ? record->sequel : record->barrier);
}

/* A name that the user gave may be used again. Then an old break counts only if it came while the
 * other barrier was there. */
static bool is_of_same_run(const struct record *record, const struct record *other)
{
    return job_compare(record->barrier, other->barrier) == 0 &&
           is_same_family(record->barrier, other->barrier) &&
           (!record->path || (record->barrier->is_one_launch && other->barrier->is_one_launch) ||
            last_time_ns(record) >= other->barrier->opened_ns);
}

static bool is_look_alike(const Muster__Barrier *a, const Muster__Barrier *b)
{
    return !name_compare(a, b) && !is_same_family(a, b) && are_complementary(a, b) &&
           a->opened_ns <= record_time_ns(b) && b->opened_ns <= record_time_ns(a);
}

bool inquiry_has_look_alike(const struct inquiry *inquiry, const Muster__Barrier *barrier)
{
    bool has = false;
    for (size_t i = 0; i < inquiry->answer.count; i++)
        has |= is_look_alike(barrier, inquiry->answer.barriers[i]);
    for (size_t i = 0; i < inquiry->incidents.count; i++)
        has |= is_look_alike(barrier, inquiry->incidents.all[i].message->barrier);
    return has;
}

static void records_choose(struct inquiry *inquiry)
{
    const struct record *all = inquiry->records, *last = all;
    bool any_is_open = false;
    for (size_t i = 0; i < inquiry->count; i++) {
        any_is_open |= all[i].is_open;
        if (last_time_ns(&all[i]) > last_time_ns(last))
            last = &all[i];
    }
    struct record *chosen = allocated(calloc(inquiry->count + 1, sizeof *chosen));
    size_t count = 0;
    for (size_t i = 0; i < inquiry->count; i++) {
        bool counts =
            any_is_open ? all[i].is_open : &all[i] == last || is_of_same_run(&all[i], last);
        for (size_t j = 0; j < inquiry->count && !counts; j++)
            counts = all[j].is_open && is_of_same_run(&all[i], &all[j]);
        if (counts)
            chosen[count++] = all[i];
    }
    free(inquiry->records);
    inquiry->records = chosen;
    inquiry->count = count;
}

/* The records only lend out their barriers, which are the inquiry's own to change. */
static void records_gather(struct inquiry *inquiry)
{
    struct gatherer *gatherer = &inquiry->gatherer;
    struct record *end = inquiry->records + inquiry->count;
    gatherer->socket = inquiry->socket;
    gatherer->incidents = &inquiry->incidents;
    gatherer->history = inquiry->history;
    for (struct record *record = inquiry->records; record < end; record++)
        if (inquiry->history || record_is_blocked(record))
            record->gathering = gather(gatherer, (Muster__Barrier *)record->barrier, true);

    /* A missing rank may wait at one of these. */
    for (const struct record *record = inquiry->records; record < end; record++) {
        for (size_t i = 0; i < record->related_count && record_is_blocked(record); i++) {
            Muster__Barrier *other = record->related[i];
            bool may_wait = record->barrier->verdict
                                ? record->path || other->stall
                                : !other->verdict && other->state != MUSTER__BARRIER__STATE__IDLE;
            if (may_wait && other->uid == record->barrier->uid)
                gather(gatherer, other, false);
        }
    }
}

int inquiry_run(struct inquiry *inquiry, int argc, char **argv)
{
    const char *job = command_word(argc, argv);
    command_end(argc, argv);
    inquiry->job = job ? job : "";
    int status = evidence_read(inquiry);
    if (status != EXIT_FINE)
        return status;
    records_list(inquiry);
    accounts_merge(inquiry);
    records_merge(inquiry);
    records_choose(inquiry);
    records_gather(inquiry);
    return EXIT_FINE;
}

void inquiry_free(struct inquiry *inquiry)
{
    gatherer_free(&inquiry->gatherer);
    free(inquiry->files);
    free(inquiry->records);
    answer_free(&inquiry->answer);
    incidents_free(&inquiry->incidents);
}

const char *inquiry_nothing_text(const struct inquiry *inquiry)
{
    static char text[PRINT_LINE_SIZE];
    snprintf(text, sizeof text,
             "No barrier%s%s%s%s is open, has just ended or has left an incident.",
             inquiry->name ? " named " : "", inquiry->name ? inquiry->name : "",
             *inquiry->job ? " of job " : "", inquiry->job);
    return text;
}
