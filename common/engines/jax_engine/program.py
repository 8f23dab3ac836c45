"""One replica's step as StableHLO: what passes from TensorFlow's half of the engine to JAX's."""

import dataclasses
import json
from collections.abc import Sequence

RATE = "learning_rate"  # The variable from which a training step reads its rate.


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """The module takes its inputs and then `variables`. It returns its outputs and then the new values of `changed`.

    Each replica has its own inputs, outputs and `per_replica` variables. Other variables are equal on all.
    An all_reduce in the module is over all replicas, however many there are.
    """

    text: str
    variables: Sequence[str]
    changed: Sequence[str]
    per_replica: Sequence[str]

    @property
    def unchanged(self) -> list[str]:
        return sorted(set(self.variables) - set(self.changed))

    def save(self, path: str) -> None:
        with open(path, "w") as file:
            json.dump(vars(self), file)

    @classmethod
    def load(cls, path: str) -> "Program":
        with open(path) as file:
            return cls(**json.load(file))
