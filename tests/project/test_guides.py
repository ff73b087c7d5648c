"""The commands of the README and the guides run as they are written, and print what is shown.

Those that need a card are in gpu/test_gpu_docs.py, Slurm's are in launchers/test_slurm.py, and the
installs have tests of their own."""

import os
import re
import shlex
import signal
from pathlib import Path

import pytest

from harness import ROOT, sanitizers, wait_all, wait_until
from harness.cli import read_line
from harness.cluster import Store
from harness.docs import snippets
from harness.guides import Step, Terminal, step_of, steps_of
from harness.mpi import Mpi
from harness.python import TORCH_PYTHON, finish, import_muster, needs

if sanitizers.is_on("asan") or sanitizers.is_on("tsan"):
    pytest.skip("the plain build has tested the docs", allow_module_level=True)

PYTORCH = "docs/guides/pytorch.md"


@pytest.fixture
def terminal(cleanup, folder):
    """Its daemon calls a wait late after a second, which saves time."""
    (folder / "user-config/muster").mkdir(parents=True)
    (folder / "user-config/muster/musterd.yaml").write_text("warn_after: 1s")
    return Terminal(cleanup, folder, os.environ["PATH"])


def snippet_of(page, words):
    (text,) = [s.text for s in snippets() if s.page == ROOT / page and words in s.text]
    return text


@needs("torch")
@pytest.mark.skipif(not Path(TORCH_PYTHON).with_name("py-spy").exists(), reason="needs py-spy")
def test_my_job_hangs(terminal, folder):
    name, _, why, report = steps_of("docs/guides/hang.md")
    in_readme = step_of("README.md", "--hang")
    assert in_readme.command.endswith(step_of("docs/guides/hang.md", "--hang").command)
    terminal.run(name)
    job = terminal.start(in_readme)
    terminal.repeat(why)
    log = []
    while not in_readme.is_shown_in("".join(log)):
        log.append(read_line(job.stdout))
        assert log[-1], log
    os.killpg(job.pid, signal.SIGINT)
    job.communicate()
    terminal.repeat(Step(why.command, [why.shown[0].replace("is stuck", "ended in a wait")]))
    terminal.run(report)
    assert "load_batch" in (folder / "hang.html").read_text()


@needs("torch")
def test_find_the_straggler(terminal, folder):
    for step in steps_of("docs/guides/straggler.md"):
        terminal.run(step)
    assert "Straggler: rank 2" in (folder / "report.html").read_text()
    assert "all_reduce" in (folder / "trace.json").read_text()


@needs("torch")
def test_pytorch_with_torchrun(terminal):
    assert "muster" not in terminal.run(step_of(PYTORCH, "--standalone"))
    assert "100 collectives" in terminal.run(Step("muster history", []))


@needs("accelerate")
def test_pytorch_with_accelerate(terminal):
    for words in ("accelerate launch", "muster history"):
        terminal.run(step_of(PYTORCH, words))


@needs("lightning")
def test_pytorch_with_lightning(terminal):
    import_muster()
    terminal.run(step_of(PYTORCH, "with_lightning"))


def terminals_on(hosts, cleanup, folder, **env):
    env["GLOO_SOCKET_IFNAME"] = "eth0"
    return [
        Terminal(cleanup, folder, (own := dict(host.env)).pop("PATH"), host.node.enter, **own | env)
        for host in hosts
    ]


@needs("torch")
def test_pytorch_on_several_hosts(bare_hosts, cleanup, folder):
    terminals = terminals_on(bare_hosts[:2], cleanup, folder, FIRST_HOST=bare_hosts[0].node.address)
    jobs = []
    for node, terminal in enumerate(terminals):
        terminal.define(f"NODE={node}")
        jobs.append(terminal.start(step_of(PYTORCH, "--nnodes")))
    assert ["muster" in finish(job) for job in jobs] == [False, False]
    assert "4 ranks" in terminals[1].run(Step("muster history", []))


@needs("torch")
def test_the_kubernetes_job_runs_in_namespaces(bare_hosts, cleanup, folder):
    """The pods share no home, and the third host has the store."""
    yaml = pytest.importorskip("yaml")
    manifest = yaml.safe_load(snippet_of("docs/guides/containers.md", "apiVersion"))
    (container,) = manifest["spec"]["template"]["spec"]["containers"]
    *pods, server = bare_hosts
    options = ["--port", 6379, "--bind", server.node.address, "--protected-mode", "no"]
    store = Store(folder, *options, enter=server.node.enter)
    cleanup.callback(store.kill)
    store.call("ACL", "SETUSER", "default", ">sesame")
    (folder / "password").write_text("sesame")

    def here(text, index=0):
        text = text.replace("train-0.train", pods[0].node.address).replace("/secrets", str(folder))
        return text.replace("valkey", server.node.address).replace(
            "$(JOB_COMPLETION_INDEX)", str(index)
        )

    env = {variable["name"]: here(variable["value"]) for variable in container["env"]}
    terminals = terminals_on(pods, cleanup, folder, **env)
    for index, terminal in enumerate(terminals):
        terminal.define(f"export XDG_STATE_HOME={folder}/home{index}")
        terminal.start(Step(shlex.join(here(word, index) for word in container["command"]), []))
    why = step_of("docs/guides/containers.md", "kubectl").command.partition(" -- ")[2]
    late = f"rank 2 on {pods[1].node.address} has not entered it"
    terminals[0].repeat(Step(f"{why} | grep -B1 'not entered' | grep -A1 'number 100'", [late]))


def test_mpi_on_one_host(terminal):
    Mpi("openmpi")
    build, job, why = steps_of("docs/guides/mpi-slurm.md")[:3]
    terminal.run(build)
    terminal.start(job)
    terminal.repeat(why)


def test_the_clusters_store_lets_only_the_daemons_in(start_hosts, job_on, store, folder):
    lines = snippet_of("docs/guides/cluster.md", "user default").replace("PASSWORD", "sesame")
    for line in reversed(lines.splitlines()):
        assert store.call("ACL", "SETUSER", *line.split()[1:]).startswith("+OK")
    assert "NOAUTH" in store.call("PING")
    (folder / "password").write_text("sesame\n")
    hosts = start_hosts(2, user="muster", password_file=str(folder / "password"))
    wait_all(job_on(hosts, 2))
    wait_until(lambda: "and runs scripts" in hosts[0].cli("doctor", "--host").stdout)
    rights = re.search(r">sesame (.*)", lines)[1].split()
    assert snippet_of("docs/reference/hosts.md", "ACL SETUSER").split()[5:] == rights
