"""Runs the trainer as a job that outlives its terminal, waits its turn, restarts after a crash and reports back."""

import argparse
import contextlib
import os
import subprocess
import sys
import time
from typing import IO, Any

import psutil

import resnet
from resnet import resnet_main
from resnet.common.base import console
from resnet.common.base.errors import UserError
from resnet.common.storage import files
from resnet.settings import checks
from resnet.settings.params import Given
from resnet.tools.cloud_tools import actions, job_store, notices
from resnet.tools.cloud_tools.actions import Facts
from resnet.tools.cloud_tools.job_store import ENDED, Record

# These choose the devices and the cache, so they are kept for after a reboot. Nothing else of the environment is.
_KEPT = ["TF_CONFIG", "TPU_NAME", "TPU_LOAD_LIBRARY", "TPU_ACCELERATOR_TYPE", "CUDA_VISIBLE_DEVICES"]
_KEPT += ["RESNET_CACHE_DIR"]
_SHOWN = ("id", "name", "restarts", "exit_status", "pid", "model_dir", "submitted", "ended", "arguments", "notices")
_SECONDS_TO_CANCEL = 150


def add_to(commands: Any) -> None:
    group, count = actions.add_group(commands, "job", __doc__), actions.matching(r"\d{1,9}", "a whole number")
    submit = actions.add_parser(group, "submit", "Starts a job. Any other flag is the trainer's.", _submit, True)
    submit.add_argument("--name", help="default: the model folder's")
    submit.add_argument("--max_restarts", type=count, default="5", help="after crashes (default: 5)")
    notices.add_flags(submit)
    actions.add_parser(group, "list", "Lists this user's jobs on this machine.", _list)
    logs = actions.add_parser(group, "logs", "Prints a job's log.", _logs, prints_facts=False)
    logs.add_argument("id", type=int, nargs="?", help="default: the newest")
    logs.add_argument("--follow", "-f", action="store_true", help="go on until the job ends")
    actions.add_parser(group, "cancel", "Stops a job, which saves a checkpoint first.", _cancel).add_argument(
        "id", type=int
    )
    resume = actions.add_parser(
        group, "resume", "Picks up the jobs that a reboot interrupted, or those named.", _resume
    )
    resume.add_argument("ids", type=int, nargs="*", metavar="id")


def _described(record: Record) -> dict[str, Any]:
    shown = {name: getattr(record, name) for name in _SHOWN}
    return shown | {"state": job_store.state_of(record), "log": record.path("log.txt")}


def _start(record: Record, lock: IO[bytes]) -> None:
    """The runner inherits the lock, so the job is alive from this moment, and belongs to no terminal."""
    paths = [os.path.dirname(os.path.dirname(resnet.__file__)), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "RESNET_JOBS_DIR": job_store.root()}
    command = [sys.executable, "-m", f"{__package__}.job_runner", str(record.id), str(lock.fileno())]
    with lock, open(record.path("log.txt"), "ab") as log:
        options: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, "env": environment}
        subprocess.run(command, cwd=job_store.root(), pass_fds=[lock.fileno()], start_new_session=True, **options)


def _submit(flags: argparse.Namespace) -> Facts:
    params, notify = Given(resnet_main.read_flags(flags.trainer_flags)), notices.from_flags(flags)
    checks.check_command(params)
    kept = {name: os.environ[name] for name in _KEPT if name in os.environ}
    name = flags.name or files.basename(params.model_dir) or params.mode
    with job_store.changing():
        job_id, restarts = max(job_store.ids(), default=0) + 1, int(flags.max_restarts)
        command = (flags.trainer_flags, os.getcwd(), params.model_dir, kept)
        record = Record(job_id, name, *command, restarts, notify, time.time())
        os.mkdir(record.path(""), 0o700)  # A webhook's address may be a secret.
        lock = job_store.try_lock(record.path("lock"))
        record.save()
    assert lock is not None, "nothing else knows the job yet"
    _start(record, lock)
    return Facts(
        _described(record), f"Submitted job {record.id}. You may log out; `job logs {record.id} --follow` shows it."
    )


def _list(flags: argparse.Namespace) -> Facts:
    found = list(map(_described, job_store.records()))
    rows = [("id", "state", "restarts", "submitted", "name")]
    for job in found:
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(job["submitted"]))
        rows.append((str(job["id"]), job["state"], str(job["restarts"]), when, job["name"].replace("\n", " ")))
    hint = "\n`job resume` picks up the interrupted ones." * any(job["state"] == "interrupted" for job in found)
    return Facts({"jobs": found}, actions.table(rows) + hint if found else "There is no job.")


def _logs(flags: argparse.Namespace) -> None:
    record = job_store.load(flags.id if flags.id is not None else max(job_store.ids(), default=1))
    with open(record.path("log.txt"), errors="replace") as log:
        rest = ""
        while True:
            goes_on = flags.follow and record.is_alive
            for line in iter(log.readline, ""):
                if (rest := rest + line).endswith("\n"):
                    console.info(rest[:-1])
                    rest = ""
            if not goes_on:
                break
            time.sleep(0.25)
    if rest:
        console.info(rest)


def _stop_if_orphaned(record: Record) -> None:
    """The runner stops its trainer, unless it has been killed itself."""
    with contextlib.suppress(psutil.Error):
        trainer = psutil.Process(record.pid) if record.pid else None
        if trainer and trainer.create_time() == record.process_started:
            parent = trainer.parent()
            if parent is None or f"{__package__}.job_runner" not in parent.cmdline():
                trainer.terminate()


def _cancel(flags: argparse.Namespace) -> Facts:
    record = job_store.load(flags.id)
    if record.state in ENDED:
        return Facts(_described(record), f"Job {record.id} had ended already: {record.state}.")
    files.write_text(record.path("cancel"), "")
    _stop_if_orphaned(record)
    deadline = time.monotonic() + _SECONDS_TO_CANCEL
    while (state := job_store.state_of(record := job_store.load(flags.id))) in ("queued", "running"):
        if time.monotonic() > deadline:
            raise UserError(f"Job {record.id} has not stopped yet. Its process is {record.pid}.")
        time.sleep(0.1)
    if state == "interrupted":
        record.state, record.ended, record.pid = "cancelled", time.time(), None
        record.save()
    record = job_store.load(flags.id)
    return Facts(
        _described(record), f"Job {record.id}: {record.state}. Its checkpoints stay; `job resume {record.id}` goes on."
    )


def _resume(flags: argparse.Namespace) -> Facts:
    chosen = list(map(job_store.load, flags.ids)) or [
        r for r in job_store.records() if job_store.state_of(r) == "interrupted"
    ]
    resumed = []
    for record in sorted(chosen, key=lambda record: record.id):
        with job_store.changing():
            lock = job_store.try_lock(record.path("lock"))
        if lock is None:
            console.notice(f"Job {record.id} is alive already.")
            continue
        if record.notify.get("email", {}).get("user") and not os.environ.get(notices.PASSWORD):
            console.warning(f"Job {record.id} will send no mail, since {notices.PASSWORD} is not set.")
        files.remove(record.path("cancel"))
        record.restarts = 0 if record.state in ENDED else record.restarts
        record.state, record.pid, record.ended, record.exit_status, record.notices = "queued", None, None, None, {}
        record.save()
        _start(record, lock)
        resumed.append(record.id)
    return Facts(
        {"resumed": resumed}, f"Resumed: {', '.join(map(str, resumed))}." if resumed else "No job was resumed."
    )
