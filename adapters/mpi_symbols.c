/* Finds the functions that the MPI adapter hides, also in an MPI that dlopen() has loaded for one
 * module alone, as Python does. */
#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>

#include "adapters/mpi_adapter.h"

/* Every MPI defines this, and neither the adapter nor a serial stand-in for MPI does. */
#define SIGN_OF_MPI "PMPI_Comm_get_attr"

static const void *base_of(const void *address)
{
    Dl_info info;
    return address && dladdr(address, &info) ? info.dli_fbase : NULL;
}

/* The handle is never closed, which keeps the library loaded. */
static void *library_of(const void *address)
{
    Dl_info info;
    return address && dladdr(address, &info) ? dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD)
                                             : NULL;
}

bool library_defines(void *library, const char *name)
{
    const void *base = base_of(dlsym(library, name));
    return base && base == base_of(dlsym(library, SIGN_OF_MPI));
}

static bool scope_search(void *scope, const char *name, struct target *target)
{
    void *function = dlsym(scope, name);
    if (!function || base_of(function) == base_of((void *)scope_search))
        return false;
    library_of(function);
    target->function = (__typeof__(target->function))function;
    target->mpi = library_of(dlsym(scope, SIGN_OF_MPI));
    return true;
}

static bool library_search(const char *path, const char *name, struct target *target)
{
    void *library = path[0] ? dlopen(path, RTLD_LAZY | RTLD_NOLOAD) : NULL;
    bool is_found = library && scope_search(library, name, target);
    if (library)
        dlclose(library);
    return is_found;
}

/* Picks one loaded object. dlopen() must wait until the walk is over, since both take locks. */
struct walk {
    uintptr_t address; /* The object that holds this, */
    long skip;         /* or, if that is 0, the object after so many others. */
    uintptr_t start, end;
    char path[PATH_MAX];
};

static int object_visit(struct dl_phdr_info *object, size_t size, void *data)
{
    (void)size;
    struct walk *walk = data;
    bool is_found = !walk->address && walk->skip-- == 0;
    for (size_t i = 0; walk->address && !is_found && i < object->dlpi_phnum; i++) {
        const ElfW(Phdr) *part = &object->dlpi_phdr[i];
        walk->start = object->dlpi_addr + part->p_vaddr;
        walk->end = walk->start + part->p_memsz;
        is_found = part->p_type == PT_LOAD && walk->address - walk->start < part->p_memsz;
    }
    if (is_found)
        snprintf(walk->path, sizeof walk->path, "%s", object->dlpi_name);
    return is_found;
}

/* Searches as the loader would: the global libraries, and then those that the caller needs. After a
 * tail call the caller is not known, so any library comes last. */
static struct target target_search(const char *name, uintptr_t caller)
{
    struct target target = { .callers_end = UINTPTR_MAX };
    if (scope_search(RTLD_NEXT, name, &target))
        return target;
    struct walk walk = { .address = caller };
    bool is_known = dl_iterate_phdr(object_visit, &walk);
    target.callers_start = is_known ? walk.start : caller;
    target.callers_end = is_known ? walk.end : caller + 1;
    bool is_found = library_search(walk.path, name, &target);
    for (long index = 0; !is_found; index++) {
        walk = (struct walk){ .skip = index };
        if (!dl_iterate_phdr(object_visit, &walk))
            break;
        is_found = library_search(walk.path, name, &target);
    }
    return target;
}

struct target target_find(struct symbol *symbol, const void *caller)
{
    /* Pairs with the release below, which publishes a target. */
    for (const struct target *known = __atomic_load_n(&symbol->targets, __ATOMIC_ACQUIRE); known;
         known = known->next)
        if ((uintptr_t)caller >= known->callers_start && (uintptr_t)caller < known->callers_end)
            return *known;
    struct target found = target_search(symbol->name, (uintptr_t)caller);
    dlerror(); /* The program must not find the search's errors. */
    struct target *kept = found.function ? malloc(sizeof *kept) : NULL;
    if (kept) {
        *kept = found;
        while (!__atomic_compare_exchange_n(&symbol->targets, &kept->next, kept, true,
                                            __ATOMIC_RELEASE, __ATOMIC_RELAXED))
            continue;
    }
    return found;
}

/* A program that was built with AddressSanitizer refuses to start behind a preloaded library, which
 * might replace malloc(). This one does not. A program's own options still come first. */
/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
const char *__asan_default_options(void);
__attribute__((visibility("default"), no_sanitize_address)) const char *__asan_default_options(void)
{
    return "verify_asan_link_order=0";
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
