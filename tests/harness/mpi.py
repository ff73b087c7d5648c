"""Real MPI jobs on this machine, under Open MPI or MPICH."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from .build import BUILD
from .docs import compile_cleanly
from .python import finish, started

MPIRUN = shutil.which("mpirun.openmpi") or shutil.which("mpirun")
MPICH = os.environ.get("MUSTER_TEST_MPICH")
# Shared memory only: no rank probes a network, and a rank that waits leaves the cores to others.
QUIET = {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,vader", "OMPI_MCA_mpi_yield_when_idle": 1}
QUIET |= {"UCX_TLS": "self,sm"}
# A large message then needs many calls of MPI by its receiver, as over a network.
IN_PIECES = {"OMPI_MCA_btl_vader_single_copy_mechanism": "none"}


class Mpi:
    """`name` is openmpi or mpich. The test is skipped if that is not installed."""

    def __init__(self, name: str):
        if name == "mpich":
            home = Path(MPICH or pytest.skip("needs $MUSTER_TEST_MPICH")).parents[1]
            self.launcher = [MPICH]
            self.flags = ["-isystem", f"{home}/include", f"-L{home}/lib", "-lmpi"]
            self.flags.append(f"-Wl,-rpath,{home}/lib")
        else:
            flags = subprocess.getoutput("pkg-config --cflags --libs ompi-c")
            if not MPIRUN or "-lmpi" not in flags:
                pytest.skip("needs Open MPI")
            self.launcher = [MPIRUN, "--allow-run-as-root", "--oversubscribe"]
            self.flags = [*flags.replace("-I/", "-isystem /").split(), "-DOMPI_SKIP_MPICXX"]

    def compile(self, source: Path, program: Path, *flags: str) -> None:
        """For this MPI and the build's libmuster."""
        library = BUILD / "client"
        compile_cleanly(
            *["cc", "-Wall", "-Wextra", "-Werror", source, "-o", program, *flags],
            *[f"-L{library}", f"-Wl,-rpath,{library}", "-lmuster", *self.flags],
        )

    def run(self, ranks: int, *command: object, **env: object) -> str:
        with started(*self.launcher, "-n", ranks, *command, **QUIET, **env) as process:
            return finish(process)


def lines_of(output: str) -> list[str]:
    """What follows "rank N: " in the output of tests/programs/mpi_barrier.c, in order of rank."""
    return [text for _, text in sorted(re.findall(r"(?m)^rank (\d): (.*)", output))]
