"""A daemon that was started on demand goes away again."""

import subprocess

import pytest

from harness import DEADLINE_S, MUSTERD, wait_until


def test_it_stays_while_in_use_and_then_exits(folder, spawn, cleanup):
    socket = folder / "idle.sock"
    rank = spawn()
    rank.ok("ping")
    daemon = subprocess.Popen([MUSTERD, "--socket", socket, "--exit-when-idle", "1s"])
    cleanup.callback(daemon.kill)
    wait_until(lambda: rank.call("open", socket=socket, rank=0, ranks=1).has_handle, "a seat")
    rank.call("mark_wait", limit_ms=1500).expect("PENDING")
    assert daemon.poll() is None
    rank.ok("close")
    assert daemon.wait(DEADLINE_S) == 0
    assert not socket.exists()


@pytest.mark.parametrize("time", ["0s", "soon", ""])
def test_a_wrong_time_is_wrong_usage(time):
    command = [MUSTERD, "--exit-when-idle", time]
    done = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE_S)
    assert (done.returncode, "such as 10m" in done.stderr) == (2, True)
