"""What daemons and puppets share: a child that can be killed, stopped and continued."""

import signal
import subprocess
from pathlib import Path

from .waiting import DEADLINE_S, wait_until


class Child:
    process: "subprocess.Popen[bytes]"

    @property
    def pid(self) -> int:
        return self.process.pid

    def is_alive(self) -> bool:
        return self.process.poll() is None

    def signal(self, number: int) -> None:
        self.process.send_signal(number)

    def wait_exit(self) -> int:
        """The exit status, or minus the signal."""
        return self.process.wait(DEADLINE_S)

    def kill(self, number: int = 9) -> int:
        """Sends SIGKILL or another signal, and returns the exit status once the process is gone."""
        self.signal(number)
        return self.wait_exit()

    def stop(self) -> None:
        """Returns once every thread has stopped."""
        self.signal(signal.SIGSTOP)
        wait_until(lambda: self._thread_states() <= {"T", "Z"}, f"process {self.pid} to stop")

    def resume(self) -> None:
        self.signal(signal.SIGCONT)

    def _thread_states(self) -> set[str]:
        try:
            tasks = Path(f"/proc/{self.pid}/task").iterdir()
            return {(task / "stat").read_text().rpartition(")")[2].split()[0] for task in tasks}
        except (FileNotFoundError, ProcessLookupError):
            return {"?"} if self.is_alive() else set()
