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
_PERMANENT = {"404": "Check --tpu, --tpu_zone and --gcp_project", "403": "The account needs roles/tpu.viewer"}


class PreemptedError(UserError):
    exit_status = 75  # EX_TEMPFAIL: a supervisor should create the TPU again and repeat the command.


class _UnreachableError(Exception):
    """The API gave no answer this time."""


def _recently_out_of_memory(symptoms: list[dict[str, str]]) -> bool:
    now = datetime.datetime.now(datetime.timezone.utc)
    times = (symptom["createTime"] for symptom in symptoms if symptom.get("symptomType") == "OUT_OF_MEMORY")
    return any(now - datetime.datetime.fromisoformat(f"{time[:19]}+00:00") < _RECENT for time in times)


def make_client(name: str, zone: str, project: str) -> Any:
    try:
        import cloud_tpu_client
    except ImportError:
        raise UserError("A TPU given by name needs cloud-tpu-client: pip install cloud-tpu-client.") from None
    return cloud_tpu_client.Client(name, zone or None, project or None)


class CloudTpu:
    """Every request has a time-out, which the client's own do not."""

    def __init__(self, name: str, zone: str, project: str, timeout: float) -> None:
        self._name, self._timeout = name, timeout
        try:
            self._client = waiting.call(lambda: make_client(name, zone, project), min(_SECONDS_PER_REQUEST, timeout))
        except OSError as error:
            raise UserError(
                f"Cannot tell where the TPU {name} is ({error}). Pass --tpu_zone and --gcp_project."
            ) from None

    def _ask(self, question: Callable[[], T]) -> T:
        try:
            return waiting.call(question, min(_SECONDS_PER_REQUEST, self._timeout))
        except Exception as error:  # The client passes on the errors of three libraries, some only as text.
            for status, advice in _PERMANENT.items():
                if f"HttpError {status}" in str(error):
                    raise UserError(f"The Cloud TPU API answered {status} for {self._name}. {advice}.") from None
            if "Credentials" in type(error).__name__:
                raise UserError(
                    "No Google credentials were found. Run `gcloud auth application-default login`."
                ) from None
            raise _UnreachableError(str(error).rpartition("Exception: ")[2][:200]) from None

    def facts(self) -> dict[str, str]:
        try:
            return {
                name: self._ask(getattr(self._client, name)) or "" for name in ("accelerator_type", "state", "health")
            }
        except _UnreachableError as error:
            raise UserError(f"The Cloud TPU API does not answer ({error}).") from None

    def _obstacle(self) -> str | None:
        try:
            state, health = self._ask(self._client.state), self._ask(self._client.health)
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
        return None if (state, health) == ("READY", "HEALTHY") else f"state {state}, health {health or 'unknown'}"

    def wait_until_healthy(self) -> tpu_detection.Target:
        """Returns the TPU's present address. Raises at once if it is in a state that it will not leave."""
        found: list[tpu_detection.Target] = []

        def obstacle() -> str | None:
            if problem := self._obstacle():
                return problem
            try:
                workers, kind = self._ask(self._client.network_endpoints), self._ask(self._client.accelerator_type)
            except _UnreachableError as error:
                return str(error)
            default = tpu_detection.DEFAULT_PORT
            address = ",".join(f"grpc://{worker['ipAddress']}:{worker.get('port', default)}" for worker in workers)
            found.append(tpu_detection.Target(address, self._name, tpu_detection.generation_of(kind or "")))
            return None

        waiting.until(obstacle, f"the TPU {self._name} to be healthy", self._timeout, POLL_SECONDS)
        return found[0]
