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
    reduce_max,   /* Of each word xor the operand, which also gives minimums and signed orders. */
    reduce_pick,  /* The word of the seat that the operand names. */
    reduce_ballot /* A bit for each seat whose word equals the operand. */
};

/* Nearly always constant where the agent is inlined, so what is not asked for costs nothing. */
struct request {
    bool arrives = true;
    bool awaits = true;
    bool drops = false;
    bool has_word = false;
    bool wants_result = false;
    bool checks_verdict = false;
    bool is_step = false;     /* From a kernel of the library's, which is never inside a hold. */
    bool keeps_lock = false;  /* For a hold. Only if the wait ends on the fast path. */
    bool can_conflict = true; /* The launch has other units, which might want the lock too. */

    uint32_t call = MUSTER_WIRE_WAIT;
    reduction op = reduce_none;
    uint64_t word = 0;
    uint64_t operand = 0;
    uint64_t token = 0; /* The muster_token to await. 0: the pending arrival, if there is one. */
    uint64_t limit_ns = no_limit;
    uint64_t timeout_ms = 0; /* 0: the rank's, read only once the wait gets long. */
    uint64_t *words = nullptr;
    uint64_t *arrivals = nullptr;
    uint64_t *served = nullptr; /* Where a stream step tells the host that it has got the lock. */
};

typedef muster_detail_outcome outcome;

/* What an agent got with the channel lock, and the arrival that it made from that. */
struct alignas(16) channel_lock {
    /* The generation that this agent works on, and the channel's flags. TAKEN: the lock was
     * refused. */
    uint64_t generation_word;
    uint64_t stamp;      /* With its flags. */
    uint64_t release;    /* Of the generation before. If the lock was refused, the code. */
    uint64_t time_ns;    /* On the host's clock. */
    uint64_t arrived_ns; /* On the GPU's own clock, which never jumps. */
    uint64_t steps;      /* If not 0, what a stream step has yet to store in asked.served. */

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

/* Timing a sync costs half as much as the sync, so agents time one in 64. The choice is scrambled,
 * so that it does not beat with a period in the job. Generation 1 is among them. */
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

/* The checksum shows whether all has landed, so these accesses need no order. */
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

/* Each half of the lock is one atomic word, and only an agent that has both stores new values. So
 * two halves that are taken together belong together, and relaxed is enough. */
MUSTER_DEVICE void unlock_if(bool does, muster_detail_channel *state, uint64_t generation_word,
                             uint64_t release)
{
    store_pair_device_if(does, &state->generation_word, generation_word, release);
}

} // namespace muster_detail

#endif
