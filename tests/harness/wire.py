"""A bare client of the daemon's socket, for what the library would never send."""

import mmap
import os
import re
import socket
import struct
from collections.abc import Iterator, MutableSequence, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from google.protobuf import message_factory
from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.message import Message

from .build import BUILD, ROOT
from .puppet import Reply
from .waiting import DEADLINE_S, wait_until

_SCHEMA = FileDescriptorSet.FromString((BUILD / "tests" / "muster.descriptors").read_bytes())
_MESSAGES = message_factory.GetMessages(_SCHEMA.file)
CODES = {
    int(number): name
    for name, number in re.findall(
        r"(MUSTER_(?:OK|PENDING|E_\w+)) = (\d+)", (ROOT / "proto/include/muster/code.h").read_text()
    )
}


def _to_fields(values: dict[str, Any], descriptor: Descriptor) -> dict[str, Any]:
    """Users' text is `bytes` in the schema, and tests write it as str."""

    def convert(field: FieldDescriptor, value: Any) -> Any:
        if isinstance(value, list):
            return [convert(field, each) for each in value]
        if isinstance(value, dict):
            return _to_fields(value, field.message_type)
        return os.fsencode(value) if field.type == field.TYPE_BYTES else value

    return {name: convert(descriptor.fields_by_name[name], v) for name, v in values.items()}


def _to_reply(message: Message) -> Reply:
    """Gives every field: None for an absent message, and an enum by its name."""

    def convert(field: FieldDescriptor, value: Any) -> Any:
        if field.message_type:
            return _to_reply(value)
        if field.enum_type:
            return field.enum_type.values_by_number[value].name
        return os.fsdecode(value) if field.type == field.TYPE_BYTES else value

    reply = Reply()
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if isinstance(value, MutableSequence):
            reply[field.name] = [convert(field, each) for each in value]
        elif field.message_type and not message.HasField(field.name):
            reply[field.name] = None
        else:
            reply[field.name] = convert(field, value)
    return reply


def encode(message: str, values: dict[str, Any]) -> bytes:
    kind = _MESSAGES[f"muster.{message}"]
    return kind(**_to_fields(values, kind.DESCRIPTOR)).SerializeToString()


def decode(message: str, body: bytes) -> Reply:
    return _to_reply(_MESSAGES[f"muster.{message}"].FromString(body))


def frame(**request: Any) -> bytes:
    body = encode("Request", {"version": 1, **request})
    return struct.pack("<I", len(body)) + body


def opening(**fields: Any) -> dict[str, Any]:
    """An Open whose job and name are the library's defaults."""
    return {"job": "default", "name": "default", "ranks": 1, "segment_version": 1, **fields}


@contextmanager
def _acting_as(uid: int, gid: int, groups: Sequence[int]) -> Iterator[None]:
    own_gid, own_groups = os.getegid(), os.getgroups()
    try:
        os.setgroups(groups)
        os.setegid(gid)
        os.seteuid(uid)
        yield
    finally:
        os.seteuid(0)
        os.setegid(own_gid)
        os.setgroups(own_groups)


class Wire:
    """One connection. With a uid, which takes root, it is made with that user's credentials."""

    def __init__(
        self, path: Path, uid: int | None = None, gid: int | None = None, groups: Sequence[int] = ()
    ):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(DEADLINE_S)
        self.fds: list[int] = []  # Those received. close() closes them.
        if uid is None:
            self.socket.connect(str(path))
        else:
            with _acting_as(uid, gid or uid, groups):
                self.socket.connect(str(path))

    def __enter__(self) -> "Wire":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.socket.close()
        while self.fds:
            os.close(self.fds.pop())

    def send(self, data: bytes, fds: Sequence[int] = ()) -> None:
        """A hang-up is no error here: the reason for it may be waiting to be read."""
        try:
            if fds:
                data = data[socket.send_fds(self.socket, [data], fds) :]
            self.socket.sendall(data)
        except ConnectionError:
            pass

    def receive_bytes(self) -> bytes:
        return self._read(struct.unpack("<I", self._read(4))[0])

    def receive(self) -> Reply:
        reply = decode("Reply", self.receive_bytes())
        reply.update(code=CODES[reply.code], error=reply.message)
        return reply

    def call(self, fds: Sequence[int] = (), **request: Any) -> Reply:
        self.send(frame(**request), fds)
        return self.receive()

    def open(self, fds: Sequence[int] = (), **fields: Any) -> Reply:
        return self.call(fds, open=opening(**fields))

    def open_when_ready(self, **fields: Any) -> Reply:
        def attempt() -> Reply | None:
            reply = self.open(**fields)
            return None if reply.code == "MUSTER_PENDING" else reply

        return wait_until(attempt, "the open to be let through")

    def segment(self) -> mmap.mmap:
        return mmap.mmap(self.fds[0], 0)

    def status(self, job: str = "") -> list[Reply]:
        replies = [self.call(status={"job": job}).expect("OK")]
        while replies[-1].more:
            replies.append(self.receive().expect("OK"))
        return [reply.barrier for reply in replies[:-1]]

    def expect_hang_up(self) -> None:
        """Reads whatever is left. Fails at the deadline if the daemon keeps the connection."""
        try:
            while self.socket.recv(1 << 16):
                pass
        except ConnectionResetError:
            pass

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            more, fds, _, _ = socket.recv_fds(self.socket, size - len(data), 1)
            assert more, "musterd hung up"
            data += more
            self.fds += fds
        return data
