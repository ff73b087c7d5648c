/* Records a program's calls of MPI, if that MPI is of the kind that the adapter was built for. The
 * adapter itself never communicates, so it does not matter which other ranks have it. */
#include <dlfcn.h>
#include <mpi.h>
#include <muster/collectives.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "adapters/mpi_adapter.h"
#include "common/util/hash.h"
#include "proto/limit.h"

#if defined(OPEN_MPI)
#define BUILT_FOR "Open MPI"
#define SIGN_OF_KIND "ompi_mpi_comm_world"
#define PREDEFINED(handle, object) object_find(library, object)
#elif defined(MPICH)
#define BUILT_FOR "MPICH"
#define SIGN_OF_KIND "MPIR_Dup_fn"
#define PREDEFINED(handle, object) handle
#else
#error "The adapter knows Open MPI, MPICH and their derivatives. Build with -Dmpi=disabled."
#endif

#define FUNCTIONS(f)                                                                               \
    f(Comm_create_keyval) f(Comm_get_attr) f(Comm_set_attr) f(Comm_group) f(Comm_rank)             \
        f(Comm_size) f(Group_free) f(Group_translate_ranks) f(Type_size_x)

#define MUSTER_FUNCTIONS(f)                                                                        \
    f(collective_enter) f(collective_leave) f(collectives_fail) f(collectives_notice)              \
        f(collectives_watch) f(group_close) f(group_open) f(group_rename) f(transfer_begin)        \
            f(transfer_end)

/* The adapter is in every process of the job, and any of them may bring another version of
 * libmuster. So it does not link the library, and loads it only in a process that starts MPI. */
static struct {
#define DECLARE_MUSTER(name) __typeof__(muster_##name) *(name);
    MUSTER_FUNCTIONS(DECLARE_MUSTER)
} muster;

/* How often MPI_Comm_create_group() has made a communicator of the same members and tag. */
struct repeat {
    struct repeat *next;
    uint64_t hash, count;
};

/* It hangs on the communicator as an attribute, so MPI says when that is freed. */
struct communicator {
    uint64_t id;
    uint64_t constructors; /* How many were called on it. All members call them in one order. */
    struct repeat *repeats;
    muster_group *group;
    char name[LIMIT_LABEL + 1];
    int size;
    int32_t members[]; /* Their ranks in MPI_COMM_WORLD. */
};

static struct {
    void *library; /* Atomic. NULL while nothing is watched. */
#define DECLARE(name) __typeof__(PMPI_##name) *(name);
    FUNCTIONS(DECLARE)
    MPI_Comm comm_world, comm_null;
    MPI_Datatype datatype_null;
    int key;
    struct communicator *world;
} mpi;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* Guards the names and the repeats. */

/* The call that this thread is in. Calls inside it are MPI's own, or the same one on its way
 * through another tool. */
static __thread const struct call *current;

/* An error handler in C++ may throw through the adapter, so calls end in cleanup functions. These
 * two run them. They are weak, so that no process gets a libgcc_s that it did not choose. */
__asm__(".weak _Unwind_Resume, __gcc_personality_v0");

/* Communicators */

static struct communicator *communicator_new(int size)
{
    struct communicator *c = calloc(1, sizeof *c + (size_t)size * sizeof c->members[0]);
    if (c)
        c->size = size;
    return c;
}

/* NULL for an intercommunicator, and for any other whose making was not seen. */
static struct communicator *communicator_find(MPI_Comm comm)
{
    struct communicator *c = NULL;
    int is_found = 0;
    if (comm == mpi.comm_world)
        return mpi.world;
    if (comm && comm != mpi.comm_null)
        mpi.Comm_get_attr(comm, mpi.key, &c, &is_found);
    return is_found ? c : NULL;
}

/* The caller holds the lock. Gives 0 if memory has run out. */
static uint64_t repeat_count(struct communicator *parent, uint64_t hash)
{
    struct repeat **at = &parent->repeats;
    while (*at && (*at)->hash != hash)
        at = &(*at)->next;
    if (!*at && (*at = calloc(1, sizeof **at)))
        (*at)->hash = hash;
    return *at ? ++(*at)->count : 0;
}

