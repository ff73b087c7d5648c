"""What the README and docs/ show can be typed in, and works.

A fragment gets its surroundings here. Those that need a card are in gpu/test_gpu_docs.py, and those
for Meson and CMake in test_install.py."""

import re
import shlex
import subprocess

import pytest

from harness import BUILD, MUSTER, MUSTERD, ROOT, sanitizers, wait_all
from harness.cli import muster
from harness.docs import PAGES, compile_cleanly, prose, snippets
from harness.mpi import Mpi
from harness.python import TORCH_PYTHON, import_muster, needs, run_ranks

if sanitizers.is_on("asan") or sanitizers.is_on("tsan"):
    pytest.skip("the plain build has tested the docs", allow_module_level=True)

C_CONTEXT = """
#include <muster.h>
#include <poll.h>
#include <stdio.h>

void do_other_work(void) {}

int main(void)
{
    muster_barrier *b, *side, *nothing;
    muster_info info;
    muster_result r;
    muster_point point;
    muster_code code = MUSTER_OK;
    if (muster_open(NULL, &b) || muster_info_get(b, &info) || muster_mark(b, "loaded", NULL) ||
        muster_mark(b, "saved", NULL) || muster_wait(b, NULL, NULL))
        return 2;
    int rank = info.rank, ranks = info.ranks, dead = 1;
    int is_reader = rank < 3, got_sigterm = rank == 2;
    if (HAS_A_DEATH && rank == dead)
        return 0;
    {
SNIPPET
    }
    if (code == MUSTER_OK)
        code = muster_wait(b, "end", NULL);
    fprintf(stderr, "%s", muster_last_error());
    return code != MUSTER_OK;
}
"""

PYTHON_CONTEXT = """
import muster
barrier = muster.Barrier("context")
should_stop = iter([False, False, True]).__next__
work = lambda: None
SNIPPET
"""

TORCH_CONTEXT = """
import os, sys, torch.distributed as dist
start = dist.init_process_group
place = {"rank": int(os.environ["MUSTER_RANK"]), "world_size": 2}
dist.init_process_group = lambda _: start("gloo", f"file://{sys.argv[1]}/store", **place)
SNIPPET
dist.destroy_process_group()
"""


def each(*languages, where=lambda snippet: True):
    chosen = [
        s for s in snippets(*languages) if not s.needs_card and not s.is_from_example and where(s)
    ]
    assert chosen, f"no snippet in {languages} is left to test"
    return pytest.mark.parametrize("snippet", chosen, ids=str)


def test_no_snippet_is_in_a_language_that_goes_untested():
    tested = {"c", "c++", "python", "yaml", "sh", "console", "meson", "cmake", ""}
    assert [str(snippet) for snippet in snippets() if snippet.language not in tested] == []


@each("c", where=lambda s: "<muster/mpi.h>" in s.text)
def test_an_mpi_program_runs_as_four_ranks(daemon, folder, snippet):
    mpi, source = Mpi("openmpi"), folder / "job.c"
    source.write_text(snippet.located)
    mpi.compile(source, folder / "job")
    assert mpi.run(4, folder / "job") == ""


@each("c", "c++", where=lambda s: "<muster/mpi.h>" not in s.text)
def test_c_compiles_and_runs_as_four_ranks(daemon, folder, snippet):
    source, program, library = folder / f"job.{snippet.language}", folder / "job", BUILD / "client"
    is_whole = "int main(" in snippet.text
    source.write_text(
        snippet.located if is_whole else C_CONTEXT.replace("SNIPPET", snippet.located)
    )
    compile_cleanly(
        *["cc", "-Wall", "-Wextra", "-Wno-unused", "-Werror", source, "-o", program],
        *[f"-L{library}", f"-Wl,-rpath,{library}", "-lmuster"],
        f"-DHAS_A_DEATH={int('dead' in snippet.text)}",
    )
    assert muster("run", "-n", 4, "--", program, status=0).stderr == ""


@each("python", where=lambda s: "muster.torch" not in s.text and "def test_" not in s.text)
def test_python_runs_as_two_ranks(daemon, folder, snippet):
    import_muster()
    assert run_ranks(folder, 2, snippet.within(PYTHON_CONTEXT)) == ["", ""]


