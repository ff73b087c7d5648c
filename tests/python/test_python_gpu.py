"""Streams, graphs and kernels from Python. Ranks are processes, which share a card if they must."""

import functools
import subprocess
import textwrap

import pytest

from harness.gpu import only_real
from harness.python import TORCH_PYTHON, import_muster, needs, run_ranks, train

import_muster()
pytestmark = [pytest.mark.gpu, only_real("PyTorch needs the vendor's driver"), needs("torch")]

PRELUDE = """
import os, sys, torch, muster
rank = int(os.environ["MUSTER_RANK"])
index = rank % torch.cuda.device_count()
torch.cuda.set_device(index)
host = muster.Barrier("host", timeout=90)
count = torch.zeros(1, device="cuda").add_(0)
torch.cuda.synchronize()

def open_together(name, timeout=15, device=index, **options):
    host.wait()
    barrier = muster.Barrier(name, device=device, timeout=timeout, **options)
    host.wait()
    return barrier
"""


@functools.cache
def card_count():
    probe = "import torch; print(torch.cuda.device_count())"
    return int(subprocess.check_output([TORCH_PYTHON, "-c", probe], timeout=240))


@pytest.fixture(autouse=True)
def card():
    if not card_count():
        pytest.skip("no GPU")


def run_pair(folder, source):
    outputs = run_ranks(
        folder, 2, PRELUDE + textwrap.dedent(source) + "\nprint('done')", TORCH_PYTHON
    )
    assert all("done" in output for output in outputs), outputs
    return outputs


@needs("cupy")
def test_a_stream_of_each_kind_is_held_until_the_other_rank_comes(daemon, folder):
    source = """
        import cupy
        cupy.cuda.Device(index).use()
        barrier = open_together("streams", device=cupy.cuda.Device(index))
        barrier.wait()
        ours, theirs = torch.cuda.Stream(), cupy.cuda.Stream(non_blocking=True)
        default = torch.cuda.default_stream()
        for stream, is_done in [(ours, ours.query), (theirs, lambda: theirs.done),
                                (ours.cuda_stream, ours.query), (default, default.query)]:
            if rank == 0:
                barrier.wait("step", stream=stream)
                host.wait_for_mark("never", timeout=0.05)
                assert not is_done()
            host.wait()
            if rank == 1:
                barrier.arrive("step", stream=stream)
                barrier.wait_for(stream=stream)
            barrier.drain()
            host.wait()
        assert barrier.wait().generation == 6

        barrier.mark("on the card", stream=ours)
        assert barrier.wait_for_mark("on the card", rank=1 - rank, timeout=15).is_from_gpu
        assert barrier.sum(rank + 1) == 3
        with barrier.split(0, -rank) as group:
            group.wait(stream=ours)
            group.drain()
            assert group.rank == 1 - rank
            host.wait()
    """
    run_pair(folder, source)


def test_every_replay_of_a_graph_is_a_new_generation(daemon, folder):
    source = """
        barrier = open_together("graph", device=torch.device("cuda", index))
        barrier.wait()  # The first wait sets the ranks up, which a capture forbids.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            count.add_(1)
            barrier.wait("replayed", stream=torch.cuda.current_stream())
            count.add_(1)
        host.wait()
        if rank == 0:
            graph.replay()
            host.wait_for_mark("never", timeout=0.05)
            assert not torch.cuda.current_stream().query()
        host.wait()
        for _ in range(19 + rank):
            graph.replay()
        torch.cuda.synchronize()
        barrier.check()
        assert (count.item(), barrier.wait().generation) == (40, 22)
    """
    run_pair(folder, source)


def test_the_current_stream_is_looked_up_at_each_call(daemon, folder):
    source = """
        barrier = open_together("current")
        barrier.wait()
        streams = [torch.cuda.Stream(), torch.cuda.Stream()]
        for stream, other in (streams, reversed(streams)):
            with torch.cuda.stream(stream):
                if rank == 0:
                    barrier.wait(stream="current")
                    assert not stream.query() and other.query()
                host.wait()
                if rank == 1:
                    barrier.wait(stream="current")
            barrier.drain()
            host.wait()
    """
    run_pair(folder, source)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compiled_ranks_read_what_the_other_wrote_before_the_wait(daemon, folder, mode):
    source = f"""
        import pickle
        from torch.multiprocessing.reductions import reduce_tensor
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
        own = torch.zeros(1024, device="cuda")
        with open(f"{{sys.argv[1]}}/{{rank}}", "wb") as file:
            pickle.dump(reduce_tensor(own), file)
        host.wait()
        with open(f"{{sys.argv[1]}}/{{1 - rank}}", "rb") as file:
            rebuild, arguments = pickle.load(file)
        theirs = rebuild(*arguments)
        barrier = open_together("compiled", timeout=90)
        barrier.wait()

        @torch.compile(fullgraph=True, mode="{mode}")
        def swap(value):
            own.copy_(value + 1)
            barrier.wait("written", stream="current")
            seen = theirs * 2
            barrier.mark("read", stream="current")
            barrier.wait("read", stream=torch.cuda.current_stream())
            return seen + 1

        for step in range(20):
            seen = swap(torch.full_like(own, 100 * step + rank))
            assert seen.tolist() == 1024 * [2 * (100 * step + 2 - rank) + 1], (step, seen)
        assert barrier.wait().generation == 42
    """
    run_pair(folder, source)


