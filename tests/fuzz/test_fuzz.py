"""A short, seeded libFuzzer run of each reader of untrusted bytes.

For a long one: MUSTER_FUZZ="-runs=-1 -seed=0 -max_total_time=600" pytest tests/fuzz/test_fuzz.py
"""

import os
import shutil
import struct
import subprocess

import pytest

from harness import BUILD, ROOT
from harness.wire import frame, opening

TARGETS = {
    "frame": (
        ["common/ipc/frame.c", BUILD / "proto/muster.pb-c.c"],
        [b"\x03\x01" + frame(open=opening()) + frame(abort={"job": "j", "reason": "r"})],
    ),
    "config": (
        ["config/config.c", "config/quantity.c", "common/util/text.c"],
        [
            (ROOT / "config/musterd.yaml").read_bytes(),
            b"{socket: /s, admin_group: &a g, limits: {memory_per_user: 1.5GiB}, state_dir: *a}",
        ],
    ),
    "segment": (
        [*ROOT.glob("common/shm/*.c"), *ROOT.glob("common/util/*.c")],
        # An arrival, and each verdict word with failure info.
        [struct.pack("<BBBHIBBHI", 3, 7, 0, 0, 1, 0, 0, 0, 1 << 20 | code) for code in range(2, 8)],
    ),
}


def output_of(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        pytest.skip(f"{' '.join(command)}: {done.stderr.strip()}")
    return done.stdout


@pytest.fixture(scope="module")
def libraries():
    if not shutil.which("clang") or not shutil.which("pkg-config"):
        pytest.skip("fuzzing takes clang and pkg-config")
    runtime = output_of("clang", "--print-runtime-dir").strip()
    if not os.path.isdir(runtime) or not any("fuzzer" in name for name in os.listdir(runtime)):
        pytest.skip("clang has no libFuzzer here; install libclang-rt-dev")
    return output_of("pkg-config", "--cflags", "--libs", "libprotobuf-c", "yaml-0.1").split()


@pytest.mark.parametrize("target", TARGETS)
def test_no_input_breaks_the_reader(libraries, folder, target):
    sources, seeds = TARGETS[target]
    build = ["clang", "-g", "-O1", "-D_GNU_SOURCE", "-I.", "-Iproto/include", f"-I{BUILD}"]
    build += ["-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all"]
    build += [f"tests/fuzz/{target}.c", *sources, *libraries, "-o", folder / target]
    subprocess.run(build, cwd=ROOT, check=True)
    (folder / "corpus").mkdir()
    for number, seed in enumerate(seeds):
        (folder / "corpus" / str(number)).write_bytes(seed)

    # Without address randomization, which older sanitizers cannot always start under.
    run = ["setarch", "-R"] * (subprocess.run(["setarch", "-R", "true"]).returncode == 0)
    run += [folder / target, "corpus", "-seed=1", "-runs=5000", "-timeout=60"]
    run += os.environ.get("MUSTER_FUZZ", "").split()
    env = {**os.environ, "ASAN_OPTIONS": "", "UBSAN_OPTIONS": ""}
    done = subprocess.run(run, cwd=folder, env=env, capture_output=True, errors="replace")
    assert done.returncode == 0 and "Done " in done.stderr, done.stderr[-6000:]
    print(done.stderr[-300:])
