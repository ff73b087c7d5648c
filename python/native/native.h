/* muster._native: the calls of libmuster, for the package's Barrier class to inherit. It keeps to
 * Python's stable ABI. Functions that give NULL or false have set an exception, and all need the
 * GIL unless they say otherwise. Include this first, as Python.h asks. */
#ifndef PYTHON_NATIVE_H
#define PYTHON_NATIVE_H

#define PY_SSIZE_T_CLEAN
#define Py_LIMITED_API 0x030a0000 /* NOLINT(readability-identifier-naming): Python's name. */
#define MUSTER_NO_CALL_SITES
#include <Python.h>
#include <muster/gpu.h>
#include <stdbool.h>

#include "client/binding.h"

/* For PyMethodDef, whose field has one type for all kinds of function. */
#define METHOD(name, function, flags, doc)                                                         \
    {                                                                                              \
        name, (PyCFunction)(void (*)(void))(function), flags, doc                                  \
    }

/* convert.c */

/* Functions that the package's Python side provides. */
struct helpers {
    PyObject *make_error;     /* (code, text, generation, missing, file, line, after) */
    PyObject *site_file;      /* A source file's name as bytes, or None to skip its frames. */
    PyObject *stream_address; /* Of any library's stream object. */
    PyObject *timeout_ms;     /* Of seconds or a timedelta. */
};

extern struct helpers helpers;

/* Converters for "O&". They raise TypeError or ValueError. */
int to_int32(PyObject *object, void *out);
int to_uint32(PyObject *object, void *out);
int to_int64(PyObject *object, void *out);
int to_uint64(PyObject *object, void *out);
int to_timeout(PyObject *object, void *out); /* In milliseconds, and 0 for None. */

struct stream {
    bool is_given;
    void *address;
};

int to_stream(PyObject *object, void *out);

/* Numbers as a tuple. */
PyObject *tuple_of(const uint64_t *numbers, size_t count);

/* Library text, which need not be UTF-8. */
PyObject *text_of(const char *text);

struct site {
    const char *file; /* Lasts for ever, since the library knows files by address. May be NULL. */
    int line;
};

bool site_init(void);

/* Finds the innermost frame of the user's code. */
bool site_find(struct site *site);

/* Raises what the library has just said. barrier may be NULL. Both give NULL. */
PyObject *error_raise(muster_code code, muster_barrier *barrier, muster_stamp after);
PyObject *error_raise_invalid(const char *text);

PyObject *result_type_new(void);
PyObject *result_new(const muster_result *from);

/* handle.c */

/* The calls of libmuster-cuda or -hip, once one is loaded. */
#define GPU_CALLS(each)                                                                            \
    each(count) each(open) each(wait_at) each(wait_relaxed) each(arrive) each(await)               \
        each(arrive_and_drop) each(mark_at) each(drain) each(device_of_version)

struct gpu {
#define DECLARE(name) typeof(muster_gpu_##name) *name; /* NOLINT(bugprone-macro-parentheses) */
    GPU_CALLS(DECLARE)
#undef DECLARE
};

extern struct gpu gpu;

PyObject *gpu_load(PyObject *module, PyObject *path);

struct handle {
    PyObject base;
    struct handle *owner; /* Of a channel: its barrier's handle, to which it holds a reference. */
    uint32_t channel;
    muster_token token; /* Of the newest arrival that was left to await. */

    /* The rest is used only in a barrier's own handle, which its channels call their owner. */
    muster_barrier *barrier;
    bool is_open; /* Atomic, for waiters to read without the GIL. */
    bool is_on_gpu;
    bool has_wait_timeouts; /* Some wait has had one of its own. */
    unsigned users; /* Calls under way. The last one closes the barrier if is_open is false. */
};

/* One call of the library, during which the barrier is not freed. */
struct use {
    struct handle *owner;
    muster_barrier *barrier;
    muster_stamp after; /* For the error, after an overrun of marks. */
};

bool use_begin(struct use *use, struct handle *handle);

/* As use_begin(), but refuses a barrier that has no GPU if `needs_gpu`. */
bool use_begin_on(struct use *use, struct handle *handle, bool needs_gpu);

/* Before every call that arrives: gives that wait its own timeout, or with 0 the barrier's. */
void use_set_timeout(const struct use *use, uint64_t timeout_ms);

/* As use_begin() for a call with a word, which gets its timeout and the user's call site. */
bool use_begin_word(struct use *use, struct handle *handle, uint64_t timeout_ms);

/* Raises for a failure. True after OK and PENDING. */
bool use_end(struct use *use, muster_code code);

/* As use_end(), for a method that gives None. */
PyObject *use_end_none(struct use *use, muster_code code);

/* Runs a call that may block, and lets other threads run meanwhile. */
#define WITHOUT_GIL(call)                                                                          \
    __extension__({                                                                                \
        PyThreadState *saved = PyEval_SaveThread();                                                \
        muster_code given = (call);                                                                \
        PyEval_RestoreThread(saved);                                                               \
        given;                                                                                     \
    })

/* The list of further methods ends with a zeroed one. */
PyObject *handle_type_new(const PyMethodDef *more_methods);

/* waits.c */

extern const PyMethodDef wait_methods[];

#endif
