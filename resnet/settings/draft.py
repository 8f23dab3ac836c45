"""Settings that are worked out as they are read, so that each has one rule and no order matters."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from resnet.catalog.pretrained import PretrainedWeights
from resnet.common.config.schema import Values
from resnet.common.devices.facts import Devices
from resnet.settings.model_folder import Saved
from resnet.settings.params import SCHEMA, Params


@dataclasses.dataclass(frozen=True)
class DataFacts:
    """`counts` is by split. `class_names` is empty where the data has none, and `num_classes` 0 where it is unknown."""

    counts: Mapping[str, int]
    class_names: tuple[str, ...] = ()
    num_classes: int = 0
    unused_settings: tuple[str, ...] = ()
    starts_at_one: bool = False


@dataclasses.dataclass(frozen=True)
class Facts:
    """What is known so far. A rule waits for the facts that it needs; the devices come last."""

    saved: Saved | None = None
    has_checkpoint: bool = False
    has_best: bool = False
    folds: int = 0  # Of a folder that holds a model for each.
    step: int = 0
    examples_seen: int = 0
    weights: PretrainedWeights | None = None
    demo_recipe: Values = dataclasses.field(default_factory=dict)
    own_activations: int = 0  # Of a backbone that a script registers, for one image of the largest size.
    data: DataFacts | None = None
    devices: Devices | None = None


class Caution(str):
    """A notice that deserves to be shown as a warning."""


@dataclasses.dataclass
class Rules:
    """Rules by setting, which count when `applies` says so.

    A default gives the value of a setting that has no other source, or None. A resumed run asks it again, unless
    `lasts` says that the folder's value stays. A limit has the last word: from a value to the one that can be had.
    """

    applies: Callable[["Draft"], object]
    defaults: dict[str, Callable[["Draft"], Any]] = dataclasses.field(default_factory=dict)
    lasts: dict[str, Callable[["Draft"], object]] = dataclasses.field(default_factory=dict)
    limits: dict[str, Callable[["Draft", Any], Any]] = dataclasses.field(default_factory=dict)


class Draft(Params):
    """A value comes from the first that has one: `given`, `kept` from the folder, `offered`, a rule, the default."""

    def __init__(self, given: Values, kept: Values, facts: Facts, rules: list[Rules]) -> None:
        self.given, self.kept, self.facts, self._rules = given, kept, facts, rules
        self.offered: Values = {}
        self.derived: Values = {}
        self._values: Values = {}

    def __getattribute__(self, name: str) -> Any:
        if name not in SCHEMA.fields:
            return super().__getattribute__(name)
        if name not in self._values:
            self._values[name] = self._work_out(name)
        return self._values[name]

    @property
    def devices(self) -> Devices:
        assert self.facts.devices is not None, "a rule that reads the devices applies only when they are known"
        return self.facts.devices

    def _work_out(self, name: str) -> Any:
        rules = [one for one in self._rules if (name in one.defaults or name in one.limits) and one.applies(self)]
        default = next((one for one in rules if name in one.defaults), None)
        lasts = default is None or (name in default.lasts and default.lasts[name](self))
        value = self.given.get(name, self.kept.get(name) if lasts else None)
        value = self.offered.get(name) if value is None else value
        value = default.defaults[name](self) if value is None and default else value
        chosen = SCHEMA.fields[name].default if value is None else value
        for limit in (one.limits[name] for one in rules if name in one.limits):
            value = chosen = limit(self, chosen)
        if value is not None and value != self.given.get(name):
            self.derived[name] = value
        return chosen
