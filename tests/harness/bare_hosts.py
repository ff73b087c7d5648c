"""Hosts on which nothing is set up. They share the state folder, as a cluster shares homes."""

import os
import signal
import subprocess
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from .build import MUSTER
from .cli import is_gone
from .cluster import STORE_PROGRAM
from .daemon import listener_pid
from .network import Network, Node
from .puppet import Puppet
from .waiting import DEADLINE_S, wait_until


def store_on_path(folder: Path) -> str:
    """A PATH that has the tests' store under the name that musterd looks for."""
    (folder / "bin").mkdir()
    (folder / "bin/redis-server").symlink_to(str(STORE_PROGRAM))
    return f"{folder}/bin:{os.environ['PATH']}"


def srun_variables(job: int, rank: int, layout: list[int]) -> dict[str, object]:
    """What srun would set. `layout` has each rank's node."""
    node, nodes = layout[rank], range(max(layout) + 1)
    names = ["JOB_ID", "STEP_ID", "PROCID", "STEP_NUM_TASKS", "LOCALID", "NODEID", "STEP_NUM_NODES"]
    values = [job, 0, rank, len(layout), layout[:rank].count(node), node, len(nodes)]
    counts = ",".join(str(layout.count(each)) for each in nodes)
    return {f"SLURM_{name}": value for name, value in zip(names, values, strict=True)} | {
        "SLURM_STEP_TASKS_PER_NODE": counts
    }


class BareHost:
    """Its name is its address, so that others can look it up."""

    def __init__(self, node: Node, folder: Path, path: str):
        self.node, self.folder = node, folder
        folder.mkdir(mode=0o700)
        node.run("hostname", node.address)
        self.env = {"XDG_RUNTIME_DIR": str(folder), "MUSTER_SOCKET": "", "MUSTER_STATE_DIR": ""}
        self.env["PATH"] = path

    def daemons(self) -> list[int]:
        """The pids of those that serve single jobs."""
        paths = [*self.folder.glob("muster/job-*.sock"), *self.folder.glob("muster/slurm-*.sock")]
        return [pid for path in paths if (pid := listener_pid(path))]

    def stores(self) -> list[int]:
        pids = []
        for daemon in self.daemons():
            with suppress(OSError):
                pids += Path(f"/proc/{daemon}/task/{daemon}/children").read_text().split()
        return [pid for pid in map(int, pids) if not is_gone(pid)]

    def kill_one(self, find: Callable[[], list[int]], number: int = signal.SIGKILL) -> None:
        (pid,) = wait_until(find)
        with suppress(ProcessLookupError):
            os.kill(pid, number)
        wait_until(lambda: is_gone(pid))

    def cli(self, *arguments: object, **env: str) -> "subprocess.CompletedProcess[str]":
        command = [*self.node.enter, str(MUSTER), *map(str, arguments)]
        env = os.environ | self.env | env
        return subprocess.run(
            command, env=env, capture_output=True, text=True, timeout=DEADLINE_S, check=False
        )


class BareHosts(list[BareHost]):
    def __init__(self, stack: ExitStack, folder: Path, spawn: Callable[..., Puppet], count: int):
        network, path = Network(stack), store_on_path(folder)
        super().__init__(
            BareHost(network.add(f"node{i}"), folder / f"node{i}", path) for i in range(count)
        )
        self._spawn = spawn
        self.store_files = Path(os.environ["XDG_STATE_HOME"]) / "muster/stores"

    def exec(self, host: int, *options: str, **env: Any) -> Puppet:
        """A puppet under `muster exec`."""
        prefix = [*self[host].node.enter, str(MUSTER), "exec", "--no-watch", *options, "--"]
        return self._spawn(env=self[host].env | env, prefix=prefix)

    def srun(self, job: int, layout: list[int], **env: Any) -> list[Puppet]:
        return [
            self.exec(node, **srun_variables(job, rank, layout), **env)
            for rank, node in enumerate(layout)
        ]
