"""Runs the C unit tests, which cover pure logic: one cmocka program for each C file here."""

import subprocess

import pytest

from harness import BUILD, ROOT


@pytest.mark.parametrize("name", sorted(path.stem for path in ROOT.glob("tests/unit/*.c")))
def test_unit(name):
    if not list(BUILD.glob("tests/unit/unit-*")):
        pytest.skip("the build found no cmocka; install libcmocka-dev")
    program = BUILD / "tests" / "unit" / f"unit-{name}"
    done = subprocess.run([program], capture_output=True, text=True, timeout=60)
    output = done.stdout + done.stderr
    assert done.returncode == 0 and "[  PASSED  ]" in output, output
