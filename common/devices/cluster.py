"""This process's place in the cluster that TF_CONFIG describes, read without TensorFlow."""

import dataclasses
import json
import os

from resnet.common.base.errors import UserError

_EXAMPLE = '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}'


@dataclasses.dataclass(frozen=True)
class Cluster:
    """`index` is this process's place in `addresses`, where the chief comes first."""

    addresses: tuple[str, ...] = ()
    index: int = 0

    @property
    def is_chief(self) -> bool:
        return self.index == 0

    @property
    def has_peers(self) -> bool:
        return len(self.addresses) > 1


def from_environment() -> Cluster:
    """Returns TF_CONFIG's cluster, or one of this process alone. Raises UserError if TF_CONFIG is malformed."""
    try:
        config = json.loads(os.environ.get("TF_CONFIG") or "{}")
        jobs = config.get("cluster")
        if not jobs:
            return Cluster()
        role = config["task"]["type"]
        index = int(config["task"]["index"])
        chiefs = jobs.get("chief", [])
        workers = jobs.get("worker", [])
        addresses = tuple(str(address) for address in [*chiefs, *workers])
        if role == "evaluator":  # It follows the checkpoints, and takes no part in training.
            return Cluster()
        if role not in ("chief", "worker") or not 0 <= index < len(jobs[role]):
            raise ValueError(f"there is no {role} {index} among the chief and the workers")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"TF_CONFIG cannot be used ({error!r}). It should look like {_EXAMPLE}.") from None
    if role == "worker":
        index += len(chiefs)
    return Cluster(addresses, index)
