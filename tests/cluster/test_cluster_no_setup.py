"""Under `muster exec`, a job that spans hosts needs no set-up."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from harness import Daemon, results, wait_all, wait_until
from harness.bare_hosts import srun_variables
from harness.cli import is_gone
from harness.cluster import launcher_variables
from harness.splits import split
from harness.watching import watch
from harness.wire import decode


def opened(ranks, **options):
    for reply in results(rank.send("open", **options) for rank in ranks):
        reply.expect("OK")
    wait_all(ranks)
    return ranks


def test_the_first_host_runs_a_store_for_just_as_long_as_the_job(bare_hosts):
    ranks = opened(bare_hosts.srun(7, [0, 0, 1, 1]))
    (store,), others = bare_hosts[0].stores(), bare_hosts[1].stores()
    daemons = [pid for host in bare_hosts for pid in host.daemons()]
    assert (others, len(daemons)) == ([], 2)
    for rank in reversed(ranks):
        rank.send("exit")
        assert (rank.process.wait(20), rank.stderr()) == (0, "")  # Sooner than lost_after.
    wait_until(lambda: all(map(is_gone, [store, *daemons])))
    assert list(bare_hosts.store_files.iterdir()) == []


def test_only_the_user_can_learn_the_password(bare_hosts):
    def reply_to(*lines):
        code = "import socket, sys; s = socket.create_connection((sys.argv[1], sys.argv[2]));"
        code += "s.sendall(sys.stdin.buffer.read()); print(s.makefile().read())"
        command = [*bare_hosts[2].node.enter, sys.executable, "-c", code, file.host, str(file.port)]
        text = "".join(f"{line}\r\n" for line in [*lines, "QUIT"])
        return subprocess.run(command, input=text, capture_output=True, text=True).stdout

    opened(bare_hosts.srun(7, [0, 1]))
    (path,) = bare_hosts.store_files.iterdir()
    file = decode("StoreFile", path.read_bytes())
    assert (path.stat().st_mode & 0o777, len(file.password)) == (0o600, 32)
    for pid in [*bare_hosts[0].stores(), *bare_hosts[0].daemons(), *bare_hosts[1].daemons()]:
        assert file.password.encode() not in Path(f"/proc/{pid}/cmdline").read_bytes()
    assert file.password not in (path.parents[1] / "musterd.log").read_text()
    assert "NOAUTH" in reply_to("PING")
    assert re.search(r"(?s)PONG.*NOPERM", reply_to(f"AUTH {file.password}", "PING", "SAVE"))


@pytest.mark.parametrize("layout", [[0, 1], [0, 0]], ids=["two hosts", "one host"])
def test_the_end_of_one_job_takes_nothing_from_another(bare_hosts, layout):
    first = opened(bare_hosts.srun(1, layout))
    its_daemons = [pid for host in bare_hosts for pid in host.daemons()]
    second = opened(bare_hosts.srun(2, layout))
    for rank in first:
        rank.kill()
    for pid in its_daemons:  # As Slurm ends all that a job has started.
        if not is_gone(pid):
            os.kill(pid, signal.SIGKILL)
    assert wait_all(second)[0].generation == 2
    opened(second, h=1, name="later")
    shown = json.loads(bare_hosts[0].cli("status", "--json", "--this-host", 2).stdout)
    assert sorted(barrier["name"] for barrier in shown["barriers"]) == ["default", "later"]


@pytest.mark.parametrize("host", [0, 1])
def test_a_daemon_that_is_killed_is_started_again(bare_hosts, host):
    ranks = opened(bare_hosts.srun(7, [0, 1]))
    waiting = ranks[0].send("wait")
    bare_hosts[host].kill_one(bare_hosts[host].daemons)
    assert ranks[1].ok("wait").release == waiting.expect("OK").release
    assert len(list(bare_hosts.store_files.iterdir())) == 1
    assert ranks[host].stderr() == ""


def test_the_store_stays_for_groups_that_outlive_the_first_host(bare_hosts):
    first, *others = ranks = opened(bare_hosts.srun(7, [0, 1, 2]))
    split(ranks, [0, 1, 1])
    first.send("exit")
    with pytest.raises(subprocess.TimeoutExpired):
        first.process.wait(3.5)  # Longer than `muster exec` waits for anything else.
    wait_all(others, h=1)
    for rank in others:
        rank.send("exit")
    assert first.wait_exit() == 0


@pytest.mark.parametrize("status", [0, 3])
def test_a_first_host_that_leaves_the_others_stuck_ends_and_is_named(bare_hosts, status):
    first, other = opened(bare_hosts.srun(7, [0, 1]))
    first.send("exit", status=status)
    assert first.wait_exit() == status
    wait_until(lambda: not bare_hosts[0].daemons())
    other.call("wait").expect("DIED", "rank 0", bare_hosts[0].node.address)


def test_a_missing_program_is_named_with_the_line_that_installs_it(bare_hosts, folder):
    (folder / "bin/redis-server").unlink()
    (folder / "bin/nsenter").symlink_to(shutil.which("nsenter"))
    line = "conda install -c conda-forge valkey-server"
    ranks = bare_hosts.srun(7, [0, 1], PATH=folder / "bin")
    for rank in ranks:
        rank.ok("open")
        rank.call("wait").expect("DIED", "needs valkey-server or redis-server", line)
    watch(ranks[0], 0, 2)
    wait_until(lambda: line in ranks[0].stderr())
    assert line in bare_hosts[2].cli("doctor", "--host", PATH=f"{folder}/bin").stdout


def test_hosts_that_share_no_home_are_told_so(bare_hosts, folder):
    settings = folder / "user-config/muster/musterd.yaml"
    settings.parent.mkdir(parents=True)
    settings.write_text("store: {lost_after: 1s}")
    bare_hosts.exec(0, **srun_variables(7, 0, [0, 1])).ok("open")
    other = bare_hosts.exec(1, **srun_variables(7, 1, [0, 1]), XDG_STATE_HOME=folder / "own")
    other.ok("open")
    other.call("wait").expect("DIED", f"no store in {folder}/own/muster/stores", "MUSTER_STORE")


def test_a_store_file_that_others_could_have_written_is_ignored(bare_hosts):
    first = bare_hosts.exec(0, **srun_variables(7, 0, [0, 1]))
    first.ok("open")
    (path,) = wait_until(lambda: list(bare_hosts.store_files.glob("[!.]*")))
    path.chmod(0o660)
    other = bare_hosts.exec(1, **srun_variables(7, 1, [0, 1]))
    other.ok("open")
    waits = [rank.send("wait") for rank in (first, other)]
    assert not waits[1].poll(0.5)
    path.chmod(0o600)
    assert [wait.expect("OK").generation for wait in waits] == [1, 1]


@pytest.mark.parametrize("way", ["kubeflow", "by hand"])
def test_pods_meet_at_their_first_host(bare_hosts, way):
    def pod(rank):
        if way == "by hand":
            return bare_hosts.exec(rank, "--first-host", first, MUSTER_JOB="j")
        master = {"MASTER_ADDR": first if rank else "localhost", "MASTER_PORT": 23456}
        return bare_hosts.exec(
            rank, RANK=rank, WORLD_SIZE=2, PET_NNODES=2, MUSTER_JOB="j", **master
        )

    first = bare_hosts[0].node.address
    bare_hosts[0].node.run("hostname", "pod0")  # Which no other host can look up.
    ranks = [pod(1), pod(0)][::-1]
    for rank, puppet in enumerate(ranks):
        if way == "by hand":
            for name, value in {"RANK": rank, "RANKS": 2, "HOST_RANK": 0, "HOST_RANKS": 1}.items():
                puppet.ok("setenv", name=f"MUSTER_{name}", value=value)
    opened(ranks)
    assert [len(host.stores()) for host in bare_hosts] == [1, 0, 0]


def test_a_named_store_is_used_with_its_password(bare_hosts, store, folder):
    store.call("ACL", "SETUSER", "default", ">sesame")
    (folder / "password").write_text("sesame\r\n")
    env = {"MUSTER_STORE": str(store.socket), "MUSTER_STORE_PASSWORD_FILE": f"{folder}/password"}
    opened(bare_hosts.srun(7, [0, 1], **env))
    assert not bare_hosts[0].stores()
    assert "slurm-7-0" in bare_hosts[2].cli("status", **env).stdout
    assert "and runs scripts" in bare_hosts[2].cli("doctor", "--host", **env).stdout
    refused = bare_hosts[2].cli("doctor", "--host", MUSTER_STORE=str(store.socket))
    assert refused.returncode == 1
    assert "NOAUTH" in refused.stdout


def test_a_running_daemon_with_a_store_is_used(bare_hosts, store, cleanup):
    for host in bare_hosts[:2]:
        (host.folder / "muster").mkdir(mode=0o700)
        keys = {"address": str(store.socket), "host_name": host.folder.name}
        cleanup.callback(Daemon(host.folder / "muster", {"store": keys}).close)
    place = {"MASTER_ADDR": bare_hosts[0].node.address, "MASTER_PORT": 1, "MUSTER_JOB": "j"}
    opened([bare_hosts.exec(r, **launcher_variables(r, 2, 0, 1), **place) for r in range(2)])
    assert [host.daemons() for host in bare_hosts] == [[], [], []]
