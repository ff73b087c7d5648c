/* Finds the place in the user's Python code that a call came from. */
#include "python/native/native.h"

static PyObject *files; /* What helpers.site_file gave for each name. Nothing is ever removed. */
static PyObject *co_filename;
static PyObject *f_back;

bool site_init(void)
{
    files = PyDict_New();
    co_filename = PyUnicode_InternFromString("co_filename");
    f_back = PyUnicode_InternFromString("f_back");
    return files && co_filename && f_back;
}

/* Borrowed: bytes or None. */
static PyObject *file_of(PyObject *frame)
{
    PyObject *code = (PyObject *)PyFrame_GetCode((PyFrameObject *)frame);
    PyObject *name = PyObject_GetAttr(code, co_filename);
    Py_DECREF(code);
    if (!name)
        return NULL;
    PyObject *file = PyDict_GetItemWithError(files, name);
    if (!file && !PyErr_Occurred()) {
        /* This reference is never dropped, so the text outlasts a race for the same name too. */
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
