"""Failures, mistakes and pauses give no wrong result under the default options."""

import subprocess
import time

import pytest

from harness import BUILD, DEADLINE_S, wait_until
from harness.cli import muster
from harness.docs import INCLUDES
from harness.gpu import (
    BROKEN,
    MODES,
    NVCC,
    OK,
    PEER,
    PENDING,
    SPINNING_MODES,
    VENDOR,
    Wait,
    build_for_card,
    finish_all,
    meet,
    only_cuda,
    only_emulated,
)
from harness.metrics import wait_for_metric
from harness.releases import RELEASES, unpack

gpu = pytest.mark.gpu
needs_nvcc = pytest.mark.skipif(
    not NVCC or not (BUILD / "gpu/libmuster-cuda.so").exists(), reason="needs nvcc"
)


@pytest.fixture
def pair(gpu_process, spawn):
    """pair(**options) gives a GPU rank that does not recover, and a host rank."""

    def start(**options):
        own, peer = gpu_process(), spawn()
        peer.ok("open", rank=1, ranks=2)
        own.ok("gpu_open", rank=0, ranks=2, recover=0, **{"timeout_ms": 20_000, **options})
        meet([own, peer], "host")
        assert own.ok("work_behind").has_run
        return own, peer

    return start


@gpu
@pytest.mark.parametrize(
    ("mode", "form"), [*((mode, "wait") for mode in MODES), (PEER, "await"), ("auto", "graph")]
)
@pytest.mark.parametrize("cause", ["TIMEOUT", "DIED"])
def test_nothing_runs_behind_a_failed_stream_wait(daemon, pair, mode, form, cause):
    own, peer = pair(mode=mode)
    own.ok("set_timeout", timeout_ms=500 if cause == "TIMEOUT" else 0)
    if form == "graph":
        own.ok("capture")
        own.ok("replay", eager=0)
    else:
        for each in ["arrive", "await"] if form == "await" else ["wait"]:
            own.ok("enqueue", form=each)
    behind = own.send("work_behind")
    if cause == "DIED":
        daemon.wait_for_barrier(missing=[1])
        peer.kill()
    reply = behind.expect(cause, "rank 1 missing")
    assert reply.gpu_error and not reply.has_run
    own.call("drain").expect(cause, "rank 1 missing")
    own.ok("close")
    if VENDOR == "cuda":
        assert own.stderr().count(reply.error) == 1


@gpu
def test_with_recover_the_work_behind_runs(siblings):
    own, _ = siblings(2, timeout_ms=300, recover=1)
    own.ok("work_behind")
    own.ok("enqueue")
    reply = own.call("work_behind").expect("TIMEOUT")
    assert reply.has_run and not reply.gpu_error


@gpu
@pytest.mark.parametrize("place", ["block", "host", "try"])
def test_a_wait_that_gives_a_code_spares_the_context(pair, place):
    own, peer = pair(mode=PEER)
    if place == "try":
        own.ok("enqueue", form="arrive")
        own.ok("enqueue", form="try", limit_ms=1)
        assert own.ok("finish", values=1)["values"] == [PENDING]
        own.ok("enqueue", form="try", limit_ms=20_000)
        peer.ok("abort")
        assert own.call("finish", values=1).expect("ABORTED")["values"] == [BROKEN]
    else:
        waiting = Wait(own, place)
        peer.ok("abort")
        waiting.expect("ABORTED")
    reply = own.call("work_behind").expect("ABORTED")
    assert reply.has_run and not reply.gpu_error


@gpu
@pytest.mark.parametrize(
    "shape",
    [
        {"unit": "block", "blocks": 2},
        {"unit": "block", "blocks": 500},
        {"unit": "block", "blocks": 2, "held": 1},
        {"unit": "block", "blocks": 2, "label": "step"},
        {"unit": "warp", "threads": 128},
        {"unit": "thread", "threads": 2},
    ],
    ids=str,
)
def test_two_units_of_one_launch_on_one_channel_break_it(daemon, siblings, shape):
    own, peer = siblings(2)
    meet([own, peer], "block")
    own.ok("sync", **shape)
    reply = own.call("finish").expect("INVALID", "on one channel at once", "muster_sync_grid")
    assert OK not in reply.codes and not reply.gpu_error
    assert "generation 2" in reply.error
    peer.call("check").expect("INVALID", "rank 0")
    wait_for_metric(daemon, 'barriers_broken_total{cause="invalid"}', 1)


@gpu
@only_emulated
def test_two_units_are_caught_in_whatever_order_they_take_the_lock(siblings):
    """The emulator switches threads at random, and few orders are hard."""
    own, peer = siblings(2, timeout_ms=5000)
    for _ in range(300):
        own.ok("sync", unit="thread", threads=2)
        own.call("finish").expect("INVALID", "on one channel at once")
        for rank in (own, peer):
            rank.ok("close")
        for rank in (own, peer):
            rank.ok("gpu_open", rank=rank.handle, ranks=2, timeout_ms=5000)


