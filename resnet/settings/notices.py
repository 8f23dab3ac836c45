"""What a run says about its settings, as values."""

import dataclasses

from resnet.common.base import console
from resnet.common.base.errors import short_list
from resnet.common.config.schema import Need


@dataclasses.dataclass(frozen=True)
class Notice:
    """`unmet_need` is set where the text says that settings have no effect for want of it."""

    text: str
    is_warning: bool = False
    unmet_need: Need | None = None

    def show(self) -> None:
        if self.is_warning:
            console.warning(self.text)
        else:
            console.notice(self.text)


def _shown(value: object) -> str:
    if isinstance(value, tuple):
        return short_list(value)
    return "unset" if value is None else str(value)


@dataclasses.dataclass(frozen=True)
class Change:
    """A setting that differs from what the model folder's checkpoints were trained with."""

    name: str
    before: object
    after: object

    def __str__(self) -> str:
        return f"{self.name}: {_shown(self.before)} -> {_shown(self.after)}"
