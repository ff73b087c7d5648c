/* Python's values as C's and back: arguments, call sites, exceptions and results. */
#include "python/native/native.h"

#include <structmember.h>

struct helpers helpers;

/* Arguments and plain values */

static bool to_range(PyObject *object, long long lowest, long long highest, long long *out)
{
    int overflow;
    *out = PyLong_AsLongLongAndOverflow(object, &overflow);
    if (*out == -1 && PyErr_Occurred())
        return false;
    if (!overflow && *out >= lowest && *out <= highest)
        return true;
    PyErr_Format(PyExc_ValueError, "%R is out of range; use %lld to %lld", object, lowest, highest);
    return false;
}

int to_int32(PyObject *object, void *out)
{
    long long number;
    bool fits = to_range(object, INT32_MIN, INT32_MAX, &number);
    *(int32_t *)out = (int32_t)number;
    return fits;
}

int to_uint32(PyObject *object, void *out)
{
    long long number;
    bool fits = to_range(object, 0, UINT32_MAX, &number);
    *(uint32_t *)out = (uint32_t)number;
    return fits;
}

int to_int64(PyObject *object, void *out)
{
    long long number;
    bool fits = to_range(object, INT64_MIN, INT64_MAX, &number);
    *(int64_t *)out = number;
    return fits;
}

int to_uint64(PyObject *object, void *out)
{
    PyObject *number = PyNumber_Index(object);
    if (!number)
        return false;
    *(uint64_t *)out = PyLong_AsUnsignedLongLong(number);
    Py_DECREF(number);
    if (!PyErr_Occurred())
        return true;
    PyErr_Clear();
    PyErr_Format(PyExc_ValueError, "%R is out of range; use 0 to 2**64 - 1", object);
    return false;
}

bool stream_address(PyObject *stream, const struct handle *handle, void **address)
{
    int device = (handle->owner ? handle->owner : handle)->device;
    uint64_t value = 0;
    PyObject *number = PyLong_CheckExact(stream)
                           ? Py_NewRef(stream)
                           : PyObject_CallFunction(helpers.stream_address, "Oi", stream, device);
    bool fits = number && to_uint64(number, &value);
    Py_XDECREF(number);
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): Python's libraries give streams as numbers. */
    *address = (void *)value;
    return fits;
}

PyObject *tuple_of(const uint64_t *numbers, size_t count)
{
    PyObject *tuple = PyTuple_New((Py_ssize_t)count);
    for (size_t i = 0; tuple && i < count; i++) {
        PyObject *number = PyLong_FromUnsignedLongLong(numbers[i]);
        if (!number || PyTuple_SetItem(tuple, (Py_ssize_t)i, number) < 0)
            Py_CLEAR(tuple);
    }
    return tuple;
}

PyObject *text_of(const char *text)
{
    return PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "backslashreplace");
}

int to_timeout(PyObject *object, void *out)
{
    PyObject *number = PyObject_CallFunctionObjArgs(helpers.timeout_ms, object, NULL);
    int is_done = number && to_uint64(number, out);
    Py_XDECREF(number);
    return is_done;
}

/* Call sites: where in the user's Python code a call came from */

/* What helpers.site_file gave for each file name. Nothing is ever removed. */
static PyObject *files;
static PyObject *co_filename;
static PyObject *f_back;

bool site_init(void)
{
    files = PyDict_New();
    co_filename = PyUnicode_InternFromString("co_filename");
    f_back = PyUnicode_InternFromString("f_back");
    return files && co_filename && f_back;
}

/* The name of the frame's file as bytes, or None if the frame is to be skipped. The reference is
 * borrowed. */
static PyObject *file_of(PyObject *frame)
{
    PyObject *code = (PyObject *)PyFrame_GetCode((PyFrameObject *)frame);
    PyObject *name = PyObject_GetAttr(code, co_filename);
    Py_DECREF(code);
    if (!name)
        return NULL;
    PyObject *file = PyDict_GetItemWithError(files, name);
    if (!file && !PyErr_Occurred()) {
        /* This reference is never dropped. So the bytes stay valid even if another thread replaces
         * the entry in `files` meanwhile. */
        file = PyObject_CallFunctionObjArgs(helpers.site_file, name, NULL);
        if (file && PyDict_SetItem(files, name, file) < 0)
            file = NULL;
    }
    Py_DECREF(name);
    return file;
}

