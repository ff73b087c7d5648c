/* A handle's life. No call of Python's, in any order and from any thread, may reach a freed seat.
 */
#include "python/native/native.h"

#include <unistd.h>

#include "common/util/clock.h"

#define SIGNAL_PERIOD_NS (20 * NS_PER_MS)
#define MOST_METHODS 64
#define CLOSED "the barrier is closed; open a new one"

/* The flag carries no data, so relaxed is enough. */
static bool is_open(const struct handle *owner)
{
    return __atomic_load_n(&owner->is_open, __ATOMIC_RELAXED);
}

static void open_set(struct handle *owner, bool value)
{
    __atomic_store_n(&owner->is_open, value, __ATOMIC_RELAXED);
}

/* Runs in a blocked thread, without the GIL. Python handles signals only in the main thread, and an
 * exception from a handler stays set there for use_end() to find. */
static int should_cancel(void *owner)
{
    static _Thread_local uint64_t looked_ns;
    if (!is_open(owner))
        return true;
    uint64_t now_ns = clock_monotonic_ns();
    if (now_ns - looked_ns < SIGNAL_PERIOD_NS)
        return false;
    looked_ns = now_ns;
    if (gettid() != getpid())
        return false;
    PyGILState_STATE state = PyGILState_Ensure();
    bool was_raised = PyErr_Occurred() || PyErr_CheckSignals() < 0;
    PyGILState_Release(state);
    return was_raised;
}

static void barrier_adopt(struct handle *owner, muster_barrier *barrier, bool is_on_gpu)
{
    muster_cancel_when(barrier, should_cancel, owner);
    owner->barrier = barrier;
    owner->is_on_gpu = is_on_gpu;
    open_set(owner, true);
}

static void barrier_free_if_due(struct handle *owner)
{
    muster_barrier *barrier = owner->barrier;
    if (!barrier || owner->users || is_open(owner))
        return;
    owner->barrier = NULL;
    PyThreadState *saved = PyEval_SaveThread();
    muster_close(barrier);
    PyEval_RestoreThread(saved);
}

bool use_begin_on(struct use *use, struct handle *handle, bool needs_gpu)
{
    struct handle *owner = handle->owner ? handle->owner : handle;
    *use = (struct use){ .owner = owner, .barrier = owner->barrier };
    muster_code code = MUSTER_OK;
    if (!is_open(owner))
        error_raise_invalid(CLOSED);
    else if (needs_gpu && !owner->is_on_gpu)
        error_raise_invalid(
            "this barrier has no GPU; open it with device=, as in Barrier(name, device=0)");
    else if (handle->channel &&
             (code = muster_channel(owner->barrier, handle->channel, &use->barrier)) != MUSTER_OK)
        error_raise(code, NULL, 0);
    else
        return ++owner->users > 0;
    return false;
}

bool use_begin(struct use *use, struct handle *handle)
{
    return use_begin_on(use, handle, false);
}

void use_set_timeout(const struct use *use, uint64_t timeout_ms)
{
    use->owner->has_wait_timeouts |= timeout_ms != 0;
    if (use->owner->has_wait_timeouts)
        binding_set_timeout(use->barrier, timeout_ms);
}

bool use_begin_word(struct use *use, struct handle *handle, uint64_t timeout_ms)
{
    struct site site;
    if (!site_find(&site) || !use_begin(use, handle))
        return false;
    use_set_timeout(use, timeout_ms);
    muster_at(use->barrier, site.file, site.line);
    return true;
}

bool use_end(struct use *use, muster_code code)
{
    bool is_fine = code == MUSTER_OK || code == MUSTER_PENDING;
    if (PyErr_Occurred())
        is_fine = false;
    else if (code == MUSTER_E_CANCELLED && !is_open(use->owner))
        error_raise_invalid("the barrier was closed during this wait");
    else if (!is_fine)
        error_raise(code, use->barrier, use->after);
    use->owner->users--;
    barrier_free_if_due(use->owner);
    return is_fine;
}

static PyObject *handle_open(struct handle *self, PyObject *arguments)
{
    muster_options o = MUSTER_OPTIONS_INIT;
    int device;
    int mode;
    if (!PyArg_ParseTuple(arguments, "szz#O&O&O&O&iO&O&O&O&O&O&O&", &o.name, &o.job, &o.socket,
                          &(Py_ssize_t){ 0 }, to_int32, &o.rank, to_int32, &o.ranks, to_int32,
                          &o.host_rank, to_int32, &o.host_ranks, &mode, to_uint64, &o.timeout_ms,
                          to_uint32, &o.channels, to_uint32, &o.this_host, to_uint32, &o.fatal,
                          to_uint32, &o.recover, to_uint64, &o.launch_id, to_int32, &device))
        return NULL;
    if (self->barrier || self->owner || self->users)
        return error_raise_invalid("this barrier is open already; make a new one");
    if (device >= 0 && !gpu.open)
        return error_raise_invalid("no GPU library is loaded");
    o.mode = (muster_mode)mode;
    muster_barrier *barrier;
    self->users++;
    muster_code code =
        WITHOUT_GIL(device < 0 ? muster_open(&o, &barrier) : gpu.open(&o, device, &barrier));
    self->users--;
    if (code != MUSTER_OK)
        return error_raise(code, NULL, 0);
    barrier_adopt(self, barrier, device >= 0);
    Py_RETURN_NONE;
}

static PyObject *handle_close(struct handle *self, PyObject *unused)
{
    (void)unused;
    open_set(self, false);
    barrier_free_if_due(self);
    Py_RETURN_NONE;
}