/* The id comes from what all members know: the parent, the members, and how many came before. */
static void communicator_open(struct communicator *c, struct communicator *parent, int tag)
{
    uint64_t hash = hash_bytes(c->members, (size_t)c->size * sizeof c->members[0]);
    hash = hash_number(hash_number(hash, parent->id), (uint64_t)tag);
    pthread_mutex_lock(&lock);
    uint64_t number =
        current->result == MAKES_GROUP ? repeat_count(parent, hash) : parent->constructors;
    snprintf(c->name, sizeof c->name, "%s %llu of %s", current->label + strlen("MPI_"),
             (unsigned long long)number, parent->name);
    pthread_mutex_unlock(&lock);
    c->id = hash_number(hash, number);
    if (c->size > 1 || mpi.world->size == 1) /* A lone member would only use up a group. */
        c->group = muster.group_open(c->id, c->name, c->size, c->members);
}

/* MPI calls this inside each kind of MPI_Comm_dup(), and for copies that it makes for itself. */
static int attribute_copy(MPI_Comm comm, int key, void *state, void *old, void *out, int *is_copied)
{
    (void)comm, (void)key, (void)state;
    struct communicator *parent = old;
    struct communicator *c =
        current && current->result == MAKES_COPY ? communicator_new(parent->size) : NULL;
    if (c) {
        memcpy(c->members, parent->members, (size_t)c->size * sizeof c->members[0]);
        communicator_open(c, parent, -1);
    }
    *(void **)out = c;
    *is_copied = c != NULL;
    return MPI_SUCCESS;
}

static int attribute_delete(MPI_Comm comm, int key, void *value, void *state)
{
    (void)comm, (void)key, (void)state;
    struct communicator *c = value;
    if (c == mpi.world) /* MPI_Finalize() has yet to return. */
        return MPI_SUCCESS;
    muster.group_close(c->group);
    for (struct repeat *repeat = c->repeats, *next; repeat; repeat = next) {
        next = repeat->next;
        free(repeat);
    }
    free(c);
    return MPI_SUCCESS;
}

static void part_adopt(MPI_Comm comm, struct communicator *parent, int tag)
{
    int size = 0;
    if (comm == mpi.comm_null || mpi.Comm_size(comm, &size) != MPI_SUCCESS)
        return;
    struct communicator *c = communicator_new(size);
    if (!c)
        return;
    MPI_Group own, world;
    mpi.Comm_group(comm, &own);
    mpi.Comm_group(mpi.comm_world, &world);
    /* The world's members are 0, 1, 2 and so on, which are also the ranks to translate. */
    mpi.Group_translate_ranks(own, size, mpi.world->members, world, c->members);
    mpi.Group_free(&own);
    mpi.Group_free(&world);
    communicator_open(c, parent, tag);
    mpi.Comm_set_attr(comm, mpi.key, c);
}

static void communicator_rename(struct communicator *c, const char *name)
{
    pthread_mutex_lock(&lock);
    snprintf(c->name, sizeof c->name, "%s", name);
    muster.group_rename(c->group, c->name);
    pthread_mutex_unlock(&lock);
}

/* Starting */

#ifdef OPEN_MPI
/* A program that names one of MPI's objects has a copy of it, which MPI then uses too. */
static void *object_find(void *library, const char *name)
{
    void *object = dlsym(RTLD_DEFAULT, name);
    return object ? object : dlsym(library, name);
}
#endif

