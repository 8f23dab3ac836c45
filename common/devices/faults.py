"""Turns a device's failure into advice, or into a new start from the newest checkpoint."""

import contextlib
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import NoReturn

from resnet.common.base import console, runtime
from resnet.common.base.errors import UserError

MOST_RESTARTS_WITHOUT_PROGRESS = 5
_RESTARTS = "RESNET_RESTARTS"  # "step/count", carried from one process to the next.
# A restarted worker no longer knows the client's context; a dead one aborts the collectives, with any error code.
_LOST_PEER = re.compile(r"context_id|collective|coordination", re.IGNORECASE)


class ConnectionLostError(UserError):
    """A remote device failed in a way that a new connection may mend."""


def first_line(error: Exception) -> str:
    """Returns the cause as one line, out of the pages that TensorFlow puts around it."""
    message = str(getattr(error, "message", error))
    if "Detected at node" in message:  # A Python stack, indented, comes before the cause.
        stack_starts = (" ", "\t", "Graph execution", "Detected at")
        message = "\n".join(line for line in message.splitlines() if not line.startswith(stack_starts))
    after_node_name = message.rpartition("}} ")[2]  # TensorFlow names the failing op as {{function_node ...}}.
    for line in after_node_name.splitlines():
        if line.strip():
            return line.strip()[:300]
    return type(error).__name__


@contextlib.contextmanager
def explained(memory_advice: Callable[[], str], lost: Callable[[str], Exception] | None) -> Iterator[None]:
    """Raises the block's failures of memory, access, storage and connection again, with advice.

    `lost` makes the error for a broken connection from its cause. It is None where there is no connection to break.
    """
    errors = runtime.tensorflow().errors
    try:
        yield
    except (errors.ResourceExhaustedError, MemoryError) as error:
        if "No space left" in str(error):
            raise UserError(f"The disk is full: {first_line(error)}. The last checkpoint is intact.") from None
        raise UserError(f"Out of memory. {memory_advice()}") from None
    except (errors.PermissionDeniedError, errors.UnauthenticatedError) as error:
        raise UserError(
            f"Access was refused: {first_line(error)}. "
            "To read a bucket, the account (a remote TPU has its own) needs roles/storage.objectViewer."
        ) from None
    except ConnectionError as error:
        if lost is None or isinstance(error, BrokenPipeError):
            raise
        raise lost(first_line(error)) from None
    except errors.OpError as error:
        cause = first_line(error)
        transient = (errors.UnavailableError, errors.AbortedError, errors.CancelledError, errors.DeadlineExceededError)
        is_transient = isinstance(error, transient)
        if lost is not None and (is_transient or _LOST_PEER.search(cause)):
            raise lost(cause) from None
        if is_transient:
            raise UserError(f"The storage failed: {cause}. The same command resumes.") from None
        raise


def restart(cause: ConnectionLostError, step: int) -> NoReturn:
    """Replaces this process with the same command: TensorFlow cannot reliably drop a dead worker's state."""
    last_step, _, count = os.environ.get(_RESTARTS, "").partition("/")
    restarts = int(count) + 1 if last_step == str(step) else 1
    if restarts > MOST_RESTARTS_WITHOUT_PROGRESS:
        raise UserError(f"{cause} Gave up after {restarts - 1} new connections without a new checkpoint.")
    console.warning(f"{cause} Reconnecting, to resume from step {step:,} (attempt {restarts}).")
    command = [sys.executable, *sys.orig_argv[1:]]
    environment = os.environ | {_RESTARTS: f"{step}/{restarts}"}
    os.execve(sys.executable, command, environment)
