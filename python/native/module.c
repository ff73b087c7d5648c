/* The module's own functions, and its initialization. */
#include "python/native/native.h"

#include "common/ipc/socket.h"

static PyObject *helpers_set(PyObject *module, PyObject *arguments)
{
    (void)module;
    if (!PyArg_ParseTuple(arguments, "OOOO", &helpers.make_error, &helpers.site_file,
                          &helpers.stream_address, &helpers.timeout_ms))
        return NULL;
    Py_INCREF(arguments); /* The tuple is never freed, which keeps the helpers alive. */
    Py_RETURN_NONE;
}

static PyObject *on_demand_socket(PyObject *module, PyObject *unused)
{
    (void)module;
    (void)unused;
    char path[SOCKET_PATH_SIZE];
    socket_on_demand_path(path);
    return PyUnicode_DecodeFSDefault(path);
}

static PyObject *launcher_covers(PyObject *module, PyObject *number)
{
    (void)module;
    int32_t ranks;
    return to_int32(number, &ranks) ? PyBool_FromLong(binding_launcher_covers(ranks)) : NULL;
}

static PyObject *launcher_job(PyObject *module, PyObject *unused)
{
    (void)module;
    (void)unused;
    char job[LIMIT_NAME + 1];
    PyThreadState *saved = PyEval_SaveThread();
    binding_launcher_job(job);
    PyEval_RestoreThread(saved);
    return text_of(job);
}

static PyObject *watched_job(PyObject *module, PyObject *unused)
{
    (void)module;
    (void)unused;
    return text_of(binding_watched_job());
}

static PyObject *launcher_place(PyObject *module, PyObject *unused)
{
    (void)module;
    (void)unused;
    struct binding_place place = binding_launcher_place();
    return Py_BuildValue("iii", place.rank, place.ranks, place.host_ranks);
}

static PyObject *note_exit(PyObject *module, PyObject *unused)
{
    (void)module;
    (void)unused;
    binding_note_exit(0);
    Py_RETURN_NONE;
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
    METHOD("on_demand_socket", on_demand_socket, METH_NOARGS, NULL),
    METHOD("launcher_covers", launcher_covers, METH_O, NULL),
    METHOD("launcher_job", launcher_job, METH_NOARGS, NULL),
    METHOD("watched_job", watched_job, METH_NOARGS, NULL),
    METHOD("launcher_place", launcher_place, METH_NOARGS, NULL),
    METHOD("note_exit", note_exit, METH_NOARGS, NULL),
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

static const char *const terms[TERMS] = {
    [TERM_ARRIVE] = "arrive()",
    [TERM_AWAIT] = "wait_for()",
    [TERM_STREAM_AWAIT] = "wait_for(stream=...)",
    [TERM_HOST_OPEN] = "device=None",
    [TERM_GPU_OPEN] = "device=",
    [TERM_ANY_RANK] = "rank=None",
    [TERM_RANK] = "rank=",
    [TERM_RANK_AND_RANKS] = "rank= and ranks=",
    [TERM_THIS_HOST] = "this_host=True",
};

/* NOLINTBEGIN(readability-identifier-naming): Python looks for this name. */
PyMODINIT_FUNC PyInit__native(void);

PyMODINIT_FUNC PyInit__native(void)
{
    static PyModuleDef definition = { PyModuleDef_HEAD_INIT, .m_name = "muster._native",
                                      .m_size = -1, .m_methods = functions };
    binding_set_terms(terms);
    PyObject *module = site_init() ? PyModule_Create(&definition) : NULL;
    if (module && type_add(module, "Handle", handle_type_new(wait_methods)) &&
        type_add(module, "Result", result_type_new()) &&
        PyModule_AddStringConstant(module, "version", muster_version()) == 0)
        return module;
    Py_XDECREF(module);
    return NULL;
}
/* NOLINTEND(readability-identifier-naming) */
