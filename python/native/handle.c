/* Opening, using and closing a handle, and reading its state. No call from Python, in any order and
 * from any thread, may reach a freed barrier. */
#include "python/native/native.h"

#include <dlfcn.h>
#include <unistd.h>

#include "common/util/clock.h"
#include "common/util/process.h"

/* The GPU library, which is loaded only when a barrier asks for a device. */

struct gpu gpu;

static bool calls_find(void *library, struct gpu *calls)
{
    bool has_all = true;
#define FIND(name) has_all = has_all && (calls->name = dlsym(library, "muster_gpu_" #name)) != NULL;
    GPU_CALLS(FIND)
#undef FIND
    return has_all;
}

/* Loads the GPU library at `path` for the whole process, if it sees a device. Gives None once a
 * library is loaded, or else a str that says why this one was not. */
PyObject *gpu_load(PyObject *module, PyObject *path)
{
    (void)module;
    if (gpu.open)
        Py_RETURN_NONE;
    const char *file = PyBytes_AsString(path);
    if (!file)
        return NULL;
    struct gpu calls;
    int count;
    void *library = dlopen(file, RTLD_NOW | RTLD_LOCAL);
    if (!library || !calls_find(library, &calls))
        return text_of(dlerror());
    if (WITHOUT_GIL(calls.count(&count)) != MUSTER_OK)
        return text_of(muster_last_error());
    if (!gpu.open)
        gpu = calls;
    Py_RETURN_NONE;
}

/* Using a handle */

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

/* libmuster calls this in a blocked thread, without the GIL. It cancels the wait if the barrier was
 * closed or a signal handler raises. Python runs handlers only in the main thread, and their
 * exception stays set there for use_end() to find. */
static int should_cancel(void *owner)
{
    static _Thread_local uint64_t checked_ns;
    if (!is_open(owner))
        return true;
    uint64_t now_ns = clock_monotonic_ns();
    if (now_ns - checked_ns < SIGNAL_PERIOD_NS)
        return false;
    checked_ns = now_ns;
    if (process_thread_id() != getpid())
        return false;
    PyGILState_STATE state = PyGILState_Ensure();
    bool was_raised = PyErr_Occurred() || PyErr_CheckSignals() < 0;
    PyGILState_Release(state);
    return was_raised;
}

static void barrier_adopt(struct handle *owner, muster_barrier *barrier, int device)
{
    muster_cancel_when(barrier, should_cancel, owner);
    owner->barrier = barrier;
    owner->device = device;
    open_set(owner, true);
}

static void barrier_close_if_unused(struct handle *owner)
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
    else if (needs_gpu && owner->device < 0)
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
    barrier_close_if_unused(use->owner);
    return is_fine;
}

PyObject *use_end_none(struct use *use, muster_code code)
{
    return use_end(use, code) ? Py_NewRef(Py_None) : NULL;
}

/* Opening and closing */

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
    barrier_adopt(self, barrier, device);
    Py_RETURN_NONE;
}

static PyObject *handle_close(struct handle *self, PyObject *unused)
{
    (void)unused;
    self->close_was_called = true;
    open_set(self, false);
    barrier_close_if_unused(self);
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
    return use_end_none(&use, muster_set_timeout(use.barrier, timeout_ms));
}

static PyObject *handle_set_wait_timeout(struct handle *self, PyObject *timeout)
{
    uint64_t timeout_ms;
    struct use use;
    if (!to_timeout(timeout, &timeout_ms) || !use_begin(&use, self))
        return NULL;
    use_set_timeout(&use, timeout_ms);
    return use_end_none(&use, MUSTER_OK);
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
    self->close_was_called = false;
    self->users++;
    muster_code code = WITHOUT_GIL(muster_reset(&barrier, rank, ranks));
    self->users--;
    barrier_adopt(self, barrier, self->device);
    PyObject *result = code == MUSTER_OK ? Py_NewRef(Py_None) : error_raise(code, NULL, 0);
    open_set(self, !self->close_was_called);
    barrier_close_if_unused(self);
    return result;
}

