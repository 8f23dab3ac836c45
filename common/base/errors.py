"""Errors that users can act on, and the wrapper that shows them without a traceback."""

import difflib
import sys
import traceback
from collections.abc import Callable, Iterable

from resnet.common.base import console, runtime

CRASH_STATUS = 70  # EX_SOFTWARE. Unlike a mistake of the user's, it may not happen again.


class UserError(Exception):
    """A mistake in a setting or a file. The message names it and says what to do."""

    exit_status = 1


class Stopped(Exception):  # noqa: N818 - a request that was honoured, not a fault
    """A signal ended the work early, after its state was saved."""

    def __init__(self, signal_number: int, message: str) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Returns a sentence that suggests the nearest known word, or nothing."""
    near = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {near[0]}?" if near else ""


def some(names: Iterable[object], limit: int = 5) -> str:
    """Lists the first few names and counts the rest."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - limit:,} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + rest


def run_command(command: Callable[[], None]) -> None:
    """Runs an entry point and turns expected failures into a short message and an exit status."""
    try:
        with runtime.as_a_command():
            command()
    except BrokenPipeError:
        sys.stdout = sys.stderr  # The reader left, as `| head` does; nothing more can be flushed to it.
        sys.exit(141)
    except (UserError, OSError) as error:
        console.error(str(error))
        sys.exit(getattr(error, "exit_status", 1))
    except Stopped as stop:
        console.notice(str(stop))
        sys.exit(128 + stop.signal_number)
    except KeyboardInterrupt:
        console.notice("Interrupted.")
        sys.exit(130)
    except Exception:
        traceback.print_exc()
        sys.exit(CRASH_STATUS)
