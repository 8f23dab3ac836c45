"""Sees one job through: `job_runner.py ID LOCK`, where LOCK is the descriptor of the job's lock, already held."""

import os
import signal
import subprocess
import sys
import time
from typing import IO

import psutil

from resnet.common.base import console, errors
from resnet.common.base.waiting import StopRequest
from resnet.tools.cloud_tools import job_store, notices
from resnet.tools.cloud_tools.job_store import JobRecord

_POLL_SECONDS = 0.25
_MAX_BACKOFF_SECONDS = 60
_SECONDS_TO_SAVE = 120
_TRAINER = (sys.executable, "-u", "-m", "resnet.resnet_main")


def _log(text: str) -> None:
    console.info(f"[{time.strftime('%Y-%m-%d %H:%M:%S')}] {text}")


def _describe_exit(status: int) -> str:
    return f"signal {signal.Signals(-status).name}" if status < 0 else f"status {status}"


class _JobRunner:
    def __init__(self, record: JobRecord, job_lock: int, stop: StopRequest) -> None:
        self._record = record
        self._job_lock = job_lock
        self._stop = stop

    @property
    def _must_stop(self) -> bool:
        return bool(self._stop.signal_number) or self._record.is_cancelled

    def _wait_for_accelerator(self) -> IO[bytes] | None:
        """Returns the accelerator's lock once no earlier job is alive, or None if this job must stop first."""
        earlier = [record for record in job_store.records(warn=False) if record.id < self._record.id]
        while not self._must_stop:
            earlier = [record for record in earlier if record.state not in job_store.ENDED and record.is_alive]
            if not earlier:
                lock = job_store.try_lock(os.path.join(job_store.root(), "accelerator.lock"))
                if lock is not None:
                    return lock
            time.sleep(_POLL_SECONDS)
        return None

    def _train(self, accelerator_lock: IO[bytes]) -> int:
        """Runs the trainer once, and returns its exit status."""
        record = self._record
        command = [*_TRAINER, *record.arguments]
        environment = dict(os.environ)
        environment.pop(notices.PASSWORD_VARIABLE, None)
        environment.update(record.environment)
        # The trainer shares both locks: should this process die, the job is still alive and the accelerator taken.
        locks = (self._job_lock, accelerator_lock.fileno())
        with subprocess.Popen(command, cwd=record.folder, env=environment, pass_fds=locks) as process:
            record.state = "running"
            record.pid = process.pid
            record.process_started = psutil.Process(process.pid).create_time()
            record.save()
            while process.poll() is None and not self._must_stop:
                time.sleep(_POLL_SECONDS)
            process.terminate()
            try:
                return process.wait(_SECONDS_TO_SAVE)
            except subprocess.TimeoutExpired:
                process.kill()
                return process.wait()

    def _sleep_unless_stopped(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not self._must_stop:
            time.sleep(_POLL_SECONDS)

    def _train_with_restarts(self, accelerator_lock: IO[bytes]) -> None:
        record = self._record
        while not self._must_stop:
            status = self._train(accelerator_lock)
            record.exit_status = status
            if status == 0 or self._must_stop:
                return
            ending = f"The trainer ended with {_describe_exit(status)}"
            if status == errors.UserError.exit_status or record.restarts >= record.max_restarts:
                _log(f"{ending}, after {record.restarts} restarts. It is not started again.")
                return
            record.restarts += 1
            record.save()
            _log(f"{ending}. Restart {record.restarts} of {record.max_restarts} follows.")
            self._sleep_unless_stopped(min(2 ** (record.restarts - 1), _MAX_BACKOFF_SECONDS))

    def _finish(self) -> None:
        """Records how the job ended, and sends its notices."""
        record = self._record
        if record.exit_status == 0:
            record.state = "succeeded"
            _log("The job succeeded.")
        elif record.is_cancelled:
            record.state = "cancelled"
            _log("The job was cancelled.")
        else:
            record.state = "failed"
            _log("The job failed.")
        record.ended = time.time()
        record.pid = None
        # Reading the result from a bucket imports TensorFlow, and the accelerator is the next job's by now.
        os.environ["TPU_LOAD_LIBRARY"] = "0"
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        try:
            record.save()
        finally:  # A full disk is worth a notice too.
            record.notices = notices.send(record)
        for kind, outcome in record.notices.items():
            _log(f"The {kind}: {outcome}.")
        record.save()

    def run(self) -> None:
        record = self._record
        record.exit_status = None
        _log(f"Job {record.id} waits for its turn.")
        accelerator_lock = self._wait_for_accelerator()
        if accelerator_lock is not None:
            with accelerator_lock:
                _log("Its turn has come.")
                try:
                    self._train_with_restarts(accelerator_lock)
                except OSError as error:
                    _log(f"The job cannot go on: {error}")
        if self._stop.signal_number and record.exit_status != 0 and not record.is_cancelled:
            _log("The job was interrupted, as by a shutdown. `job resume` picks it up.")
        else:
            self._finish()


def main(job_id: str, job_lock: str) -> None:
    if os.fork():  # The child's parent is then init, so it leaves no zombie, whatever started it.
        os._exit(0)
    with StopRequest() as stop:
        record = job_store.load(int(job_id))
        _JobRunner(record, int(job_lock), stop).run()


if __name__ == "__main__":
    main(*sys.argv[1:])
