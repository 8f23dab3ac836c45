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
from resnet.tools.cloud_tools.job_store import Record

_POLL_SECONDS, _LONGEST_PAUSE, SECONDS_TO_SAVE = 0.25, 60, 120
_TRAINER = (sys.executable, "-u", "-m", "resnet.resnet_main")


def _say(text: str) -> None:
    console.info(f"[{time.strftime('%Y-%m-%d %H:%M:%S')}] {text}")


class _Runner:
    def __init__(self, record: Record, lock: int, stop: StopRequest) -> None:
        self._record, self._lock, self._stop = record, lock, stop

    @property
    def _must_stop(self) -> bool:
        return bool(self._stop.signal_number) or self._record.is_cancelled

    def _await_turn(self) -> IO[bytes] | None:
        earlier = [record for record in job_store.records(warn=False) if record.id < self._record.id]
        while not self._must_stop:
            earlier = [record for record in earlier if record.state not in job_store.ENDED and record.is_alive]
            if not earlier and (turn := job_store.try_lock(os.path.join(job_store.root(), "accelerator.lock"))):
                return turn
            time.sleep(_POLL_SECONDS)
        return None

    def _train(self, turn: IO[bytes]) -> int:
        """The trainer shares both locks: should this process die, the job is still alive and the accelerator taken."""
        record = self._record
        environment = {
            name: value for name, value in os.environ.items() if name != notices.PASSWORD
        } | record.environment
        command, locks = [*_TRAINER, *record.arguments], (self._lock, turn.fileno())
        with subprocess.Popen(command, cwd=record.folder, env=environment, pass_fds=locks) as process:
            record.state, record.pid = "running", process.pid
            record.process_started = psutil.Process(process.pid).create_time()
            record.save()
            while process.poll() is None and not self._must_stop:
                time.sleep(_POLL_SECONDS)
            process.terminate()
            try:
                return process.wait(SECONDS_TO_SAVE)
            except subprocess.TimeoutExpired:
                process.kill()
                return process.wait()

    def _with_restarts(self, turn: IO[bytes]) -> None:
        record = self._record
        while not self._must_stop:
            record.exit_status = status = self._train(turn)
            how = f"signal {signal.Signals(-status).name}" if status < 0 else f"status {status}"
            if status == 0 or self._must_stop:
                return
            if status == errors.UserError.exit_status or record.restarts >= record.max_restarts:
                _say(f"The trainer ended with {how}, after {record.restarts} restarts. It is not started again.")
                return
            record.restarts += 1
            record.save()
            _say(f"The trainer ended with {how}. Restart {record.restarts} of {record.max_restarts} follows.")
            until = time.monotonic() + min(2 ** (record.restarts - 1), _LONGEST_PAUSE)
            while time.monotonic() < until and not self._must_stop:
                time.sleep(_POLL_SECONDS)

    def run(self) -> None:
        record = self._record
        record.exit_status = None
        _say(f"Job {record.id} waits for its turn.")
        if turn := self._await_turn():
            with turn:
                _say("Its turn has come.")
                try:
                    self._with_restarts(turn)
                except OSError as error:
                    _say(f"The job cannot go on: {error}")
        if self._stop.signal_number and record.exit_status != 0 and not record.is_cancelled:
            _say("The job was interrupted, as by a shutdown. `job resume` picks it up.")
            return
        record.state = "succeeded" if record.exit_status == 0 else "cancelled" if record.is_cancelled else "failed"
        record.ended, record.pid = time.time(), None
        _say(f"The job {'was ' * (record.state == 'cancelled')}{record.state}.")
        # Reading the result from a bucket imports TensorFlow, and the accelerator is the next job's by now.
        os.environ |= {"TPU_LOAD_LIBRARY": "0", "CUDA_VISIBLE_DEVICES": ""}
        try:
            record.save()
        finally:  # A full disk is worth a notice too.
            record.notices = notices.send(record)
        for kind, outcome in record.notices.items():
            _say(f"The {kind}: {outcome}.")
        record.save()


def main() -> None:
    if os.fork():  # Its parent is then init, so it leaves no zombie, whatever started it.
        os._exit(0)
    with StopRequest() as stop:
        _Runner(job_store.load(int(sys.argv[1])), int(sys.argv[2]), stop).run()


if __name__ == "__main__":
    main()