@gpu
def test_blocks_that_wait_one_after_another_are_fine(siblings):
    ranks = siblings(2)
    for rank in ranks:
        rank.ok("blocks_in_turn", blocks=8)
    assert [reply.codes for reply in finish_all(ranks)] == [[OK], [OK]]
    assert meet(ranks, "host")[0].generation == 9


@gpu
@pytest.mark.parametrize("mode", SPINNING_MODES)
@pytest.mark.parametrize("place", ["stream", "thread", "block", "grid", "host", "exchange"])
def test_a_kernels_sum_that_meets_another_call_is_a_mismatch(siblings, mode, place):
    own, peer = siblings(2, mode=mode)
    own.ok("sums")
    if place == "exchange":
        peer.ok("kernel_exchange")
        assert peer.call("finish").expect("MISMATCH").codes == [BROKEN]
    else:
        Wait(peer, place).expect("MISMATCH")
    other = "muster_exchange" if place == "exchange" else "muster_wait"
    reply = own.call("finish").expect("MISMATCH", "rank 0 called muster_sum", f"1 called {other}")
    assert reply.codes == [BROKEN]


@gpu
@pytest.mark.parametrize("mode", MODES)
def test_a_stream_wait_keeps_the_timeout_that_it_was_given(daemon, siblings, mode):
    own, peer = siblings(2, mode=mode, timeout_ms=200)
    own.ok("set_timeout", timeout_ms=30_000)
    own.ok("enqueue")
    own.ok("set_timeout", timeout_ms=0)
    own.ok("enqueue")
    wait_until(lambda: daemon.barriers()[0]["waited_ms"] > 600)
    peer.ok("enqueue")
    own.call("finish").expect("TIMEOUT", "generation 2 after 200 ms")


@gpu
def test_a_wait_behind_another_streams_has_the_timeout_that_was_just_set(daemon, siblings):
    own, peer = siblings(2, mode=PEER, timeout_ms=100)
    own.ok("enqueue", form="mark", stream=1)
    own.ok("set_timeout", timeout_ms=30_000)
    for stream in (0, 1):
        own.ok("enqueue", stream=stream)
    wait_until(lambda: daemon.barriers()[0]["waited_ms"] > 1500)
    peer.ok("enqueue", count=2)
    own.ok("drain")


@gpu
@pytest.mark.parametrize(("mode", "place"), [(PEER, "block"), *((m, "stream") for m in MODES)])
def test_a_wait_on_the_card_outlasts_a_suspension_of_the_job(daemon, pair, mode, place):
    own, peer = pair(mode=mode, timeout_ms=2000)
    waiting = Wait(own, place)
    daemon.wait_for_barrier(missing=[1])
    own.stop()
    time.sleep(2.5)  # The time that passes is the fault here.
    own.resume()
    own.call("mark_wait", rank=1, limit_ms=300).expect("PENDING")
    peer.ok("wait")
    waiting.expect("OK")


@needs_nvcc
def test_the_compiler_warns_of_an_ignored_code_in_a_kernel(folder):
    calls = ["muster_sync_block(d)", "muster_sync_grid(d)", "muster::hold(d, MUSTER_WARP).sync()"]
    calls += ["muster_device_sum(d, MUSTER_BLOCK, 1, n)"]
    source = "#include <muster/hold.h>\n#include <muster/words.h>\n"
    source += f"__global__ void f(muster_device d, int64_t *n) {{\n{'; '.join(calls)};\n}}\n"
    (folder / "job.cu").write_text(source)
    command = [NVCC, "-std=c++17", "-cuda", *INCLUDES, "job.cu"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    assert done.stderr.count("ignoring return value") >= len(calls), done.stderr


@gpu
@only_cuda
@pytest.mark.no_asan("the example is built without it")
@pytest.mark.no_tsan("the example is built without it")
@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_of_an_earlier_releases_examples_only_kernels_need_a_rebuild(daemon, folder, release):
    includes = unpack(release, folder)
    for name in ("stream", "kernel"):
        build_for_card(folder / f"examples/{name}.cu", folder / name, includes)
    done = muster("run", "-n", 2, folder / "stream", status=0, timeout=2 * DEADLINE_S)
    assert done.stdout.count("step 2") == 2
    done = muster("run", "-n", 2, folder / "kernel", status=1, timeout=2 * DEADLINE_S)
    assert "rebuild the program" in done.stderr and not done.stdout

    build_for_card(folder / "examples/kernel.cu", folder / "kernel", INCLUDES)
    done = muster("run", "-n", 2, folder / "kernel", status=0, timeout=2 * DEADLINE_S)
    assert done.stdout.count("step 2") == 2
