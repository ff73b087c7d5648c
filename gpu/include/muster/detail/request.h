/* What a caller asks of an agent, and the types and helpers that agent.h and slow_path.h share. Not
 * for direct use. */
#ifndef MUSTER_DETAIL_REQUEST_H
#define MUSTER_DETAIL_REQUEST_H

#include <muster/detail/handle.h>
#include <muster/detail/vendor.h>

namespace muster_detail
{

constexpr uint64_t no_limit = ~0ULL;

/* How all ranks' words are reduced to one value. */
enum reduction {
    reduce_none,
    reduce_sum,
    /* The largest word ^ operand. The choice of operand also gives minimums and signed orders. */
    reduce_max,
    reduce_pick,  /* The word of the seat that the operand names. */
    reduce_ballot /* A bit for each seat whose word equals the operand. */
};

/* What a caller asks of an agent. The fields are nearly always constants where the agent is
 * inlined, so the compiler removes the code for what is not asked. */
struct request {
    bool arrives = true;
    bool awaits = true;
    bool drops = false;
    bool has_word = false;
    bool wants_result = false;
    bool checks_verdict = false;
    bool is_step = false;     /* From a kernel of the library's, which is never inside a hold. */
    bool keeps_lock = false;  /* For a hold: do not unlock, if the wait ends on the fast path. */
    bool can_conflict = true; /* The launch has other units, which might want the lock too. */

    uint32_t call = MUSTER_WIRE_WAIT;
    reduction op = reduce_none;
    uint64_t word = 0;
    uint64_t operand = 0;
    uint64_t token = 0; /* The muster_token to await. 0: the pending arrival, if there is one. */
    uint64_t limit_ns = no_limit;
    /* 0: use the rank's timeout, which is read only once the wait gets long. */
    uint64_t timeout_ms = 0;
    uint64_t *words = nullptr;
    uint64_t *arrivals = nullptr;
    uint64_t *served = nullptr; /* Where a stream step tells the host that it has got the lock. */
};

typedef muster_detail_outcome outcome;

/* What an agent got with the channel lock, and the arrival that it made from that. */
struct alignas(16) channel_lock {
    /* The generation that this agent works on, and the channel's flags. MUSTER_DETAIL_TAKEN if the
     * lock was refused. */
    uint64_t generation_word;
    uint64_t stamp; /* This arrival's stamp, with its flags. */
    /* The previous generation's release. If the lock was refused, the muster_code that says why. */
    uint64_t release;
    uint64_t time_ns;    /* The time of the arrival, on the host's clock. */
    uint64_t arrived_ns; /* The same time on the GPU's clock, which never jumps. */
    uint64_t steps;      /* If not 0, the count that a step has yet to store at request::served. */

    MUSTER_DEVICE bool is_held() const
    {
        return generation_word != MUSTER_DETAIL_TAKEN;
    }
    MUSTER_DEVICE muster_code refusal() const
    {
        return (muster_code)release;
    }
    MUSTER_DEVICE uint64_t generation() const
    {
        return generation_word & MUSTER_DETAIL_GENERATION_MASK;
    }
};

/* What a wait found, the same in all lanes. */
struct wait_result {
    uint64_t release;
    uint64_t value;
    muster_code code;
    bool is_in_inbox; /* Each lane found its stamp in the inbox, on the fast path. */
};

/* Timing a wait costs half as much as the wait, so agents time one generation in 64. A hash picks
 * them, so that the sample does not fall in step with a period in the job. Generation 1 is always
 * timed. */
MUSTER_DEVICE bool is_sampled(uint64_t generation)
{
    return ((uint32_t)generation - 1) * 0x9e3779b9U >> 26 == 0;
}

/* Adds one seat's word to the value so far. */
MUSTER_DEVICE uint64_t reduce_word(reduction op, uint64_t operand, uint64_t value, uint32_t seat,
                                   uint64_t word)
{
    switch (op) {
    case reduce_sum:
        return value + word;
    case reduce_max:
        return larger(value, word ^ operand);
    case reduce_pick:
        return seat == operand ? word : value;
    case reduce_ballot:
        return value + ((uint64_t)(word == operand) << (seat & 63));
    default:
        return value;
    }
}

template <class Team>
MUSTER_DEVICE uint64_t reduce_lanes(const Team &team, reduction op, uint64_t value)
{
    return op == reduce_none ? 0 : op == reduce_max ? team.max(value) : team.sum(value);
}

MUSTER_DEVICE uint64_t *inbox_stamp(uint64_t *inbox, uint32_t seats, uint64_t generation,
                                    uint32_t seat)
{
    return inbox + ((uint32_t)(generation & 1) * muster_wire_inbox_row(seats) + seat);
}

MUSTER_DEVICE muster_wire_payload *inbox_payload(uint64_t *inbox, uint32_t seats,
                                                 uint64_t generation, uint32_t seat)
{
    uint32_t row = muster_wire_inbox_row(seats);
    return (muster_wire_payload *)(inbox + 2 * row) + ((uint32_t)(generation & 1) * row + seat);
}

/* A payload's loads and stores need no order: its checksum shows whether all words have landed. */
MUSTER_DEVICE muster_wire_payload payload_load(const muster_wire_payload *payload)
{
    return { load(&payload->label), load(&payload->word), load(&payload->checksum), 0 };
}

MUSTER_DEVICE void payload_store_if(bool does, muster_wire_payload *to,
                                    const muster_wire_payload &payload)
{
    store_pair_if(does, &to->label, payload.label, payload.word);
    store_if(does, &to->checksum, payload.checksum);
}

MUSTER_DEVICE bool payload_fits(const muster_wire_payload &payload, uint64_t stamp)
{
    return payload.checksum == muster_wire_checksum(stamp, payload.label, payload.word);
}

/* Unlocks by storing the channel's new state. Each of the lock's two words is atomic, and only an
 * agent that has taken both stores new values. So an agent that gets both has a matching pair, and
 * relaxed is enough. */
MUSTER_DEVICE void unlock_if(bool does, muster_detail_channel *state, uint64_t generation_word,
                             uint64_t release)
{
    store_pair_device_if(does, &state->generation_word, generation_word, release);
}

} // namespace muster_detail

#endif
