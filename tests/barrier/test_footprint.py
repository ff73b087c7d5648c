"""What the library does to the process that it lives in: as little as it can."""

import signal
from pathlib import Path

import pytest

from harness import program, wait_all, wait_until


def entries(puppet, folder):
    return sorted(path.name for path in Path(f"/proc/{puppet.pid}/{folder}").iterdir())


def signal_mask(status, field):
    (line,) = [line for line in status.read_text().splitlines() if line.startswith(field)]
    return int(line.split()[1], 16)


@pytest.mark.no_asan("it replaces malloc too")
@pytest.mark.no_tsan("it replaces malloc too")
def test_a_wait_allocates_nothing_and_sends_nothing(daemon, spawn):
    ranks = [spawn(program("counting_puppet")) for _ in range(2)]
    for rank, puppet in enumerate(ranks):
        opened = puppet.ok("counted_open", rank=rank, ranks=2)
        assert opened.allocations > 0 and opened.socket_calls > 0, "the counters do not count"
    sleeper = ranks[0].send("counted_waits", rounds=300)
    daemon.wait_for_barrier(missing=[1])
    for counts in (ranks[1].ok("counted_waits", rounds=300), sleeper.expect("OK")):
        assert (counts.allocations, counts.socket_calls) == (0, 0)


@pytest.mark.no_tsan("it starts a thread of its own")
def test_all_seats_share_one_thread_that_takes_no_signals(daemon, spawn):
    puppet = spawn()
    puppet.ok("ping")
    status = Path(f"/proc/{puppet.pid}/status")
    blocked = signal_mask(status, "SigBlk")
    for rank in range(5):
        puppet.ok("open", h=rank, rank=rank, ranks=5)
    (thread,) = set(entries(puppet, "task")) - {str(puppet.pid)}
    mask = signal_mask(Path(f"/proc/{puppet.pid}/task/{thread}/status"), "SigBlk")
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGALRM, signal.SIGCHLD):
        assert mask >> (number - 1) & 1, f"{number!r} is not blocked"
    assert signal_mask(status, "SigBlk") == blocked


def test_closing_gives_back_every_descriptor_and_mapping(daemon, spawn):
    puppet = spawn()
    puppet.ok("ping")
    before = entries(puppet, "fd")
    for cycle in range(20):
        puppet.ok("open", name=cycle, rank=0, ranks=1)
        puppet.ok("reset")
        wait_all([puppet])
        puppet.call("open", h=1, name=cycle, rank=0, ranks=1).expect("TAKEN")
        puppet.ok("close")
    wait_until(lambda: entries(puppet, "fd") == before, "the descriptors to close")
    assert "memfd:" not in Path(f"/proc/{puppet.pid}/maps").read_text()


def test_no_descriptor_survives_an_exec(daemon, spawn):
    puppet = spawn()
    puppet.ok("open", rank=0, ranks=1)
    puppet.send("exec")
    wait_until(lambda: entries(puppet, "fd") == ["0", "1", "2"], "only stdio to be left")
