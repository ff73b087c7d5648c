/* Waits that carry a word. */
#include "python/native/native.h"

static PyObject *handle_exchange(struct handle *self, PyObject *arguments, PyObject *keywords)
{
    static char *names[] = { "word", "label", NULL };
    uint64_t word;
    const char *label = NULL;
    struct use use;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "O&|z:exchange", names, to_uint64, &word,
                                     &label) ||
        !use_begin(&use, self))
        return NULL;
    uint64_t words[LIMIT_RANKS];
    muster_info info = { 0 };
    muster_code code = muster_info_get(use.barrier, &info);
    if (code == MUSTER_OK)
        code = WITHOUT_GIL(muster_exchange(use.barrier, label, word, words, LIMIT_RANKS, NULL));
    return use_end(&use, code) ? tuple_of(words, (size_t)info.ranks) : NULL;
}

static PyObject *handle_broadcast(struct handle *self, PyObject *arguments, PyObject *keywords)
{
    static char *names[] = { "word", "source", NULL };
    uint64_t word;
    int32_t source = 0;
    struct use use;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "O&|O&:broadcast", names, to_uint64,
                                     &word, to_int32, &source) ||
        !use_begin(&use, self))
        return NULL;
    muster_code code = WITHOUT_GIL(muster_broadcast(use.barrier, word, source, &word));
    return use_end(&use, code) ? PyLong_FromUnsignedLongLong(word) : NULL;
}

static PyObject *vote_count(struct handle *self, PyObject *object, typeof(muster_any) *count)
{
    struct use use;
    int vote = PyObject_IsTrue(object);
    if (vote < 0 || !use_begin(&use, self))
        return NULL;
    muster_code code = WITHOUT_GIL(count(use.barrier, vote, &vote));
    return use_end(&use, code) ? PyBool_FromLong(vote) : NULL;
}

static PyObject *handle_any(struct handle *self, PyObject *vote)
{
    return vote_count(self, vote, muster_any);
}

static PyObject *handle_all(struct handle *self, PyObject *vote)
{
    return vote_count(self, vote, muster_all);
}

static PyObject *handle_ballot(struct handle *self, PyObject *object)
{
    struct use use;
    int vote = PyObject_IsTrue(object);
    if (vote < 0 || !use_begin(&use, self))
        return NULL;
    uint64_t bits[LIMIT_RANKS / 64];
    if (!use_end(&use, WITHOUT_GIL(muster_ballot(use.barrier, vote, bits, LIMIT_RANKS / 64))))
        return NULL;
    uint64_t ranks[LIMIT_RANKS];
    size_t count = 0;
    for (uint64_t rank = 0; rank < LIMIT_RANKS; rank++)
        if ((bits[rank / 64] >> (rank % 64)) & 1)
            ranks[count++] = rank;
    return tuple_of(ranks, count);
}

static PyObject *reduce(struct handle *self, PyObject *object, typeof(muster_sum) *combine)
{
    int64_t value;
    struct use use;
    if (!to_int64(object, &value) || !use_begin(&use, self))
        return NULL;
    muster_code code = WITHOUT_GIL(combine(use.barrier, value, &value));
    return use_end(&use, code) ? PyLong_FromLongLong(value) : NULL;
}

static PyObject *handle_sum(struct handle *self, PyObject *value)
{
    return reduce(self, value, muster_sum);
}

static PyObject *handle_min(struct handle *self, PyObject *value)
{
    return reduce(self, value, muster_min);
}

static PyObject *handle_max(struct handle *self, PyObject *value)
{
    return reduce(self, value, muster_max);
}

PyMethodDef word_methods[] = {
    METHOD("exchange", handle_exchange, METH_VARARGS | METH_KEYWORDS,
           "exchange($self, /, word, label=None)\n--\n\nWait, and give every rank's 64-bit word."),
    METHOD("broadcast", handle_broadcast, METH_VARARGS | METH_KEYWORDS,
           "broadcast($self, /, word, source=0)\n--\n\nWait, and give the word of one rank."),
    METHOD("any", handle_any, METH_O,
           "any($self, vote, /)\n--\n\nWait, and tell whether any rank's vote is true."),
    METHOD("all", handle_all, METH_O,
           "all($self, vote, /)\n--\n\nWait, and tell whether every rank's vote is true."),
    METHOD("ballot", handle_ballot, METH_O,
           "ballot($self, vote, /)\n--\n\nWait, and give the ranks whose vote is true."),
    METHOD("sum", handle_sum, METH_O,
           "sum($self, value, /)\n--\n\nWait, and give the sum, which wraps at 64 bits."),
    METHOD("min", handle_min, METH_O,
           "min($self, value, /)\n--\n\nWait, and give the smallest value."),
    METHOD("max", handle_max, METH_O,
           "max($self, value, /)\n--\n\nWait, and give the largest value."),
    { 0 },
};
