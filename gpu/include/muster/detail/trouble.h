/* An agent's rare paths: a rank is late or gone, or ranks are reached in different ways.
 * Every loop here has a deadline. Not for direct use.
 *
 * A kernel gets as many registers as its deepest call needs, however rare that is. So these are
 * small functions that keep their state in memory. */
#ifndef MUSTER_DETAIL_TROUBLE_H
#define MUSTER_DETAIL_TROUBLE_H

#include <muster/detail/request.h>

namespace muster_detail
{

/* A look at the segment takes about 1.5 us, during which an arrival goes unseen. */
constexpr uint64_t look_every_ns = 16000;

/* Every rank may look at every other. If all those looks took longer than the time between them,
 * the lookers would leave late, and make the others look at the next generation. */
MUSTER_DEVICE uint64_t look_period_ns(uint32_t ranks)
{
    const uint32_t warps = (ranks + 31) / 32;
    return look_every_ns * warps * warps;
}

/* Everything that names one wait. */
struct place {
    muster_detail_rank *shared;
    uint32_t channel;
    uint64_t generation;
    uint64_t threshold;

    MUSTER_DEVICE muster_wire_record *record(uint32_t rank) const
    {
        return shared->records + ((uint64_t)channel * shared->ranks + rank);
    }
    MUSTER_DEVICE muster_detail_channel *state() const
    {
        return shared->channels + channel;
    }
    MUSTER_DEVICE uint64_t now_ns() const
    {
        return timer_ns(shared->timer_scale);
    }
    /* Written by an earlier agent, which fenced before it gave the tokens back. */
    MUSTER_DEVICE bool has_dropped(uint32_t rank) const
    {
        return load_near(&state()->dropped[rank / 64]) >> (rank % 64) & 1;
    }
};

/* An arrival's stores to inboxes, for ranks that are many or are reached in different ways. */
MUSTER_DEVICE_COLD void push_by_table(place at, uint32_t first, uint32_t step, uint64_t stamp,
                                      uint64_t label, uint64_t word)
{
    const uint32_t ranks = at.shared->ranks;
    const muster_wire_payload payload = { label, word, muster_wire_checksum(stamp, label, word),
                                          0 };
#pragma unroll 1
    for (uint32_t peer = first; peer < ranks; peer += step) {
        uint64_t *inbox = at.shared->inbox_of[peer];
        if (!inbox)
            continue;
        inbox += at.channel * muster_wire_inbox_words(ranks);
        store(inbox_stamp(inbox, ranks, at.generation, at.shared->rank), stamp);
        payload_store_if(stamp & MUSTER_WIRE_HAS_PAYLOAD,
                         inbox_payload(inbox, ranks, at.generation, at.shared->rank), payload);
    }
}

struct sight {
    uint64_t stamp; /* With its flags. 0: the rank has not arrived. */
    uint64_t label;
    uint64_t word;
};

/* The caller's acquire() pairs with the release before the store that this reads. */
MUSTER_DEVICE_COLD sight look(const place &at, uint32_t rank, uint32_t route)
{
    const muster_wire_slot *slot = &at.record(rank)->slot[at.generation & 1];
    const uint64_t *stamp_word = &slot->stamp;
    const muster_wire_payload *payload_words = &slot->payload;
    if (route != MUSTER_DETAIL_BY_RECORD) {
        uint32_t ranks = at.shared->ranks;
        uint64_t *inbox = at.shared->own_inbox[route] + at.channel * muster_wire_inbox_words(ranks);
        stamp_word = inbox_stamp(inbox, ranks, at.generation, rank);
        payload_words = inbox_payload(inbox, ranks, at.generation, rank);
    }
    uint64_t stamp = load(stamp_word);
    if ((stamp & MUSTER_WIRE_STAMP_MASK) <= at.threshold)
        return {};
    if (!(stamp & MUSTER_WIRE_HAS_PAYLOAD))
        return { stamp, 0, 0 };
    muster_wire_payload payload = payload_load(payload_words);
    return payload_fits(payload, stamp) ? sight{ stamp, payload.label, payload.word } : sight{};
}

/* Why this rank will never arrive, or MUSTER_OK. The caller's acquire() pairs with the writes that
 * end a seat, and with complaint_end(), so that it then sees the rank's last arrival. */
MUSTER_DEVICE muster_code pulse_read(const muster_detail_rank *shared, uint32_t rank)
{
    const muster_wire_liveness *pulse = &shared->liveness[rank];
    uint32_t futex = load(&pulse->mutex[0]);
    uint32_t presence = load(&pulse->presence);
    if (load(&pulse->device_error))
        return MUSTER_E_BROKEN;
    if (presence == MUSTER_WIRE_LEFT)
        return MUSTER_E_LEFT;
    return presence == MUSTER_WIRE_LOST || (futex & MUSTER_WIRE_OWNER_DIED) ? MUSTER_E_DIED
                                                                            : MUSTER_OK;
}

MUSTER_DEVICE bool is_broken(const muster_detail_rank *shared)
{
    return load(shared->verdict) | load_near(&shared->has_failed);
}

/* The timeout lies in host memory, so only a wait that lasts this long reads it. */
constexpr uint64_t first_deadline_ns = 1000000;

/* The host's thread ticks five times as often, unless its process is stopped. */
constexpr uint64_t tick_patience_ns = 100000000;

MUSTER_DEVICE uint64_t timeout_now_ms(const muster_detail_rank *shared)
{
    return load(&shared->records[shared->rank].timeout_ms);
}

/* Gives when to ask again, or 0 if the time is up. A kernel runs on while its job is suspended, and
 * that time must not count. So the time is up only once the host has been seen to run, and has said
 * how long it stood still. */
MUSTER_DEVICE_COLD uint64_t deadline_renew(muster_detail_rank *shared, uint32_t channel,
                                           uint64_t since_ns, uint64_t timeout_ms)
{
    const place at = { shared, channel, 0, 0 };
    const uint64_t asked_ns = at.now_ns();
    uint64_t deadline_ns = since_ns + timeout_ms * 1000000;
    if (asked_ns < deadline_ns)
        return deadline_ns;
    /* The first tick may have been under way when the process was stopped. */
    const uint32_t *ticks = &shared->records[shared->rank].ticks;
    for (const uint32_t first = load(ticks); load(ticks) - first < 2;) {
        if (pulse_read(shared, shared->rank) != MUSTER_OK)
            return 0;
        if (at.now_ns() - asked_ns > tick_patience_ns)
            return asked_ns;
    }
    acquire(); /* Pairs with the release in the library's pauses_tell(). */
    deadline_ns += (uint64_t)load(&at.record(shared->rank)->paused_ms) * 1000000;
    return asked_ns < deadline_ns ? deadline_ns : 0;
}

/* A GPU cannot compare and swap in host memory, so it complains, and leaves the verdict to the next
 * CPU. Only the first agent of a rank to fail does so. It adds the missing ranks, then ends. */
MUSTER_DEVICE bool complaint_begin(const place &at)
{
    if (swap_near(&at.shared->has_failed, 1) != 0)
        return false;
    store(&at.record(at.shared->rank)->failed_at, at.generation);
    return true;
}

MUSTER_DEVICE void complaint_end(const place &at, muster_code cause)
{
    /* Pairs with the acquire load in verdict_collect(), and with acquire() in other agents. */
    release();
    store(&at.shared->liveness[at.shared->rank].device_error, at.channel << 8 | (uint32_t)cause);
    if (at.shared->is_fatal) {
        __threadfence_system(); /* The complaint must be out before the context dies. */
        trap();
    }
}

/* By the agent that has the channel, so that the generation is exact. */
MUSTER_DEVICE_COLD void clash_report(const place &at)
{
    if (complaint_begin(at)) {
        store(&at.record(at.shared->rank)->misuse, (uint32_t)MUSTER_WIRE_TWO_AT_ONCE);
        complaint_end(at, MUSTER_E_INVALID);
    }
}

MUSTER_DEVICE bool is_taken(const muster_detail_channel *state)
{
    return load_near(&state->generation_token) == MUSTER_DETAIL_TAKEN;
}

/* This rank cannot make its next arrival, through no fault of another. */
MUSTER_DEVICE_COLD void blame_self(muster_detail_rank *shared, uint32_t channel, muster_code cause)
{
    place at = { shared, channel, 0, 0 };
    /* The token may be taken, so the record tells the generation. Only this GPU writes it. */
    const muster_wire_slot *slot = at.record(shared->rank)->slot;
    uint64_t token = load_near(&at.state()->generation_token);
    at.generation =
        1 + larger(larger(load(&slot[0].generation), load(&slot[1].generation)),
                   token == MUSTER_DETAIL_TAKEN ? 0 : token & MUSTER_DETAIL_GENERATION_MASK);
    if (complaint_begin(at)) {
        store(&at.record(shared->rank)->missing[shared->rank / 64],
              (uint64_t)1 << (shared->rank % 64));
        complaint_end(at, cause);
    }
}

/* One thread takes a last look at everything, and complains unless waiting can still succeed. */
MUSTER_DEVICE_COLD bool give_up(const place &at, bool is_overdue, bool has_arrived)
{
    const muster_detail_rank *shared = at.shared;
    bool was_broken = is_broken(shared);
    uint64_t *missing = at.state()->missing;
    bool is_anyone_missing = !has_arrived;
    muster_code gone = MUSTER_OK;

    for (uint32_t rank = 0; rank < shared->ranks; rank++) {
        if (rank % 64 == 0)
            missing[rank / 64] = 0;
        if (rank == shared->rank || at.has_dropped(rank))
            continue;
        /* Trouble first and arrivals second: a rank that arrived and then died fails nobody here.
         */
        muster_code pulse = pulse_read(shared, rank);
        acquire();
        if (look(at, rank, MUSTER_DETAIL_BY_RECORD).stamp)
            continue;
        missing[rank / 64] |= 1ULL << (rank % 64);
        is_anyone_missing = true;
        was_broken |= pulse == MUSTER_E_BROKEN;
        if (pulse == MUSTER_E_DIED || (pulse == MUSTER_E_LEFT && gone == MUSTER_OK))
            gone = pulse;
    }
    if (!is_anyone_missing || (!was_broken && gone == MUSTER_OK && !is_overdue))
        return false;
    if (complaint_begin(at)) {
        for (uint32_t i = 0; i < MUSTER_WIRE_SET_WORDS; i++)
            store(&at.record(shared->rank)->missing[i], missing[i]);
        complaint_end(at, was_broken          ? MUSTER_E_BROKEN
                          : gone != MUSTER_OK ? gone
                                              : MUSTER_E_TIMEOUT);
    }
    return true;
}

/* The parts of a request that matter to the wait. */
struct wanted {
    fold how;
    muster_kind kind;
    uint64_t choice;
    uint64_t limit_ns;
    uint64_t timeout_ms;
    uint64_t *words;
    uint64_t *arrivals;
};

/* One lane's share of a wait. */
struct progress {
    place at;
    turn own;
    wanted asked;
    uint32_t step;
    uint64_t deadline_ns;
    uint64_t limit_ns;
    uint64_t next_look_ns;
    uint32_t next;    /* The first of this lane's ranks that it has not seen. */
    uint32_t watched; /* The rank whose pulse it read last. */
    uint64_t release;
    uint64_t value;
    uint64_t label;
    uint32_t call;
    bool disagrees; /* On the label or the call. */
    bool has_drops;
};

/* Gives whether the lane has seen all of its ranks. */
MUSTER_DEVICE_COLD bool advance(progress &lane, bool reads_records)
{
    for (; lane.next < lane.at.shared->ranks; lane.next += lane.step) {
        sight seen = {};
        if (!lane.at.has_dropped(lane.next)) {
            seen = look(lane.at, lane.next, lane.at.shared->route[lane.next]);
            /* The record is the truth, so a write to the inbox that was lost only slows. */
            if (!seen.stamp && reads_records)
                seen = look(lane.at, lane.next, MUSTER_DETAIL_BY_RECORD);
            if (!seen.stamp)
                return false;
            if (!(seen.stamp & MUSTER_WIRE_DROPS))
                lane.value =
                    fold_in(lane.asked.how, lane.asked.choice, lane.value, lane.next, seen.word);
            const uint64_t label = seen.label & MUSTER_WIRE_LABEL_MASK;
            const uint32_t call = muster_wire_call_id(seen.stamp, seen.label);
            lane.disagrees |= (label && lane.label && label != lane.label) ||
                              (call && lane.call && call != lane.call);
            lane.label |= label;
            lane.call |= call;
        }
        lane.release = larger(lane.release, seen.stamp & MUSTER_WIRE_STAMP_MASK);
        lane.has_drops |= (seen.stamp & MUSTER_WIRE_DROPS) != 0;
        if (lane.asked.words)
            lane.asked.words[lane.next] = seen.word;
        if (lane.asked.arrivals)
            lane.asked.arrivals[lane.next] = seen.stamp & MUSTER_WIRE_STAMP_MASK;
    }
    return true;
}

/* A quick look for trouble. Each one watches another of the lane's ranks, so that a late one hides
 * no dead one. */
MUSTER_DEVICE_COLD bool is_calm(progress &lane)
{
    const muster_detail_rank *shared = lane.at.shared;
    lane.watched += lane.step;
    if (lane.watched >= shared->ranks || lane.watched < lane.next)
        lane.watched = lane.next;
    if (is_broken(shared))
        return false;
    return lane.watched >= shared->ranks || pulse_read(shared, lane.watched) == MUSTER_OK ||
           lane.at.has_dropped(lane.watched) ||
           look(lane.at, lane.watched, MUSTER_DETAIL_BY_RECORD).stamp;
}

/* Leaves those that dropped at this generation out of the next ones. */
MUSTER_DEVICE_COLD void drops_note(const place &at)
{
    for (uint32_t rank = 0; rank < at.shared->ranks; rank++) {
        if (at.has_dropped(rank))
            continue;
        uint64_t stamp = look(at, rank, at.shared->route[rank]).stamp |
                         look(at, rank, MUSTER_DETAIL_BY_RECORD).stamp;
        if (!(stamp & MUSTER_WIRE_DROPS))
            continue;
        uint64_t *word = &at.state()->dropped[rank / 64];
        uint64_t bits = load_near(word) | 1ULL << (rank % 64);
        store_near(word, bits);
        store(&at.record(at.shared->rank)->dropped[rank / 64], bits);
    }
    /* Pairs with acquire_near() in the next agent's turn_finish_in_full(). */
    release();
}

/* By the first lane. */
MUSTER_DEVICE_COLD uint64_t wait_deadline_renew(const progress &lane)
{
    const uint64_t timeout_ms =
        lane.asked.timeout_ms ? lane.asked.timeout_ms : timeout_now_ms(lane.at.shared);
    /* For the verdict's text. complaint_end() publishes it. */
    store(&lane.at.record(lane.at.shared->rank)->failed_after_ms, timeout_ms);
    return deadline_renew(lane.at.shared, lane.at.channel, lane.own.arrived_ns, timeout_ms);
}

/* Gives MUSTER_OK once all have arrived. The first lane's clock decides for all. */
template <class Team> MUSTER_DEVICE muster_code arrivals_await(const Team &team, progress &lane)
{
    for (;;) {
        const uint64_t now_ns = team.first(lane.at.now_ns());
        const bool is_due = now_ns >= lane.deadline_ns;
        const bool is_spent = now_ns >= lane.limit_ns;
        const bool looks = is_due || is_spent || now_ns >= lane.next_look_ns;
        const bool has_all = team.all(advance(lane, looks));
        if (!team.all(!load_near(&lane.at.state()->has_clash))) {
            if (team.lane() == 0)
                clash_report(lane.at);
            return MUSTER_E_BROKEN;
        }
        if (has_all)
            return MUSTER_OK;
        if (!looks)
            continue;
        if (is_due)
            lane.deadline_ns = team.first(team.lane() == 0 ? wait_deadline_renew(lane) : 0);
        const bool is_overdue = lane.deadline_ns == 0;
        if (!team.all(is_calm(lane) && !is_overdue) &&
            !team.all(team.lane() != 0 || !give_up(lane.at, is_overdue, true)))
            return MUSTER_E_BROKEN;
        if (is_spent)
            return MUSTER_PENDING;
        lane.next_look_ns = team.first(lane.at.now_ns()) + look_period_ns(lane.at.shared->ranks);
    }
}

/* The generation is still to be awaited, or never will be, as the flag says. */
template <class Team>
MUSTER_DEVICE_COLD tally turn_end_early(Team team, muster_detail_channel *state, turn own,
                                        uint64_t flag)
{
    if (!own.is_held())
        return { 0, 0, own.refusal(), false };
    if (team.lane() == 0) {
        store_near(&state->arrival, own.stamp & MUSTER_WIRE_STAMP_MASK);
        store_near(&state->arrived_ns, own.arrived_ns);
        /* Pairs with acquire_near() in tokens_examine(), by way of the tokens. */
        release_near();
        tokens_give_if(true, state, own.token | flag, own.release);
    }
    team.sync();
    return { 0, 0, MUSTER_OK, false };
}

/* Only the host reads these counters. */
MUSTER_DEVICE_COLD void cost_note(uint32_t lane, muster_wire_costs *costs, uint64_t cost_ns)
{
    if (lane == 0) {
        add_near(&costs->sampled_ns, cost_ns);
        add_near(&costs->bucket[muster_wire_bucket(cost_ns)], 1);
    }
}

template <class Team>
MUSTER_DEVICE muster_code arrivals_compare(const Team &team, const progress &lane)
{
    const uint64_t label = team.max(lane.label);
    const uint32_t call = team.max32(lane.call);
    if (team.all(!lane.disagrees && (!lane.label || lane.label == label) &&
                 (!lane.call || lane.call == call)))
        return MUSTER_OK;
    if (team.lane() == 0 && complaint_begin(lane.at))
        complaint_end(lane.at, MUSTER_E_MISMATCH);
    return MUSTER_E_BROKEN;
}

/* Across hosts the daemon has folded all words. Its stamp, which a lane has acquired, publishes
 * that.
 */
template <class Team> MUSTER_DEVICE uint64_t words_fold(const Team &team, const progress &lane)
{
    const wanted &asked = lane.asked;
    if (!lane.at.shared->reductions || asked.how == fold_none)
        return fold_lanes(team, asked.how, lane.value);
    const muster_wire_reductions *reductions = &lane.at.shared->reductions[lane.at.generation & 1];
    return asked.how == fold_sum ? reductions->sum : muster_wire_largest(reductions, asked.choice);
}

/* The whole wait, with nothing assumed. */
template <class Team>
MUSTER_DEVICE_COLD tally turn_finish_in_full(Team team, muster_detail_rank *shared,
                                             uint32_t channel, turn own, wanted asked)
{
    if (!own.is_held())
        return { 0, 0, own.refusal(), false };
    /* Pairs with the fence in drops_note(), by way of the tokens. */
    acquire_near();
    progress lane = {};
    lane.at = { shared, channel, own.generation(), own.release };
    lane.own = own;
    lane.asked = asked;
    lane.step = team.width();
    lane.next = team.lane();
    lane.watched = shared->ranks;
    const uint64_t started_ns = team.first(lane.at.now_ns());
    lane.deadline_ns = team.first(own.arrived_ns) + first_deadline_ns;
    lane.limit_ns = asked.limit_ns > no_limit - started_ns ? no_limit : started_ns + asked.limit_ns;
    lane.next_look_ns = started_ns + look_period_ns(shared->ranks);

    muster_code code = arrivals_await(team, lane);
    /* Pairs with arrival_fence() in the peers' agents, and with the release of host ranks. */
    acquire();
    code = code == MUSTER_OK ? arrivals_compare(team, lane) : code;
    team.sync();
    if (code != MUSTER_OK) {
        turn_end_early(team, lane.at.state(), lane.own,
                       code == MUSTER_PENDING ? MUSTER_DETAIL_ARRIVED : MUSTER_DETAIL_FAILED);
        return { 0, 0, code, false };
    }
    if (!team.all(!lane.has_drops)) {
        if (team.lane() == 0)
            drops_note(lane.at);
        lane.own.token |= MUSTER_DETAIL_OTHERS_DROPPED;
    }
    if (is_sampled(lane.at.generation))
        cost_note(team.lane(), &lane.at.shared->costs[lane.asked.kind],
                  lane.at.now_ns() - lane.own.arrived_ns);
    team.sync();
    const uint64_t value = team.first(words_fold(team, lane));
    const uint64_t release = team.max(lane.release);
    tokens_give_if(team.lane() == 0, lane.at.state(), lane.own.token, release);
    return { release, value, MUSTER_OK, false };
}

} // namespace muster_detail

#endif
