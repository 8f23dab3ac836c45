"""A TPU that is known by name, as the Cloud TPU API reports it."""

import datetime
from collections.abc import Callable
from typing import Any, TypeVar

from resnet.common.base import waiting
from resnet.common.base.errors import UserError
from resnet.common.devices import tpu_detection

T = TypeVar("T")

POLL_SECONDS = 15.0
_SECONDS_PER_REQUEST = 30.0
_FINAL_STATES = ("PREEMPTED", "TERMINATED")
_RECENT = datetime.timedelta(seconds=90)  # As in cloud-tpu-client, whose own check needs absl's global flags.
_ADVICE_BY_HTTP_STATUS = {  # Asking again would not change these answers.
    "404": "Check --tpu, --tpu_zone and --gcp_project",
    "403": "The account needs roles/tpu.viewer",
}


class PreemptedError(UserError):
    """The TPU is gone, and will not come back by itself."""

    exit_status = 75  # EX_TEMPFAIL: a supervisor should create the TPU again and repeat the command.


class _UnreachableError(Exception):
    """The API gave no answer this time."""


def _recently_out_of_memory(symptoms: list[dict[str, str]]) -> bool:
    now = datetime.datetime.now(datetime.timezone.utc)
    for symptom in symptoms:
        if symptom.get("symptomType") == "OUT_OF_MEMORY":
            to_the_second = symptom["createTime"][:19]
            created = datetime.datetime.fromisoformat(f"{to_the_second}+00:00")
            if now - created < _RECENT:
                return True
    return False


def make_client(name: str, zone: str, project: str) -> Any:
    try:
        import cloud_tpu_client
    except ImportError:
        raise UserError("A TPU given by name needs cloud-tpu-client: pip install cloud-tpu-client.") from None
    return cloud_tpu_client.Client(name, zone or None, project or None)


class CloudTpu:
    """Asks the API about one TPU. Every request has a time-out, which the client's own do not."""

    def __init__(self, name: str, zone: str, project: str, timeout: float) -> None:
        self._name = name
        self._timeout = timeout
        self._request_timeout = min(_SECONDS_PER_REQUEST, timeout)
        try:
            self._client = waiting.call(lambda: make_client(name, zone, project), self._request_timeout)
        except OSError as error:
            raise UserError(
                f"Cannot tell where the TPU {name} is ({error}). Pass --tpu_zone and --gcp_project."
            ) from None

    def _ask(self, question: Callable[[], T]) -> T:
        """Returns the answer. Raises UserError if asking again cannot help, and otherwise _UnreachableError."""
        try:
            return waiting.call(question, self._request_timeout)
        except Exception as error:  # The client passes on the errors of three libraries, some only as text.
            for status, advice in _ADVICE_BY_HTTP_STATUS.items():
                if f"HttpError {status}" in str(error):
                    raise UserError(f"The Cloud TPU API answered {status} for {self._name}. {advice}.") from None
            if "Credentials" in type(error).__name__:
                raise UserError(
                    "No Google credentials were found. Run `gcloud auth application-default login`."
                ) from None
            cause = str(error).rpartition("Exception: ")[2]
            raise _UnreachableError(cause[:200]) from None

    def facts(self) -> dict[str, str]:
        """Returns the TPU's type, state and health, each "" where the API does not know it."""
        try:
            return {
                "accelerator_type": self._ask(self._client.accelerator_type) or "",
                "state": self._ask(self._client.state) or "",
                "health": self._ask(self._client.health) or "",
            }
        except _UnreachableError as error:
            raise UserError(f"The Cloud TPU API does not answer ({error}).") from None

    def _health_problem(self) -> str | None:
        """Returns why the TPU is not usable yet, or None if it is. Raises UserError if waiting will not help."""
        try:
            state = self._ask(self._client.state)
            health = self._ask(self._client.health)
            symptoms = self._ask(self._client.symptoms) or []
        except _UnreachableError as error:
            return f"the Cloud TPU API does not answer ({error})"
        if state in _FINAL_STATES:
            raise PreemptedError(
                f"The TPU {self._name} is {state}. Create it again and repeat this command: "
                "it resumes from the newest checkpoint."
            )
        if _recently_out_of_memory(symptoms):
            raise UserError(
                f"The host of the TPU {self._name} ran out of memory. Lower --cache_memory_mb or the batch."
            )
        if state == "READY" and health == "HEALTHY":
            return None
        return f"state {state}, health {health or 'unknown'}"

    def _target(self) -> tpu_detection.Target:
        """Returns the TPU at its workers' present addresses."""
        workers = self._ask(self._client.network_endpoints)
        accelerator_type = self._ask(self._client.accelerator_type) or ""
        addresses = []
        for worker in workers:
            port = worker.get("port", tpu_detection.DEFAULT_PORT)
            addresses.append(f"grpc://{worker['ipAddress']}:{port}")
        generation = tpu_detection.generation_of(accelerator_type)
        return tpu_detection.Target(",".join(addresses), source=self._name, generation=generation)

    def wait_until_healthy(self) -> tpu_detection.Target:
        """Returns the TPU's present address. Raises at once if it is in a state that it will not leave."""
        target: tpu_detection.Target | None = None

        def obstacle() -> str | None:
            nonlocal target
            if problem := self._health_problem():
                return problem
            try:
                target = self._target()
            except _UnreachableError as error:
                return str(error)
            return None

        waiting.until(obstacle, f"the TPU {self._name} to be healthy", self._timeout, POLL_SECONDS)
        assert target is not None
        return target
