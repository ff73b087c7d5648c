/* Waits that carry a word. */
#include "python/native/native.h"

static PyObject *handle_exchange(struct handle *self, PyObject *arguments, PyObject *keywords)
{
    static char *names[] = { "word", "label", "timeout", NULL };
    uint64_t word;
    const char *label = NULL;
    uint64_t timeout_ms = 0;
    struct use use;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "O&|z$O&:exchange", names, to_uint64,
                                     &word, &label, to_timeout, &timeout_ms) ||
        !use_begin_word(&use, self, timeout_ms))
        return NULL;
    uint64_t words[LIMIT_SEATS];
    muster_info info = { 0 };
    muster_code code = muster_info_get(use.barrier, &info);
    if (code == MUSTER_OK)
        code = WITHOUT_GIL(muster_exchange(use.barrier, label, word, words, LIMIT_SEATS, NULL));
    return use_end(&use, code) ? tuple_of(words, (size_t)info.ranks) : NULL;
}

static PyObject *handle_broadcast(struct handle *self, PyObject *arguments, PyObject *keywords)
{
    static char *names[] = { "word", "source", "timeout", NULL };
    uint64_t word;
    int32_t source = 0;
    uint64_t timeout_ms = 0;
    struct use use;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "O&|O&$O&:broadcast", names, to_uint64,
                                     &word, to_int32, &source, to_timeout, &timeout_ms) ||
        !use_begin_word(&use, self, timeout_ms))
        return NULL;
    muster_code code = WITHOUT_GIL(muster_broadcast(use.barrier, word, source, &word));
    return use_end(&use, code) ? PyLong_FromUnsignedLongLong(word) : NULL;
}

static char *one_and_timeout[] = { "", "timeout", NULL };

static PyObject *vote_count(struct handle *self, PyObject *arguments, PyObject *keywords,
                            typeof(muster_any) *count)
{
    uint64_t timeout_ms = 0;
    struct use use;
    int vote;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "p|$O&", one_and_timeout, &vote,
                                     to_timeout, &timeout_ms) ||
        !use_begin_word(&use, self, timeout_ms))
        return NULL;
    muster_code code = WITHOUT_GIL(count(use.barrier, vote, &vote));
    return use_end(&use, code) ? PyBool_FromLong(vote) : NULL;
}

static PyObject *handle_any(struct handle *self, PyObject *arguments, PyObject *keywords)
{
    return vote_count(self, arguments, keywords, muster_any);
}

static PyObject *handle_all(struct handle *self, PyObject *arguments, PyObject *keywords)
{
    return vote_count(self, arguments, keywords, muster_all);
}

static PyObject *handle_ballot(struct handle *self, PyObject *arguments, PyObject *keywords)
{
    uint64_t timeout_ms = 0;
    struct use use;
    int vote;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "p|$O&", one_and_timeout, &vote,
                                     to_timeout, &timeout_ms) ||
        !use_begin_word(&use, self, timeout_ms))
        return NULL;
    uint64_t bits[LIMIT_SEATS / 64];
    if (!use_end(&use, WITHOUT_GIL(muster_ballot(use.barrier, vote, bits, LIMIT_SEATS / 64))))
        return NULL;
    uint64_t ranks[LIMIT_SEATS];
    size_t count = 0;
    for (uint64_t rank = 0; rank < LIMIT_SEATS; rank++)
        if ((bits[rank / 64] >> (rank % 64)) & 1)
            ranks[count++] = rank;
    return tuple_of(ranks, count);
}

static PyObject *reduce(struct handle *self, PyObject *arguments, PyObject *keywords,
                        typeof(muster_sum) *combine)
{
    int64_t value;
    uint64_t timeout_ms = 0;
    struct use use;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "O&|$O&", one_and_timeout, to_int64,
                                     &value, to_timeout, &timeout_ms) ||
        !use_begin_word(&use, self, timeout_ms))
        return NULL;
    muster_code code = WITHOUT_GIL(combine(use.barrier, value, &value));
    return use_end(&use, code) ? PyLong_FromLongLong(value) : NULL;
}

static PyObject *handle_sum(struct handle *self, PyObject *arguments, PyObject *keywords)
{
    return reduce(self, arguments, keywords, muster_sum);
}

static PyObject *handle_min(struct handle *self, PyObject *arguments, PyObject *keywords)
{
    return reduce(self, arguments, keywords, muster_min);
}

static PyObject *handle_max(struct handle *self, PyObject *arguments, PyObject *keywords)
{
    return reduce(self, arguments, keywords, muster_max);
}

PyMethodDef word_methods[] = {
    METHOD("exchange", handle_exchange, METH_VARARGS | METH_KEYWORDS,
           "exchange($self, /, word, label=None, *, timeout=None)\n--\n\nWait, and give every "
           "rank's 64-bit word."),
    METHOD("broadcast", handle_broadcast, METH_VARARGS | METH_KEYWORDS,
           "broadcast($self, /, word, source=0, *, timeout=None)\n--\n\nWait, and give the word of "
           "one rank."),
    METHOD("any", handle_any, METH_VARARGS | METH_KEYWORDS,
           "any($self, vote, /, *, timeout=None)\n--\n\nWait, and tell whether any rank's vote is "
           "true."),
    METHOD("all", handle_all, METH_VARARGS | METH_KEYWORDS,
           "all($self, vote, /, *, timeout=None)\n--\n\nWait, and tell whether every rank's vote "
           "is true."),
    METHOD("ballot", handle_ballot, METH_VARARGS | METH_KEYWORDS,
           "ballot($self, vote, /, *, timeout=None)\n--\n\nWait, and give the ranks whose vote is "
           "true."),
    METHOD("sum", handle_sum, METH_VARARGS | METH_KEYWORDS,
           "sum($self, value, /, *, timeout=None)\n--\n\nWait, and give the sum, which wraps at 64 "
           "bits."),
    METHOD("min", handle_min, METH_VARARGS | METH_KEYWORDS,
           "min($self, value, /, *, timeout=None)\n--\n\nWait, and give the smallest value."),
    METHOD("max", handle_max, METH_VARARGS | METH_KEYWORDS,
           "max($self, value, /, *, timeout=None)\n--\n\nWait, and give the largest value."),
    { 0 },
};
