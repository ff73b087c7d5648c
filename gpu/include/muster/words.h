/* Waits in a kernel that carry a 64-bit word from every rank. Each is one muster_sync(), follows
 * the rules of <muster/device.h>, and means the same as the host call of that name, which other
 * ranks may make instead. All ranks must make the same call, or the barrier breaks with
 * MUSTER_E_MISMATCH. `out` is each thread's own, and is written only with MUSTER_OK. On a barrier
 * that spans hosts the exchange, shuffles, ballots and match_any give MUSTER_E_UNSUPPORTED, and do
 * not arrive. */
#ifndef MUSTER_WORDS_H
#define MUSTER_WORDS_H

#include <muster/device.h>

namespace muster_detail
{

constexpr uint64_t sign_bit = 1ULL << 63;

MUSTER_DEVICE outcome run_reducing(const muster_device &d, muster_unit unit, uint32_t call,
                                   uint64_t word, reduction op, uint64_t operand)
{
    if (d.job_ranks && op != reduce_sum && op != reduce_max)
        return failed(MUSTER_E_UNSUPPORTED);
    request asked;
    asked.has_word = true;
    asked.word = word;
    asked.call = call;
    asked.op = op;
    asked.operand = operand;
    return run(d, unit, asked);
}

template <class T> MUSTER_DEVICE muster_code answer(const outcome &got, T *out, T value)
{
    if (got.code == MUSTER_OK)
        *out = value;
    return (muster_code)got.code;
}

MUSTER_DEVICE muster_code shuffle_from(const muster_device &d, muster_unit unit, uint32_t call,
                                       uint64_t word, uint64_t source, uint64_t *out)
{
    outcome got =
        run_reducing(d, unit, call, word, reduce_pick, source < d.seats ? source : d.seat);
    return answer(got, out, got.value);
}

MUSTER_DEVICE muster_code equals_find(const muster_device &d, muster_unit unit, uint32_t call,
                                      uint64_t word, uint64_t wanted, uint64_t *out)
{
    if (d.seats > 64)
        return MUSTER_E_UNSUPPORTED;
    outcome got = run_reducing(d, unit, call, word, reduce_ballot, wanted);
    return answer(got, out, got.value);
}

} // namespace muster_detail

/* Stores every rank's word in `words`, which every thread of the unit must be able to reach. result
 * may be null. */
MUSTER_MUST_CHECK MUSTER_DEVICE muster_code muster_device_exchange(muster_device d,
                                                                   muster_unit unit, uint64_t word,
                                                                   uint64_t *words,
                                                                   muster_result *result)
{
    if (d.job_ranks)
        return MUSTER_E_UNSUPPORTED;
    muster_detail::request asked;
    asked.has_word = true;
    asked.word = word;
    asked.call = MUSTER_WIRE_EXCHANGE;
    asked.words = words;
    return muster_detail::run_for_result(d, unit, asked, result);
}

MUSTER_MUST_CHECK MUSTER_DEVICE muster_code muster_device_shuffle(muster_device d, muster_unit unit,
                                                                  uint64_t word, uint32_t source,
                                                                  uint64_t *out)
{
    return source < muster_device_ranks(d)
               ? muster_detail::shuffle_from(d, unit, MUSTER_WIRE_SHUFFLE, word, source, out)
               : MUSTER_E_INVALID;
}

MUSTER_MUST_CHECK MUSTER_DEVICE muster_code muster_device_broadcast(muster_device d,
                                                                    muster_unit unit, uint64_t word,
                                                                    uint32_t source, uint64_t *out)
{
    const uint32_t call = MUSTER_WIRE_BROADCAST | source << 8;
    return source < muster_device_ranks(d)
               ? muster_detail::shuffle_from(d, unit, call, word, source, out)
               : MUSTER_E_INVALID;
}

MUSTER_MUST_CHECK MUSTER_DEVICE muster_code muster_device_shuffle_up(
    muster_device d, muster_unit unit, uint64_t word, uint32_t distance, uint64_t *out)
{
    return muster_detail::shuffle_from(d, unit, MUSTER_WIRE_SHUFFLE_UP, word,
                                       (uint64_t)d.seat - distance, out);
}

