"""Waits show as NVTX ranges when that is switched on."""

import pytest

from harness import program

LOGGER = program("nvtx_logger.so")


@pytest.mark.skipif(not LOGGER.exists(), reason="built without NVTX")
@pytest.mark.parametrize("switch", [0, 1])
def test_each_wait_is_one_range_named_for_barrier_and_label(daemon, spawn, switch):
    rank = spawn(env={"MUSTER_NVTX": switch, "NVTX_INJECTION64_PATH": LOGGER})
    rank.ok("open", name="step", rank=0, ranks=1)
    rank.ok("wait", label="save\n")
    rank.ok("await", token=rank.ok("arrive").token)
    rank.ok("abort")
    rank.call("wait").expect("ABORTED")
    ranges = ["push muster step: save\\x0a", "pop", *2 * ["push muster step", "pop"]]
    assert rank.stderr().splitlines() == (ranges if switch else [])


def test_a_switch_that_cannot_work_is_refused(daemon, spawn):
    options = {"rank": 0, "ranks": 1}
    spawn(env={"MUSTER_NVTX": "yes"}).call("open", **options).expect("INVALID", "MUSTER_NVTX")
    reply = spawn(env={"MUSTER_NVTX": 1}).call("open", **options)
    reply.expect("OK") if LOGGER.exists() else reply.expect("UNSUPPORTED", "without NVTX")
