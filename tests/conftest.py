"""Fixtures for all tests. docs/internals/testing.md describes them."""

import itertools
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from harness import Daemon, Ledger, Puppet, results, sanitizers
from harness.bare_hosts import BareHosts
from harness.build import IS_EMULATED, MUSTERD
from harness.cluster import STORE_PROGRAM, Relay, Store, launcher_variables
from harness.daemon import end_daemons_under
from harness.network import NoNamespacesError
from harness.site import Site

LAUNCHER_PREFIXES = ("SLURM_", "OMPI_COMM_", "PMI_", "PMIX_", "MPI_LOCAL", "TORCHELASTIC_", "PET_")
LAUNCHER_NAMES = {"MUSTER_RANK", "MUSTER_RANKS", "MUSTER_JOB", "MASTER_ADDR", "MASTER_PORT"}
LAUNCHER_NAMES |= {"MUSTER_HOST_RANK", "MUSTER_HOST_RANKS", "MUSTER_INHERITED", "NODE_RANK"}
LAUNCHER_NAMES |= {"GROUP_RANK", "GROUP_WORLD_SIZE", "LOCAL_SIZE", "CROSS_RANK", "CROSS_SIZE"}
LAUNCHER_NAMES |= {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NOTIFY_SOCKET"}
LAUNCHER_NAMES |= {"JOURNAL_STREAM", "WATCHDOG_USEC", "WATCHDOG_PID", "MUSTER_STORE"}


def pytest_addoption(parser):
    group = parser.getgroup("chaos", "the chaos test")
    group.addoption("--chaos-generations", type=int, default=20_000, help="at least this many")
    group.addoption("--chaos-faults", type=int, default=60, help="at least this many")
    group.addoption("--chaos-ranks", type=int, default=4, help="the most ranks in a barrier")
    group.addoption("--chaos-host-faults", type=int, default=50, help="the same, across hosts")
    group.addoption("--chaos-seed", type=int, default=1)


def pytest_terminal_summary(terminalreporter):
    if IS_EMULATED:
        vendor = os.environ.get("EMULATED_VENDOR", "cuda")
        terminalreporter.line(f"The {vendor} cards were emulated: no fence or link was tested.")


def pytest_runtest_setup(item):
    for tool in ("asan", "tsan"):
        mark = item.get_closest_marker(f"no_{tool}")
        if mark and sanitizers.is_on(tool):
            pytest.skip(f"{tool}: {mark.args[0]}")


@pytest.fixture
def folder():
    """A temporary folder whose path is short enough for a socket, unlike tmp_path."""
    with tempfile.TemporaryDirectory(prefix="muster-test-", dir="/tmp") as path:
        os.chmod(path, 0o755)  # Some tests run children as other users.
        yield Path(path)


@pytest.fixture(autouse=True)
def own_world(folder, monkeypatch):
    """Keeps children from the machine's daemon and launcher, and fails on a sanitizer's report."""
    for name in list(os.environ):
        if name in LAUNCHER_NAMES or name.startswith(LAUNCHER_PREFIXES):
            monkeypatch.delenv(name)
    monkeypatch.setenv("MUSTER_SOCKET", str(folder / "no-daemon.sock"))
    monkeypatch.setenv("MUSTER_STATE_DIR", str(folder / "no-state"))
    monkeypatch.setenv("XDG_STATE_HOME", str(folder / "user-state"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(folder / "user-config"))
    reports = folder / "sanitizers"
    reports.mkdir()
    reports.chmod(0o1777)
    for name, value in sanitizers.environment(reports).items():
        monkeypatch.setenv(name, value)
    yield
    end_daemons_under(folder)
    sanitizers.assert_no_reports(reports)


@pytest.fixture
def cleanup(own_world):
    """An ExitStack that unwinds before the sanitizers' reports are read."""
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def start_daemon(folder, cleanup, monkeypatch):
    """start_daemon(config=None, **popen). $MUSTER_SOCKET leads to the one started last."""
    numbers = itertools.count()

    def start(config=None, **popen):
        home = folder / f"daemon{next(numbers)}"
        home.mkdir()
        started = Daemon(home, config, **popen)
        cleanup.callback(lambda: print(f"musterd's log:\n{started.log()[-4000:]}"))
        cleanup.callback(started.close)
        monkeypatch.setenv("MUSTER_SOCKET", str(started.socket))
        monkeypatch.setenv("MUSTER_STATE_DIR", str(started.state_dir))
        return started

    return start


@pytest.fixture
def daemon(start_daemon, request):
    """A running musterd. @pytest.mark.daemon_config(text or dict) gives it a config file."""
    mark = request.node.get_closest_marker("daemon_config")
    return start_daemon(mark.args[0] if mark else None)


@pytest.fixture
def spawn(cleanup):
    """spawn(program=PUPPET, env=None, prefix=(), **popen) starts a puppet. It starts no daemon."""

    def start(*arguments, **keywords):
        puppet = Puppet(*arguments, **keywords)
        cleanup.callback(puppet.close)
        return puppet

    return start


@pytest.fixture
def open_ranks(daemon, spawn):
    """open_ranks(n, **options) gives n puppets that have opened ranks 0 to n - 1 of a barrier.

    With ranks=more, the other seats stay unused."""

    def start(count, **options):
        puppets = [spawn() for _ in range(count)]
        options = {"ranks": count, **options}
        for reply in results(p.send("open", rank=i, **options) for i, p in enumerate(puppets)):
            reply.expect("OK")
        return puppets

    return start


@pytest.fixture
def new_ledger(folder):
    """new_ledger(ranks) gives an empty ledger for one `run` of a barrier's ranks."""
    numbers = itertools.count()
    return lambda ranks: Ledger(folder / f"ledger{next(numbers)}", ranks)


@pytest.fixture
def can_span_hosts():
    if not STORE_PROGRAM:
        pytest.skip("needs valkey-server, redis-server or $MUSTER_TEST_STORE")
    if b"built without hiredis" in MUSTERD.read_bytes():
        pytest.skip("musterd was built without hiredis")


@pytest.fixture
def store(can_span_hosts, folder, cleanup):
    """A running Valkey or Redis."""
    started = Store(folder)
    cleanup.callback(started.kill)
    return started


@pytest.fixture
def start_hosts(store, start_daemon, cleanup):
    """start_hosts(n, **store_keys) gives the daemons of host0, host1..., each with a .relay."""

    def start(count, **keys):
        hosts = []
        for index in range(count):
            relay = Relay(store)
            cleanup.callback(relay.close)
            own = {"address": relay.address, "host_name": f"host{index}", "lost_after": "30s"}
            hosts.append(start_daemon({"store": own | keys}))
            hosts[-1].relay = relay
        return hosts

    return start


@pytest.fixture
def rank_on(spawn):
    """Ranks go round the hosts, so that no rank's number follows from its seat."""

    def start(hosts, rank, ranks, **options):
        host = rank % len(hosts)
        place = launcher_variables(
            rank, ranks, rank // len(hosts), len(range(host, ranks, len(hosts)))
        )
        puppet = spawn(env=place | {"MUSTER_SOCKET": hosts[host].socket})
        puppet.ok("open", job="j", **options)
        return puppet

    return start


@pytest.fixture
def job_on(rank_on):
    return lambda hosts, ranks, **options: [
        rank_on(hosts, r, ranks, **options) for r in range(ranks)
    ]


@pytest.fixture
def site(can_span_hosts, folder, cleanup):
    """A store in a network namespace. site.add_hosts(n) puts daemons in others."""
    try:
        made = Site(cleanup, folder)
    except NoNamespacesError as error:
        pytest.skip(f"needs network namespaces: {error}")
    yield made
    for host in made.hosts:
        print(f"{host.node.name}'s log:\n{host.log()[-2000:]}")


@pytest.fixture
def bare_hosts(can_span_hosts, folder, cleanup, spawn):
    """Three hosts in network namespaces, with no daemon and no store."""
    try:
        return BareHosts(cleanup, folder, spawn, 3)
    except NoNamespacesError as error:
        pytest.skip(f"needs network namespaces: {error}")
