/* muster.Result. It makes Python's numbers only when asked, since most callers never do. */
#include "python/native/native.h"

#include <structmember.h>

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
