/* The handle's waits and marks. Users call most of these directly, since a Python wrapper would
 * double their cost. */
#include "python/native/native.h"

/* What wait(), arrive(), drop() and mark() are given. */
struct call {
    const char *label;
    PyObject *given_stream;
    bool has_stream;
    void *stream;
    uint64_t timeout_ms;
    int is_relaxed;
    struct site site;
    struct use use;
};

/* The value of the first keyword if that is `stream`, or else NULL. The reference is borrowed. */
static PyObject *stream_keyword(PyObject *keywords)
{
    Py_ssize_t position = 0;
    PyObject *name;
    PyObject *value;
    bool is_stream = PyDict_Next(keywords, &position, &name, &value) && PyUnicode_Check(name) &&
                     PyUnicode_CompareWithASCIIString(name, "stream") == 0;
    return is_stream ? value : NULL;
}

/* `format` is for PyArg_ParseTupleAndKeywords(). The place of its ':' tells which keywords the call
 * takes. */
static bool call_parse(struct call *call, PyObject *arguments, PyObject *keywords,
                       const char *format)
{
    static char *plain[] = { "label", "stream", NULL };
    static char *with_timeout[] = { "label", "stream", "timeout", NULL };
    static char *with_relaxed[] = { "label", "stream", "timeout", "relaxed", NULL };

    /* Python's parser costs as much as a mark does, so the usual calls bypass it. */
    PyObject *stream = keywords && PyDict_Size(keywords) == 1 ? stream_keyword(keywords) : NULL;
    call->given_stream = stream ? stream : Py_None;
    Py_ssize_t count = keywords && !stream ? -1 : PyTuple_Size(arguments);
    if (count == 0)
        return true;
    PyObject *label = count == 1 ? PyTuple_GetItem(arguments, 0) : Py_None;
    if (PyUnicode_CheckExact(label)) {
        Py_ssize_t length;
        call->label = PyUnicode_AsUTF8AndSize(label, &length);
        if (!call->label || strlen(call->label) == (size_t)length)
            return call->label != NULL;
    }
    char **names = format[strlen("|z$O")] == ':'     ? plain
                   : format[strlen("|z$OO&")] == ':' ? with_timeout
                                                     : with_relaxed;
    return PyArg_ParseTupleAndKeywords(arguments, keywords, format, names, &call->label,
                                       &call->given_stream, to_timeout, &call->timeout_ms,
                                       &call->is_relaxed);
}

static bool call_begin(struct call *call, struct handle *self, PyObject *arguments,
                       PyObject *keywords, const char *format)
{
    *call = (struct call){ 0 };
    if (!call_parse(call, arguments, keywords, format))
        return false;
    call->has_stream = call->given_stream != Py_None;
    return (!call->has_stream || stream_address(call->given_stream, self, &call->stream)) &&
           site_find(&call->site) && use_begin_on(&call->use, self, call->has_stream);
}

static PyObject *handle_wait(struct handle *self, PyObject *arguments, PyObject *keywords)
{
    struct call call;
    if (!call_begin(&call, self, arguments, keywords, "|z$OO&p:wait"))
        return NULL;
    use_set_timeout(&call.use, call.timeout_ms);
    muster_barrier *b = call.use.barrier;
    if (call.has_stream && call.is_relaxed)
        return use_end_none(&call.use, WITHOUT_GIL(gpu.wait_relaxed(b, call.stream, call.label)));
    if (call.has_stream)
        return use_end_none(&call.use, WITHOUT_GIL(gpu.wait_at(b, call.stream, call.label,
                                                               call.site.file, call.site.line)));

    /* On the host a relaxed wait is no faster, and would lose the call site. */
    muster_result result;
    muster_code code =
        WITHOUT_GIL(muster_wait_at(b, call.label, &result, call.site.file, call.site.line));
    if (code == MUSTER_E_CANCELLED)
        self->token = result.generation;
    return use_end(&call.use, code) ? result_new(&result) : NULL;
}