MUSTER_MUST_CHECK MUSTER_DEVICE muster_code muster_device_shuffle_down(
    muster_device d, muster_unit unit, uint64_t word, uint32_t distance, uint64_t *out)
{
    return muster_detail::shuffle_from(d, unit, MUSTER_WIRE_SHUFFLE_DOWN, word,
                                       (uint64_t)d.seat + distance, out);
}

MUSTER_MUST_CHECK MUSTER_DEVICE muster_code muster_device_shuffle_xor(muster_device d,
                                                                      muster_unit unit,
                                                                      uint64_t word, uint32_t mask,
                                                                      uint64_t *out)
{
    return muster_detail::shuffle_from(d, unit, MUSTER_WIRE_SHUFFLE_XOR, word, d.seat ^ mask, out);
}

MUSTER_MUST_CHECK MUSTER_DEVICE muster_code muster_device_any(muster_device d, muster_unit unit,
                                                              bool vote, bool *out)
{
    using namespace muster_detail;
    outcome got = run_reducing(d, unit, MUSTER_WIRE_ANY, vote, reduce_max, 0);
    return answer(got, out, got.value != 0);
}

MUSTER_MUST_CHECK MUSTER_DEVICE muster_code muster_device_all(muster_device d, muster_unit unit,
                                                              bool vote, bool *out)
{
    using namespace muster_detail;
    outcome got = run_reducing(d, unit, MUSTER_WIRE_ALL, vote, reduce_max, 1);
    return answer(got, out, got.value == 0);
}

MUSTER_MUST_CHECK MUSTER_DEVICE muster_code muster_device_match_all(muster_device d,
                                                                    muster_unit unit, uint64_t word,
                                                                    bool *out)
{
    using namespace muster_detail;
    outcome got = run_reducing(d, unit, MUSTER_WIRE_MATCH_ALL, word, reduce_max, word);
    return answer(got, out, got.value == 0);
}

/* In *out, rank r is bit r. Beyond 64 ranks, this and muster_device_match_any() give
 * MUSTER_E_UNSUPPORTED: use muster_device_exchange(). */
MUSTER_MUST_CHECK MUSTER_DEVICE muster_code muster_device_ballot(muster_device d, muster_unit unit,
                                                                 bool vote, uint64_t *out)
{
    return muster_detail::equals_find(d, unit, MUSTER_WIRE_BALLOT, vote, 1, out);
}

MUSTER_MUST_CHECK MUSTER_DEVICE muster_code muster_device_match_any(muster_device d,
                                                                    muster_unit unit, uint64_t word,
                                                                    uint64_t *out)
{
    return muster_detail::equals_find(d, unit, MUSTER_WIRE_MATCH_ANY, word, word, out);
}

MUSTER_MUST_CHECK MUSTER_DEVICE muster_code muster_device_sum(muster_device d, muster_unit unit,
                                                              int64_t value, int64_t *out)
{
    using namespace muster_detail;
    outcome got = run_reducing(d, unit, MUSTER_WIRE_SUM, (uint64_t)value, reduce_sum, 0);
    return answer(got, out, (int64_t)got.value);
}

MUSTER_MUST_CHECK MUSTER_DEVICE muster_code muster_device_min(muster_device d, muster_unit unit,
                                                              int64_t value, int64_t *out)
{
    using namespace muster_detail;
    outcome got = run_reducing(d, unit, MUSTER_WIRE_MIN, (uint64_t)value, reduce_max, ~sign_bit);
    return answer(got, out, (int64_t)(got.value ^ ~sign_bit));
}

MUSTER_MUST_CHECK MUSTER_DEVICE muster_code muster_device_max(muster_device d, muster_unit unit,
                                                              int64_t value, int64_t *out)
{
    using namespace muster_detail;
    outcome got = run_reducing(d, unit, MUSTER_WIRE_MAX, (uint64_t)value, reduce_max, sign_bit);
    return answer(got, out, (int64_t)(got.value ^ sign_bit));
}

#endif
