"""A real Slurm, whose nodes are namespaces. Each has its own network, name and /tmp.

Nothing of the machine's own Slurm or munge is used, and jobs run as a user who is not root."""

import os
import pwd
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from .bare_hosts import store_on_path
from .network import Network, start_piped
from .waiting import DEADLINE_S, wait_until

PROGRAMS = ["slurmctld", "slurmd", "munged", "srun"]
NODES = ["node1", "node2"]
USERS = ["daemon", "nobody"]  # Slurm wants users that the machine knows.

SETTINGS = """
ClusterName=test
SlurmctldHost=login
SlurmUser=root
AuthInfo=socket={home}/munge.sock
StateSaveLocation={home}/slurm
SlurmdSpoolDir={home}/slurm/%n
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
MailProg=/bin/true
Epilog={home}/epilog
NodeName=node[1-2] CPUs=8
PartitionName=all Nodes=ALL Default=YES
"""

# Most sites track a job by its cgroup, and kill all that is left in it. This does the same by the
# processes' environment, and so needs no cgroup.
EPILOG = """#!/bin/sh
for process in /proc/[0-9]*; do
    [ "$(stat -c %u "$process")" = "$SLURM_JOB_UID" ] &&
        [ "$(readlink "$process/ns/net")" = "$(readlink /proc/self/ns/net)" ] &&
        grep -qxz "SLURM_JOB_ID=$SLURM_JOB_ID" "$process/environ" && kill -9 "${process#/proc/}"
done 2>/dev/null
exit 0
"""


class Slurm:
    def __init__(self, stack: ExitStack):
        self._stack = stack
        self.home = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")))
        self.home.chmod(0o755)
        self._env = {"PATH": store_on_path(self.home), "SLURM_CONF": f"{self.home}/slurm.conf"}
        network = Network(stack)
        nodes = [network.add(name) for name in ["login", *NODES]]
        self._write(
            "hosts", "127.0.0.1 localhost\n" + "".join(f"{n.address} {n.name}\n" for n in nodes)
        )
        self._write("slurm.conf", SETTINGS.format(home=self.home))
        self._write("epilog", EPILOG).chmod(0o755)
        self._write("munge.key", os.urandom(32).hex()).chmod(0o600)
        for name in ["slurm", *USERS]:
            (self.home / name).mkdir()
            os.chown(self.home / name, pwd.getpwnam(name).pw_uid if name in USERS else 0, 0)

        self._enter = {}
        mounts = f"mount --bind {self.home}/hosts /etc/hosts; mount -t tmpfs tmp /tmp"
        for node in nodes:
            hold = ["unshare", "--mount", "sh", "-ec", f"{mounts}; echo ready; exec cat"]
            pid = start_piped(stack, [*node.enter, *hold]).pid
            self._enter[node.name] = ["nsenter", f"--target={pid}", "--net", "--uts", "--mount"]
        files = {"socket": "sock", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        options = [f"--{option}={self.home}/munge.{end}" for option, end in files.items()]
        self._serve("login", "munged", "--foreground", "--force", *options)
        wait_until((self.home / "munge.sock").exists, "munged")
        self._serve("login", "slurmctld", "-D")
        for name in NODES:
            self._serve(name, "slurmd", "-D", "-N", name)
        wait_until(lambda: self.run("sinfo", "-ho", "%D %t").stdout == "2 idle\n", "Slurm's nodes")

    def start(
        self, *command: object, user: str = USERS[0], **popen: Any
    ) -> "subprocess.Popen[str]":
        """Starts a user's command on the login node, in that user's home."""
        entry, home = pwd.getpwnam(user), self.home / user
        become = ["setpriv", f"--reuid={entry.pw_uid}", f"--regid={entry.pw_gid}", "--clear-groups"]
        words = [*self._enter["login"], "env", "-C", home, *become, *command]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        process = subprocess.Popen(
            list(map(str, words)), env=self._env | {"HOME": str(home)}, text=True, **pipes | popen
        )
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def run(self, *command: object, user: str = USERS[0]) -> "subprocess.CompletedProcess[str]":
        process = self.start(*command, user=user)
        output, errors = process.communicate(timeout=DEADLINE_S)
        return subprocess.CompletedProcess(command, process.returncode, output, errors)

    def cancel_all(self) -> None:
        for user in USERS:
            self.run("scancel", "--signal=KILL", "--full", f"--user={user}", user=user)
        wait_until(lambda: not self.run("squeue", "-h").stdout, "the jobs to end")

    def _write(self, name: str, text: str) -> Path:
        (self.home / name).write_text(text)
        return self.home / name

    def _serve(self, node: str, *command: str) -> None:
        with (self.home / f"{node}-{command[0]}.log").open("w") as log:
            process = subprocess.Popen(
                [*self._enter[node], *command], env=self._env, stdout=log, stderr=log
            )
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
