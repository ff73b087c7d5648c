"""Opening on a device, choosing a mode, and giving everything back."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from harness import results, wait_until
from harness.gpu import (
    GPU_PUPPET,
    UNITS,
    VENDOR,
    Rank,
    Wait,
    card_count,
    many,
    meet,
    only_cuda,
    only_real,
    puppet_of,
)

pytestmark = pytest.mark.gpu


def holds_gpu_descriptors(daemon):
    try:
        targets = [os.readlink(fd) for fd in Path(f"/proc/{daemon.pid}/fd").iterdir()]
    except FileNotFoundError:
        return True  # It is closing some just now.
    return any("nvidia" in target or "dmabuf" in target for target in targets)


def test_bad_input_is_named_and_costs_no_seat(gpu_process):
    puppet = gpu_process()
    options = {"rank": 0, "ranks": 1}
    puppet.call("gpu_open", device=99, **options).expect("GPU", "no device 99", "use 0 to")
    puppet.call("gpu_open", device=-1, **options).expect("GPU", "no device -1")
    puppet.call("gpu_open", mode="host", **options).expect("INVALID", "muster_open()")
    puppet.ok("open", h=1, name="host", **options)
    puppet.call("drain", h=1).expect("INVALID", "muster_gpu_open()")
    puppet.ok("gpu_open", **options)
    puppet.call("gpu_open", h=2, **options).expect("TAKEN")
    puppet.call("enqueue", label=200 * "x").expect("LIMIT", "label")
    puppet.call("route", version=99).expect("UNSUPPORTED", "version 99", "upgrade")
    meet([puppet], "stream", form="no_macro")
    assert meet([puppet], "block")[0].generation == 2


def test_the_wait_for_the_others_to_open_can_be_cancelled(siblings):
    (own,) = siblings(1, ranks=2)
    own.ok("cancel")
    own.call("enqueue").expect("CANCELLED", "to open")
    late = Rank(own.puppet, 1)
    late.ok("gpu_open", rank=1, ranks=2, timeout_ms=20_000)
    assert meet([own, late], "host")[0].generation == 1


def test_a_forked_child_cannot_use_a_gpu_rank_or_harm_it(processes):
    ranks = processes(2)
    meet(ranks, "stream")
    with ranks[0].forked() as child:
        child.call("drain").expect("INVALID", "fork")
        child.ok("close")
    assert meet(ranks, "host")[0].generation == 2


def test_a_close_does_not_wait_for_another_barriers_stream(daemon, gpu_process, spawn):
    own, peer = gpu_process(), spawn()
    peer.ok("open", rank=1, ranks=2)
    own.ok("gpu_open", rank=0, ranks=2, timeout_ms=20_000)
    own.ok("gpu_open", h=1, name="other", rank=0, ranks=1, bare=1)
    own.ok("enqueue")
    daemon.wait_for_barrier(name="default", missing=[1])
    own.ok("close", h=1)
    peer.ok("wait")
    own.ok("drain")


@only_cuda
def test_auto_parks_processes_that_take_turns_on_a_card(daemon, processes, siblings):
    ranks = processes(3, device=0)
    meet(ranks, "stream", count=20)
    status = daemon.wait_for_barrier(generation=20, is_complete=True, mode="parked")
    assert "without MPS" in status["seats"][0]["note"]
    meet(siblings(2, name="threads"), "stream")
    daemon.wait_for_barrier(name="threads", mode="peer")


@only_cuda
def test_auto_uses_peer_writes_between_processes_under_mps(mps, daemon, gpu_process):
    ranks = [gpu_process(**mps) for _ in range(3)]
    options = {"ranks": 3, "timeout_ms": 10_000, "device": 0}
    try:
        for reply in results(p.send("gpu_open", rank=i, **options) for i, p in enumerate(ranks)):
            reply.expect("OK")
        for unit in UNITS:
            meet(ranks, unit, count=many(5000), pause_ns=5000)
        daemon.wait_for_barrier(generation=4 * many(5000), mode="peer")
    finally:
        results(rank.send("abort") for rank in ranks)
        for rank in ranks:
            rank.call("finish")
            rank.close()


@only_cuda
@only_real("it compares with nvidia-smi")
def test_cards_are_told_apart_by_uuid(daemon, gpu_process):
    listed = subprocess.check_output(["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"])
    uuid = listed.decode().split()[0]
    ranks = [gpu_process(CUDA_VISIBLE_DEVICES=uuid) for _ in range(2)]
    for index, rank in enumerate(ranks):
        rank.ok("gpu_open", rank=index, ranks=2, timeout_ms=20_000)
    assert [seat["gpu_uuid"] for seat in daemon.barriers()[0]["seats"]] == [uuid, uuid]

    # With one card, rank 1's becomes another by a change to the UUID that it published.
    fds = Path(f"/proc/{ranks[1].pid}/fd").iterdir()
    with next(fd for fd in fds if "memfd:muster" in os.readlink(fd)).open("r+b") as segment:
        segment.seek(segment.read().rindex(bytes.fromhex(uuid[4:].replace("-", ""))))
        segment.write(16 * b"\x55")
    meet(ranks, "block", count=10)
    for info in results(rank.send("info") for rank in ranks):
        assert (info.mode, "cannot see the other" in info.note) == ("pinned", True)


@only_cuda
def test_only_the_ranks_device_gets_a_context(daemon, gpu_process):
    puppet, device = gpu_process(), card_count("cuda") - 1
    puppet.ok("gpu_count")
    assert puppet.ok("contexts").active == []
    puppet.ok("gpu_open", rank=0, ranks=1, device=device, bare=1)
    puppet.ok("wait")
    contexts = puppet.ok("contexts")
    assert (contexts.active, contexts.has_current) == ([device], 0)

    loaded = daemon.cli("status", env={**daemon.env, "LD_DEBUG": "files"}).stderr
    assert "libjansson" in loaded and "cuda" not in loaded.replace(
        os.environ.get("LD_LIBRARY_PATH", "\0"), ""
    )
    assert "libcuda" not in Path(f"/proc/{daemon.pid}/maps").read_text()
    wait_until(lambda: not holds_gpu_descriptors(daemon))


@only_cuda
@pytest.mark.parametrize("mode", ["auto", "peer"])
def test_the_probe_notices_an_inbox_that_is_the_wrong_memory(gpu_process, mode):
    puppet = gpu_process()
    own, peer = Rank(puppet, 0), Rank(puppet, 1)
    puppet.ok("decoy")
    # The last to open maps first. Otherwise it would share the owner's own, sound mapping.
    for rank in (peer, own):
        rank.ok("gpu_open", rank=rank.handle, ranks=2, mode=mode, timeout_ms=20_000, device=0)
    if mode == "peer":
        for rank in (own, peer):
            rank.call("enqueue").expect("UNSUPPORTED", "to rank 1", "did not land", "use mode auto")
        return
    meet([peer, own], "block", count=100)
    info = own.ok("info")
    assert (info.mode, "did not land" in info.note) == ("pinned", True)


def test_no_kernel_is_loaded_while_a_peer_spins(daemon, siblings):
    own, peer = siblings(2, env={"CUDA_MODULE_LOADING": "LAZY"}, timeout_ms=10_000)
    own.ok("enqueue")
    daemon.wait_for_barrier(generation=1, missing=[1])
    peer.ok("merge")
    peer.ok("enqueue", form="mark")
    peer.ok("wait")
    own.ok("drain")


def test_opening_and_closing_do_not_wait_for_a_spinning_sibling(daemon, siblings):
    own, peer = siblings(2, timeout_ms=10_000)
    wait = Wait(own, "block")
    daemon.wait_for_barrier(generation=1, missing=[1])
    for _ in range(3):
        own.puppet.ok("gpu_open", h=2, name="other", rank=0, ranks=1, bare=1)
        own.puppet.ok("wait", h=2)
        own.puppet.ok("close", h=2)
    peer.ok("wait")
    wait.expect("OK")


def test_blocking_launches_are_refused_where_they_would_deadlock(siblings):
    variable = f"{VENDOR.upper()}_LAUNCH_BLOCKING"
    ranks = siblings(2, env={variable: 1})
    ranks[0].call("enqueue").expect("UNSUPPORTED", variable)
    ranks[0].call("sync").expect("UNSUPPORTED", variable)
    meet(ranks, "host")


def test_a_card_takes_as_many_streams_as_it_has_queues(siblings):
    queues, variable = {
        "cuda": (8, "CUDA_DEVICE_MAX_CONNECTIONS"),
        "hip": (4, "GPU_MAX_HW_QUEUES"),
    }[VENDOR]
    ranks = siblings(queues, timeout_ms=5000, device=0)
    meet(ranks, "stream", count=20)
    meet(ranks, "host")
    ranks = siblings(queues + 1, name="too many", device=0)
    ranks[0].call("enqueue").expect("LIMIT", f"{queues} work queues", variable)


@only_real("it is about the bus")
def test_no_atomics_between_host_and_device_are_needed(siblings, spawn):
    ranks = siblings(2, ranks=3, mode="pinned")
    if ranks[0].ok("card").has_host_atomics:
        pytest.skip("this platform has them")
    host = spawn()
    host.ok("open", rank=2, ranks=3)
    waits = [Wait(rank, "block", count=200) for rank in ranks]
    last = [host.ok("wait") for _ in range(200)][-1]
    assert {wait.expect("OK").release for wait in waits} == {last.release}


@pytest.mark.alone
@pytest.mark.slow
def test_device_memory_and_descriptors_come_back(daemon, siblings):
    puppet = siblings(2)[0].puppet

    def held_after(cycles):
        puppet.send("cycles", count=cycles, timeout_ms=20_000).result(timeout=600).expect("OK")
        # The daemon keeps each inbox alive until its next look.
        wait_until(lambda: not holds_gpu_descriptors(daemon), "musterd to let go of the inboxes")
        return puppet.ok("card").free_bytes, len(os.listdir(f"/proc/{puppet.pid}/fd"))

    puppet.ok("close", h=0)
    puppet.ok("close", h=1)
    free_bytes, descriptors = held_after(5)
    assert held_after(many(1000))[1] == descriptors
    wait_until(lambda: puppet.ok("card").free_bytes >= free_bytes, "device memory to come back")


@only_cuda
@pytest.mark.slow
@only_real("NVIDIA's tool needs NVIDIA's driver")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck", "initcheck"])
def test_compute_sanitizer_finds_nothing(daemon, spawn, folder, cleanup, tool):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("compute-sanitizer is not installed")
    log = folder / "sanitizer.log"
    cleanup.callback(lambda: print(log.read_text()[:4000]))
    own = spawn(GPU_PUPPET, prefix=["compute-sanitizer", "--tool", tool, "--log-file", str(log)])
    peer = spawn(puppet_of("cuda"))
    # Under initcheck, any kernel that touches memory which processes can share fails to launch.
    for name, mode in enumerate(["pinned" if tool == "initcheck" else "peer", "parked"]):
        for index, rank in enumerate([own, peer]):
            options = {"job": "sanitized", "name": name, "mode": mode, "timeout_ms": 20_000}
            rank.ok("gpu_open", rank=index, ranks=2, **options)
        for place in ["host", "stream", *UNITS]:
            meet([own, peer], place, label="x")
            meet([own, peer], place)
        own.ok("merge")
        own.ok("enqueue", form="mark")
        peer.ok("drop")
        meet([own], "block", count=2)
        own.ok("abort")
        own.call("wait").expect("ABORTED")
        own.ok("close")
        peer.ok("close")
    own.close()
    assert " 0 errors" in log.read_text() or "(0 errors, 0 warnings)" in log.read_text(), (
        log.read_text()
    )


@only_cuda
def test_a_rank_outlives_the_sibling_whose_inbox_mappings_it_uses(siblings, gpu_process):
    own, sibling = siblings(2, ranks=3, mode="peer", device=0)
    other = gpu_process()
    other.ok("gpu_open", rank=2, ranks=3, mode="peer", timeout_ms=20_000)
    meet([own, sibling, other], "stream")
    sibling.ok("enqueue", form="drop")
    meet([own, other], "stream")
    sibling.ok("close")
    meet([own, other], "stream", count=3)
    assert meet([own, other], "host")[0].generation == 6
