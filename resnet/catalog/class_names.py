"""Class names: ImageNet's, and the map from a data set's labels to a model's classes."""

import functools
import importlib.resources
from collections.abc import Sequence

from resnet.common.base.errors import UserError, some

BACKGROUND, CLASSES_WITH_BACKGROUND = "background", 1001  # With so many, tensorflow/tpu keeps class 0 for no label.


@functools.cache
def _imagenet_table() -> list[list[str]]:
    text = importlib.resources.files(__package__).joinpath("imagenet_classes.txt").read_text("utf-8")
    return [line.split(" ", 1) for line in text.splitlines() if not line.startswith("#")]


def imagenet_synsets() -> tuple[str, ...]:
    return tuple(synset for synset, _ in _imagenet_table())


def imagenet() -> tuple[str, ...]:
    return tuple(name for _, name in _imagenet_table())


def numbered(count: int, known: Sequence[str] = ()) -> tuple[str, ...]:
    """Names classes by their ids, after those in `known`."""
    rest = map(str, range(len(known), count))
    return (*known, *(f"class {name}" if name in known else name for name in rest))


def has_background(model_names: Sequence[str]) -> bool:
    return len(model_names) == CLASSES_WITH_BACKGROUND and model_names[0] == BACKGROUND


def ids_by_name(model_names: Sequence[str]) -> dict[str, int]:
    """Every name that a model's class goes by. ImageNet's classes also answer to their synsets and their ids."""
    ids: dict[str, int] = {}
    if tuple(model_names[(first := int(has_background(model_names))) :][:1000]) == imagenet():
        others = (numbered(1000), imagenet_synsets())
        ids = {name: index for names in others for index, name in enumerate(names, first)}
    return ids | {name: index for index, name in enumerate(model_names)}


class OtherClassesError(UserError):
    """The data's classes are not the model's."""


def label_map(data_names: Sequence[str], data_classes: int, model_names: Sequence[str], renamed: bool) -> list[int]:
    """Returns the model's class for each label of the data. `renamed` allows wholly new names, in the data's order."""
    ids = ids_by_name(model_names)
    if ids.keys().isdisjoint(data_names):
        folded = {name.casefold(): index for name, index in ids.items()}
        ids = {name: folded[name.casefold()] for name in data_names if name.casefold() in folded}
    unknown = [name for name in data_names if name not in ids]
    if data_names and not unknown and len({ids[name] for name in data_names}) == len(data_names):
        return [ids[name] for name in data_names]
    unnamed = not data_names or tuple(model_names) == numbered(len(model_names))
    if unnamed and data_classes > len(model_names):
        raise OtherClassesError(
            f"The data has labels for {data_classes:,} classes, but the model has {len(model_names):,}. "
            "Check num_label_classes, class_names and label_offset."
        )
    is_all_new = len(unknown) == len(data_names) == len(model_names)
    if not data_names or ((renamed or unnamed) and is_all_new):
        return list(range(len(model_names)))
    matched = {ids[name] for name in data_names if name in ids}
    odd = some(name for index, name in enumerate(model_names) if index not in matched)
    rest = f"The model has {odd}, which the data does not." if odd else f"The model's are {some(model_names)}."
    raise OtherClassesError(f"The data has classes that the model does not: {some(unknown or data_names)}. {rest}")
