/* The library's errors as exceptions. */
#include "python/native/native.h"

/* Takes the reference to text, which may be NULL. */
static PyObject *raise_with(muster_code code, PyObject *text, muster_barrier *barrier,
                            muster_stamp after)
{
    int32_t ranks[LIMIT_RANKS];
    uint64_t missing[LIMIT_RANKS];
    uint64_t generation = 0;
    size_t count = 0;
    struct site site;
    if (!text || !site_find(&site)) {
        Py_XDECREF(text);
        return NULL;
    }
    if (!barrier || muster_verdict(barrier, &generation, ranks, LIMIT_RANKS, &count) != code)
        generation = count = 0;
    for (size_t i = 0; i < count; i++)
        missing[i] = (uint64_t)ranks[i];
    PyObject *error =
        PyObject_CallFunction(helpers.make_error, "sNKNyiK", muster_code_name(code), text,
                              generation, tuple_of(missing, count), site.file, site.line, after);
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