static PyObject *handle_arrive(struct handle *self, PyObject *arguments, PyObject *keywords)
{
    struct call call;
    if (!call_begin(&call, self, arguments, keywords, "|z$OO&:arrive"))
        return NULL;
    use_set_timeout(&call.use, call.timeout_ms);
    if (call.has_stream)
        return use_end_none(&call.use,
                            WITHOUT_GIL(gpu.arrive(call.use.barrier, call.stream, call.label)));
    muster_token token;
    muster_code code = WITHOUT_GIL(
        muster_arrive_at(call.use.barrier, call.label, &token, call.site.file, call.site.line));
    if (code == MUSTER_OK)
        self->token = token;
    return use_end(&call.use, code) ? PyLong_FromUnsignedLongLong(self->token) : NULL;
}

static PyObject *handle_drop(struct handle *self, PyObject *arguments, PyObject *keywords)
{
    struct call call;
    if (!call_begin(&call, self, arguments, keywords, "|z$O:drop"))
        return NULL;
    if (call.has_stream)
        return use_end_none(
            &call.use, WITHOUT_GIL(gpu.arrive_and_drop(call.use.barrier, call.stream, call.label)));
    return use_end_none(&call.use,
                        WITHOUT_GIL(muster_arrive_and_drop(call.use.barrier, call.label)));
}

static PyObject *handle_await(struct handle *self, PyObject *arguments)
{
    PyObject *given_token;
    muster_token token = self->token;
    uint64_t limit_ms;
    struct use use;
    if (!PyArg_ParseTuple(arguments, "OO&", &given_token, to_uint64, &limit_ms) ||
        (given_token != Py_None && !to_uint64(given_token, &token)) || !use_begin(&use, self))
        return NULL;
    muster_result result;
    muster_code code = WITHOUT_GIL(muster_try_await(use.barrier, token, limit_ms, &result));
    if (!use_end(&use, code))
        return NULL;
    return code == MUSTER_OK ? result_new(&result) : Py_NewRef(Py_None);
}

static PyObject *handle_mark(struct handle *self, PyObject *arguments, PyObject *keywords)
{
    struct call call;
    if (!call_begin(&call, self, arguments, keywords, "|z$O:mark"))
        return NULL;
    if (call.has_stream)
        return use_end_none(&call.use,
                            WITHOUT_GIL(gpu.mark_at(call.use.barrier, call.stream, call.label,
                                                    call.site.file, call.site.line)));
    muster_stamp stamp = 0;
    muster_code code =
        muster_mark_at(call.use.barrier, call.label, &stamp, call.site.file, call.site.line);
    return use_end(&call.use, code) ? PyLong_FromUnsignedLongLong(stamp) : NULL;
}

static PyObject *handle_mark_wait(struct handle *self, PyObject *arguments)
{
    const char *label;
    int32_t rank;
    muster_stamp after;
    uint64_t limit_ms;
    struct use use;
    if (!PyArg_ParseTuple(arguments, "zO&O&O&:wait_for_mark", &label, to_int32, &rank, to_uint64,
                          &after, to_uint64, &limit_ms) ||
        !use_begin(&use, self))
        return NULL;
    muster_point point;
    muster_code code =
        WITHOUT_GIL(muster_mark_wait(use.barrier, rank, label, after, limit_ms, &point));
    use.after = point.stamp;
    if (!use_end(&use, code))
        return NULL;
    if (code == MUSTER_PENDING)
        Py_RETURN_NONE;
    return Py_BuildValue("iKKNN", point.rank, point.stamp, point.time_ns,
                         PyBool_FromLong(point.is_from_gpu), PyBool_FromLong(point.is_overrun));
}

