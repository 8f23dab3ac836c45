"""Keeps a second trainer out of a model folder."""

import contextlib
import os
from collections.abc import Iterator

import filelock

from resnet.common import files
from resnet.common.errors import UserError


@contextlib.contextmanager
def claimed(folder: str) -> Iterator[None]:
    """The operating system holds the lock, and drops it when the process dies in any way."""
    if files.is_remote(folder):
        yield
        return
    lock = filelock.FileLock(os.path.join(folder, ".lock"))
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise UserError(f"Another trainer is running in {folder}. Stop it, or use another --model_dir.") from None
    try:
        yield
    finally:
        lock.release()
