"""A report that fails is only a warning to users. This makes it fail the test in which it happens.

A test that means it to happen takes the fixture `report_failures`, and empties that list when it has checked it.
"""

import traceback

import pytest

from resnet.common.base import console
from tests import processes

WARNINGS = ("The report could not be brought up to date", "The report leaves out")


@pytest.fixture(scope="session")
def all_report_failures():
    """Watches for the whole session, so that it also sees the shared runs, and the trainers that tests fork."""
    failures = []
    warning = console.warning
    communicate = processes.Forked.communicate

    def watched_warning(text):
        if text.startswith(WARNINGS):
            failures.append(f"{text}\n{traceback.format_exc()}")
        warning(text)

    def watched_communicate(process, *arguments, **options):
        output, errors = communicate(process, *arguments, **options)
        for line in output.splitlines():
            if line.removeprefix("Warning: ").startswith(WARNINGS):
                failures.append(line)
        return output, errors

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(console, "warning", watched_warning)
        patch.setattr(processes.Forked, "communicate", watched_communicate)
        yield failures


@pytest.fixture(autouse=True)
def report_failures(all_report_failures):
    yield all_report_failures
    unexpected = "\n".join(all_report_failures)
    all_report_failures.clear()
    if unexpected:
        pytest.fail(f"A report failed, in this test or in a fixture of it:\n{unexpected}", pytrace=False)
