"""Which LabelKind a command asks for."""

from resnet.datasets.labels import kinds
from resnet.datasets.labels.hints import Hints
from resnet.datasets.labels.kinds import LabelKind
from resnet.datasets.labels.number_kind import NumberKind

_BY_SETTING: dict[str, LabelKind] = {"regression": NumberKind(), "multi_label": kinds.MULTI_LABEL}
SETTINGS = tuple(_BY_SETTING)


def asked_for(hints: Hints) -> LabelKind:
    """Returns the kind that tables are read as. Folders and files' names always give single labels."""
    return next((kind for setting, kind in _BY_SETTING.items() if getattr(hints, setting)), kinds.SINGLE_LABEL)
