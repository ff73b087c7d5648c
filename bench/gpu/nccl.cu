/* NCCL's device barrier, with its timeout, as a peer in the suites "kernel" and "allreduce". */
#include <nccl.h>
#include <nccl_device.h>

#include "bench/gpu/allreduce.h"

constexpr uint64_t timeout_cycles = 20000000000; /* Some ten seconds. */

static ncclComm_t communicator;
static ncclDevComm on_card;

/* Only the threads that waited in vain see a timeout. They note it for the host, and wait no more
 * in that launch. Asking all threads after each barrier would make the peer slower than it is. */
template <class Coop>
static __device__ void meet(ncclLsaBarrierSession<Coop> &session, cuda::memory_order order,
                            uint64_t &cycles, uint32_t *stalled)
{
    if (session.sync(Coop(), order, cycles) == ncclSuccess)
        return;
    *stalled = 1;
    cycles = 0;
}

template <class Coop, cuda::memory_order order>
static __global__ void barriers(ncclDevComm comm, uint32_t *stalled)
{
    ncclLsaBarrierSession<Coop> session(Coop(), comm, ncclTeamTagLsa(), allreduce::blocks);
    uint64_t cycles = timeout_cycles;
    for (int i = 0; i < batch_in_kernel; i++)
        meet(session, order, cycles, stalled);
}

static __global__ void with_nccl(IN_PLACE allreduce::peers all, ncclDevComm comm, float4 *out,
                                 int count)
{
    ncclLsaBarrierSession<ncclCoopCta> session(ncclCoopCta(), comm, ncclTeamTagLsa(), blockIdx.x);
    uint64_t cycles = timeout_cycles;
    meet(session, cuda::memory_order_acq_rel, cycles, all.stalled);
    allreduce::sum(all, out, count);
    meet(session, cuda::memory_order_acq_rel, cycles, all.stalled);
}

/* False, on all ranks, if any has failed. Variables that the user has set stay. */
static bool start(const job &own)
{
    const setup_deadline deadline;
    setenv("NCCL_SOCKET_IFNAME", "lo", 0);
    setenv("NCCL_IB_DISABLE", "1", 0);
    if (own.ranks > own.devices) {
        setenv("NCCL_MULTI_RANK_GPU_ENABLE", "1", 0);
        setenv("NCCL_MAX_CTAS", "2", 0);
    }
    ncclUniqueId id = {};
    int works = own.rank != 0 || ncclGetUniqueId(&id) == ncclSuccess;
    id = job_gather(own, id)[0];
    must(muster_all(own.host, works, &works));

    ncclDevCommRequirements needs = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
    needs.lsaBarrierCount = allreduce::blocks + 1;
    works = works && ncclCommInitRank(&communicator, own.ranks, id, own.rank) == ncclSuccess &&
            ncclDevCommCreate(communicator, &needs, &on_card) == ncclSuccess &&
            on_card.lsaSize == own.ranks;
    must(muster_all(own.host, works, &works));
    if (works)
        return true;
    if (own.rank == 0)
        fprintf(stderr, "going on without NCCL's barrier; set NCCL_DEBUG=WARN to see why\n");
    communicator = nullptr;
    return false;
}

void nccl_forms_add(worker &w)
{
    if ((!bench_wants(&w.bench, "kernel") && !allreduce::is_wanted(w)) || !w.has_peer_access)
        return;
    int number;
    ncclGetVersion(&number);
    if (number < NCCL_VERSION_CODE && w.job.rank == 0)
        fprintf(stderr, "going on without NCCL's barrier: the library that was loaded is older "
                        "than that of the build; check LD_LIBRARY_PATH\n");
    if (number < NCCL_VERSION_CODE || !start(w.job))
        return;
    char version[48];
    snprintf(version, sizeof version, "%d.%d.%d", number / 10000, number / 100 % 100, number % 100);
    bench_print_version(&w.bench, "NCCL", version);

    auto add = [&w](const char *name, void (*kernel)(ncclDevComm, uint32_t *), int threads) {
        w.add_timed("kernel", name, BENCH_PEER, batch_in_kernel, [&w, kernel, threads] {
            kernel<<<1, threads, 0, w.stream>>>(on_card, w.stalled);
        });
    };
    add("NCCL thread", barriers<ncclCoopThread, cuda::memory_order_acq_rel>, 1);
    add("NCCL warp", barriers<ncclCoopWarp, cuda::memory_order_acq_rel>, 32);
    add("NCCL block", barriers<ncclCoopCta, cuda::memory_order_acq_rel>, block_threads);
    add("NCCL relaxed warp", barriers<ncclCoopWarp, cuda::memory_order_relaxed>, 32);
    add("NCCL relaxed block", barriers<ncclCoopCta, cuda::memory_order_relaxed>, block_threads);

    if (!allreduce::is_wanted(w))
        return;
    const allreduce::buffers &shared = allreduce::buffers_of(w);
    allreduce::form_add(w, "NCCL", BENCH_PEER, [&] {
        with_nccl<<<allreduce::blocks, allreduce::threads, 0, w.stream>>>(
            shared.all, on_card, shared.out, allreduce::vectors);
    });
}

void nccl_finish()
{
    if (!communicator)
        return;
    const setup_deadline deadline;
    ncclDevCommDestroy(communicator, &on_card);
    ncclCommDestroy(communicator);
}
