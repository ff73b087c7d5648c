"""Finds the GPU puppet that has a card, and drives its ways of waiting."""

import json
import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

import pytest

from .build import BUILD, EMULATOR, IS_EMULATED, ROOT
from .puppet import Pending, Puppet, Reply, results
from .waiting import DEADLINE_S

UNITS = ["thread", "warp", "block", "grid"]
PLACES = ["host", "stream", *UNITS]

NVCC = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
CUDA_LIBRARIES = [f"-L{BUILD}/gpu", "-lmuster-cuda", f"-L{BUILD}/client", "-lmuster"]
CUDA_LIBRARIES += [f"-Xlinker=-rpath={BUILD}/gpu:{BUILD}/client"]

# The codes that kernels report, by number.
OK, PENDING, INVALID, UNSUPPORTED, BROKEN = 0, 1, 7, 13, 14


def puppet_of(vendor: str) -> Path:
    return BUILD / "tests" / "gpu" / f"puppet-{vendor}"


def card_count(vendor: str) -> int:
    """Emulated cards are there only during a test that is marked `gpu`."""
    if not puppet_of(vendor).exists():
        return 0
    done = subprocess.run(
        [puppet_of(vendor)],
        input=b"gpu_count\n",
        capture_output=True,
        timeout=DEADLINE_S,
        check=True,
    )
    return int(json.loads(done.stdout)["count"])


if IS_EMULATED:
    VENDOR: str | None = os.environ.get("EMULATED_VENDOR", "cuda")
else:
    VENDOR = next((vendor for vendor in ("cuda", "hip") if card_count(vendor)), None)
GPU_PUPPET = puppet_of(VENDOR or "cuda")

# AMD's cards have only one mode. PEER is for tests that need a mode in which kernels spin.
MODES = ["pinned"] if VENDOR == "hip" else ["peer", "pinned", "parked"]
SPINNING_MODES = [mode for mode in MODES if mode != "parked"]
PEER = MODES[0]

only_cuda = pytest.mark.skipif(VENDOR == "hip", reason="about NVIDIA's driver, or mode peer")
only_emulated = pytest.mark.skipif(not IS_EMULATED, reason="needs a machine that is emulated")


def only_real(reason: str) -> pytest.MarkDecorator:
    return pytest.mark.skipif(IS_EMULATED, reason=f"emulated: {reason}")


def many(count: int) -> int:
    """A number of waits. An emulated one takes hundreds of times as long as a real one."""
    return max(count // 50, 20) if IS_EMULATED else count


def build_for_card(source: Path, program: Path, includes: list[str]) -> None:
    """Compiles a CUDA program, for the real card or the emulated ones."""
    if not IS_EMULATED:
        if not NVCC:
            pytest.skip("needs nvcc")
        command = [NVCC, "-std=c++17", "-arch=native", *includes, str(source), *CUDA_LIBRARIES]
        subprocess.run([*command, "-o", program], check=True)
        return
    compiled = program.with_suffix(".o")
    command = (EMULATOR / "cuda-command.txt").read_text().splitlines()
    command += ["-c", *includes, f"-I{ROOT}", str(source), "-o", str(compiled)]
    subprocess.run([ROOT / "tests/emulator/compile.py", *command], check=True)
    libraries = [flag.replace("-Xlinker=", "-Wl,") for flag in CUDA_LIBRARIES]
    subprocess.run(
        ["g++", compiled, *libraries, f"-L{EMULATOR}", "-lemulator", "-o", program], check=True
    )


class Rank:
    """One handle of a puppet."""

    def __init__(self, puppet: Puppet, handle: int):
        self.puppet = puppet
        self.handle = handle

    def send(self, command: str, **arguments: object) -> Pending:
        return self.puppet.send(command, h=self.handle, **arguments)

    def call(self, command: str, **arguments: object) -> Reply:
        return self.send(command, **arguments).result()

    def ok(self, command: str, **arguments: object) -> Reply:
        return self.call(command, **arguments).expect("OK")


class Wait:
    """One or more waits from one of PLACES, which go on while the test does."""

    def __init__(self, rank: Any, place: str, **arguments: object):
        self._rank = rank
        self._place = place
        if place == "host":
            self._started = rank.send("wait", thread=1, **arguments)
        elif place == "stream":
            self._started = rank.send("enqueue", **arguments)
        else:
            self._started = rank.send("sync", unit=place, **arguments)

    def is_over(self) -> bool:
        if self._place == "host":
            return self._started.poll() is not None
        return not self._rank.ok("is_busy").busy

    def result(self) -> Reply:
        started: Reply = self._started.result()
        if self._place == "host" or started.code != "MUSTER_OK":
            return started
        finished: Reply = self._rank.call("finish")
        assert not finished.gpu_error and not finished.faults, finished
        if self._place != "stream":
            assert finished.codes[-1] == (OK if finished.code == "MUSTER_OK" else BROKEN), finished
        return finished

    def expect(self, code: str, *phrases: str) -> Reply:
        return self.result().expect(code, *phrases)


def meet(ranks: list[Any], place: str, **arguments: object) -> list[Reply]:
    """Takes all ranks through the waits, and asserts that they agree about every release."""
    replies = [wait.expect("OK") for wait in [Wait(rank, place, **arguments) for rank in ranks]]
    if place != "stream":  # A stream is told no stamps.
        assert len({(r.generation, r.release, r.get("digest")) for r in replies}) == 1, replies
    return replies


def finish_all(ranks: list[Any], **arguments: object) -> list[Reply]:
    replies = results(rank.send("finish", **arguments) for rank in ranks)
    for reply in replies:
        assert not reply.expect("OK").gpu_error and not reply.faults, reply
    return replies