/* A new handle of the same class, which is not open. */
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
        barrier_adopt(group, barrier, use.owner->device);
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
    barrier_close_if_unused(self);
    Py_XDECREF((PyObject *)self->owner);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF((PyObject *)type);
}

/* Reading a handle's state. Tuples follow the fields of the dataclasses in muster/_barrier.py. */

static PyObject *handle_info(struct handle *self, PyObject *unused)
{
    (void)unused;
    struct use use;
    if (!use_begin(&use, self))
        return NULL;
    muster_info info;
    PyObject *fields = NULL;
    muster_code code = muster_info_get(use.barrier, &info);
    if (code == MUSTER_OK)
        fields = Py_BuildValue("NNiisNIIiidi", text_of(info.job), text_of(info.name), info.rank,
                               info.ranks, muster_mode_name(info.mode), text_of(info.note),
                               info.channel, info.channels, info.group, info.groups,
                               (double)info.timeout_ms / 1000, info.host_ranks);
    return use_end(&use, code) ? fields : NULL;
}

static PyObject *snapshot_fields(const muster_snapshot *snapshot)
{
    const muster_status *status = muster_snapshot_status(snapshot);
    uint64_t *arrivals = PyMem_Malloc(2 * (size_t)status->ranks * sizeof *arrivals);
    if (!arrivals)
        return PyErr_NoMemory();
    uint64_t *missing = arrivals + status->ranks;
    size_t count = 0;
    for (int32_t rank = 0; rank < status->ranks; rank++) {
        arrivals[rank] = muster_snapshot_arrival(snapshot, rank);
        if (muster_snapshot_is_missing(snapshot, rank))
            missing[count++] = (uint64_t)rank;
    }
    PyObject *fields =
        Py_BuildValue("KiiNsNNN", status->generation, status->arrived_count, status->total_count,
                      PyBool_FromLong(status->is_complete), muster_mode_name(status->mode),
                      tuple_of(missing, count), text_of(muster_snapshot_text(snapshot)),
                      tuple_of(arrivals, (size_t)status->ranks));
    PyMem_Free(arrivals);
    return fields;
}

static PyObject *handle_snapshot(struct handle *self, PyObject *unused)
{
    (void)unused;
    struct use use;
    muster_snapshot *snapshot = NULL;
    if (!use_begin(&use, self))
        return NULL;
    PyObject *fields = use_end(&use, muster_snapshot_take(use.barrier, &snapshot))
                           ? snapshot_fields(snapshot)
                           : NULL;
    muster_snapshot_free(snapshot);
    return fields;
}

static PyObject *handle_metrics(struct handle *self, PyObject *number)
{
    uint32_t kind;
    struct use use;
    muster_metrics m;
    if (!to_uint32(number, &kind) || !use_begin(&use, self) ||
        !use_end(&use, WITHOUT_GIL(muster_metrics_get(use.barrier, (muster_kind)kind, &m))))
        return NULL;
    return Py_BuildValue("KKKKKK", m.count, m.sampled, m.mean_ns, m.p50_ns, m.p99_ns, m.max_ns);
}

static PyObject *handle_check(struct handle *self, PyObject *unused)
{
    (void)unused;
    struct use use;
    return use_begin(&use, self) ? use_end_none(&use, muster_check(use.barrier)) : NULL;
}

/* The type */

static const PyMethodDef own_methods[] = {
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
    METHOD("_info", handle_info, METH_NOARGS, NULL),
    METHOD("_snapshot", handle_snapshot, METH_NOARGS, NULL),
    METHOD("_metrics", handle_metrics, METH_O, NULL),
    METHOD("check", handle_check, METH_NOARGS,
           "check($self, /)\n--\n\nRaise the verdict if the barrier is broken. Does not block."),
    { 0 },
};

PyObject *handle_type_new(const PyMethodDef *more_methods)
{
    static PyMethodDef methods[MOST_METHODS + 1];
    const PyMethodDef *topics[] = { own_methods, more_methods };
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