def test_no_tensor_can_be_read_behind_a_failed_stream_wait(daemon, folder):
    source = """
        barrier = open_together("late", device="cuda")
        barrier.wait()
        if rank == 0:
            barrier.wait(stream=torch.cuda.current_stream(), timeout=1)
            try:
                print("stale", count.add_(1).item())
            except RuntimeError as error:
                print("refused:", error)
            try:
                barrier.check()
            except muster.TimedOutError as error:
                print("missing", error.missing)
        host.wait()
    """
    output = run_pair(folder, source)[0]
    assert "stale" not in output and "device-side assert" in output and "missing (1,)" in output
    assert "job/late timed out at generation 2 after 1 s: rank 1 missing" in output


def test_with_recover_a_failed_stream_wait_spares_the_context(daemon, folder):
    source = """
        barrier = open_together("late", timeout=3, device="cuda", recover=True)
        barrier.wait()
        if rank == 0:
            barrier.wait(stream=torch.cuda.current_stream())
            try:
                barrier.drain()
                raise AssertionError("it passed alone")
            except muster.TimedOutError as error:
                assert (error.missing, error.generation) == ((1,), 2), error
            assert count.add_(1).item() == 1
        host.wait()
    """
    run_pair(folder, source)


@needs("cupy")
def test_a_cupy_raw_kernel_takes_the_device_handle(daemon, folder):
    source = """
        import cupy
        cupy.cuda.Device(index).use()
        kernel = cupy.RawKernel('''
            #include <muster/device.h>
            extern "C" __global__ void meet(muster_device d, int *out)
            {
                int passed = 0;
                while (passed < 10 && muster_sync_block(d) == MUSTER_OK)
                    passed++;
                out[threadIdx.x] = 100 * muster_device_rank(d) + passed;
            }''', "meet", options=("-std=c++17", "-I" + muster.include_dir()))
        kernel.compile()
        out = cupy.zeros(64, dtype="i4")
        barrier = open_together("kernel")
        kernel((1,), (64,), (barrier.device_handle(), out))
        assert out.get().tolist() == [100 * rank + 10] * 64
        assert (barrier.metrics("block").count, barrier.wait().generation) == (10, 11)
    """
    run_pair(folder, source)


def test_dist_barrier_goes_through_muster_beside_nccl(daemon, folder):
    source = """
        import torch.distributed as dist, muster.torch
        from datetime import timedelta
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        limit = timedelta(seconds=30)
        host.wait()
        dist.init_process_group("nccl", f"file://{sys.argv[1]}/store", limit, 2, rank)
        group = dist.new_group(backend="muster", timeout=limit)
        # NCCL refuses two ranks on one card.
        alone = [dist.new_group([each], timeout=limit) for each in range(2)][rank]
        for _ in range(3):
            dist.all_reduce(count, group=None if torch.cuda.device_count() > 1 else alone)
            dist.barrier(group=group)
        muster.torch.monitored_barrier(timeout=limit)
        assert group.muster_barrier.metrics().count == 3
        dist.destroy_process_group()
    """
    run_pair(folder, source)


def test_dist_barrier_comes_after_the_streams_work_also_with_a_device_id(daemon, folder):
    source = """
        import torch.distributed as dist, muster.torch
        from datetime import timedelta
        # NCCL takes two ranks on one card if they seem to be on two hosts.
        os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_HOSTID=str(rank))
        limit = timedelta(seconds=60)
        host.wait()
        dist.init_process_group("nccl", f"file://{sys.argv[1]}/store", limit, 2, rank,
                                device_id=torch.device("cuda", index))
        group = dist.new_group(backend="muster", timeout=limit)
        first = dist.new_group([0], backend="muster", timeout=limit)
        if rank == 0:
            dist.barrier(group=first)
        for is_async in (False, True):
            if rank == 1:
                torch.cuda._sleep(10**9)
            work = dist.barrier(group=group, async_op=is_async)
            if is_async:
                work.get_future().wait()
            assert torch.cuda.current_stream().query()
        dist.all_reduce(count.add_(1))
        assert count.item() == 2
        dist.destroy_process_group()
    """
    run_pair(folder, source)


def test_the_training_example_on_the_card(daemon):
    assert train("--gpu", "--timeout", 30).count("finished step 40") == 2
