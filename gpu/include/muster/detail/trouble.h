/* An agent's rare paths: the channel is taken, a rank is late or gone, or ranks are reached in
 * different ways. Every loop here has a deadline. Not for direct use. */
#ifndef MUSTER_DETAIL_TROUBLE_H
#define MUSTER_DETAIL_TROUBLE_H

#include <muster/detail/request.h>

namespace muster_detail
{

/* A look at the segment takes about 1.5 us, during which an arrival goes unseen. */
constexpr uint64_t look_every_ns = 16000;

struct rank_bits {
    uint64_t word[MUSTER_WIRE_SET_WORDS];
};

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

struct sight {
    uint64_t stamp; /* With its flags. 0: the rank has not arrived. */
    uint64_t label;
    uint64_t word;
};

/* The caller's acquire() pairs with the release before the store that this reads. */
MUSTER_DEVICE sight look(const place &at, uint32_t rank, uint32_t route)
{
    const muster_wire_slot *slot = &at.record(rank)->slot[at.generation & 1];
    const uint64_t *stamp_word = &slot->stamp;
    const muster_wire_cargo *cargo_words = &slot->cargo;
    if (route != MUSTER_DETAIL_BY_RECORD) {
        uint32_t ranks = at.shared->ranks;
        uint64_t *inbox = at.shared->own_inbox[route] + at.channel * muster_wire_inbox_words(ranks);
        stamp_word = inbox_stamp(inbox, ranks, at.generation, rank);
        cargo_words = inbox_cargo(inbox, ranks, at.generation, rank);
    }
    uint64_t stamp = load(stamp_word);
    if ((stamp & MUSTER_WIRE_STAMP_MASK) <= at.threshold)
        return {};
    if (!(stamp & MUSTER_WIRE_HAS_CARGO))
        return { stamp, 0, 0 };
    muster_wire_cargo cargo = cargo_load(cargo_words);
    return cargo_fits(cargo, stamp) ? sight{ stamp, cargo.label, cargo.word } : sight{};
}

/* Why this rank will never arrive, or MUSTER_OK. The caller's acquire() pairs with the writes that
 * end a seat, and with complain(), so that it then sees the rank's last arrival. */
MUSTER_DEVICE muster_code pulse_read(const muster_detail_rank *shared, uint32_t rank)
{
    const muster_wire_pulse *pulse = &shared->pulses[rank];
    uint32_t futex = load(&pulse->mutex[0]);
    uint32_t presence = load(&pulse->presence);
    if (load(&pulse->complaint))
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

/* A GPU cannot compare and swap in host memory, so it leaves the verdict to the next CPU. */
MUSTER_DEVICE_COLD void complain(place at, muster_code cause, rank_bits missing)
{
    muster_detail_rank *shared = at.shared;
    if (swap_near(&shared->has_failed, 1) == 0) {
        muster_wire_record *record = at.record(shared->rank);
        store(&record->failed_at, at.generation);
        for (uint32_t i = 0; i < MUSTER_WIRE_SET_WORDS; i++)
            store(&record->missing[i], missing.word[i]);
        /* Pairs with the acquire load in verdict_collect(), and with acquire() in other agents. */
        release();
        store(&shared->pulses[shared->rank].complaint, at.channel << 8 | (uint32_t)cause);
    }
    if (shared->is_fatal) {
        __threadfence_system(); /* The complaint must be out before the context dies. */
        trap();
    }
}

/* One thread takes a last look at everything, and complains unless waiting can still succeed. */
MUSTER_DEVICE_COLD bool give_up(place at, bool is_overdue, bool has_arrived)
{
    const muster_detail_rank *shared = at.shared;
    bool was_broken = is_broken(shared);
    rank_bits missing = {};
    bool is_anyone_missing = !has_arrived;
    muster_code gone = MUSTER_OK;

    for (uint32_t rank = 0; rank < shared->ranks; rank++) {
        if (rank == shared->rank || at.has_dropped(rank))
            continue;
        /* Trouble first and arrivals second: a rank that arrived and then died fails nobody here.
         */
        muster_code pulse = pulse_read(shared, rank);
        acquire();
        if (look(at, rank, MUSTER_DETAIL_BY_RECORD).stamp)
            continue;
        missing.word[rank / 64] |= 1ULL << (rank % 64);
        is_anyone_missing = true;
        was_broken |= pulse == MUSTER_E_BROKEN;
        if (pulse == MUSTER_E_DIED || (pulse == MUSTER_E_LEFT && gone == MUSTER_OK))
            gone = pulse;
    }
    if (!is_anyone_missing || (!was_broken && gone == MUSTER_OK && !is_overdue))
        return false;
    complain(at,
             was_broken          ? MUSTER_E_BROKEN
             : gone != MUSTER_OK ? gone
                                 : MUSTER_E_TIMEOUT,
             missing);
    return true;
}

/* Each lane's share of a wait. */
struct progress {
    uint32_t next; /* The first of this lane's ranks that it has not seen. */
    uint64_t release;
    uint64_t value;
    uint64_t label;
    bool labels_differ;
    bool has_drops;
};

MUSTER_DEVICE void advance(const place &at, const request &asked, uint32_t step, bool reads_records,
                           progress &lane)
{
    for (; lane.next < at.shared->ranks; lane.next += step) {
        sight seen = {};
        if (!at.has_dropped(lane.next)) {
            seen = look(at, lane.next, at.shared->route[lane.next]);
            /* The record is the truth, so a write to the inbox that was lost only slows. */
            if (!seen.stamp && reads_records)
                seen = look(at, lane.next, MUSTER_DETAIL_BY_RECORD);
            if (!seen.stamp)
                return;
            lane.value = fold_in(asked.how, asked.choice, lane.value, lane.next, seen.word);
        }
        lane.release = larger(lane.release, seen.stamp & MUSTER_WIRE_STAMP_MASK);
        lane.labels_differ |= seen.label && lane.label && seen.label != lane.label;
        lane.label = larger(lane.label, seen.label);
        lane.has_drops |= (seen.stamp & MUSTER_WIRE_DROPS) != 0;
        if (asked.words)
            asked.words[lane.next] = seen.word;
        if (asked.arrivals)
            asked.arrivals[lane.next] = seen.stamp & MUSTER_WIRE_STAMP_MASK;
    }
}

/* Leaves those that dropped at this generation out of the next ones. */
MUSTER_DEVICE_COLD void drops_note(place at)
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
    /* Pairs with acquire_near() in the next agent's await_in_full(). */
    release();
}

/* The whole wait, with nothing assumed. */
template <class Team>
MUSTER_DEVICE_COLD tally await_in_full(Team team, place at, request asked, uint64_t arrived_ns)
{
    /* Pairs with the fence in drops_note(), by way of the tokens. */
    acquire_near();
    const uint32_t ranks = at.shared->ranks;
    const uint64_t started_ns = team.first(at.now_ns());
    uint64_t looked_ns = started_ns;
    uint32_t watched = ranks;
    progress lane = { team.lane(), 0, 0, 0, false, false };

    for (;;) {
        uint64_t now_ns = team.first(at.now_ns());
        bool is_overdue = now_ns > arrived_ns && now_ns - arrived_ns >= at.shared->timeout_ns;
        bool is_spent = now_ns - started_ns >= asked.limit_ns;
        bool looks = is_overdue || is_spent || now_ns - looked_ns >= look_every_ns;
        advance(at, asked, team.width(), looks, lane);
        team.sync();
        if (team.all(lane.next >= ranks))
            break;
        if (!looks)
            continue;

        /* Each look watches another of the lane's ranks, so that a late one hides no dead one. */
        watched += team.width();
        watched = watched >= ranks || watched < lane.next ? lane.next : watched;
        bool is_calm = !is_overdue && !is_broken(at.shared);
        if (watched < ranks && pulse_read(at.shared, watched) != MUSTER_OK)
            is_calm &= at.has_dropped(watched) || look(at, watched, MUSTER_DETAIL_BY_RECORD).stamp;
        team.sync();
        if (!team.all(is_calm) && team.first(team.lane() == 0 && give_up(at, is_overdue, true)))
            return { 0, 0, MUSTER_E_BROKEN, false };
        if (is_spent)
            return { 0, 0, MUSTER_PENDING, false };
        looked_ns = team.first(at.now_ns());
    }
    acquire();

    uint64_t label = team.max(lane.label);
    if (!team.all(!lane.labels_differ && (!lane.label || lane.label == label))) {
        if (team.lane() == 0)
            complain(at, MUSTER_E_MISMATCH, {});
        team.sync();
        return { 0, 0, MUSTER_E_BROKEN, false };
    }
    bool has_drops = !team.all(!lane.has_drops);
    if (has_drops && team.lane() == 0)
        drops_note(at);
    team.sync();
    return { team.max(lane.release), fold_lanes(team, asked.how, lane.value), MUSTER_OK,
             has_drops };
}

/* Whoever had the channel is itself bound by the timeout. */
MUSTER_DEVICE uint64_t patience_ns(const muster_detail_rank *shared)
{
    return 2 * shared->timeout_ns + 1000000000;
}

struct tokens {
    uint64_t generation;
    uint64_t release;
};

/* Two agents met on one channel. The generation token decides who goes first. */
MUSTER_DEVICE tokens tokens_wait(const place &at, tokens got)
{
    muster_detail_channel *state = at.state();
    if (got.generation == MUSTER_DETAIL_TAKEN && got.release != MUSTER_DETAIL_TAKEN) {
        store_near(&state->release_token, got.release);
        got.release = MUSTER_DETAIL_TAKEN;
    }
    for (uint64_t started_ns = at.now_ns(); got.release == MUSTER_DETAIL_TAKEN;) {
        if (got.generation == MUSTER_DETAIL_TAKEN)
            got.generation = swap_near(&state->generation_token, MUSTER_DETAIL_TAKEN);
        else
            got.release = swap_near(&state->release_token, MUSTER_DETAIL_TAKEN);
        if (got.release == MUSTER_DETAIL_TAKEN &&
            (load_near(&at.shared->has_failed) ||
             at.now_ns() - started_ns > patience_ns(at.shared))) {
            if (got.generation != MUSTER_DETAIL_TAKEN)
                store_near(&state->generation_token, got.generation);
            return { MUSTER_DETAIL_TAKEN, MUSTER_DETAIL_TAKEN };
        }
    }
    return got;
}

/* Decides whether an agent may go on with the tokens that it got. If not, it gives them back, and
 * the result is TAKEN and the code. */
MUSTER_DEVICE_COLD tokens tokens_examine(muster_detail_rank *shared, uint32_t channel, tokens got,
                                         bool arrives, uint64_t awaited)
{
    place at = { shared, channel, 0, 0 };
    if (got.generation == MUSTER_DETAIL_TAKEN || got.release == MUSTER_DETAIL_TAKEN)
        got = tokens_wait(at, got);
    if (got.generation == MUSTER_DETAIL_TAKEN) {
        complain(at, MUSTER_E_INVALID, {});
        return { MUSTER_DETAIL_TAKEN, MUSTER_E_BROKEN };
    }
    acquire_near(); /* Pairs with the fences in turn_give() and drops_note(). */
    uint64_t generation = got.generation & MUSTER_DETAIL_GENERATION_MASK;
    bool has_arrived = got.generation & MUSTER_DETAIL_ARRIVED;
    muster_code code = MUSTER_E_INVALID;

    if (got.generation & MUSTER_DETAIL_FAILED) {
        code = MUSTER_E_BROKEN;
    } else if (!arrives) {
        if (has_arrived && (!awaited || awaited == generation))
            return got;
        if (!has_arrived && !awaited)
            code = MUSTER_OK;
    } else if (!has_arrived && !(got.generation & MUSTER_DETAIL_DROPPED)) {
        if (!is_broken(shared))
            return got;
        give_up({ shared, channel, generation + 1, got.release }, false, false);
        got.generation |= MUSTER_DETAIL_FAILED;
        code = MUSTER_E_BROKEN;
    }
    tokens_give(at.state(), got.generation, got.release);
    return { MUSTER_DETAIL_TAKEN, (uint64_t)code };
}

} // namespace muster_detail

#endif
