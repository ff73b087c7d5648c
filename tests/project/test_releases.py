"""What was built against an earlier release still runs, and what that stored opens whole."""

import json
import subprocess

import pytest

from harness import BUILD, MUSTERD, sanitizers, wait_all
from harness.cli import muster
from harness.releases import RELEASES, unpack

pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)

# It fills the stack first, so that bytes behind its shorter options would show.
PROGRAM = """
#include <muster.h>
#include <stdio.h>
#include <string.h>

int main(void)
{
    struct { muster_options options; char behind[64]; } own = { MUSTER_OPTIONS_INIT, "" };
    memset(own.behind, 0xff, sizeof own.behind);
    own.options.job = "mixed";
    own.options.rank = 0;
    own.options.ranks = 2;
    muster_barrier *b;
    muster_result result;
    muster_info info;
    int64_t sum = 0;
    if (muster_open(&own.options, &b) || muster_info_get(b, &info) ||
        muster_wait(b, "step", &result) || muster_sum(b, 40, &sum))
        return 1;
    printf("%s %d %d %d\\n", info.job, info.ranks, (int)result.generation, (int)sum);
    muster_close(b);
    return 0;
}
"""


def build(source, includes):
    if sanitizers.is_on("asan") or sanitizers.is_on("tsan"):
        pytest.skip("a plain program cannot load a sanitized library")
    library, program = BUILD / "client", source.with_suffix("")
    link = [f"-L{library}", f"-Wl,-rpath,{library}", "-lmuster"]
    subprocess.run(["cc", *includes, source, "-o", program, *link], check=True)
    return program


def test_its_example_runs(daemon, folder, release):
    example = build(folder / "examples/host.c", unpack(release, folder))
    assert muster("run", "-n", 3, example, status=0).stdout.count("generation 3") == 3


def test_its_program_meets_one_of_today(daemon, spawn, folder, release):
    (folder / "old.c").write_text(PROGRAM)
    program = build(folder / "old.c", unpack(release, folder))
    today = spawn()
    today.ok("open", job="mixed", rank=1, ranks=2)
    with subprocess.Popen([program], stdout=subprocess.PIPE, text=True) as old:
        wait_all([today], label="step")
        assert today.ok("sum", value=2).out == 42
        assert old.stdout.read() == "mixed 2 1 42\n"


def test_its_config_gives_the_same_settings(release):
    found = muster("--check", "--config", release / "musterd.yaml", program=MUSTERD, status=0)
    assert set((release / "check.txt").read_text().splitlines()) <= set(found.stdout.splitlines())


def known_part(found, known):
    """What is found, without the keys that were added since."""
    if isinstance(found, dict) and isinstance(known, dict):
        return {key: known_part(found[key], known[key]) for key in known.keys() & found.keys()}
    if isinstance(found, list) and isinstance(known, list) and len(found) == len(known):
        return list(map(known_part, found, known))
    return found


@pytest.mark.parametrize("command", ["why", "history"])
def test_its_incident_gives_the_same_answers(release, command):
    known = json.loads((release / f"{command}.json").read_text())
    found = muster(command, "--json", "--incident", "timeout.incident", cwd=release)
    assert found.stderr == ""
    assert known_part(json.loads(found.stdout), known) == known
