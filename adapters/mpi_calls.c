/* The functions of MPI that the adapter stands in for.
 *
 * Each is defined as MPI_ and as PMPI_. Fortran's bindings and other tools call the second, so they
 * need nothing of their own. All are in MPI 3.0: a program that looks for a newer function must not
 * find one that its MPI lacks. */
#include "adapters/mpi_adapter.h"

#define EACH_0(f) f##_NONE
#define EACH_1(f) f(1)
#define EACH_2(f) EACH_1(f), f(2)
#define EACH_3(f) EACH_2(f), f(3)
#define EACH_4(f) EACH_3(f), f(4)
#define EACH_5(f) EACH_4(f), f(5)
#define EACH_6(f) EACH_5(f), f(6)
#define EACH_7(f) EACH_6(f), f(7)
#define EACH_8(f) EACH_7(f), f(8)
#define EACH_9(f) EACH_8(f), f(9)
#define EACH_10(f) EACH_9(f), f(10)
#define EACH_11(f) EACH_10(f), f(11)
#define EACH_12(f) EACH_11(f), f(12)
#define PARAMETER(place) word argument##place
#define PARAMETER_NONE void
#define ARGUMENT(place) argument##place
#define ARGUMENT_NONE 0

#define DEFINE(function, arity, meaning)                                                           \
    __attribute__((visibility("default"))) int function(EACH_##arity(PARAMETER));                  \
    int function(EACH_##arity(PARAMETER))                                                          \
    {                                                                                              \
        static struct symbol symbol = { .name = #function };                                       \
        const word arguments[1 + MOST_ARGUMENTS] = { 0, EACH_##arity(ARGUMENT) };                  \
        return call_pass_on(&(meaning), &symbol, __builtin_return_address(0), arguments);          \
    }

/* After the name and the number of arguments come the other fields of a struct call. */
#define CALL(name, arity, unit, ...)                                                               \
    static const struct call call_##name = { .label = "MPI_" #name unit,                           \
                                             .last = arity,                                        \
                                             __VA_ARGS__ };                                        \
    DEFINE(MPI_##name, arity, call_##name)                                                         \
    DEFINE(PMPI_##name, arity, call_##name)

/* A collective's communicator comes last. Its non-blocking twin adds a request. */
#define COLLECTIVE(name, arity, twin, twin_arity, unit, ...)                                       \
    CALL(name, arity, unit, .kind = CALL_BLOCKING, .comm = arity, __VA_ARGS__)                     \
    CALL(twin, twin_arity, unit, .kind = CALL_NONBLOCKING, .comm = arity, __VA_ARGS__)
#define SIZED(name, arity, twin, twin_arity, ...)                                                  \
    COLLECTIVE(name, arity, twin, twin_arity, " bytes", __VA_ARGS__)
#define UNSIZED(name, arity, twin, twin_arity) COLLECTIVE(name, arity, twin, twin_arity, "", )
#define CONSTRUCTOR(name, arity, makes)                                                            \
    CALL(name, arity, "", .kind = CALL_BLOCKING, .comm = 1, .result = (makes))
#define TRANSFER(name, arity, ...) CALL(name, arity, "", .kind = CALL_TRANSFER, __VA_ARGS__)

/* clang-format off */
CALL(Init, 2, "", .kind = CALL_INIT)
CALL(Init_thread, 4, "", .kind = CALL_INIT)
CALL(Finalize, 0, "", .kind = CALL_FINALIZE)
CALL(Abort, 2, "", .kind = CALL_ABORT)
CALL(Comm_set_name, 2, "", .kind = CALL_SET_NAME, .comm = 1)

SIZED(Allgather, 7, Iallgather, 8, .count = 5)
SIZED(Allreduce, 6, Iallreduce, 7, .count = 3)
SIZED(Alltoall, 7, Ialltoall, 8, .count = 5)
SIZED(Bcast, 5, Ibcast, 6, .count = 2)
SIZED(Exscan, 6, Iexscan, 7, .count = 3)
SIZED(Gather, 8, Igather, 9, .count = 2, .count_in_place = 5)
SIZED(Reduce, 7, Ireduce, 8, .count = 3)
SIZED(Reduce_scatter_block, 6, Ireduce_scatter_block, 7, .count = 3)
SIZED(Scan, 6, Iscan, 7, .count = 3)
SIZED(Scatter, 8, Iscatter, 9, .count = 5, .count_in_place = 2)

UNSIZED(Allgatherv, 8, Iallgatherv, 9)
UNSIZED(Alltoallv, 9, Ialltoallv, 10)
UNSIZED(Alltoallw, 9, Ialltoallw, 10)
UNSIZED(Barrier, 1, Ibarrier, 2)
UNSIZED(Gatherv, 9, Igatherv, 10)
UNSIZED(Neighbor_allgather, 7, Ineighbor_allgather, 8)
UNSIZED(Neighbor_allgatherv, 8, Ineighbor_allgatherv, 9)
UNSIZED(Neighbor_alltoall, 7, Ineighbor_alltoall, 8)
UNSIZED(Neighbor_alltoallv, 9, Ineighbor_alltoallv, 10)
UNSIZED(Neighbor_alltoallw, 9, Ineighbor_alltoallw, 10)
UNSIZED(Reduce_scatter, 6, Ireduce_scatter, 7)
UNSIZED(Scatterv, 9, Iscatterv, 10)

CONSTRUCTOR(Cart_create, 6, MAKES_PART)
CONSTRUCTOR(Cart_sub, 3, MAKES_PART)
CONSTRUCTOR(Comm_create, 3, MAKES_PART)
CONSTRUCTOR(Comm_dup, 2, MAKES_COPY)
CONSTRUCTOR(Comm_dup_with_info, 3, MAKES_COPY)
CONSTRUCTOR(Comm_split, 4, MAKES_PART)
CONSTRUCTOR(Comm_split_type, 5, MAKES_PART)
CONSTRUCTOR(Dist_graph_create, 9, MAKES_PART)
CONSTRUCTOR(Dist_graph_create_adjacent, 10, MAKES_PART)
CONSTRUCTOR(Graph_create, 6, MAKES_PART)
CONSTRUCTOR(Intercomm_create, 6, MAKES_NOTHING)
CALL(Comm_idup, 3, "", .kind = CALL_NONBLOCKING, .comm = 1, .result = MAKES_COPY)
TRANSFER(Comm_create_group, 4, .comm = 1, .result = MAKES_GROUP)

TRANSFER(Bsend, 6, .peer = 4, .comm = 6)
TRANSFER(Ibsend, 7, .peer = 4, .comm = 6)
TRANSFER(Irecv, 7, .peer = 4, .comm = 6)
TRANSFER(Irsend, 7, .peer = 4, .comm = 6)
TRANSFER(Isend, 7, .peer = 4, .comm = 6)
TRANSFER(Issend, 7, .peer = 4, .comm = 6)
TRANSFER(Mprobe, 5, .peer = 1, .comm = 3)
TRANSFER(Mrecv, 5, )
TRANSFER(Probe, 4, .peer = 1, .comm = 3)
TRANSFER(Recv, 7, .peer = 4, .comm = 6)
TRANSFER(Rsend, 6, .peer = 4, .comm = 6)
TRANSFER(Send, 6, .peer = 4, .comm = 6)
TRANSFER(Sendrecv, 12, .peer = 9, .comm = 11)
TRANSFER(Sendrecv_replace, 9, .peer = 6, .comm = 8)
TRANSFER(Ssend, 6, .peer = 4, .comm = 6)
TRANSFER(Wait, 2, )
TRANSFER(Waitall, 3, )
TRANSFER(Waitany, 4, )
TRANSFER(Waitsome, 5, )
/* clang-format on */
