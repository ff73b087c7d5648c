"""Measures a barrier that spans hosts. Each has one rank and a daemon, and all are on loopback.

python bench/python/hosts.py [--rounds N] [--hosts N,N...] {latency,store}

latency: in interleaved rounds with Gloo's barrier and Open MPI's over TCP. Needs mpirun, PyTorch
         in this Python, and for a fair figure two cores for each host and one for the store.
store:   the store's work for each generation, and for each idle second.

The hosts are those of the tests, so $MUSTER_BUILD and $MUSTER_TEST_STORE choose the programs.
"""

import argparse
import ctypes
import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests"))

from harness import BUILD, Daemon, Ledger, Puppet, results, wait_all
from harness.cluster import STORE_PROGRAM, Store, launcher_variables

BATCH = 2000
HOST_COUNTS = {"latency": "2,4,7", "store": "2,4,7,16,32,64"}
IDLE_S = 3


class Hosts:
    """A store and its daemons, which all end with the stack."""

    def __init__(self, stack: ExitStack):
        self._stack = stack
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        self.store = Store(self.folder, "--bind", "127.0.0.1", "--port", self._port)
        stack.callback(self.store.kill)
        self.daemons: list[Daemon] = []

    def grow(self, count: int) -> None:
        for index in range(len(self.daemons), count):
            home = self.folder / f"host{index}"
            home.mkdir()
            keys = {"address": f"127.0.0.1:{self._port}", "host_name": home.name}
            self.daemons.append(Daemon(home, {"store": keys}))
            self._stack.callback(self.daemons[-1].close)


def batch_us(call: Callable[[], object]) -> float:
    call()
    started = time.perf_counter()
    for _ in range(BATCH):
        call()
    return (time.perf_counter() - started) / BATCH * 1e6


def latency_rank(folder: Path, rounds: int) -> None:
    sys.path.insert(0, str(BUILD / "python"))
    import torch.distributed as dist

    import muster

    mpi = ctypes.CDLL("libmpi.so", ctypes.RTLD_GLOBAL)
    world = ctypes.byref(ctypes.c_char.in_dll(mpi, "ompi_mpi_comm_world"))
    mpi.MPI_Init(None, None)
    rank, ranks = (int(os.environ[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE"))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.environ |= {"MUSTER_HOST_RANK": "0", "MUSTER_HOST_RANKS": "1"}
    dist.init_process_group("gloo", f"file://{folder}/gloo{ranks}", rank=rank, world_size=ranks)
    daemon = folder / f"host{rank}" / "muster.sock"
    with muster.Barrier("bench", timeout=60, socket=str(daemon)) as barrier:
        calls = {"Muster": barrier.wait, "Gloo": dist.barrier}
        calls["Open MPI"] = lambda: mpi.MPI_Barrier(world)
        times = [{name: batch_us(call) for name, call in calls.items()} for _ in range(rounds)]
    dist.destroy_process_group()
    mpi.MPI_Finalize()
    for name in calls if rank == 0 else []:
        ratios = sorted(each[name] / each["Muster"] for each in times)
        print(
            f"{name:8} {statistics.median(each[name] for each in times):6.1f} us, "
            f"{statistics.median(ratios):.2f} times Muster's ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        )


def latency_suite(hosts: Hosts, rounds: int, counts: list[int]) -> None:
    for count in counts:
        hosts.grow(count)
        print(f"{count} hosts:", flush=True)
        settings = {"pml": "ob1", "btl": "tcp,self", "btl_tcp_if_include": "lo", "coll": "^sm"}
        settings["oob_tcp_if_include"] = "lo"
        launch = ["mpirun", "--allow-run-as-root", "--bind-to", "none", "--oversubscribe"]
        for name, value in settings.items():
            launch += ["--mca", name, value]
        rank = [__file__, "latency", f"--rounds={rounds}", f"--rank-in={hosts.folder}"]
        subprocess.run([*launch, "-n", str(count), sys.executable, *rank], check=True)


class Work(NamedTuple):
    """The counts do not depend on what else the machine does."""

    script_calls: float
    commands: float  # With those within scripts.
    bytes_moved: float
    processor_us: float


def work_so_far(store: Store) -> Work:
    info = "".join(store.call("INFO", part) for part in ("commandstats", "stats", "cpu"))

    def total(name: str) -> float:
        return sum(map(float, re.findall(rf"(?m)^{name}([\d.]+)", info)))

    return Work(
        total("cmdstat_evalsha:calls="),
        total("total_commands_processed:"),
        total("total_net_(?:in|out)put_bytes:"),
        total("used_cpu_(?:sys|user):") * 1e6,
    )


def work_of(store: Store, action: Callable[[], object], units: int) -> Work:
    before = work_so_far(store)
    action()
    return Work._make((b - a) / units for a, b in zip(before, work_so_far(store), strict=True))


def work_of_a_second(store: Store) -> Work:
    return work_of(store, lambda: time.sleep(IDLE_S), IDLE_S)


def store_works(hosts: Hosts, rounds: int, count: int) -> dict[str, Work]:
    hosts.grow(count)
    generations = 20_000 // count
    with ExitStack() as stack:
        ranks = [
            Puppet(env=launcher_variables(rank, count, 0, 1) | {"MUSTER_SOCKET": daemon.socket})
            for rank, daemon in enumerate(hosts.daemons[:count])
        ]
        for rank in ranks:
            stack.callback(rank.close)
            rank.ok("open", job=f"of{count}")
        wait_all(ranks)

        def run() -> None:
            ledger = Ledger(hosts.folder / "ledger", count)
            for reply in results(
                r.send("run", ledger=ledger, generations=generations) for r in ranks
            ):
                reply.expect("OK")
            assert not ledger.breaches(), ledger.breaches()

        works = [work_of(hosts.store, run, generations) for _ in range(rounds)]
        idle = work_of_a_second(hosts.store)
        waits = [rank.send("wait") for rank in ranks[1:]]
        hosts.daemons[0].wait_for_barrier(job=f"of{count}", missing=[0])
        stalled = work_of_a_second(hosts.store)
        results([*waits, ranks[0].send("wait")])
    return {
        "a generation": Work._make(map(statistics.median, zip(*works, strict=True))),
        "a second in which nobody waits": idle,
        "a second in which all wait for one": stalled,
    }


def store_suite(hosts: Hosts, rounds: int, counts: list[int]) -> None:
    alone_us = work_of_a_second(hosts.store).processor_us
    print(f"With no host, a second takes the store {alone_us:,.0f} us of processor time.")
    works = {count: store_works(hosts, rounds, count) for count in counts}
    for what in works[counts[0]]:
        print(f"\nIn {what}, for each host:\n{'hosts':14}", *(f"{count:8}" for count in works))
        for field in Work._fields:
            values = (getattr(work[what], field) / count for count, work in works.items())
            print(f"{field:14}", *(f"{value:8,.1f}" for value in values))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suite", choices=["latency", "store"])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--hosts", help="rising counts of hosts, such as 2,4,7")
    parser.add_argument("--rank-in", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rank_in:
        latency_rank(options.rank_in, options.rounds)
        return
    if not STORE_PROGRAM:
        raise SystemExit("needs valkey-server, redis-server or $MUSTER_TEST_STORE")
    counts = [int(count) for count in (options.hosts or HOST_COUNTS[options.suite]).split(",")]
    with ExitStack() as stack:
        suite = latency_suite if options.suite == "latency" else store_suite
        suite(Hosts(stack), options.rounds, counts)


if __name__ == "__main__":
    main()
