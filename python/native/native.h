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
    PyObject *stream_address; /* (any library's stream, the barrier's device) */
    PyObject *timeout_ms;     /* Converts seconds or a timedelta to milliseconds. */
};

extern struct helpers helpers;

/* Converters for the format "O&" of PyArg_ParseTuple(). They raise TypeError or ValueError. */
int to_int32(PyObject *object, void *out);
int to_uint32(PyObject *object, void *out);
int to_int64(PyObject *object, void *out);
int to_uint64(PyObject *object, void *out);
int to_timeout(PyObject *object, void *out); /* In milliseconds, and 0 for None. */

struct handle;

/* The address of any library's stream. "current" is PyTorch's on the handle's device. */
bool stream_address(PyObject *stream, const struct handle *handle, void **address);

/* Numbers as a tuple. */
PyObject *tuple_of(const uint64_t *numbers, size_t count);

/* A str from libmuster's text, which need not be valid UTF-8. */
PyObject *text_of(const char *text);

struct site {
    /* Never freed, since libmuster knows a file's name by its address. May be NULL. */
    const char *file;
    int line;
};

bool site_init(void);

/* Finds the innermost frame of the user's code. */
bool site_find(struct site *site);

/* error_raise() raises libmuster's last error, and its barrier may be NULL. error_raise_invalid()
 * raises InvalidError with this text. Both give NULL. */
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
    /* In a channel's handle: the barrier's own handle, to which this holds a reference. Else
     * NULL. */
    struct handle *owner;
    uint32_t channel;
    muster_token token; /* The token of the newest arrival that was left to await. */

    /* The fields below are used only in a barrier's own handle, and not in those of its
     * channels. */
    muster_barrier *barrier;
    bool is_open;           /* Atomic, for waiters to read without the GIL. */
    bool close_was_called;  /* Tells a reset that another thread closed the barrier meanwhile. */
    int device;             /* Negative: it has no GPU. */
    bool has_wait_timeouts; /* Some wait has had a timeout of its own. */
    unsigned users; /* Calls under way. The last one closes the barrier if is_open is false. */
};

/* One call of the library, during which the barrier is not freed. */
struct use {
    struct handle *owner;
    muster_barrier *barrier;
    /* For the exception of a wait for a mark: after an overrun, the stamp to go on from. */
    muster_stamp after;
};

bool use_begin(struct use *use, struct handle *handle);

/* As use_begin(), but refuses a barrier that has no GPU if `needs_gpu`. */
bool use_begin_on(struct use *use, struct handle *handle, bool needs_gpu);

/* Call it before every call that arrives. It sets the timeout of that one wait, where 0 means the
 * barrier's timeout. */
void use_set_timeout(const struct use *use, uint64_t timeout_ms);

/* As use_begin(), for a wait that carries a word. Also sets its timeout and the user's call
 * site. */
bool use_begin_word(struct use *use, struct handle *handle, uint64_t timeout_ms);

/* Ends the use, and raises if `code` is a failure. Gives true for MUSTER_OK and MUSTER_PENDING,
 * unless a signal handler has raised. */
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

/* Makes the type Handle, with more_methods besides its own. That list ends with a zeroed entry. */
PyObject *handle_type_new(const PyMethodDef *more_methods);

/* waits.c */

extern const PyMethodDef wait_methods[];

#endif
