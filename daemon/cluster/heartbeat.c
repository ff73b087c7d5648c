#include "daemon/cluster/heartbeat.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "common/shm/shm.h"
#include "common/util/clock.h"
#include "common/util/text.h"
#include "daemon/cluster/party.h"
#include "daemon/cluster/remnant.h"
#include "daemon/cluster/ruling.h"
#include "daemon/cluster/view.h"
#include "daemon/log.h"

#define LAGGARDS_AT_ONCE 4
#define SURVEY_FRESH_NS (250 * NS_PER_MS)
#define SURVEY_PATIENCE_NS NS_PER_S

/* While this host hears nothing, the others may not be heard either. So of a gap between answers,
 * only as much counts as a link that works can take. */
#define GAP_MOST_PERIODS 10

/* As heartbeat.lua gives them. */
enum answer_part {
    ANSWER_SECONDS = STEP_PARTS,
    ANSWER_MICROSECONDS,
    ANSWER_HAS_PLACE,
    ANSWER_CURSOR,
    ANSWER_HAS_MORE,
    ANSWER_HAS_VERDICT,
    ANSWER_VERDICT,
    ANSWER_ROLL,
    ANSWER_SUSPECTS,
    ANSWER_ARRIVED,
    ANSWER_VIEWS
};

/* Returns the new end of the list. */
static char *name_append(char *at, const struct roster_host *host)
{
    char name[ROSTER_NAME_SIZE];
    return at + sprintf(at, "%s ", roster_name(host->view->daemon_id, host->token, name));
}

/* Of several in one view, one that says why it went is the likelier cause of the others. */
static void first_loss_note(struct envoy *envoy, const Muster__HostView *view)
{
    struct departure *first = &envoy->first_far_loss;
    if (first->seen_ns || view->token == envoy->origin.token)
        return;
    for (size_t i = 0; i < view->n_ranks && !first->how[0]; i++) {
        const Muster__RankView *rank = view->ranks[i];
        if (!roster_rank_is_gone(rank) || rank->ended_well || rank->drops ||
            rank->rank >= envoy->roster.job_ranks || (first->seen_ns && !rank->bad_end[0]))
            continue;
        *first = (struct departure){ .job_rank = rank->rank, .seen_ns = clock_monotonic_ns() };
        snprintf(first->how, sizeof first->how, "%s", rank->bad_end);
    }
}

static void view_take(struct envoy *envoy, const redisReply *packed)
{
    uint64_t max_skew_ns = envoy->store->config->max_clock_skew_ms * NS_PER_MS;
    struct roster_host *host = packed->type == REDIS_REPLY_STRING
                                   ? roster_hear(&envoy->roster, packed->str, packed->len)
                                   : NULL;
    if (!host)
        return;
    first_loss_note(envoy, host->view);
    roster_publish(host->view, &envoy->segment, max_skew_ns);
    int64_t skew_ns = roster_skew_ns(host->view, max_skew_ns);
    char amount[TEXT_DURATION_SIZE];
    if (!skew_ns || host->clock_is_logged)
        return;
    host->clock_is_logged = true;
    log_line("the clock of host %s is %s %s the store's; synchronize them", host->view->host,
             text_duration((uint64_t)llabs(skew_ns | 1), amount),
             skew_ns > 0 ? "ahead of" : "behind");
}

/* Those that nobody depends on are struck off with the next heartbeat, to make room for others. */
static void suspects_take(struct envoy *envoy, const char *names, uint64_t gap_ns)
{
    char *spent = envoy->heartbeat.spent;
    size_t left = strlen(names);
    envoy->roster.round++;
    for (int i = 0; i < ENVOY_SUSPECTS && left >= ROSTER_NAME_SIZE - 1; i++) {
        struct roster_host *host = roster_find(&envoy->roster, roster_token_of(names));
        if (host ? roster_is_spent(host->view, envoy->done) : envoy->roster.id != 0)
            spent += sprintf(spent, "%.*s ", ROSTER_NAME_SIZE - 1, names);
        else if (host)
            roster_suspect(&envoy->roster, host,
                           MIN(gap_ns, GAP_MOST_PERIODS * envoy_period_ns(envoy)));
        names += MIN(left, ROSTER_NAME_SIZE);
        left -= MIN(left, ROSTER_NAME_SIZE);
    }
}