static PyObject *handle_abort(struct handle *self, PyObject *arguments, PyObject *keywords)
{
    static char *names[] = { "reason", NULL };
    const char *reason = NULL;
    struct use use;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "|z:abort", names, &reason) ||
        !use_begin(&use, self))
        return NULL;
    return use_end_none(&use, muster_abort(use.barrier, reason));
}

static PyObject *handle_cancel(struct handle *self, PyObject *unused)
{
    (void)unused;
    struct use use;
    if (!use_begin(&use, self))
        return NULL;
    muster_cancel(use.barrier);
    return use_end_none(&use, MUSTER_OK);
}

/* Waits that carry a word */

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

static bool vote_begin(struct use *use, struct handle *self, PyObject *arguments,
                       PyObject *keywords, const char *format, int *vote)
{
    uint64_t timeout_ms = 0;
    return PyArg_ParseTupleAndKeywords(arguments, keywords, format, one_and_timeout, vote,
                                       to_timeout, &timeout_ms) &&
           use_begin_word(use, self, timeout_ms);
}

static PyObject *vote_count(struct handle *self, PyObject *arguments, PyObject *keywords,
                            const char *format, typeof(muster_any) *count)
{
    struct use use;
    int vote;
    if (!vote_begin(&use, self, arguments, keywords, format, &vote))
        return NULL;
    muster_code code = WITHOUT_GIL(count(use.barrier, vote, &vote));
    return use_end(&use, code) ? PyBool_FromLong(vote) : NULL;
}

static PyObject *handle_any(struct handle *self, PyObject *arguments, PyObject *keywords)
{
    return vote_count(self, arguments, keywords, "p|$O&:any", muster_any);
}

static PyObject *handle_all(struct handle *self, PyObject *arguments, PyObject *keywords)
{
    return vote_count(self, arguments, keywords, "p|$O&:all", muster_all);
}

static PyObject *handle_ballot(struct handle *self, PyObject *arguments, PyObject *keywords)
{
    struct use use;
    int vote;
    if (!vote_begin(&use, self, arguments, keywords, "p|$O&:ballot", &vote))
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
                        const char *format, typeof(muster_sum) *combine)
{
    int64_t value;
    uint64_t timeout_ms = 0;
    struct use use;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, format, one_and_timeout, to_int64, &value,
                                     to_timeout, &timeout_ms) ||
        !use_begin_word(&use, self, timeout_ms))
        return NULL;
    muster_code code = WITHOUT_GIL(combine(use.barrier, value, &value));
    return use_end(&use, code) ? PyLong_FromLongLong(value) : NULL;
}

static PyObject *handle_sum(struct handle *self, PyObject *arguments, PyObject *keywords)
{
    return reduce(self, arguments, keywords, "O&|$O&:sum", muster_sum);
}

static PyObject *handle_min(struct handle *self, PyObject *arguments, PyObject *keywords)
{
    return reduce(self, arguments, keywords, "O&|$O&:min", muster_min);
}

static PyObject *handle_max(struct handle *self, PyObject *arguments, PyObject *keywords)
{
    return reduce(self, arguments, keywords, "O&|$O&:max", muster_max);
}

/* Calls that need a barrier with a GPU */

static PyObject *handle_stream_await(struct handle *self, PyObject *arguments, PyObject *keywords)
{
    static char *names[] = { "stream", NULL };
    PyObject *object;
    void *stream;
    struct use use;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "O", names, &object) ||
        !stream_address(object, self, &stream) || !use_begin_on(&use, self, true))
        return NULL;
    return use_end_none(&use, WITHOUT_GIL(gpu.await(use.barrier, stream)));
}

static PyObject *handle_drain(struct handle *self, PyObject *unused)
{
    (void)unused;
    struct use use;
    if (!use_begin_on(&use, self, true))
        return NULL;
    return use_end_none(&use, WITHOUT_GIL(gpu.drain(use.barrier)));
}

