"""Measures a barrier that spans hosts, which are daemons on loopback with a store of their own.

python bench/python/hosts.py --musterd PATH --store PATH [--rounds N] {latency,store}

latency: 4 hosts of 2 ranks, in interleaved rounds with Gloo's barrier. Then Open MPI over TCP.
store:   the time that the store spends in scripts for each generation, from 2 to 64 hosts.
"""

import argparse
import ctypes
import json
import multiprocessing
import os
import re
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import muster

BATCH = 200


def await_listener(family: int, address: str | tuple[str, int]) -> None:
    for _ in range(1000):
        with socket.socket(family) as probe:
            if probe.connect_ex(address) == 0:
                return
        time.sleep(0.01)
    raise TimeoutError(f"nothing listens at {address}")


@contextmanager
def hosts_running(options: argparse.Namespace, count: int) -> Iterator[tuple[Path, int]]:
    """Gives the folder with the daemons' sockets, and the store's port."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))

        def start(*command: object) -> None:
            quiet = subprocess.DEVNULL
            child = subprocess.Popen(
                list(map(str, command)), cwd=folder, stdout=quiet, stderr=quiet
            )
            stack.enter_context(child)
            stack.callback(child.terminate)

        start(options.store.absolute(), "--bind", "127.0.0.1", "--port", port, "--save", "")
        await_listener(socket.AF_INET, ("127.0.0.1", port))
        for host in range(count):
            store = {"address": f"127.0.0.1:{port}", "host_name": f"host{host}"}
            store["lost_after"] = options.lost_after
            config, path = folder / f"{host}.yaml", folder / f"{host}.sock"
            config.write_text(json.dumps({"store": store}))
            state = ("--state-dir", folder / str(host))
            start(options.musterd.absolute(), "--config", config, "--socket", path, *state)
            await_listener(socket.AF_UNIX, str(path))
        yield folder, port


def barrier_of(folder: Path, rank: int, hosts: int, each: int) -> muster.Barrier:
    place = {"RANK": rank, "WORLD_SIZE": hosts * each}
    place |= {"LOCAL_RANK": rank % each, "LOCAL_WORLD_SIZE": each}
    os.environ.update({name: str(value) for name, value in place.items()})
    return muster.Barrier("bench", timeout=120, socket=str(folder / f"{rank // each}.sock"))


def batch_us(call: Callable[[], object]) -> float:
    call()
    started = time.perf_counter()
    for _ in range(BATCH):
        call()
    return (time.perf_counter() - started) / BATCH * 1e6


def latency_rank(folder: Path, _port: int, rank: int, hosts: int, rounds: int) -> None:
    import torch.distributed as dist  # Only this suite needs it.

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/gloo", rank=rank, world_size=2 * hosts)
    with barrier_of(folder, rank, hosts, 2) as barrier:
        times = [(batch_us(barrier.wait), batch_us(dist.barrier)) for _ in range(rounds)]
    dist.destroy_process_group()
    if rank == 0:
        ours, gloo = map(statistics.median, zip(*times, strict=True))
        ratios = sorted(theirs / own for own, theirs in times)
        spread = f"{statistics.median(ratios):.1f} ({ratios[0]:.1f} to {ratios[-1]:.1f})"
        print(f"Muster {ours:.0f} us, Gloo {gloo:.0f} us, ratio {spread}", flush=True)


def mpi_rank(rounds: int) -> None:
    mpi = ctypes.CDLL("libmpi.so", ctypes.RTLD_GLOBAL)
    world = ctypes.byref(ctypes.c_char.in_dll(mpi, "ompi_mpi_comm_world"))
    mpi.MPI_Init(None, None)
    times = [batch_us(lambda: mpi.MPI_Barrier(world)) for _ in range(rounds)]
    mpi.MPI_Finalize()
    if os.environ["OMPI_COMM_WORLD_RANK"] == "0":
        print(f"Open MPI over TCP {statistics.median(times):.0f} us")


def mpi_run() -> None:
    launch = ["mpirun", "-n", "8", "--oversubscribe", "--allow-run-as-root", "--mca", "pml", "ob1"]
    launch += ["--mca", "btl", "tcp,self", "--mca", "btl_tcp_if_include", "lo"]
    subprocess.run([*launch, sys.executable, *sys.argv], check=True)


def script_totals(port: int) -> tuple[int, int]:
    """Calls, and microseconds in them."""
    with socket.create_connection(("127.0.0.1", port)) as link:
        link.sendall(b"INFO commandstats\r\n")
        for line in link.makefile():
            if found := re.match(r"cmdstat_evalsha:calls=(\d+),usec=(\d+)", line):
                return int(found[1]), int(found[2])
    raise ConnectionError("the store hung up")


def store_rank(folder: Path, port: int, rank: int, hosts: int, rounds: int) -> None:
    with barrier_of(folder, rank, hosts, 1) as barrier:
        batch_us(barrier.wait)
        before = script_totals(port) if rank == 0 else (0, 0)
        for _ in range(rounds * BATCH):
            barrier.wait()
        if rank == 0:
            after = script_totals(port)
            calls, us = ((b - a) / (rounds * BATCH) for a, b in zip(before, after, strict=True))
            print(
                f"{hosts:3} hosts: {calls:5.1f} calls, {us:5.0f} us, {us / hosts:.1f} us a host",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suite", choices=["latency", "store"])
    parser.add_argument("--musterd", type=Path, required=True)
    parser.add_argument("--store", type=Path, required=True, help="valkey-server or redis-server")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--lost-after", default="5s", help="a long one leaves heartbeats out")
    options = parser.parse_args()
    if "OMPI_COMM_WORLD_RANK" in os.environ:
        mpi_rank(options.rounds)
        return
    is_latency = options.suite == "latency"
    for hosts in [4] if is_latency else [2, 4, 8, 16, 32, 64]:
        with hosts_running(options, hosts) as (folder, port):
            ranks = [
                multiprocessing.Process(
                    target=latency_rank if is_latency else store_rank,
                    args=(folder, port, rank, hosts, options.rounds),
                )
                for rank in range(2 * hosts if is_latency else hosts)
            ]
            for process in ranks:
                process.start()
            for process in ranks:
                process.join()
            if any(process.exitcode for process in ranks):
                raise SystemExit("a rank failed")
    if is_latency and shutil.which("mpirun"):
        mpi_run()


if __name__ == "__main__":
    main()