static void verdict_take(struct envoy *envoy, const redisReply *answer)
{
    struct heartbeat *beat = &envoy->heartbeat;
    const redisReply *verdict = answer->element[ANSWER_VERDICT];
    bool was_left_out = beat->store_has_verdict;
    beat->store_has_verdict = envoy_answer_number(answer, ANSWER_HAS_VERDICT);
    /* If the store has lost the verdict, it is news again. */
    beat->news_stored = was_left_out && !beat->store_has_verdict ? 0 : beat->news_sent;
    if (verdict->len)
        ruling_import(envoy, verdict->str, verdict->len);
}

static void on_beaten(redisAsyncContext *context, void *reply, void *data)
{
    struct envoy *envoy = data;
    struct heartbeat *beat = &envoy->heartbeat;
    beat->is_out = false;
    const redisReply *answer = envoy_answer(envoy, context, reply, ANSWER_VIEWS, 1);
    if (!answer)
        return;
    uint64_t gap_ns = clock_monotonic_ns() - envoy->answered_ns;
    envoy_note_answer(envoy);
    remnant_remove(envoy);
    beat->answered_count = beat->count;
    beat->cursor = envoy_answer_number(answer, ANSWER_CURSOR);
    envoy_step_take(envoy, answer);
    envoy_clock_take(envoy, answer, ANSWER_SECONDS);

    const redisReply *views = answer->element[ANSWER_VIEWS];
    for (size_t i = 0; i < views->elements; i++)
        view_take(envoy, views->element[i]);
    const redisReply *arrived = answer->element[ANSWER_ARRIVED];
    roster_publish_arrivals(&envoy->segment, envoy_answer_number(answer, STEP_DONE) + 1,
                            arrived->str, arrived->len);
    verdict_take(envoy, answer);

    const char *roll = answer->element[ANSWER_ROLL]->str;
    beat->owes_roll = envoy->roster.id && strcmp(roll, "yours") == 0;
    beat->spent[0] = '\0';
    if (strcmp(roll, "called") == 0)
        suspects_take(envoy, answer->element[ANSWER_SUSPECTS]->str, gap_ns);

    bool has_more = envoy_answer_number(answer, ANSWER_HAS_MORE);
    if (!has_more && beat->survey_has_begun) {
        beat->surveyed_ns = envoy->answered_ns;
        beat->survey_asked_ns = 0;
        beat->survey_has_begun = false;
    }
    if (!has_more && !envoy->roster.id)
        party_review(envoy);
    if (!envoy->roster.id && !envoy_answer_number(answer, ANSWER_HAS_PLACE))
        ruling_make(envoy, MUSTER_E_DIED, ": the store lost its data before all hosts had joined");
    envoy->was_heard = true;
    ruling_on_hosts(envoy);
    beat->is_poked |= has_more || beat->owes_roll;
    if (beat->is_poked || beat->survey_asked_ns)
        heartbeat_send(envoy);
}

static bool is_behind(const struct envoy *envoy, const struct roster_host *host)
{
    for (size_t i = 0; i < host->view->n_ranks; i++) {
        const Muster__RankView *rank = host->view->ranks[i];
        if (!rank->drops && !roster_rank_is_gone(rank) && rank->rank < envoy->roster.job_ranks &&
            remote_rank_generation(&envoy->segment, rank->rank) <= envoy->done)
            return true;
    }
    return false;
}

/* The next few hosts with a missing rank, so that a verdict finds where those were last seen. */
static void laggards_name(struct envoy *envoy, char *names)
{
    const struct roster *roster = &envoy->roster;
    for (uint32_t looked = 0, named = 0; looked < roster->count && named < LAGGARDS_AT_ONCE;
         looked++) {
        const struct roster_host *host =
            &roster->host[envoy->heartbeat.next_laggard++ % roster->count];
        if (host->token != envoy->origin.token && is_behind(envoy, host)) {
            names = name_append(names, host);
            named++;
        }
    }
}

