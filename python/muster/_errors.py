"""One exception for each of the library's codes."""


class MusterError(RuntimeError):
    """Any failure that the library reports."""

    code: str = ""
    """The C name, such as "MUSTER_E_DIED"."""
    generation: int | None = None
    """Where the barrier broke. None if this error did not break it."""
    missing: tuple[int, ...] = ()
    """The ranks that were waited for in vain."""
    filename: str | None = None
    lineno: int | None = None
    """With filename, the Python code that made the call."""

    def __str__(self) -> str:
        text = super().__str__()
        return f"{text} (called from {self.filename}:{self.lineno})" if self.filename else text


class BrokenError(MusterError):
    """The ranks cannot meet. A barrier that is broken stays so until reset()."""

    code = "MUSTER_E_BROKEN"


class TimedOutError(BrokenError):
    """Ranks were still missing at the deadline."""

    code = "MUSTER_E_TIMEOUT"


class DiedError(BrokenError):
    """A missing rank's process is gone."""

    code = "MUSTER_E_DIED"


class LeftError(BrokenError):
    """A missing rank closed the barrier."""

    code = "MUSTER_E_LEFT"


class AbortedError(BrokenError):
    """A rank or an operator aborted the barrier."""

    code = "MUSTER_E_ABORTED"


class MismatchError(BrokenError):
    """Ranks disagree about a label, or about the barrier's shape."""

    code = "MUSTER_E_MISMATCH"


class InvalidError(MusterError, ValueError):
    """A wrong argument, a call out of order, or use after close or fork."""

    code = "MUSTER_E_INVALID"


class LimitError(MusterError, ValueError):
    """A stated limit, or a resource of the system, is used up."""

    code = "MUSTER_E_LIMIT"


class OverrunError(LimitError):
    """The mark that was waited for may have been overwritten."""

    after: int = 0
    """A stamp from which to go on."""


class TakenError(MusterError):
    """A live process holds that rank."""

    code = "MUSTER_E_TAKEN"


class NoDaemonError(MusterError):
    """musterd cannot be reached, or started."""

    code = "MUSTER_E_NO_DAEMON"


class DeniedError(MusterError):
    """This user may not do that."""

    code = "MUSTER_E_DENIED"


class GpuError(MusterError):
    """The GPU or its driver failed, or is not there."""

    code = "MUSTER_E_GPU"


class UnsupportedError(MusterError):
    """The request is sound, but cannot work here."""

    code = "MUSTER_E_UNSUPPORTED"


class CancelledError(MusterError):
    """cancel() ended the wait. The arrival stands."""

    code = "MUSTER_E_CANCELLED"


_BY_CODE = {
    kind.code: kind for kind in [*MusterError.__subclasses__(), *BrokenError.__subclasses__()]
}


def make_error(
    code: str,
    text: str,
    generation: int,
    missing: tuple[int, ...],
    file: bytes | None,
    line: int,
    after: int,
) -> MusterError:
    error = OverrunError(text) if after else _BY_CODE.get(code, MusterError)(text)
    if isinstance(error, OverrunError):
        error.after = after
    error.code, error.generation, error.missing = code, generation or None, missing
    if file is not None:
        error.filename, error.lineno = file.decode(), line
    return error
