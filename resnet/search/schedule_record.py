"""time_limit.json: the schedule that the clock decided on, so that a killed run resumes exactly."""

import dataclasses
from typing import Any

from resnet.common.config.schema import Values
from resnet.common.storage import files, text_files

FORMAT_VERSION = 1
FILE_NAME = "time_limit.json"


@dataclasses.dataclass(frozen=True)
class FittedSchedule:
    """`recipe` has train_steps and the settings in epochs, as they were before they were shortened.

    `given_length` has train_steps or train_epochs, where the command gave one.
    """

    time_limit: float
    recipe: dict[str, Any]
    train_steps: int
    seconds_after_training: float = 0.0
    given_length: dict[str, Any] = dataclasses.field(default_factory=dict)

    def as_settings(self) -> Values:
        """Returns the recipe's lengths, all shortened in the same proportion."""
        share = self.train_steps / self.recipe["train_steps"]
        shortened = {name: value * share for name, value in self.recipe.items()}
        return shortened | {"train_steps": self.train_steps, "train_epochs": None, "min_train_steps": None}


def read(model_dir: str) -> FittedSchedule | None:
    """Returns None for a folder that was never given a time limit with a recipe."""
    return text_files.read_json_if_there(files.join(model_dir, FILE_NAME), FORMAT_VERSION, FittedSchedule)


def write(model_dir: str, schedule: FittedSchedule) -> None:
    text_files.write_json(files.join(model_dir, FILE_NAME), FORMAT_VERSION, schedule)
