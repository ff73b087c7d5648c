/* A puppet that plays NCCL: it loads a profiler plugin, and gives it events. Contexts and handles
 * pass through the test as numbers. */
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "adapters/nccl_profiler.h"
#include "puppet.h"

static void *library;
static const struct nccl_profiler *plugin;
static int communicators, event_types;

static void *pointer_of(struct puppet_call *call, const char *key)
{
    return (void *)(uintptr_t)puppet_uint(call, key, 0);
}

static muster_code code_of(int status)
{
    return status ? MUSTER_E_INVALID : MUSTER_OK;
}

static muster_code do_init(struct puppet_call *call)
{
    if (!communicators++) {
        library = dlopen(getenv("NCCL_PROFILER_PLUGIN"), RTLD_NOW | RTLD_LOCAL);
        plugin = library ? dlsym(library, NCCL_PROFILER_SYMBOL) : NULL;
    }
    if (!plugin)
        puppet_die("cannot load the plugin: %s", dlerror());
    void *context = NULL;
    int status =
        plugin->init(&context, &event_types, puppet_text(call, "name", NULL),
                     puppet_uint(call, "hash", 1), (int)puppet_int(call, "hosts", 1),
                     (int)puppet_int(call, "ranks", 2), (int)puppet_int(call, "rank", 0), NULL);
    puppet_put_uint(call, "context", (uintptr_t)context);
    puppet_put_int(call, "event_types", event_types);
    return code_of(status);
}

/* NCCL's names are constants, so equal ones have one address. */
static const char *function_of(struct puppet_call *call)
{
    static const char *const names[] = { "AllReduce", "AllGather", "ReduceScatter", "Send",
                                         "Recv" };
    const char *given = puppet_text(call, "function", "");
    for (size_t i = 0; i < sizeof names / sizeof names[0]; i++)
        if (strcmp(names[i], given) == 0)
            return names[i];
    return NULL;
}

static muster_code do_start_event(struct puppet_call *call)
{
    struct nccl_event event;
    memset(&event, 0xa5, sizeof event); /* NCCL leaves what it does not set uninitialized. */
    event.type = (uint8_t)puppet_uint(call, "type", 0);
    event.parent = pointer_of(call, "parent");
    if (event.type == NCCL_COLLECTIVE) {
        event.collective.sequence = puppet_uint(call, "sequence", 0);
        event.collective.function = function_of(call);
        event.collective.count = puppet_uint(call, "count", 0);
        event.collective.datatype = puppet_text(call, "datatype", NULL);
        event.collective.channels = (uint8_t)puppet_uint(call, "channels", 1);
    } else if (event.type == NCCL_TRANSFER) {
        event.transfer.function = function_of(call);
        event.transfer.peer = (int)puppet_int(call, "peer", 0);
    } else if (event.type == NCCL_KERNEL) {
        event.kernel.channel = (uint8_t)puppet_uint(call, "channel", 0);
        event.kernel.start_ns = puppet_uint(call, "start_ns", 0);
    }
    void *handle = NULL;
    int status = plugin->start_event(pointer_of(call, "context"), &handle, &event);
    puppet_put_uint(call, "handle", (uintptr_t)handle);
    return code_of(status);
}

static muster_code do_stop_event(struct puppet_call *call)
{
    void *handle = pointer_of(call, "handle");
    return code_of(plugin->record_state(handle, 0, NULL) || plugin->stop_event(handle));
}

static muster_code do_finalize(struct puppet_call *call)
{
    int status = plugin->finalize(pointer_of(call, "context"));
    if (!--communicators)
        dlclose(library);
    return code_of(status);
}

int main(void)
{
    static const struct puppet_command commands[] = {
        { "init", do_init },
        { "start_event", do_start_event },
        { "stop_event", do_stop_event },
        { "finalize", do_finalize },
        { NULL, NULL },
    };
    return puppet_main(commands);
}
