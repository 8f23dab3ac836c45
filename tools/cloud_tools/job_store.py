"""Jobs on disk: a folder each, with a record, a log, and a lock that is held for as long as the job is alive."""

import contextlib
import dataclasses
import fcntl
import os
from collections.abc import Iterator
from typing import IO, Any

from resnet.common.base import console
from resnet.common.base.errors import UserError
from resnet.common.storage import text_files

FORMAT_VERSION = 1
ENDED = ("succeeded", "failed", "cancelled")
_LOG_BYTES_PER_LINE = 1000  # How far from its end a log is read.


def root() -> str:
    """Returns the folder of this user's jobs."""
    state_home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    default = os.path.join(state_home, "resnet-trainer", "jobs")
    return os.path.abspath(os.environ.get("RESNET_JOBS_DIR") or default)


def try_lock(path: str) -> IO[bytes] | None:
    """Returns the file, open and locked, or None if another process holds its lock.

    The lock lasts until every process that has the file has closed it or died, so a reboot leaves none.
    """
    file = open(path, "ab")  # noqa: SIM115 - the caller holds it
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file


@contextlib.contextmanager
def store_lock() -> Iterator[None]:
    """Held while a job is created, inspected or resumed, since testing a job's own lock takes that for a moment."""
    os.makedirs(root(), mode=0o700, exist_ok=True)
    with open(os.path.join(root(), "changes.lock"), "ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


@dataclasses.dataclass
class JobRecord:
    """A job's job.json.

    `folder` is the trainer's working folder. `state` is queued, running or one of ENDED. `notify` says where notices
    go, and holds no password; `notices` says how each went.
    """

    id: int
    name: str
    arguments: list[str]
    folder: str
    model_dir: str
    environment: dict[str, str]
    max_restarts: int
    notify: dict[str, Any]
    submitted: float
    state: str = "queued"
    restarts: int = 0
    pid: int | None = None
    process_started: float | None = None
    exit_status: int | None = None
    ended: float | None = None
    notices: dict[str, str] = dataclasses.field(default_factory=dict)

    def path(self, name: str) -> str:
        """Returns the path of a file in the job's own folder."""
        return os.path.join(root(), str(self.id), name)

    def save(self) -> None:
        text_files.write_json(self.path("job.json"), FORMAT_VERSION, self)

    @property
    def is_alive(self) -> bool:
        with store_lock():
            lock = try_lock(self.path("lock"))
            if lock is not None:
                lock.close()
        return lock is None

    @property
    def is_cancelled(self) -> bool:
        return os.path.exists(self.path("cancel"))


def ids() -> list[int]:
    if not os.path.isdir(root()):
        return []
    return sorted(int(name) for name in os.listdir(root()) if name.isdecimal())


def load(job_id: int) -> JobRecord:
    """Returns the job's record. Raises UserError if it is missing or damaged."""
    path = os.path.join(root(), str(job_id), "job.json")
    if not os.path.exists(path):
        raise UserError(f"There is no job {job_id} in {root()}.")
    return text_files.read_json(path, FORMAT_VERSION, JobRecord)


def records(warn: bool = True) -> Iterator[JobRecord]:
    """Yields every record that can be read, oldest first."""
    for job_id in ids():
        try:
            yield load(job_id)
        except UserError as error:
            if warn:
                console.warning(str(error))


def state_of(record: JobRecord) -> str:
    """Returns the job's state, or `interrupted` if it has not ended and has no process, as after a reboot."""
    if record.state in ENDED or record.is_alive:
        return record.state
    state = load(record.id).state  # It may have ended just now.
    return state if state in ENDED else "interrupted"


def log_tail(record: JobRecord, num_lines: int) -> str:
    """Returns the last lines of the job's log, or "" if it has none."""
    try:
        with open(record.path("log.txt"), "rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - _LOG_BYTES_PER_LINE * num_lines, 0))
            lines = file.read().decode(errors="replace").splitlines()
    except FileNotFoundError:
        return ""
    return "\n".join(lines[-num_lines:])
