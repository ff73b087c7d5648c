/* The GPU library, which is loaded only when a barrier asks for a device. */
#include "python/native/native.h"

#include <dlfcn.h>

struct gpu gpu;

static bool calls_find(void *library, struct gpu *calls)
{
    bool has_all = true;
#define FIND(name) has_all = has_all && (calls->name = dlsym(library, "muster_gpu_" #name)) != NULL;
    GPU_CALLS(FIND)
#undef FIND
    return has_all;
}

/* Gives None if the library sees a device and is now the process's, or else why not. */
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

static PyObject *handle_stream_await(struct handle *self, PyObject *object)
{
    struct stream stream = { 0 };
    struct use use;
    if (!to_stream(object, &stream) || !use_begin_on(&use, self, true))
        return NULL;
    return use_end(&use, WITHOUT_GIL(gpu.await(use.barrier, stream.address))) ? Py_NewRef(Py_None)
                                                                              : NULL;
}

static PyObject *handle_drain(struct handle *self, PyObject *unused)
{
    (void)unused;
    struct use use;
    if (!use_begin_on(&use, self, true))
        return NULL;
    return use_end(&use, WITHOUT_GIL(gpu.drain(use.barrier))) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *handle_device(struct handle *self, PyObject *unused)
{
    (void)unused;
    struct use use;
    muster_device device;
    if (!use_begin_on(&use, self, true) ||
        !use_end(&use,
                 WITHOUT_GIL(gpu.device_of_version(use.barrier, &device, MUSTER_DEVICE_VERSION))))
        return NULL;
    return PyBytes_FromStringAndSize((const char *)&device, sizeof device);
}

PyMethodDef gpu_methods[] = {
    METHOD("_stream_await", handle_stream_await, METH_O, NULL),
    METHOD("drain", handle_drain, METH_NOARGS,
           "drain($self, /)\n--\n\nBlock until the waits put on streams have run, and raise if one "
           "failed."),
    METHOD("device_bytes", handle_device, METH_NOARGS,
           "device_bytes($self, /)\n--\n\nThe muster_device for a kernel's argument. Valid until "
           "close() or reset()."),
    { 0 },
};