static bool mpi_load(void *library)
{
    bool is_whole = library_defines(library, SIGN_OF_KIND);
#define LOAD(name)                                                                                 \
    is_whole &= (mpi.name = (__typeof__(mpi.name))dlsym(library, "PMPI_" #name)) != NULL;
    FUNCTIONS(LOAD)
    mpi.comm_world = PREDEFINED(MPI_COMM_WORLD, "ompi_mpi_comm_world");
    mpi.comm_null = PREDEFINED(MPI_COMM_NULL, "ompi_mpi_comm_null");
    mpi.datatype_null = PREDEFINED(MPI_DATATYPE_NULL, "ompi_mpi_datatype_null");
    dlerror();
    return is_whole;
}

/* Takes the process's copy, if it has one. False if there is none that can watch. Sanitizers
 * replace dlopen(), which then ignores the adapter's run path, but they leave dlmopen() alone. */
static bool muster_load(void)
{
    void *library = dlmopen(LM_ID_BASE, "libmuster.so.0", RTLD_NOW);
    bool is_whole = library != NULL;
#define LOAD_MUSTER(name)                                                                          \
    is_whole = is_whole &&                                                                         \
               (muster.name = (__typeof__(muster.name))dlsym(library, "muster_" #name)) != NULL;
    MUSTER_FUNCTIONS(LOAD_MUSTER)
    dlerror();
    return is_whole;
}

static void watching_start(void *library)
{
    if (!mpi_load(library)) {
        muster.collectives_watch(-1, 0);
        muster.collectives_notice(
            "MPI's collectives are not watched, since Muster was built for " BUILT_FOR
            " and this program has another MPI; build Muster with -Dwatched_mpi");
        return;
    }
    int rank = 0, size = 0;
    mpi.Comm_rank(mpi.comm_world, &rank);
    mpi.Comm_size(mpi.comm_world, &size);
    muster_code code = muster.collectives_watch(rank, size);
    if (code == MUSTER_E_MISMATCH)
        muster.collectives_notice("MPI's collectives are not watched, since MPI numbers the ranks "
                                  "otherwise than the library that was watched first");
    if (code != MUSTER_OK ||
        mpi.Comm_create_keyval(attribute_copy, attribute_delete, &mpi.key, NULL) != MPI_SUCCESS)
        return;
    struct communicator *world = mpi.world = communicator_new(size);
    if (!world)
        return;
    for (int member = 0; member < size; member++)
        world->members[member] = member;
    snprintf(world->name, sizeof world->name, "MPI_COMM_WORLD");
    world->id = hash_bytes(world->name, strlen(world->name));
    world->group = muster.group_open(world->id, world->name, size, world->members);
    mpi.Comm_set_attr(mpi.comm_world, mpi.key, world);
    /* Pairs with the acquire in call_pass_on(), and publishes the rest of `mpi`. */
    __atomic_store_n(&mpi.library, library, __ATOMIC_RELEASE);
}

/* Calls */

static int target_call(const struct target *target, const word *a)
{
    return target->function(a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10], a[11],
                            a[12]);
}

/* Ranks may describe the same data by different counts and datatypes, so only its size is kept. */
static uint64_t bytes_of(const struct call *call, const word *arguments)
{
    size_t place = call->count;
    if (call->count_in_place && (void *)arguments[place - 1] == MPI_IN_PLACE)
        place = call->count_in_place;
    int count = place ? (int)arguments[place] : 0;
    MPI_Datatype type = (MPI_Datatype)arguments[place + 1];
    MPI_Count size = 0;
    if (count > 0 && type && type != mpi.datatype_null)
        mpi.Type_size_x(type, &size);
    return size > 0 ? (uint64_t)count * (uint64_t)size : 0;
}

struct collective {
    muster_group *group; /* NULL if its end is not seen. */
    uint64_t number;
};

static void collective_end(const struct collective *collective)
{
    muster.collective_leave(collective->group, collective->number);
}

static int collective_call(const struct target *target, const word *arguments, muster_group *group)
{
    bool blocks = current->kind != CALL_NONBLOCKING;
    __attribute__((cleanup(collective_end), unused)) struct collective collective = {
        blocks ? group : NULL,
        muster.collective_enter(group, current->label, bytes_of(current, arguments),
                                blocks ? 0 : MUSTER_COLLECTIVE_HAS_NO_END, NULL, 0),
    };
    return target_call(target, arguments);
}

static void transfer_end(const int *peer)
{
    (void)peer;
    muster.transfer_end();
}

static int transfer_call(const struct target *target, const word *arguments,
                         const struct communicator *c)
{
    __attribute__((cleanup(transfer_end))) int peer =
        current->peer ? (int)arguments[current->peer] : -1;
    muster.transfer_begin(current->label, c && peer >= 0 && peer < c->size ? c->members[peer] : -1,
                          NULL, 0);
    return target_call(target, arguments);
}

static void unknown_note(MPI_Comm comm)
{
    static bool is_told; /* Atomic, and relaxed: it publishes nothing. */
    int size = 0;
    if (__atomic_load_n(&is_told, __ATOMIC_RELAXED) || !comm || comm == mpi.comm_null ||
        mpi.Comm_size(comm, &size) != MPI_SUCCESS || size == 1)
        return;
    __atomic_store_n(&is_told, true, __ATOMIC_RELAXED);
    muster.collectives_notice("collectives on MPI's intercommunicators, and on communicators that "
                              "do not come from MPI_COMM_WORLD, show only as a rank's last call");
}

static int communicator_call(const struct target *target, const word *arguments)
{
    const struct call *call = current;
    MPI_Comm comm = (MPI_Comm)arguments[call->comm];
    struct communicator *c = communicator_find(comm);
    bool is_collective = call->kind == CALL_BLOCKING || call->kind == CALL_NONBLOCKING;
    if (is_collective && !c)
        unknown_note(comm);
    if (is_collective && c && call->result != MAKES_NOTHING)
        c->constructors++;
    int status = call->kind == CALL_SET_NAME      ? target_call(target, arguments)
                 : is_collective && c && c->group ? collective_call(target, arguments, c->group)
                                                  : transfer_call(target, arguments, c);
    if (status != MPI_SUCCESS || !c)
        return status;
    if (call->kind == CALL_SET_NAME)
        communicator_rename(c, (const char *)arguments[2]);
    else if (call->result == MAKES_PART || call->result == MAKES_GROUP)
        part_adopt(*(MPI_Comm *)arguments[call->last], c,
                   call->result == MAKES_GROUP ? (int)arguments[call->last - 1] : -1);
    return status;
}

static int watched_call(const struct target *target, const word *arguments)
{
    if (current->kind == CALL_ABORT) {
        char reason[64];
        snprintf(reason, sizeof reason, "MPI_Abort with error code %d", (int)arguments[2]);
        muster.collectives_fail(reason);
        return target_call(target, arguments);
    }
    if (current->kind != CALL_FINALIZE)
        return communicator_call(target, arguments);
    __atomic_store_n(&mpi.library, NULL, __ATOMIC_RELAXED); /* Publishes nothing. */
    return collective_call(target, arguments, mpi.world->group);
}

static void call_end(const struct call *const *call)
{
    (void)call;
    current = NULL;
}

int call_pass_on(const struct call *call, struct symbol *symbol, const void *caller,
                 const word arguments[1 + MOST_ARGUMENTS])
{
    struct target target = target_find(symbol, caller);
    if (!target.function)
        return MPI_ERR_OTHER;
    /* Pairs with the release in watching_start(). */
    void *watched = __atomic_load_n(&mpi.library, __ATOMIC_ACQUIRE);
    bool is_wanted = call->kind == CALL_INIT ? !watched : target.mpi == watched;
    /* libmuster says who may trace the process as it loads, and MPI_Init() must come after that. */
    if (current || !target.mpi || !is_wanted || (!watched && !muster_load()))
        return target_call(&target, arguments);
    __attribute__((cleanup(call_end), unused)) const struct call *outermost = current = call;
    int status = watched ? watched_call(&target, arguments) : target_call(&target, arguments);
    if (!watched && status == MPI_SUCCESS)
        watching_start(target.mpi);
    return status;
}
