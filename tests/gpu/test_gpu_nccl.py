"""Real NCCL under `muster exec -- torchrun`, with both ranks on one card."""

import pytest

from harness import MUSTER, wait_until
from harness.adapters import calls, counters, transfer
from harness.build import IS_EMULATED
from harness.cli import muster
from harness.python import TORCH_PYTHON, finish, needs, script, started
from harness.watching import wait_for_job, watched_jobs

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.alone,
    pytest.mark.skipif(IS_EMULATED, reason="NCCL needs a real card"),
    needs("torch"),
]

# Each rank claims a host of its own, since NCCL refuses two on one card.
JOB = """
    import os, pathlib, sys, time
    os.environ["NCCL_HOSTID"] = "host" + os.environ["RANK"]
    import torch, torch.distributed as dist

    folder = pathlib.Path(sys.argv[1])
    dist.init_process_group("nccl", device_id=torch.device("cuda:0"))
    rank = dist.get_rank()
    small, large = torch.ones(256, device="cuda"), torch.ones(1 << 22, device="cuda")

    def pause(name):
        torch.cuda.synchronize()
        (folder / f"{name}.{rank}").touch()
        deadline = time.monotonic() + 60
        while not (folder / name).exists() and time.monotonic() < deadline:
            time.sleep(0.01)

    def held_up():
        torch.cuda._sleep(10_000_000_000 if rank == 1 else 1)  # Five seconds at 2 GHz.
        dist.all_reduce(small)

    torch.cuda._sleep(1)
    dist.all_reduce(small), dist.all_reduce(large), dist.broadcast(small, 0)
    dist.recv(small, 0) if rank else dist.send(small, 1)
    pause("eager")
    held_up()
    pause("graph")
    with torch.cuda.graph(held := torch.cuda.CUDAGraph()):
        held_up()
    with torch.cuda.graph(quick := torch.cuda.CUDAGraph()):
        dist.all_reduce(small)
    quick.replay(), quick.replay(), held.replay()
    pause("mixed")
    for _ in range(3):
        dist.all_reduce(small), torch.cuda.synchronize(), quick.replay(), torch.cuda.synchronize()
    if torch.cuda.nccl.version() < (2, 31):
        (folder / "miscounts").touch()
    pause("end")
    assert small[0].item() == 2**11
    del held, quick
    dist.destroy_process_group()
"""


def test_a_collective_behind_a_long_kernel_is_enqueued_but_not_started(daemon, folder):
    def reach(name):
        wait_until(lambda: len(list(folder.glob(f"{name}.*"))) == 2 or job.poll() is not None)
        assert job.poll() is None, finish(job)

    def wait_for_counters(*expected):
        return wait_for_job(
            daemon, lambda seen: tuple(counters(rank.groups[0]) for rank in seen.ranks) == expected
        )

    torchrun = [TORCH_PYTHON, "-m", "torch.distributed.run", "--nproc-per-node", 2]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    env = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": 1, "MUSTER_NCCL_KERNELS": 1}
    with started(MUSTER, "exec", "--", *torchrun, script(folder, JOB), folder, **env) as job:
        reach("eager")
        for rank in wait_for_counters((3, 3, 3), (3, 3, 3)).ranks:
            assert calls(rank, rank.groups[0]) == [
                ("all_reduce float32", 256),
                ("all_reduce float32", 1 << 22),
                ("broadcast bytes", 1024),
            ]
            assert transfer(rank)[:2] == (("send", 1), ("recv", 0))[rank.rank]
        for name, number in ("eager", 4), ("graph", 7):
            reach(name)
            (folder / name).touch()
            wait_for_counters((number, number, number - 1), (number, number - 1, number - 1))
            text = wait_until(lambda: "enqueued" in (said := muster("why").stdout) and said)
            print(text)
            assert "rank 1 has enqueued it, but its GPU has not got there" in text
            assert f"all_reduce float32 (count 256), number {number} " in text
        reach("mixed")
        wait_for_counters((7, 7, 7), (7, 7, 7))
        assert not any("too early" in str(rank.notices) for rank in watched_jobs(daemon)[0].ranks)
        (folder / "mixed").touch()
        reach("end")
        seen = wait_for_job(daemon, lambda seen: all(r.groups[0].started == 13 for r in seen.ranks))
        for rank in seen.ranks:
            assert ("too early" in str(rank.notices)) == (folder / "miscounts").exists()
        (folder / "end").touch()
        finish(job)
