"""What to run next, for each kind of remedy: a whole command that trains, and what it will cost."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from resnet.catalog import sizes
from resnet.common.config.schema import Scope, Values
from resnet.common.storage import files
from resnet.report.stored import Invocation
from resnet.settings import commands, model_folder
from resnet.settings.params import SCHEMA, Params
from resnet.settings.traits import Trait

_LEAST_SEARCH_SECONDS = 300
_SEARCH_SECONDS_PER_IMAGE = 0.2
_LONGER_SEARCH = 3
_FOLDS = 5
_SIDE_MULTIPLE = 14  # DINOv2 needs it, and no other backbone minds.
_COST_OF_RANDAUGMENT = 1.3


class Advice(NamedTuple):
    """`text` says what the command does, and ends with its cost."""

    text: str
    command: str


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{10 * math.ceil(seconds / 10)} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} hours"


@dataclasses.dataclass(frozen=True)
class Advisor:
    """For the run in `model_dir`. `seconds` is what the whole of it takes, or None if that was never measured."""

    model_dir: str
    params: Params
    given: Mapping[str, Any]
    invocation: Invocation
    seconds: float | None
    is_search: bool
    targets: Values  # The folder's target_recall and target_precision.

    def _cost(self, factor: float) -> str:
        if self.seconds is None:
            return f"It takes about {factor:.2g} times as long as the whole of this run"
        return f"It takes about {_duration(factor * self.seconds)}"

    def _for_this_data(self, values: Values) -> Values:
        """The command evaluates on what this run did."""
        return values | ({"eval_split": self.params.eval_split} if self.params.eval_split == "test" else {})

    def _new_run(self, word: str, text: str, changes: Values, factor: float = 1.0) -> Advice:
        """Returns this run's recipe with `changes`; or for a search, the search with them. `word` names its folder."""
        if self.is_search:
            return self._search(word, text, changes)
        values = {"config_file": files.join(self.model_dir, model_folder.FILE_NAME), **self.targets, **changes}
        folder = commands.unused_folder_beside(self.model_dir, word)
        return Advice(
            f"{text} {self._cost(factor)}", self.invocation.caller.command(folder, self._for_this_data(values))
        )

    def _search(self, word: str, text: str, changes: Values, factor: float = 1.0) -> Advice:
        values = SCHEMA.within(self.given, Scope.DEVICE, Scope.DATA)
        for name in ("num_folds", "fold", *SCHEMA.having(Trait.COUNTED)):
            values.pop(name, None)
        lasting = ["multi_label", "regression", "class_names", "random_flip"]
        for name in SCHEMA.having(Trait.HEEDED_BY_THE_SEARCH) if self.is_search else lasting:
            if name in self.given:
                values[name] = self.given[name]
        seconds = max(_LEAST_SEARCH_SECONDS, _SEARCH_SECONDS_PER_IMAGE * self.params.num_train_images)
        if self.is_search and self.invocation.time_limit:
            seconds = factor * self.invocation.time_limit
        values |= self.targets | changes | {"time_limit": math.ceil(seconds)}
        folder = commands.unused_folder_beside(self.model_dir, word)
        command = self.invocation.caller.command(folder, values, with_functions=self.is_search)
        return Advice(f"{text} It takes {_duration(seconds)} at most", command)

    def lower_rate(self) -> Advice:
        params = self.params
        name = params.rule.rate_setting
        usual = params.rule.default_rate(params.train_batch_size, "all" if params.resnet_checkpoint else "from scratch")
        rate = float(f"{min((getattr(params, name) or usual) / 10, usual):.2g}")
        return self._new_run("slower", "Train again with a tenth of the learning rate, or less.", {name: rate})

    def longer(self) -> Advice:
        values = self._for_this_data({"train_steps": 2 * self.params.train_steps})
        command = self.invocation.caller.command(self.model_dir, values)
        return Advice(f"Train for longer: this goes on for as many steps again. {self._cost(1)}", command)

    def stronger(self) -> Advice:
        """Returns a search, which is the most accurate model for the time; or a longer one."""
        if self.is_search:
            return self._search("longer", "Give the search more time.", {}, _LONGER_SEARCH)
        return self._search("search", "Let a search fit pretrained networks.", {})

    def finer(self) -> Advice:
        params = self.params
        if self.is_search or not params.resnet_checkpoint:
            return self.stronger()
        sides = sizes.sides(params.image_size)
        larger = tuple(_SIDE_MULTIPLE * math.ceil(1.4 * side / _SIDE_MULTIPLE) for side in sides)
        changes = {"image_size": larger if larger[0] != larger[1] else larger[0], "train_image_sizes": None}
        return self._new_run("larger", "Train on larger images.", changes, math.prod(larger) / math.prod(sides))

    def regularised(self) -> Advice:
        """Augmentation is left alone where it would put an end to cached features, and so cost many times as much."""
        params = self.params
        if self.is_search or not params.resnet_checkpoint:
            return self.stronger()
        is_augmented = params.freeze == "none" or params.augment_while_frozen
        if is_augmented and not params.augment_name:
            return self._new_run(
                "augmented", "Train with RandAugment.", {"augment_name": "randaugment"}, _COST_OF_RANDAUGMENT
            )
        if (params.dropout_rate or 0) >= 0.5:
            return self.stronger()
        changes = {"dropout_rate": 0.5, "weight_decay": float(f"{3 * params.weight_decay:.2g}")}
        return self._new_run("dropout", "Train with dropout and more weight decay.", changes)

    def balanced(self) -> Advice:
        if self.params.class_weights:
            return self.stronger()
        return self._new_run("balanced", "Since they are rare, weigh them more.", {"class_weights": "balanced"})

    def unmirrored(self) -> Advice:
        return self._new_run("unmirrored", "Train with --norandom_flip.", {"random_flip": False, "eval_flip": False})

    def measured_closely(self) -> Advice:
        """Folds hold every image out, but they need image files, and leave a test split as small as it is."""
        params = self.params
        if self.invocation.has_image_files and not (params.num_folds or self.is_search or params.eval_split == "test"):
            changes = {"num_folds": _FOLDS, "validation_split": None, "num_eval_images": None}
            return self._new_run("folds", "Cross-validation scores every image.", changes, _FOLDS)
        return self.with_more_images("Only more labelled images help")

    def with_more_images(self, reason: str) -> Advice:
        return self._new_run("more", f"{reason}: add some, and train again.", {})