@needs("torch")
@each("python", where=lambda s: "muster.torch" in s.text)
def test_pytorch_runs_as_two_ranks_with_gloo_for_nccl(daemon, folder, snippet):
    import_muster()
    run_ranks(folder, 2, snippet.within(TORCH_CONTEXT), TORCH_PYTHON)


@each("python", where=lambda s: "def test_" in s.text)
def test_a_sample_test_passes(daemon, open_ranks, snippet):
    names = {}
    exec(snippet.text, names)
    (test,) = [value for name, value in names.items() if name.startswith("test_")]
    test(daemon, open_ranks)


# The daemon would look for a file that is named. test_guides.py has Kubernetes' manifest.
@each("yaml", where=lambda s: not re.search("_file:|apiVersion", s.text))
def test_the_daemon_takes_the_settings(folder, snippet):
    (folder / "m.yaml").write_text(snippet.text)
    muster("--check", "--config", folder / "m.yaml", program=MUSTERD, status=0)


@each("sh")
def test_the_shell_reads_it(snippet):
    subprocess.run(["bash", "-n"], input=snippet.text, text=True, check=True)


def typed_lines(page):
    """Command lines in snippets, and whatever the prose sets as code."""
    lines = [code.replace("\n", " ") for code in re.findall(r"`([^`]+)`", prose(page))]
    for snippet in snippets():
        if snippet.page == page and snippet.language == "sh":
            lines += snippet.text.replace("\\\n", "").splitlines()
        elif snippet.page == page:
            lines += re.findall(r"(?m)^\$ (.*)", snippet.text)
    return lines


each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@each_page
def test_the_programs_know_the_commands_and_options(page):
    for line in set(typed_lines(page)):
        if found := re.match(r"(?:\S+/)?(musterd?) ([a-z-].*?)(?= -- | --$| [&|#]|$)", line):
            words = shlex.split(found[2])
            # Options are checked from the left, so --help is reached only if they are sound.
            program = MUSTER if found[1] == "muster" else MUSTERD
            assert "Usage:" in muster(*words, "--help", program=program, status=0).stdout


@each_page
def test_the_files_and_build_options_that_are_named_exist(page):
    folders = "|".join(path.parent.name for path in ROOT.glob("*/meson.build")) + "|tools"
    text = "\n".join(typed_lines(page))
    paths = re.findall(rf"(?<![\w/.$-])(?:{folders})/[\w./*-]*", text)
    assert [path for path in paths if not list(ROOT.glob(path))] == []
    options = re.findall(r"option\('(\w+)'", (ROOT / "meson_options.txt").read_text())
    assert set(re.findall(r"(?<!\w)-D(?!b_|c_)([a-z_]+)", text)) <= set(options)


def test_the_functions_constants_and_metrics_that_are_named_exist(start_hosts):
    start_hosts(1)  # Some metrics need a store.
    sources = ["*/include/**/*.h", "cli/**/*.c", "client/*.c", "daemon/**/*.c", "proto/*.h"]
    sources += ["common/*/*.[ch]", "tests/**/*.py", "tools/test"]
    texts = [path.read_text() for pattern in sources for path in ROOT.glob(pattern)]
    name = re.compile(r"\b(?:muster|MUSTER)_\w*[^\W_]\b")
    known = set(name.findall("\n".join([*texts, muster("metrics", status=0).stdout])))
    assert [(p.name, n) for p in PAGES for n in name.findall(p.read_text()) if n not in known] == []


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    lost = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            lost.append(f"{path}#{anchor}")
    assert lost == []


def test_the_readme_lists_every_page():
    links = [f"({page.relative_to(ROOT)})" for page in PAGES[1:]]
    assert [link for link in links if link not in prose(PAGES[0])] == []


def table_heads(output):
    """Without HOST, which only a barrier that spans hosts has."""
    lines = re.findall(r"(?m)^[A-Z][A-Z\d ]+$", output)
    return [[head for head in re.split("  +", line) if head != "HOST"] for line in lines]


@each("console", where=lambda s: table_heads(s.text) and s.page.parent.name == "reference")
def test_the_tables_that_are_shown_have_the_real_columns(daemon, open_ranks, snippet):
    ranks = open_ranks(2)
    for _ in range(3):
        wait_all(ranks, label="step")
    command = re.match(r"\$ muster (.*)", snippet.text)[1]
    assert table_heads(muster(*shlex.split(command), status=0).stdout) == table_heads(snippet.text)
