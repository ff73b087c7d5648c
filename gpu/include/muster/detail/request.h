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

    muster_kind kind = MUSTER_KIND_EXPLICIT;
    uint32_t call = MUSTER_WIRE_WAIT;
    reduction op = reduce_none;
    uint64_t word = 0;
    uint64_t operand = 0;
    uint64_t token = 0; /* The muster_token to await. 0: the pending arrival, if there is one. */
    uint64_t limit_ns = no_limit;
    uint64_t timeout_ms = 0; /* Of a step. Waits in users' kernels have the rank's timeout. */
    uint64_t *words = nullptr;
    uint64_t *arrivals = nullptr;
};

typedef muster_detail_outcome outcome;

MUSTER_DEVICE outcome failed(muster_code code)
{
    return { (uint32_t)code, false, 0, 0, 0, 0, 0 };
}

MUSTER_DEVICE bool is_taken(uint64_t lock_word)
{
    return (lock_word & MUSTER_DETAIL_TAKEN) != 0;
}

/* What an agent got with the channel lock, and the arrival that it made from that. */
struct alignas(16) channel_lock {
    /* The generation that this agent works on, and the channel's flags. If it is_taken(), the agent
     * was refused the lock. */
    uint64_t generation_word;
    /* The previous generation's release. If the lock was refused, the muster_code that says why. */
    uint64_t release;
    uint64_t stamp;      /* This arrival's stamp, with its flags. */
    uint64_t time_ns;    /* The time of the arrival, on the host's clock. */
    uint64_t arrived_ns; /* The same time on the GPU's clock, which never jumps. */

    MUSTER_DEVICE bool is_held() const
    {
        return !is_taken(generation_word);
    }
    MUSTER_DEVICE bool is_by_record() const
    {
        return (generation_word & MUSTER_DETAIL_BY_RECORD) != 0;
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
    bool is_kept;     /* The team still has the lock. */
};

/* Where the arrival of the seat `from` lies in the inbox of `owner`. */
MUSTER_DEVICE uint64_t *inbox_stamp(const muster_device &d, uint32_t owner, uint64_t generation,
                                    uint32_t from)
{
    return d.inboxes + (owner * d.inbox_stride + (uint32_t)(generation & 1) * d.inbox_row + from);
}

MUSTER_DEVICE muster_wire_payload *inbox_payload(const muster_device &d, uint32_t owner,
                                                 uint64_t generation, uint32_t from)
{
    const uint32_t index = (uint32_t)(generation & 1) * d.inbox_row + from;
    return (muster_wire_payload *)(d.inboxes +
                                   (owner * d.inbox_stride + 2 * d.inbox_row + 4 * index));
}

/* Where a peer's stamp comes in. Lanes beyond the last seat get the last seat's. */
MUSTER_DEVICE const uint64_t *own_inbox_stamp(const muster_device &d, uint64_t generation,
                                              uint32_t peer)
{
    return inbox_stamp(d, d.seat, generation, min(peer, d.seats - 1));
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
