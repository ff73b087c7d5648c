"""Under `muster exec`, a job that spans hosts needs no set-up."""

import itertools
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
from harness.build import MUSTER
from harness.cli import is_gone
from harness.cluster import launcher_variables
from harness.daemon import listener_pid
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
    store.call("ACL", "SETUSER", "team", "on", ">sesame", "~*", "&*", "+@all")
    store.call("ACL", "SETUSER", "default", "off")
    (folder / "password").write_text("sesame\r\n")
    env = {"MUSTER_STORE": str(store.socket), "MUSTER_STORE_PASSWORD_FILE": f"{folder}/password"}
    env["MUSTER_STORE_USER"] = "team"
    opened(bare_hosts.srun(7, [0, 1], **env))
    assert not bare_hosts[0].stores()
    assert "slurm-7-0" in bare_hosts[2].cli("status", **env).stdout
    assert "and runs scripts" in bare_hosts[2].cli("doctor", "--host", **env).stdout
    refused = bare_hosts[2].cli("doctor", "--host", MUSTER_STORE=str(store.socket))
    assert refused.returncode == 1
    assert "NOAUTH" in refused.stdout


def test_the_sites_daemon_and_its_store_are_used(bare_hosts, store, cleanup):
    for host in bare_hosts[:2]:
        (site := host.folder / "run/muster").mkdir(parents=True)
        keys = {"address": str(store.socket), "host_name": host.folder.name}
        cleanup.callback(Daemon(site, {"store": keys}).close)
        mount = f'mount --bind {site.parent} /run; exec "$@"'
        host.node.enter = [*host.node.enter, "unshare", "--mount", "sh", "-ec", mount, "-"]
    opened(bare_hosts.srun(7, [0, 1]))
    assert [host.daemons() for host in bare_hosts] == [[], [], []]


def test_a_users_daemon_on_one_host_does_not_part_the_hosts(bare_hosts, store, cleanup):
    (own := bare_hosts[0].folder / "muster").mkdir(mode=0o700)
    cleanup.callback(Daemon(own, {"store": {"address": str(store.socket)}}).close)
    place = {"MASTER_ADDR": bare_hosts[0].node.address, "MASTER_PORT": 1, "MUSTER_JOB": "j"}
    opened([bare_hosts.exec(r, **launcher_variables(r, 2, 0, 1), **place) for r in range(2)])
    assert len(bare_hosts[0].stores()) == 1


def test_the_steps_of_a_slurm_job_meet_and_outlive_each_other(bare_hosts, spawn):
    host, job = bare_hosts[0], {"SLURM_JOB_ID": 7, "MUSTER_JOB": "j"}
    steps = [bare_hosts.exec(0, SLURM_STEP_ID=step, **job) for step in range(2)]
    for rank, step in enumerate(steps):
        step.ok("open", rank=rank, ranks=3)
    plain = spawn(env=host.env | job)
    plain.ok("open", rank=2, ranks=3)
    wait_all([*steps, plain])
    steps[0].kill()
    host.kill_one(host.daemons)  # As Slurm does, if that step started it.
    for rank, puppet in enumerate([steps[1], plain]):
        puppet.ok("open", h=1, name="later", rank=rank, ranks=2)
    wait_all([steps[1], plain], h=1)


def test_the_first_pod_knows_itself_before_its_name_can_be_looked_up(bare_hosts):
    bare_hosts[0].node.run("hostname", "job-0")
    bare_hosts.exec(0, "--first-host", "job-0.invalid", MUSTER_JOB="j").ok(
        "setenv", name="A", value=1
    )
    assert len(wait_until(bare_hosts[0].stores)) == 1


@pytest.mark.parametrize(
    ("line", "outcome"),
    [
        ("--nnode=2 --master_addr=HERE t.py", "first"),
        ("--nnodes 1 --nnodes 2 --master-addr HERE -m t", "first"),
        ("--no-python --nnodes 2 --master-addr HERE t --node-rank 1", "first"),
        ("-r 3 --nnodes 1:2 --master-addr HERE --node-rank 1 t.py", "other"),
        ("--standalone --nproc-per-node 2 t.py --nnodes 4", "alone"),
        ("--nnodes 2 --rdzv-backend etcd-v2 --rdzv-endpoint HERE:2379 t.py", "--first-host"),
    ],
)
def test_torchruns_options_are_read_as_torchrun_reads_them(bare_hosts, folder, line, outcome):
    program = folder / "bin/torchrun"
    program.write_text(f"""#!/bin/sh
        [ "$MUSTER_SOCKET" ] || exec echo alone
        {MUSTER} doctor --host | grep -q 'and runs scripts' && echo first || echo other""")
    program.chmod(0o755)
    words = line.replace("HERE", bare_hosts[0].node.address).split()
    done = bare_hosts[0].cli("exec", "--no-watch", "--", program, *words)
    assert outcome in done.stdout + done.stderr


def test_what_killed_daemons_left_is_removed_in_time(bare_hosts, spawn):
    def next_job(number):
        assert host.cli("exec", "--no-watch", "--", "true", SLURM_JOB_ID=number).returncode == 0

    host = bare_hosts[0]
    next_job("1")
    spawn(env=host.env | {"SLURM_JOB_ID": 1}).ok("open", rank=0, ranks=1)
    (socket,) = host.folder.glob("muster/*.sock")
    notes = Path(f"{socket}.notes")
    next_job("2")
    assert socket.exists()
    host.kill_one(lambda: [listener_pid(socket)])
    numbers = itertools.count(5)  # Its other threads may hold the folder a moment longer.
    wait_until(lambda: next_job(str(next(numbers))) or not socket.exists())
    assert notes.exists()
    os.utime(notes, (0, 0))
    next_job("4")
    assert not notes.exists()
