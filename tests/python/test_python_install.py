"""pip installs the package into a fresh environment, from a git URL and from a wheel."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness import BUILD, DEADLINE_S, ROOT
from harness.python import import_muster

import_muster()
pytestmark = pytest.mark.skipif(
    not os.environ.get("MUSTER_TEST_PIP"),
    reason="pip fetches the build tools and builds everything again; set MUSTER_TEST_PIP=1",
)

CARRIED = {"libmuster", "libuv", "libyaml-0", "libprotobuf-c", "libhiredis", "libjansson"}
SYSTEM = {"libc", "libm", "libdl", "libpthread", "librt", "libutil"}


def run(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=15 * DEADLINE_S)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def committed_copy(place):
    """Of the working tree as it is now."""
    shutil.copytree(ROOT, place, ignore=shutil.ignore_patterns(".*", "build", "build-*", "shared"))
    git = ["git", "-C", place, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy"]):
        run(*git, *step)
    return place


def check_environment(venv, folder):
    program = "import muster; print(f'{muster.Barrier().sum(1)} {muster.include_dir()}')"
    python = venv / "bin/python"
    output = run(venv / "bin/muster", "run", "-n", "2", "--", python, "-c", program, cwd=folder)
    (package,) = venv.glob("lib/*/site-packages/muster")
    assert output.count(f"2 {package}/include") == 2
    assert (package / "include/muster/device.h").exists() and (package / "py.typed").exists()
    assert "musterd" in run(venv / "bin/musterd", "--version")
    for binary in [package / "_native.abi3.so", package / "bin/muster", package / "bin/musterd"]:
        for name, path in re.findall(r"(\S+)\.so\S* => (\S+)", run("ldd", binary)):
            assert name in SYSTEM or (name in CARRIED and path.startswith(str(package))), path


@pytest.mark.parametrize("source", ["git", "wheel"])
def test_pip_installs_all_that_a_job_needs(daemon, folder, monkeypatch, source):
    if source == "wheel" and not shutil.which("micromamba"):
        pytest.skip("tools/wheel needs micromamba")
    for name in ("PYTHONPATH", "LD_LIBRARY_PATH"):
        monkeypatch.delenv(name, raising=False)
    checkout, venv = committed_copy(folder / "checkout"), folder / "venv"
    run(sys.executable, "-m", "venv", venv)
    pip = [venv / "bin/python", "-m", "pip"]
    # The GPU libraries take most of a build's time, so only one of the two has them.
    if source == "git":
        settings = [f"--config-settings=setup-args=-D{gpu}=disabled" for gpu in ("cuda", "hip")]
        run(*pip, "install", *settings, f"git+{checkout.as_uri()}")
        shutil.rmtree(checkout)
    else:
        run(checkout / "tools/wheel", "-Dwerror=true")
        (wheel,) = checkout.glob("build-wheel/muster_barrier-*-cp310-abi3-manylinux_2_28_*.whl")
        run(*pip, "install", "--no-index", wheel)
        shutil.rmtree(checkout)
        for part in ("gpu/libmuster-cuda", "gpu/libmuster-hip", "adapters/libmuster-mpi"):
            if (BUILD / f"{part}.so").exists():
                assert list(venv.rglob(f"{Path(part).name}.so*"))
    check_environment(venv, folder)
