/* What a caller asks of an agent, and what passes between an agent's steps. Not for direct use. */
#ifndef MUSTER_DETAIL_REQUEST_H
#define MUSTER_DETAIL_REQUEST_H

#include <muster/detail/handle.h>
#include <muster/detail/vendor.h>

namespace muster_detail
{

constexpr uint64_t no_limit = ~0ULL;

/* How all ranks' words become one value. */
enum fold {
    fold_none,
    fold_sum,
    fold_max,   /* Of each word xor the choice, which gives every order that is needed. */
    fold_pick,  /* The word of one rank. */
    fold_ballot /* A bit for each rank whose word equals this one's choice. */
};

/* Nearly always constant where the agent is inlined, so what is not asked for costs nothing. */
struct request {
    bool arrives = true;
    bool awaits = true;
    bool drops = false;
    bool has_word = false;
    bool wants_result = false;
    bool checks_verdict = false;
    bool is_step = false;    /* Of the library's own kernels, which are never inside a hold. */
    bool keeps_turn = false; /* If the wait is quick. */
    bool can_clash = true;   /* Its launch has other units, which might want the channel too. */

    uint32_t call = MUSTER_WIRE_WAIT;
    fold how = fold_none;
    uint64_t word = 0;
    uint64_t choice = 0;
    uint64_t token = 0; /* To await. 0: whatever is to await, if anything is. */
    uint64_t limit_ns = no_limit;
    uint64_t timeout_ms = 0; /* 0: the rank's, as it is when the wait gets long. */
    uint64_t *words = nullptr;
    uint64_t *arrivals = nullptr;
    uint64_t *served = nullptr; /* Where a stream step says that it has got its turn. */
};

typedef muster_detail_outcome outcome;

/* The channel, while an agent has it. */
struct alignas(16) turn {
    uint64_t token;      /* With the generation at hand. TAKEN: the agent did not get its turn. */
    uint64_t stamp;      /* With its flags. */
    uint64_t release;    /* Of the generation before. */
    uint64_t time_ns;    /* On the host's clock. */
    uint64_t arrived_ns; /* On the GPU's own, which never steps. */
    uint64_t steps;      /* If not 0, what a stream step has yet to store in asked.served. */

    MUSTER_DEVICE bool is_held() const
    {
        return token != MUSTER_DETAIL_TAKEN;
    }
    MUSTER_DEVICE muster_code refusal() const
    {
        return (muster_code)release;
    }
    MUSTER_DEVICE uint64_t generation() const
    {
        return token & MUSTER_DETAIL_GENERATION_MASK;
    }
};

/* What a wait found, the same in all lanes. */
struct tally {
    uint64_t release;
    uint64_t value;
    muster_code code;
    bool is_in_inbox; /* Each lane found its stamp there, within 2^32 ns of the last release. */
};

/* Timing a sync costs half as much as the sync, so agents time one in 64. The choice is scrambled,
 * so that it does not beat with a period in the job. Generation 1 is among them. */
MUSTER_DEVICE bool is_sampled(uint64_t generation)
{
    return ((uint32_t)generation - 1) * 0x9e3779b9U >> 26 == 0;
}

MUSTER_DEVICE uint64_t fold_in(fold how, uint64_t choice, uint64_t value, uint32_t rank,
                               uint64_t word)
{
    switch (how) {
    case fold_sum:
        return value + word;
    case fold_max:
        return larger(value, word ^ choice);
    case fold_pick:
        return rank == choice ? word : value;
    case fold_ballot:
        return value + ((uint64_t)(word == choice) << (rank & 63));
    default:
        return value;
    }
}

template <class Team> MUSTER_DEVICE uint64_t fold_lanes(const Team &team, fold how, uint64_t value)
{
    return how == fold_none ? 0 : how == fold_max ? team.max(value) : team.sum(value);
}

MUSTER_DEVICE uint64_t *inbox_stamp(uint64_t *inbox, uint32_t ranks, uint64_t generation,
                                    uint32_t rank)
{
    return inbox + ((uint32_t)(generation & 1) * muster_wire_inbox_row(ranks) + rank);
}

MUSTER_DEVICE muster_wire_payload *inbox_payload(uint64_t *inbox, uint32_t ranks,
                                                 uint64_t generation, uint32_t rank)
{
    uint32_t row = muster_wire_inbox_row(ranks);
    return (muster_wire_payload *)(inbox + 2 * row) + ((uint32_t)(generation & 1) * row + rank);
}

/* The seal makes order needless. */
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

/* Each token is whole in one word, and only the holder of both gives them back. So two that are
 * taken together belong together, and relaxed is enough. */
MUSTER_DEVICE void tokens_give_if(bool does, muster_detail_channel *state, uint64_t token,
                                  uint64_t release)
{
    store_pair_near_if(does, &state->generation_token, token, release);
}

} // namespace muster_detail

#endif
