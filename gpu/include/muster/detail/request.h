/* What a caller asks of an agent, and the types and helpers that all of its steps share. Not for
 * direct use. */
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
    bool is_broken = false;   /* The host has seen a verdict, so the agent is not to arrive. */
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

    /* A whole wait, which gives only a code. */
    MUSTER_DEVICE bool is_plain() const
    {
        return arrives && awaits && !has_word && !wants_result && !arrivals;
    }
};

typedef muster_detail_outcome outcome;

MUSTER_DEVICE uint32_t thread_in_block()
{
    return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
}

MUSTER_DEVICE uint32_t threads_in_block()
{
    return blockDim.x * blockDim.y * blockDim.z;
}

MUSTER_DEVICE bool has_other_blocks()
{
    return (gridDim.x | gridDim.y | gridDim.z) > 1;
}

/* The label field of an arrival's payload. */
MUSTER_DEVICE uint64_t label_of(const muster_device &d, const request &asked)
{
    return d.label | (uint64_t)asked.call << MUSTER_WIRE_CALL_SHIFT;
}

/* It carries no other data. */
MUSTER_DEVICE uint32_t must_stop_load(const muster_device &d)
{
    return (uint32_t)load_device(&d.shared->must_stop);
}

MUSTER_DEVICE outcome failed(muster_code code)
{
    return { (uint32_t)code, false, 0, 0, 0, 0, 0 };
}

MUSTER_DEVICE bool is_taken(uint64_t lock_word)
{
    return (lock_word & MUSTER_DETAIL_TAKEN) != 0;
}

/* What an agent got with the channel lock, and the arrival that it made from that. */
struct channel_lock {
    uint64_t generation_word; /* The generation that this agent works on, and the flags. */
    uint64_t release;         /* The previous generation's. */
    uint64_t stamp;           /* This arrival's. */
    uint64_t time_ns;         /* The time of the arrival, on the host's clock. */
    uint64_t arrived_ns;      /* The same time on the GPU's clock, which never jumps. */

    /* If not, the agent was refused the lock, and `release` is the lock_answer. */
    MUSTER_DEVICE bool is_held() const
    {
        return !is_taken(stamp);
    }
    MUSTER_DEVICE bool is_by_record() const
    {
        return (generation_word & MUSTER_DETAIL_BY_RECORD) != 0;
    }
    MUSTER_DEVICE bool uses_inbox() const
    {
        return is_held() & !is_by_record();
    }
    MUSTER_DEVICE uint64_t generation() const
    {
        return generation_word & MUSTER_DETAIL_GENERATION_MASK;
    }
};

struct lock_words {
    uint64_t generation;
    uint64_t release;
};

/* The arrival that follows the generation and release in `last`. */
MUSTER_DEVICE channel_lock arrival_after(lock_words last, uint64_t floor, uint64_t time_ns,
                                         uint64_t timer_now_ns)
{
    return { last.generation + 1, last.release,
             muster_wire_stamp(time_ns, larger(last.release, floor)), time_ns, timer_now_ns };
}

/* How often an agent polls before it takes the slow path: some 25 us in device memory. There it
 * checks whether to go on after twice as many polls each time, up to most_polls. A check reads host
 * memory for 3 us, or longer if other agents do so too, and an arrival goes unseen meanwhile. */
constexpr uint32_t quick_polls = 128;
constexpr uint32_t most_polls = 4096;

/* What a wait found, the same in all lanes. */
struct wait_result {
    uint64_t release;
    uint64_t value;
    muster_code code;
    bool is_in_inbox; /* The team found all stamps in its inbox. */
    bool is_kept;     /* The team still has the lock. */
};

/* The cell for the seat `from` in the inbox of `owner`: a stamp, and its cell_check(). */
MUSTER_DEVICE uint64_t *inbox_cell(const muster_device &d, uint32_t owner, uint64_t generation,
                                   uint32_t from)
{
    return d.inboxes +
           (owner * d.inbox_stride + 2 * (from + (1 + (uint32_t)(generation & 1)) * d.inbox_row));
}

MUSTER_DEVICE uint64_t *inbox_word(const muster_device &d, uint32_t owner, uint64_t generation,
                                   uint32_t from)
{
    return d.inboxes +
           (owner * d.inbox_stride + from + (6 + (uint32_t)(generation & 1)) * d.inbox_row);
}

/* A reader works this out with its own label. If it fits, the word has landed too. And the writer
 * made the same call with the same label, or else gave the one word in 2^64 that hides the
 * difference. The writer then still finds the mismatch. */
MUSTER_DEVICE uint64_t cell_check(uint64_t stamp, uint64_t label, uint64_t word)
{
    return stamp ^ label ^ muster_wire_checksum(0, 0, word);
}

/* Where a peer's stamp comes in. Lanes beyond the last seat get the last seat's. */
MUSTER_DEVICE const uint64_t *own_inbox_stamp(const muster_device &d, uint64_t generation,
                                              uint32_t peer)
{
    return inbox_cell(d, d.seat, generation, min(peer, d.seats - 1));
}

struct inbox_arrival {
    uint64_t stamp;
    uint64_t check;
    uint64_t word;

    /* 0 if the writer has made the same call with this label. */
    MUSTER_DEVICE uint64_t misfit(uint64_t label) const
    {
        return check ^ cell_check(stamp, label, word);
    }
};

MUSTER_DEVICE inbox_arrival inbox_read(const muster_device &d, const request &asked,
                                       const channel_lock &lock, uint32_t peer)
{
    const word_pair cell = poll_pair(own_inbox_stamp(d, lock.generation_word, peer));
    const uint64_t *word = inbox_word(d, d.seat, lock.generation_word, min(peer, d.seats - 1));
    return { cell.first, cell.second, asked.op != reduce_none || asked.words ? load(word) : 0 };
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

/* Takes in the arrival of one seat, as far as the caller wants it. Gives the new value. */
MUSTER_DEVICE uint64_t arrival_take(const muster_device &d, const request &asked, uint64_t value,
                                    uint32_t seat, uint64_t stamp, uint64_t word)
{
    if (seat >= d.seats)
        return value;
    if (asked.words)
        asked.words[seat] = word;
    if (asked.arrivals)
        asked.arrivals[seat] = stamp & MUSTER_WIRE_STAMP_MASK;
    return stamp & MUSTER_WIRE_DROPS ? value
                                     : reduce_word(asked.op, asked.operand, value, seat, word);
}

/* The reduction of all ranks' words, from each lane's value. */
template <class Team>
MUSTER_DEVICE uint64_t value_reduce(const Team &team, const request &asked, uint64_t value)
{
    return asked.op == reduce_none ? 0 : asked.op == reduce_max ? team.max(value) : team.sum(value);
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
