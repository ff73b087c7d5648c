"""bench/trials.py, on the faults whose outcome a busy machine cannot change."""

import os
import re
import shutil
import sys

import pytest

from harness import DEADLINE_S, ROOT
from harness.build import BUILD
from harness.cli import muster

HAS_ALL = (BUILD / "bench/trial-rank").exists() and all(map(shutil.which, ("mpirun", "eu-stack")))


@pytest.mark.skipif(not HAS_ALL, reason="needs Open MPI and eu-stack")
@pytest.mark.no_asan("it preloads into MPI")
@pytest.mark.no_tsan("it preloads into MPI")
def test_a_planted_hang_and_a_planted_death_are_named():
    words = [ROOT / "bench/trials.py", "--verbose", "--only", 0, 2]
    env = {**os.environ, "MUSTER_BUILD": str(BUILD)}
    done = muster(*words, program=sys.executable, env=env, status=0, timeout=2 * DEADLINE_S)
    assert re.search(r"^all faults +2 +2 ", done.stdout, re.MULTILINE)
    assert done.stdout.count("in 1 of 1 hangs") == 2
