"""Runs the trainer as a job that outlives its terminal, waits its turn, restarts after a crash and reports back."""

import argparse
import contextlib
import os
import subprocess
import sys
import time
from typing import IO, Any

import psutil

from resnet import resnet_main
from resnet.common.base import console
from resnet.common.base.errors import UserError
from resnet.common.storage import files
from resnet.settings import checks
from resnet.settings.params import Given
from resnet.tools.cloud_tools import actions, job_store, notices, programs
from resnet.tools.cloud_tools.actions import CommandResult
from resnet.tools.cloud_tools.job_store import ENDED, JobRecord

# These choose the devices and the cache, so they are kept for after a reboot. Nothing else of the environment is.
_KEPT_VARIABLES = (
    "TF_CONFIG",
    "TPU_NAME",
    "TPU_LOAD_LIBRARY",
    "TPU_ACCELERATOR_TYPE",
    "CUDA_VISIBLE_DEVICES",
    "RESNET_CACHE_DIR",
)
_RUNNER_MODULE = f"{__package__}.job_runner"
_CANCEL_TIMEOUT_SECONDS = 150
_WHOLE_NUMBER = actions.matching(r"\d{1,9}", "a whole number")


def add_commands(commands: Any) -> None:
    group = actions.add_group(commands, "job", __doc__)

    description = "Starts a job. Any other flag is the trainer's."
    parser = actions.add_command(group, "submit", description, _submit, takes_trainer_flags=True)
    parser.add_argument("--name", help="default: the model folder's")
    parser.add_argument("--max_restarts", type=_WHOLE_NUMBER, default="5", help="after crashes (default: 5)")
    notices.add_flags(parser)

    actions.add_command(group, "list", "Lists this user's jobs on this machine.", _list)

    parser = actions.add_command(group, "logs", "Prints a job's log.", _logs, has_json=False)
    parser.add_argument("id", type=int, nargs="?", help="default: the newest")
    parser.add_argument("--follow", "-f", action="store_true", help="go on until the job ends")

    parser = actions.add_command(group, "cancel", "Stops a job, which saves a checkpoint first.", _cancel)
    parser.add_argument("id", type=int)

    description = "Picks up the jobs that a reboot interrupted, or those named."
    parser = actions.add_command(group, "resume", description, _resume)
    parser.add_argument("ids", type=int, nargs="*", metavar="id")


def _describe(record: JobRecord) -> dict[str, Any]:
    """Returns what --json prints of a job."""
    return {
        "id": record.id,
        "name": record.name,
        "restarts": record.restarts,
        "exit_status": record.exit_status,
        "pid": record.pid,
        "model_dir": record.model_dir,
        "submitted": record.submitted,
        "ended": record.ended,
        "arguments": record.arguments,
        "notices": record.notices,
        "state": job_store.state_of(record),
        "log": record.path("log.txt"),
    }


def _start_runner(record: JobRecord, lock: IO[bytes]) -> None:
    """The runner inherits the lock, so the job is alive from this moment, and belongs to no terminal."""
    command = [sys.executable, "-m", _RUNNER_MODULE, str(record.id), str(lock.fileno())]
    environment = os.environ | {"PYTHONPATH": programs.python_path(), "RESNET_JOBS_DIR": job_store.root()}
    with lock, open(record.path("log.txt"), "ab") as log:
        subprocess.run(
            command,
            cwd=job_store.root(),
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[lock.fileno()],
            start_new_session=True,
        )


def _submit(flags: argparse.Namespace) -> CommandResult:
    given = Given(resnet_main.read_flags(flags.trainer_flags))
    notify = notices.destinations(flags)
    checks.check_command(given)
    with job_store.store_lock():
        record = JobRecord(
            id=max(job_store.ids(), default=0) + 1,
            name=flags.name or files.basename(given.model_dir) or given.mode,
            arguments=flags.trainer_flags,
            folder=os.getcwd(),
            model_dir=given.model_dir,
            environment={name: os.environ[name] for name in _KEPT_VARIABLES if name in os.environ},
            max_restarts=int(flags.max_restarts),
            notify=notify,
            submitted=time.time(),
        )
        os.mkdir(record.path(""), 0o700)  # A webhook's address may be a secret.
        lock = job_store.try_lock(record.path("lock"))
        record.save()
    assert lock is not None, "nothing else knows the job yet"
    _start_runner(record, lock)
    text = f"Submitted job {record.id}. You may log out; `job logs {record.id} --follow` shows it."
    return CommandResult(_describe(record), text)


