"""The trainer as a separate process, to be signalled and killed."""

import contextlib
import os
import socket
import subprocess
import sys
import time

from resnet.common.storage import run_log
from tests import helpers


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextlib.contextmanager
def started(*arguments, **environment):
    """Runs Python with both outputs in one pipe, and leaves no process behind."""
    command = [sys.executable, *map(str, arguments)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "cwd": helpers.ROOT}
    with subprocess.Popen(command, env=os.environ | environment, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def trainer(environment=None, **values):
    return started(helpers.MAIN, *helpers.flags(**values), **(environment or {}))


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
