"""Small PyTorch jobs with planted faults. None imports muster, unless it is about that package.

Under torchrun: torch_jobs.py FOLDER JOB. Without JOB, each line "JOB SIZE RANK..." of its input
starts a job, and ends the one before. It forks, since importing torch is most of a job's cost.
Tests find a line here by the comment at its end.
"""

import _thread
import gc
import multiprocessing
import os
import signal
import sys
import time
import weakref
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

FOLDER = Path(sys.argv[1])
FAULTY_STEP = 3


def pause():
    """Until the test lets the job go on."""
    go = FOLDER / f"{os.environ['MUSTER_JOB']}.go"
    while not go.exists():
        time.sleep(0.05)  # pause


def join(store="store", backend="gloo"):
    path = FOLDER / f"{os.environ['MUSTER_JOB']}.{store}"
    place = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
    dist.init_process_group(backend, path.as_uri(), **place)
    return dist.get_rank()


def train(steps=6, wrap=DistributedDataParallel, **faults):
    """A fault is called at the place of its name, with the rank and the step. The one named
    `metric` may stand in for the step's last all_reduce, by giving True."""

    def at(place):
        return place in faults and faults[place](rank, step)

    rank = dist.get_rank() if dist.is_initialized() else join()
    model = wrap(torch.nn.Linear(4, 2))
    for step in range(steps):  # noqa: B007
        at("load")
        loss = model(torch.ones(1, 4)).sum()
        at("forward")
        loss.register_hook(lambda _: at("backward") or None)
        loss.backward()  # backward
        if not at("metric"):
            dist.all_reduce(torch.ones(3))  # metric
    dist.barrier()  # last


def once(fault, rank=1):
    return lambda own, step: (own, step) == (rank, FAULTY_STEP) and (fault() or True)


def hang_in_loader():
    class Data(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield pause()  # loader

    train(load=once(lambda: next(iter(torch.utils.data.DataLoader(Data())))))


def hang_before_backward():
    train(forward=once(pause))


def in_place_of_metric(call):
    """Gloo may abort a rank on a mismatch. So rank 1 first lets the others get to their call."""

    def fault(rank, step):
        if step != FAULTY_STEP:
            return False
        job = os.environ["MUSTER_JOB"]
        (FOLDER / f"{job}.there.{rank}").touch()
        while rank == 1 and len(list(FOLDER.glob(f"{job}.there.*"))) < dist.get_world_size():
            time.sleep(0.01)
        return once(call)(rank, step)

    train(metric=fault)


def skip():
    in_place_of_metric(lambda: None)


def other_call():
    in_place_of_metric(lambda: dist.broadcast(torch.ones(3), 0))  # other call


def other_size():
    in_place_of_metric(lambda: dist.all_reduce(torch.ones(5)))  # other size


def hang_in_mesh():
    """Rank 3 holds up 2 in a row, and 1 in a column. Those hold up 0."""
    rank = join()
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("column", "row"))
    if rank == 3:
        pause()
    for name in ("row", "column"):
        dist.all_reduce(torch.ones(1), group=mesh.get_group(name))  # mesh


def hang_in_fsdp():
    from torch.distributed.fsdp import fully_shard

    def shard(model):
        return fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))

    train(wrap=shard, forward=once(pause))


def hang_in_accelerate():
    from accelerate import Accelerator

    rank = join()
    accelerator = Accelerator(cpu=True)
    model = accelerator.prepare(torch.nn.Linear(4, 2))
    loss = model(torch.ones(1, 4)).sum()
    if rank == 1:
        pause()
    accelerator.backward(loss)  # accelerate


def fail():
    raise ValueError("bad\nbatch")


def raises():
    train(load=once(fail))


def raises_and_cleans_up():
    try:
        raises()
    finally:
        dist.destroy_process_group()
        if os.environ["RANK"] == "1":
            time.sleep(0.5)  # The others fail meanwhile, on their broken connections.


def is_killed():
    train(load=once(lambda: os.kill(os.getpid(), signal.SIGKILL)))


def works_alone():
    train(load=once(pause, rank=0))


def slow_backward():
    import muster

    train(30, backward=lambda rank, _: time.sleep(0.07 if rank == 2 else 0.02))
    if dist.get_rank() == 0:
        print([each.ranks for each in muster.stragglers().found], flush=True)
    pause()


def healthy():
    train(100_000, load=lambda rank, _: time.sleep(0.02 + 0.0001 * rank))


def slow_host():
    train(20, load=lambda rank, _: time.sleep(0.12 if rank >= 2 else 0.02))
    pause()


