"""The trainer as a separate process, to be signalled and killed."""

import contextlib
import multiprocessing
import os
import runpy
import signal
import socket
import subprocess
import sys
import time

from resnet.common.base import waiting
from resnet.common.storage import run_log
from tests import helpers

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.preloaded"])


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextlib.contextmanager
def started(*arguments, python=sys.executable, **environment):
    """Runs Python with both outputs in one pipe, and leaves no process behind."""
    command = [python, *map(str, arguments)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "cwd": helpers.ROOT}
    with subprocess.Popen(command, env=os.environ | environment, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def _run_forked(output, script, arguments, environment):
    os.chdir(helpers.ROOT)
    os.environ.clear()
    os.environ.update(environment)
    for stream in (1, 2):
        os.dup2(output.fileno(), stream)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.argv = [script, *arguments]
    runpy.run_path(script, run_name="__main__")


class Forked:
    """As much of Popen as the tests use, for a script that is forked from a process which has imported TensorFlow."""

    def __init__(self, script, arguments, environment):
        ours, theirs = _FORKS.Pipe()
        self._process = _FORKS.Process(target=_run_forked, args=(theirs, str(script), arguments, environment))
        self._process.start()
        self.stdout, self.kill = open(os.dup(ours.fileno())), self._process.kill  # noqa: SIM115

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def send_signal(self, number):
        os.kill(self._process.pid, number)

    def communicate(self, timeout=150):
        output = waiting.call(self.stdout.read, timeout)
        self._process.join(timeout)
        return output, None


@contextlib.contextmanager
def forked(script, environment=None, **values):
    process = Forked(script, helpers.flags(**values), {**os.environ, **(environment or {})})
    try:
        yield process
    finally:
        process.kill()
        process.communicate()
        process.stdout.close()


def trainer(environment=None, **values):
    return forked(helpers.MAIN, environment, **values)


def finish(process, status=0):
    output = process.communicate(timeout=150)[0]
    assert process.returncode == status, output
    assert "Traceback" not in output, output
    return output


def wait_for(condition, process):
    deadline = time.monotonic() + 180
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.02)


def last_logged_step(model_dir):
    return max((row["step"] for row in run_log.read_rows(str(model_dir))), default=0)