bool site_find(struct site *site)
{
    *site = (struct site){ 0 };
    PyObject *frame = (PyObject *)PyEval_GetFrame();
    if (!frame)
        return true;
    Py_INCREF(frame);
    while (frame != Py_None) {
        PyObject *file = file_of(frame);
        if (file != Py_None) {
            site->file = file ? PyBytes_AsString(file) : NULL;
            site->line = PyFrame_GetLineNumber((PyFrameObject *)frame);
            Py_DECREF(frame);
            return site->file != NULL;
        }
        PyObject *caller = PyObject_GetAttr(frame, f_back);
        Py_DECREF(frame);
        if (!caller)
            return false;
        frame = caller;
    }
    Py_DECREF(frame);
    return true;
}

/* The library's errors as exceptions */

/* A tuple of the verdict's missing ranks. It is empty if `code` is not the verdict's code. */
static PyObject *missing_of(muster_barrier *barrier, muster_code code, uint64_t *generation)
{
    size_t room = 0;
    size_t count = 0;
    muster_info info;
    if (barrier && muster_info_get(barrier, &info) == MUSTER_OK)
        room = (size_t)info.ranks;
    uint64_t *missing = PyMem_Malloc(room * (sizeof *missing + sizeof(int32_t)));
    if (!missing)
        return PyErr_NoMemory();
    int32_t *ranks = (int32_t *)(missing + room);
    if (!room || muster_verdict(barrier, generation, ranks, room, &count) != code)
        *generation = count = 0;
    for (size_t i = 0; i < count; i++)
        missing[i] = (uint64_t)ranks[i];
    PyObject *tuple = tuple_of(missing, count);
    PyMem_Free(missing);
    return tuple;
}

/* Takes the reference to text, which may be NULL. */
static PyObject *raise_with(muster_code code, PyObject *text, muster_barrier *barrier,
                            muster_stamp after)
{
    uint64_t generation = 0;
    struct site site;
    PyObject *missing = text && site_find(&site) ? missing_of(barrier, code, &generation) : NULL;
    if (!missing) {
        Py_XDECREF(text);
        return NULL;
    }
    PyObject *error = PyObject_CallFunction(helpers.make_error, "sNKNyiK", muster_code_name(code),
                                            text, generation, missing, site.file, site.line, after);
    if (error)
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_XDECREF(error);
    return NULL;
}

PyObject *error_raise(muster_code code, muster_barrier *barrier, muster_stamp after)
{
    return raise_with(code, text_of(muster_last_error()), barrier, after);
}

PyObject *error_raise_invalid(const char *text)
{
    return raise_with(MUSTER_E_INVALID, text_of(text), NULL, 0);
}

/* muster.Result. It makes a Python int only when a field is read, since most callers read none. */

struct result {
    PyObject base;
    unsigned long long generation;
    unsigned long long release;
    unsigned long long arrival;
    unsigned long long waited_ns;
};

static PyTypeObject *result_type;

static PyObject *result_repr(struct result *self)
{
    return PyUnicode_FromFormat(
        "Result(generation=%llu, release=%llu, arrival=%llu, waited_ns=%llu)", self->generation,
        self->release, self->arrival, self->waited_ns);
}

PyObject *result_type_new(void)
{
#define FIELD(name, doc)                                                                           \
    {                                                                                              \
#name, T_ULONGLONG, offsetof(struct result, name), READONLY, doc                           \
    }
    static PyMemberDef fields[] = {
        FIELD(generation, "The first is 1."),
        FIELD(release, "The largest arrival stamp, the same for all ranks."),
        FIELD(arrival, "This rank's stamp."),
        FIELD(waited_ns, "How long this rank waited."),
        { 0 },
    };
#undef FIELD
    PyType_Slot slots[] = { { Py_tp_members, fields }, { Py_tp_repr, result_repr }, { 0 } };
    PyType_Spec spec = { .name = "muster.Result",
                         .basicsize = sizeof(struct result),
                         .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
                         .slots = slots };
    result_type = (PyTypeObject *)PyType_FromSpec(&spec);
    return Py_XNewRef((PyObject *)result_type);
}

PyObject *result_new(const muster_result *from)
{
    struct result *result = PyObject_New(struct result, result_type);
    if (result) {
        result->generation = from->generation;
        result->release = from->release;
        result->arrival = from->arrival;
        result->waited_ns = from->waited_ns;
    }
    return (PyObject *)result;
}