def all_calls():
    rank, ones = join(), torch.ones
    pair = dist.new_group([1, 2], group_desc="pair")
    dist.all_reduce(ones(3))
    dist.broadcast(ones(3, dtype=torch.int64), 1)
    dist.reduce(ones(3), 2)
    if rank == 0:
        dist.all_gather([ones(2), ones(2), ones(2)], ones(2))
    else:
        dist.all_gather_single(ones(6), ones(2))
    dist.gather(ones(2), [ones(2), ones(2), ones(2)] if rank == 0 else None, 0)
    dist.scatter(ones(2), [ones(2), ones(2), ones(2)] if rank == 0 else None, 0)
    dist.reduce_scatter_single(ones(2), ones(6))
    dist.all_to_all_single(ones(6), ones(3 * rank + 3), [1, 2, 3], [rank + 1] * 3)
    if rank:
        dist.broadcast(ones(1), 2, pair)
        (dist.send if rank == 1 else dist.recv)(ones(1), 3 - rank, pair)  # transfer
    split = dist.split_group(split_ranks=[[0, 2]], group_desc="ends")
    if rank != 1:
        dist.barrier(split)
    dist.barrier(dist.new_group())
    dist.destroy_process_group()
    join("again")
    dist.barrier()
    pause()


def debug_wrapper():
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    join()
    dist.all_reduce(torch.ones(3))
    pause()


def own_backend():
    import muster.torch  # noqa: F401

    join()
    dist.barrier(dist.new_group(backend="muster"))
    dist.all_reduce(torch.ones(3))
    pause()


def gloo_as_nccl():
    """A group whose tensors on the CPU go to a backend that passes for NCCL."""
    dist.Backend.register_backend("nccl-mock", dist.ProcessGroupGloo, devices=["cpu"])
    join()
    dist.all_reduce(torch.ones(1), group=dist.new_group(backend="cpu:nccl-mock", group_desc="nccl"))
    mixed = dist.new_group(backend="cpu:nccl-mock,cuda:gloo", group_desc="mixed")
    dist.all_reduce(torch.ones(2), group=mixed)
    dist.all_reduce(torch.ones(3))
    pause()


def gloo_as_old_nccl():
    torch.cuda.nccl.version = lambda: (2, 26, 2)
    gloo_as_nccl()


def no_hooks():
    del dist.ProcessGroup.register_pre_hook
    train()
    pause()


def autograd_thread():
    """A thread with no Python of the user's, as autograd has for a GPU."""
    join()
    done = _thread.allocate_lock()
    done.acquire()
    dist.group.WORLD.register_post_hook(1, lambda _: done.release())
    _thread.start_new_thread(dist.all_reduce, (torch.ones(3),)) and done.acquire()  # waits
    pause()


def compiled():
    import muster

    def step(x):
        muster.mark()
        return dist._functional_collectives.all_reduce(x + 1, "sum", dist.group.WORLD) * 2

    @torch.compile(backend="eager")
    def with_break(x):
        dist.broadcast(x, 0, async_op=True).wait()  # graph break
        return x + 1

    join()
    whole = torch.compile(step, backend="eager", fullgraph=True)
    assert whole(torch.ones(2)).tolist() == [8, 8]  # whole graph
    assert with_break(torch.ones(2)).tolist() == [2, 2]
    traced = [code().co_filename for code in torch._dynamo.convert_frame.input_codes.seen if code()]
    assert __file__ in traced and not any("_muster_torch" in name for name in traced), traced
    dist.barrier()
    pause()


def cannot_describe():
    from _muster_torch import sites

    rank, find = join(), sites.find
    sites.find = None if rank == 1 else find
    dist.all_reduce(torch.ones(3))
    sites.find = find
    dist.barrier()
    pause()


def frees_tensors():
    join()
    gc.disable()
    tensor = torch.ones(3)
    dist.all_reduce(tensor)
    storage = weakref.ref(tensor.untyped_storage())
    del tensor
    while storage():  # Gloo's thread lets go of it a little later.
        time.sleep(0.01)
    dist.barrier()
    pause()


def start(job, size, rank):
    place = {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": size}
    os.environ.update(place, MUSTER_JOB=job)
    globals()[job]()


def serve():
    import torch._dynamo  # noqa: F401  (DDP would import it in each rank.)

    context, ranks = multiprocessing.get_context("fork"), []
    for line in sys.stdin:
        for process in ranks:
            process.kill()
            process.join()
        job, size, *own = line.split()
        ranks = [context.Process(target=start, args=(job, size, rank)) for rank in own]
        for process in ranks:
            process.start()
    for process in ranks:
        process.join()
    os._exit(any(process.exitcode for process in ranks))


if __name__ == "__main__" and len(sys.argv) == 2:
    serve()
elif __name__ == "__main__":
    dist.init_process_group("gloo")
    globals()[sys.argv[2]]()