static PyObject *handle_give_reason(struct handle *self, PyObject *arguments)
{
    const char *reason;
    if (!PyArg_ParseTuple(arguments, "y", &reason))
        return NULL;
    if (is_open(self))
        binding_give_reason(self->barrier, reason);
    Py_RETURN_NONE;
}

static PyObject *handle_set_timeout(struct handle *self, PyObject *timeout)
{
    uint64_t timeout_ms;
    struct use use;
    if (!to_timeout(timeout, &timeout_ms) || !use_begin(&use, self))
        return NULL;
    return use_end(&use, muster_set_timeout(use.barrier, timeout_ms)) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *handle_set_wait_timeout(struct handle *self, PyObject *timeout)
{
    uint64_t timeout_ms;
    struct use use;
    if (!to_timeout(timeout, &timeout_ms) || !use_begin(&use, self))
        return NULL;
    use_set_timeout(&use, timeout_ms);
    return use_end(&use, MUSTER_OK) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *handle_is_open(struct handle *self, PyObject *unused)
{
    (void)unused;
    return PyBool_FromLong(is_open(self->owner ? self->owner : self));
}

static PyObject *handle_reset(struct handle *self, PyObject *arguments)
{
    int32_t rank;
    int32_t ranks;
    if (!PyArg_ParseTuple(arguments, "O&O&", to_int32, &rank, to_int32, &ranks))
        return NULL;
    if (self->owner)
        return error_raise_invalid("a channel cannot be reset alone; reset its barrier");
    if (!is_open(self))
        return error_raise_invalid(CLOSED);
    if (self->users)
        return error_raise_invalid("another call is using this barrier; let it end before a reset");
    /* Nothing may overlap a reset, so other threads find the barrier closed meanwhile. */
    muster_barrier *barrier = self->barrier;
    open_set(self, false);
    self->users++;
    muster_code code = WITHOUT_GIL(muster_reset(&barrier, rank, ranks));
    self->users--;
    barrier_adopt(self, barrier, self->is_on_gpu);
    return code == MUSTER_OK ? Py_NewRef(Py_None) : error_raise(code, NULL, 0);
}

/* Of the same class, and not open. */
static struct handle *handle_like(struct handle *self)
{
    return (struct handle *)PyType_GenericAlloc(Py_TYPE((PyObject *)self), 0);
}

static PyObject *handle_split(struct handle *self, PyObject *arguments)
{
    int32_t colour;
    int32_t key;
    uint64_t timeout_ms;
    struct use use;
    if (!PyArg_ParseTuple(arguments, "O&O&O&", to_int32, &colour, to_int32, &key, to_timeout,
                          &timeout_ms) ||
        !use_begin_word(&use, self, timeout_ms))
        return NULL;
    muster_barrier *barrier;
    muster_code code = WITHOUT_GIL(muster_split(use.barrier, colour, key, &barrier));
    struct handle *group = use_end(&use, code) && barrier ? handle_like(self) : NULL;
    if (group) {
        barrier_adopt(group, barrier, use.owner->is_on_gpu);
        return (PyObject *)group;
    }
    muster_close(barrier);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *handle_channel(struct handle *self, PyObject *number)
{
    uint32_t index;
    struct use use;
    muster_barrier *unused;
    if (!to_uint32(number, &index) || !use_begin(&use, self) ||
        !use_end(&use, muster_channel(use.barrier, index, &unused)))
        return NULL;
    if (index == 0)
        return Py_NewRef((PyObject *)use.owner);
    struct handle *channel = handle_like(self);
    if (channel) {
        channel->owner = (struct handle *)Py_NewRef((PyObject *)use.owner);
        channel->channel = index;
    }
    return (PyObject *)channel;
}

static void handle_free(struct handle *self)
{
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    open_set(self, false);
    barrier_free_if_due(self);
    Py_XDECREF((PyObject *)self->owner);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF((PyObject *)type);
}

static PyMethodDef life_methods[] = {
    METHOD("_open", handle_open, METH_VARARGS, NULL),
    METHOD("_is_open", handle_is_open, METH_NOARGS, NULL),
    METHOD("_give_reason", handle_give_reason, METH_VARARGS, NULL),
    METHOD("_set_wait_timeout", handle_set_wait_timeout, METH_O, NULL),
    METHOD("set_timeout", handle_set_timeout, METH_O,
           "set_timeout($self, timeout, /)\n--\n\nChange this rank's timeout, on all channels. "
           "None gives the open's again."),
    METHOD("_reset", handle_reset, METH_VARARGS, NULL),
    METHOD("_split", handle_split, METH_VARARGS, NULL),
    METHOD("channel", handle_channel, METH_O,
           "channel($self, index, /)\n--\n\nOne of the independent barriers that were opened with "
           "channels=."),
    METHOD("close", handle_close, METH_NOARGS,
           "close($self, /)\n--\n\nLeave, and end the waits of other threads. On a channel it does "
           "nothing."),
    { 0 },
};

PyObject *handle_type_new(void)
{
    static PyMethodDef methods[MOST_METHODS + 1];
    const PyMethodDef *topics[] = { life_methods, wait_methods, word_methods, report_methods,
                                    gpu_methods };
    size_t count = 0;
    for (size_t i = 0; i < sizeof topics / sizeof topics[0]; i++)
        for (const PyMethodDef *method = topics[i]; method->ml_name && count < MOST_METHODS;
             method++)
            methods[count++] = *method;
    PyType_Slot slots[] = { { Py_tp_dealloc, handle_free }, { Py_tp_methods, methods }, { 0 } };
    PyType_Spec spec = { .name = "muster._native.Handle",
                         .basicsize = sizeof(struct handle),
                         .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
                         .slots = slots };
    return PyType_FromSpec(&spec);
}