static PyObject *handle_device(struct handle *self, PyObject *unused)
{
    (void)unused;
    struct use use;
    muster_device device;
    if (!use_begin_on(&use, self, true) ||
        !use_end(&use,
                 WITHOUT_GIL(gpu.device_of_version(use.barrier, &device, MUSTER_DEVICE_VERSION))))
        return NULL;
    return PyBytes_FromStringAndSize((const char *)&device, sizeof device);
}

#define WITH_KEYWORDS (METH_VARARGS | METH_KEYWORDS)

const PyMethodDef wait_methods[] = {
    METHOD("wait", handle_wait, WITH_KEYWORDS,
           "wait($self, /, label=None, *, stream=None, timeout=None, relaxed=False)\n--\n\n"
           "Arrive, and block until all ranks have. With a stream, enqueue that and return None."),
    METHOD("arrive", handle_arrive, WITH_KEYWORDS,
           "arrive($self, /, label=None, *, stream=None, timeout=None)\n--\n\n"
           "Arrive without waiting. Gives the token for wait_for(); with a stream, None."),
    METHOD("drop", handle_drop, WITH_KEYWORDS,
           "drop($self, /, label=None, *, stream=None)\n--\n\n"
           "Arrive for the last time. The others go on without this rank."),
    METHOD("mark", handle_mark, WITH_KEYWORDS,
           "mark($self, /, label=None, *, stream=None)\n--\n\n"
           "Record that this rank, or its stream, is here. Gives the stamp; with a stream, None."),
    METHOD("abort", handle_abort, WITH_KEYWORDS,
           "abort($self, /, reason=None)\n--\n\nBreak the barrier for all ranks."),
    METHOD("cancel", handle_cancel, METH_NOARGS,
           "cancel($self, /)\n--\n\nMake the blocked wait, or the next to block, raise "
           "CancelledError."),
    METHOD("_await", handle_await, METH_VARARGS, NULL),
    METHOD("_mark_wait", handle_mark_wait, METH_VARARGS, NULL),
    METHOD("exchange", handle_exchange, WITH_KEYWORDS,
           "exchange($self, /, word, label=None, *, timeout=None)\n--\n\nWait, and give every "
           "rank's 64-bit word."),
    METHOD("broadcast", handle_broadcast, WITH_KEYWORDS,
           "broadcast($self, /, word, source=0, *, timeout=None)\n--\n\nWait, and give the word of "
           "one rank."),
    METHOD("any", handle_any, WITH_KEYWORDS,
           "any($self, vote, /, *, timeout=None)\n--\n\nWait, and tell whether any rank's vote is "
           "true."),
    METHOD("all", handle_all, WITH_KEYWORDS,
           "all($self, vote, /, *, timeout=None)\n--\n\nWait, and tell whether every rank's vote "
           "is true."),
    METHOD("ballot", handle_ballot, WITH_KEYWORDS,
           "ballot($self, vote, /, *, timeout=None)\n--\n\nWait, and give the ranks whose vote is "
           "true."),
    METHOD("sum", handle_sum, WITH_KEYWORDS,
           "sum($self, value, /, *, timeout=None)\n--\n\nWait, and give the sum, which wraps at 64 "
           "bits."),
    METHOD("min", handle_min, WITH_KEYWORDS,
           "min($self, value, /, *, timeout=None)\n--\n\nWait, and give the smallest value."),
    METHOD("max", handle_max, WITH_KEYWORDS,
           "max($self, value, /, *, timeout=None)\n--\n\nWait, and give the largest value."),
    METHOD("_stream_await", handle_stream_await, WITH_KEYWORDS, NULL),
    METHOD("drain", handle_drain, METH_NOARGS,
           "drain($self, /)\n--\n\nBlock until the waits put on streams have run, and raise if one "
           "failed."),
    METHOD("device_bytes", handle_device, METH_NOARGS,
           "device_bytes($self, /)\n--\n\nThe muster_device for a kernel's argument. Valid until "
           "close() or reset()."),
    { 0 },
};