def _list(flags: argparse.Namespace) -> CommandResult:
    jobs = [_describe(record) for record in job_store.records()]
    if not jobs:
        return CommandResult({"jobs": []}, "There is no job.")
    rows = [("id", "state", "restarts", "submitted", "name")]
    for job in jobs:
        submitted = time.strftime("%Y-%m-%d %H:%M", time.localtime(job["submitted"]))
        name = job["name"].replace("\n", " ")
        rows.append((str(job["id"]), job["state"], str(job["restarts"]), submitted, name))
    text = actions.table(rows)
    if any(job["state"] == "interrupted" for job in jobs):
        text += "\n`job resume` picks up the interrupted ones."
    return CommandResult({"jobs": jobs}, text)


def _logs(flags: argparse.Namespace) -> None:
    job_id = flags.id if flags.id is not None else max(job_store.ids(), default=1)
    record = job_store.load(job_id)
    pending_line = ""  # The job may be in the middle of writing it.
    with open(record.path("log.txt"), errors="replace") as log:
        while True:
            more_may_come = flags.follow and record.is_alive  # Asked before reading, so that no last line is missed.
            while text := log.readline():
                pending_line += text
                if pending_line.endswith("\n"):
                    console.info(pending_line.removesuffix("\n"))
                    pending_line = ""
            if not more_may_come:
                break
            time.sleep(0.25)
    if pending_line:
        console.info(pending_line)


def _stop_trainer_if_orphaned(record: JobRecord) -> None:
    """The runner stops its trainer, unless it has been killed itself."""
    if not record.pid:
        return
    with contextlib.suppress(psutil.Error):
        trainer = psutil.Process(record.pid)
        if trainer.create_time() != record.process_started:  # Another process has its id by now.
            return
        parent = trainer.parent()
        if parent is None or _RUNNER_MODULE not in parent.cmdline():
            trainer.terminate()


def _wait_until_stopped(job_id: int) -> str:
    """Returns the job's state once it is neither queued nor running. Raises UserError if that takes too long."""
    deadline = time.monotonic() + _CANCEL_TIMEOUT_SECONDS
    while True:
        record = job_store.load(job_id)
        state = job_store.state_of(record)
        if state not in ("queued", "running"):
            return state
        if time.monotonic() > deadline:
            raise UserError(f"Job {record.id} has not stopped yet. Its process is {record.pid}.")
        time.sleep(0.1)


def _cancel(flags: argparse.Namespace) -> CommandResult:
    record = job_store.load(flags.id)
    if record.state in ENDED:
        return CommandResult(_describe(record), f"Job {record.id} had ended already: {record.state}.")
    files.write_text(record.path("cancel"), "")
    _stop_trainer_if_orphaned(record)
    state = _wait_until_stopped(flags.id)
    record = job_store.load(flags.id)
    if state == "interrupted":  # No runner is left to record the end.
        record.state = "cancelled"
        record.ended = time.time()
        record.pid = None
        record.save()
    text = f"Job {record.id}: {record.state}. Its checkpoints stay; `job resume {record.id}` goes on."
    return CommandResult(_describe(record), text)


def _requeue(record: JobRecord) -> None:
    files.remove(record.path("cancel"))
    if record.state in ENDED:
        record.restarts = 0
    record.state = "queued"
    record.pid = None
    record.ended = None
    record.exit_status = None
    record.notices = {}
    record.save()


def _resume(flags: argparse.Namespace) -> CommandResult:
    if flags.ids:
        records = [job_store.load(job_id) for job_id in sorted(flags.ids)]
    else:
        records = [record for record in job_store.records() if job_store.state_of(record) == "interrupted"]
    resumed = []
    for record in records:
        with job_store.store_lock():
            lock = job_store.try_lock(record.path("lock"))
        if lock is None:
            console.notice(f"Job {record.id} is alive already.")
            continue
        needs_password = record.notify.get("email", {}).get("user")
        if needs_password and not os.environ.get(notices.PASSWORD_VARIABLE):
            console.warning(f"Job {record.id} will send no mail, since {notices.PASSWORD_VARIABLE} is not set.")
        _requeue(record)
        _start_runner(record, lock)
        resumed.append(record.id)
    text = f"Resumed: {', '.join(map(str, resumed))}." if resumed else "No job was resumed."
    return CommandResult({"resumed": resumed}, text)
