#include "python/native/native.h"

#include "proto/call.h"
#include "proto/incident.h"

struct helpers helpers;

static PyObject *helpers_set(PyObject *module, PyObject *arguments)
{
    (void)module;
    if (!PyArg_ParseTuple(arguments, "OOO", &helpers.make_error, &helpers.site_file,
                          &helpers.stream_address))
        return NULL;
    Py_INCREF(arguments); /* Keeps all three for good. */
    Py_RETURN_NONE;
}

static PyObject *user_socket(PyObject *module, PyObject *unused)
{
    (void)module;
    (void)unused;
    char path[CALL_PATH_SIZE];
    call_user_socket(path);
    return PyUnicode_DecodeFSDefault(path);
}

static PyObject *user_state(PyObject *module, PyObject *unused)
{
    (void)module;
    (void)unused;
    char path[PATH_MAX];
    return incident_user_state(path) ? PyUnicode_DecodeFSDefault(path) : Py_NewRef(Py_None);
}

static PyObject *stamp_text(PyObject *module, PyObject *number)
{
    (void)module;
    muster_stamp stamp;
    char text[MUSTER_STAMP_TEXT_SIZE];
    return to_uint64(number, &stamp) ? text_of(muster_stamp_text(stamp, text)) : NULL;
}

static PyMethodDef functions[] = {
    METHOD("set_helpers", helpers_set, METH_VARARGS, NULL),
    METHOD("load_gpu", gpu_load, METH_O, NULL),
    METHOD("user_socket", user_socket, METH_NOARGS, NULL),
    METHOD("user_state", user_state, METH_NOARGS, NULL),
    METHOD("stamp_text", stamp_text, METH_O,
           "stamp_text($module, stamp, /)\n--\n\nA stamp's UTC time and counter."),
    { 0 },
};

/* Takes the reference to the type, which may be NULL. */
static bool type_add(PyObject *module, const char *name, PyObject *type)
{
    bool is_added = PyModule_AddObjectRef(module, name, type) == 0;
    Py_XDECREF(type);
    return is_added;
}

/* NOLINTBEGIN(readability-identifier-naming): Python looks for this name. */
PyMODINIT_FUNC PyInit__native(void);

PyMODINIT_FUNC PyInit__native(void)
{
    static PyModuleDef definition = { PyModuleDef_HEAD_INIT, .m_name = "muster._native",
                                      .m_size = -1, .m_methods = functions };
    PyObject *module = site_init() ? PyModule_Create(&definition) : NULL;
    if (module && type_add(module, "Handle", handle_type_new()) &&
        type_add(module, "Result", result_type_new()) &&
        PyModule_AddStringConstant(module, "version", muster_version()) == 0)
        return module;
    Py_XDECREF(module);
    return NULL;
}
/* NOLINTEND(readability-identifier-naming) */
