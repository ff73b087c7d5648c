"""The man pages and the completion have all that the programs and the headers have."""

import re
import shutil
import subprocess

import pytest

from harness import BUILD, DEADLINE_S, MUSTERD, ROOT
from harness.cli import muster

MANUAL = BUILD / "manual"
OPTION = r"--[a-z][a-z-]+"

pytestmark = pytest.mark.skipif(not (MANUAL / "muster").exists(), reason="built without them")


def commands():
    return re.findall(r"(?m)^  ([a-z]+) ", muster("--help").stdout.partition("Example")[0])


def options(command):
    return set(re.findall(rf"(?m)^  (?:-\w, )?({OPTION})", muster(command, "--help").stdout))


def rendered(page):
    if not shutil.which("groff"):
        pytest.skip("needs groff")
    command = ["-man", "-ww", "-Tascii", "-P-cbou", "-rLL=200n", MANUAL / page]
    done = muster(*command, program="groff", status=0)
    assert done.stderr == ""
    return done.stdout


def completions(line):
    script = 'source "$0"; COMP_WORDS=(muster "$@"); COMP_CWORD=$#; _muster; echo "${COMPREPLY[@]}"'
    command = ["bash", "-c", script, MANUAL / "muster", *line.split(" ")]
    done = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE_S)
    assert done.stderr == ""
    return set(done.stdout.split())


def test_the_commands_page_has_every_command_with_its_options_and_example():
    sections = dict(re.findall(r"(?ms)^   muster (\w+)\n(.*?)(?=^ {0,3}\S)", rendered("muster.1")))
    assert list(sections) == commands()
    for command, text in sections.items():
        assert options(command) <= set(re.findall(OPTION, text))
        assert muster(command, "--help").stdout.splitlines()[-1].strip() in text


def test_the_daemons_page_has_every_option_and_key():
    page = rendered("musterd.8")
    for option in re.findall(OPTION, muster("--help", program=MUSTERD).stdout):
        assert option in page
    for line in muster("--check", program=MUSTERD).stdout.splitlines():
        assert re.search(r"(\w+: )", line)[1] in page


def test_the_librarys_page_has_every_function():
    page = rendered("libmuster.3")
    for header in ("client/include/muster.h", "gpu/include/muster/gpu.h"):
        declared = re.findall(r"(?m)^\w.*?muster_\w+\(", (ROOT / header).read_text())
        assert declared and [start for start in declared if start not in page] == []


def test_every_command_and_option_completes():
    assert completions("") == {*commands(), "--help", "--version"}
    for command in commands():
        assert completions(f"{command} --") == options(command) | {"--help"}


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("abort job --user roo", {"root"}),
        ("wait --label --", set()),
        ("run -n 2 -- dirnam", {"dirname"}),
        ("run -n 2 -- ./solver --", set()),
        ("$(false) --", set()),
        ("nothing --", set()),
    ],
)
def test_completion_knows_what_a_word_is_for(line, offered):
    assert completions(line) == offered