/* The caller frees it. NULL unless it is owed. */
static char *roll_write(const struct envoy *envoy)
{
    const struct roster *roster = &envoy->roster;
    char *roll =
        envoy->heartbeat.owes_roll ? calloc((size_t)roster->count + 1, ROSTER_NAME_SIZE) : NULL;
    char *at = roll;
    for (uint32_t index = 0; roll && index < roster->count; index++)
        at = name_append(at, &roster->host[index]);
    return roll;
}

static void beat_send(struct envoy *envoy, const struct view *view, bool is_urgent)
{
    struct heartbeat *beat = &envoy->heartbeat;
    uint8_t verdict[RULING_PACKED_SIZE];
    size_t verdict_length = beat->store_has_verdict ? 0 : ruling_export(envoy, verdict);
    /* After the view and the verdict: a rank that arrived and then went must not fail that
     * generation. */
    envoy_submit(envoy);

    char ranks[VIEW_RANKS_TEXT_SIZE];
    char laggards[LAGGARDS_AT_ONCE * ROSTER_NAME_SIZE + 1] = "";
    char spent[sizeof beat->spent + ROSTER_NAME_SIZE];
    char *roll = roll_write(envoy);
    bool stands_still = beat->sent_done == envoy->done;
    if (stands_still)
        laggards_name(envoy, laggards);
    snprintf(spent, sizeof spent, "%s%s", beat->spent, view->is_spent ? envoy->me : "");

    struct store_call call = store_call_start(envoy->store, STORE_STEP);
    envoy_step_fill(envoy, &call);
    store_call_bytes(&call, view->packed, view->length);
    store_call_number(&call, beat->count);
    store_call_number(&call, beat->answered_count);
    store_call_number(&call, beat->cursor);
    store_call_number(&call, view->kind);
    store_call_number(&call, view->opened);
    store_call_number(&call, envoy->segment.shape.job_ranks);
    store_call_bytes(&call, verdict, verdict_length);
    store_call_number(&call, !verdict_is_set(&envoy->segment));
    store_call_number(&call, is_urgent);
    store_call_number(&call, envoy_period_ns(envoy) / NS_PER_MS + 1);
    store_call_number(&call, view_deserted_for_ms(envoy));
    store_call_text(&call, envoy->roster.id ? "" : view_ranks_text(envoy, ranks));
    store_call_text(&call, view->arrivals);
    store_call_number(&call, stands_still);
    store_call_text(&call, laggards);
    store_call_text(&call, spent);
    store_call_text(&call, roll ? roll : "");
    beat->sent_done = envoy->done;
    beat->is_out = envoy_send_timed(envoy, &call, on_beaten);
    free(roll);
}

void heartbeat_send(struct envoy *envoy)
{
    struct heartbeat *beat = &envoy->heartbeat;
    uint64_t news = view_news(envoy);
    bool is_urgent = news != beat->news_stored;
    bool begins_survey = beat->survey_asked_ns && !beat->survey_has_begun;
    bool is_due = is_urgent || begins_survey || beat->is_poked ||
                  clock_monotonic_ns() - envoy->sent_ns >= envoy_period_ns(envoy);
    struct view view;
    if (!is_due || beat->is_out || !envoy->views[0] || !store_is_ready(envoy->store) ||
        !view_pack(envoy, beat->count + 1, &view))
        return;
    beat->count++;
    beat->news_sent = news;
    beat->is_poked = false;
    if (begins_survey) {
        beat->cursor = 0; /* Every host is in the news once. */
        beat->survey_has_begun = true;
    }
    beat_send(envoy, &view, is_urgent);
    free(view.packed);
}

bool heartbeat_survey(struct envoy *envoy)
{
    struct heartbeat *beat = &envoy->heartbeat;
    uint64_t now_ns = clock_monotonic_ns();
    if (!envoy->was_heard || !store_is_ready(envoy->store) ||
        now_ns - beat->surveyed_ns < SURVEY_FRESH_NS)
        return false;
    if (!beat->survey_asked_ns)
        beat->survey_asked_ns = now_ns;
    heartbeat_send(envoy);
    return now_ns - beat->survey_asked_ns < SURVEY_PATIENCE_NS;
}
