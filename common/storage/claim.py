"""Keeps a second trainer out of a model folder, and lets a restart in after the first has died."""

import contextlib
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from typing import Any

import filelock
import psutil

from resnet.common.base import console
from resnet.common.base.errors import UserError
from resnet.common.storage import files, text_files

FORMAT_VERSION = 1
RENEW_SECONDS, EXPIRY_SECONDS = 10.0, 45.0


def _taken(folder: str, holder: str = "") -> UserError:
    return UserError(f"Another trainer{holder} is running in {folder}. Stop it, or use another --model_dir.")


class _Lease:
    """For storage without locks: a file that its holder keeps renewing."""

    def __init__(self, folder: str) -> None:
        self._folder, self._path = folder, files.join(folder, "claim.json")
        self._holder = {"id": uuid.uuid4().hex, "host": socket.gethostname(), "pid": os.getpid()}
        self._ended = threading.Event()

    def _read(self) -> dict[str, Any] | None:
        try:
            return text_files.read_json(self._path, FORMAT_VERSION, dict)
        except FileNotFoundError:
            return None

    def _write(self) -> None:
        text_files.write_json(self._path, FORMAT_VERSION, self._holder | {"renewed": time.time()})

    def _wait_for_expiry(self, found: dict[str, Any]) -> None:
        if found["host"] == self._holder["host"] and not psutil.pid_exists(found["pid"]):
            return
        holder = f" (process {found['pid']} on {found['host']})"
        deadline = min(found["renewed"], time.time()) + EXPIRY_SECONDS
        if deadline > time.time():
            console.info(f"Waiting up to {deadline - time.time():.0f} s to see if the last trainer{holder} is alive.")
        while time.time() < deadline:
            time.sleep(RENEW_SECONDS / 5)
            if (now := self._read()) is None:
                return
            if now != found:
                raise _taken(self._folder, holder)

    def _renew(self) -> None:
        while not self._ended.wait(RENEW_SECONDS):
            with contextlib.suppress(OSError, UserError):  # The storage may be back by the next time.
                found = self._read()
                if found is not None and found["id"] != self._holder["id"]:
                    # Two started at once, or this one was cut off for too long. Only one may go on writing.
                    console.error(f"Another trainer (on {found['host']}) has taken over {self._folder}.")
                    os._exit(1)
                self._write()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        if found := self._read():
            self._wait_for_expiry(found)
        self._write()
        renewer = threading.Thread(target=self._renew, daemon=True)
        renewer.start()
        try:
            yield
        finally:
            self._ended.set()
            renewer.join(RENEW_SECONDS)
            with contextlib.suppress(OSError):  # It expires by itself.
                files.remove(self._path)


@contextlib.contextmanager
def claimed(folder: str, refusal: str = "") -> Iterator[None]:
    """On a local disk the operating system holds the lock, and drops it when the process dies in any way."""
    with contextlib.ExitStack() as stack:
        try:
            if files.is_remote(folder):
                raise NotImplementedError
            stack.enter_context(filelock.FileLock(os.path.join(folder, ".lock"), timeout=0))
        except filelock.Timeout:
            raise (UserError(refusal) if refusal else _taken(folder)) from None
        except NotImplementedError:  # Also from a mounted drive that has no locks.
            stack.enter_context(_Lease(folder).held())
        yield
