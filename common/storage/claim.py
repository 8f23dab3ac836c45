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
RENEW_SECONDS = 10.0
EXPIRY_SECONDS = 45.0


def _in_use_error(folder: str, holder: str = "") -> UserError:
    return UserError(f"Another trainer{holder} is running in {folder}. Stop it, or use another --model_dir.")


class _Lease:
    """For storage without locks: a file that its holder keeps renewing."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._path = files.join(folder, "claim.json")
        self._holder = {"id": uuid.uuid4().hex, "host": socket.gethostname(), "pid": os.getpid()}
        self._ended = threading.Event()

    def _read(self) -> dict[str, Any] | None:
        """Returns the lease in the folder, whoever holds it, or None if there is none."""
        try:
            return text_files.read_json(self._path, FORMAT_VERSION, dict)
        except FileNotFoundError:
            return None

    def _write(self) -> None:
        text_files.write_json(self._path, FORMAT_VERSION, self._holder | {"renewed": time.time()})

    def _wait_for_expiry(self, lease: dict[str, Any]) -> None:
        """Returns once another trainer's lease has lapsed. Raises UserError if that trainer renews it."""
        if lease["host"] == self._holder["host"] and not psutil.pid_exists(lease["pid"]):
            return
        holder = f" (process {lease['pid']} on {lease['host']})"
        deadline = min(lease["renewed"], time.time()) + EXPIRY_SECONDS
        if deadline > time.time():
            console.info(f"Waiting up to {deadline - time.time():.0f} s to see if the last trainer{holder} is alive.")
        while time.time() < deadline:
            time.sleep(RENEW_SECONDS / 5)
            current = self._read()
            if current is None:
                return
            if current != lease:
                raise _in_use_error(self._folder, holder)

    def _keep_renewing(self) -> None:
        while not self._ended.wait(RENEW_SECONDS):
            with contextlib.suppress(OSError, UserError):  # The storage may be back by the next time.
                lease = self._read()
                if lease is not None and lease["id"] != self._holder["id"]:
                    # Two started at once, or this one was cut off for too long. Only one may go on writing.
                    console.error(f"Another trainer (on {lease['host']}) has taken over {self._folder}.")
                    os._exit(1)
                self._write()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        if lease := self._read():
            self._wait_for_expiry(lease)
        self._write()
        renewer = threading.Thread(target=self._keep_renewing, daemon=True)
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
    """Holds the folder during the block. Raises UserError if another process does: `refusal`, for a local lock.

    On a local disk the operating system holds the lock, and drops it when the process dies in any way.
    """
    with contextlib.ExitStack() as stack:
        needs_lease = files.is_remote(folder)
        if not needs_lease:
            try:
                stack.enter_context(filelock.FileLock(os.path.join(folder, ".lock"), timeout=0))
            except filelock.Timeout:
                if refusal:
                    raise UserError(refusal) from None
                raise _in_use_error(folder) from None
            except NotImplementedError:  # A mounted drive that has no locks.
                needs_lease = True
        if needs_lease:
            stack.enter_context(_Lease(folder).held())
        yield
