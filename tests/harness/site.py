"""A site made of network namespaces: hosts with real daemons, a real store and its replica."""

import re
import signal
import subprocess
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from .build import MUSTERD
from .cluster import Store, launcher_variables
from .daemon import Daemon
from .network import Network, Node, NoNamespacesError
from .waiting import wait_until

STORE_PORT = 6379
FAKETIME = next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)


def clocks_can_be_set() -> bool:
    """libfaketime loads neither before a sanitizer, nor with a C library older than its own."""
    if not FAKETIME or re.search(rb"__[at]san_init", MUSTERD.read_bytes()):
        return False
    command = ["env", f"LD_PRELOAD={FAKETIME}", str(MUSTERD), "--version"]
    return subprocess.run(command, capture_output=True, check=False).returncode == 0


class Host(Daemon):
    """A daemon on its own `node`. With `has_own_clock`, which needs libfaketime, see set_clock."""

    def __init__(self, folder: Path, node: Node, keys: dict[str, Any], has_own_clock: bool):
        self.node = node
        self.folder = folder
        self._keys = keys
        prefix = list(node.enter)
        if has_own_clock:
            self.set_clock(0)
            # libfaketime leaves files in /dev/shm when its process is killed.
            prefix += ["unshare", "--mount", "sh", "-ec", 'mount -t tmpfs shm /dev/shm; exec "$@"']
            prefix += ["sh", "env", f"LD_PRELOAD={FAKETIME}", "FAKETIME_NO_CACHE=1"]
            prefix += [f"FAKETIME_TIMESTAMP_FILE={folder}/clock", "FAKETIME_DONT_FAKE_MONOTONIC=1"]
        super().__init__(folder, {"store": keys}, prefix)

    def restart_with(self, **keys: Any) -> None:
        self._write_config({"store": self._keys | keys})
        self.restart(signal.SIGTERM)

    def rank_options(
        self, rank: int, ranks: int, host_rank: int, host_ranks: int
    ) -> dict[str, Any]:
        """For a puppet that runs here."""
        place = launcher_variables(rank, ranks, host_rank, host_ranks)
        return {"env": {**place, "MUSTER_SOCKET": self.socket}, "prefix": self.node.enter}

    def set_clock(self, offset_s: float) -> None:
        """Steps the daemon's wall clock. A puppet's has the command `clock`."""
        (self.folder / "next-clock").write_text(f"{offset_s:+f}\n")
        (self.folder / "next-clock").replace(self.folder / "clock")


class Server(Store):
    def __init__(self, folder: Path, node: Node):
        self.node = node
        options = ["--port", STORE_PORT, "--protected-mode", "no", "--repl-diskless-sync", "no"]
        super().__init__(folder, *options, enter=node.enter)

    def written(self) -> int:
        found = re.search(r"master_repl_offset:(\d+)", self.call("INFO", "replication"))
        assert found
        return int(found[1])


class Site:
    """Daemons reach the store at an address that moves in a failover. All ends with the stack."""

    def __init__(self, stack: ExitStack, folder: Path):
        self._stack, self._folder = stack, folder
        self.network = Network(stack)
        self.hosts: list[Host] = []
        self.store = self._add_server("store0")
        self.replica: Server | None = None
        self.store_address = self.network.new_address()
        self.store.node.take(self.store_address)

    def add_hosts(self, count: int, has_own_clock: bool = False, **keys: Any) -> list[Host]:
        """They are called host0, host1 and so on. `keys` are those of the config's `store`."""
        keys = {"address": f"{self.store_address}:{STORE_PORT}", **keys}
        for _ in range(count):
            name = f"host{len(self.hosts)}"
            self.hosts.append(Host(self._home(name), self.network.add(name), keys, has_own_clock))
            self._stack.callback(self.hosts[-1].close)
        return self.hosts[-count:]

    def delay_is_possible(self) -> bool:
        try:
            self.network.prepare_delay()
        except NoNamespacesError:
            return False
        return True

    def replicate(self) -> Server:
        """Returns once the replica has what the store had."""
        replica = self.replica = self.replica or self._add_server("store1")
        replica.node.heal()
        replica.call("REPLICAOF", self.store.node.address, str(STORE_PORT))
        wait_until(lambda: "link_status:up" in replica.call("INFO", "replication"), "the replica")
        return replica

    def fail_over(self) -> bool:
        """The store dies, and the replica takes over. Gives whether it lacks some writes."""
        assert self.replica
        is_behind = self.store.written() > self.replica.written()
        self.store.kill()
        self.replica.call("REPLICAOF", "NO", "ONE")
        self.replica.node.heal()
        self.replica.node.take(self.store_address)
        self.store, self.replica = self.replica, self.store
        self.replica.start()
        return is_behind

    def split(self, host: Host) -> None:
        """The replica becomes a second primary, and that host alone is led to it until it heals."""
        assert self.replica
        self.replica.call("REPLICAOF", "NO", "ONE")
        self.replica.node.heal()
        host.node.divert(self.store_address, self.replica.node)

    def _home(self, name: str) -> Path:
        (self._folder / name).mkdir()
        return self._folder / name

    def _add_server(self, name: str) -> Server:
        server = Server(self._home(name), self.network.add(name))
        self._stack.callback(server.kill)
        return server
