"""The weight of each class in the loss."""

import math
from collections.abc import Sequence

from resnet.common.base.errors import UserError, did_you_mean
from resnet.datasets.tfrecords import record_scan
from resnet.datasets.tfrecords.records import Split
from resnet.settings.params import Params
from resnet.tasks import classification


def _parse_weight(text: str) -> float:
    try:
        weight = float(text)
    except ValueError:
        weight = math.nan
    if not math.isfinite(weight) or weight < 0:
        raise UserError(
            f"class_weights has {text[:60]!r}. Give balanced, a number of at least 0 for each class, or NAME:NUMBER."
        )
    return weight


def listed(entries: Sequence[str], class_names: Sequence[str]) -> tuple[float, ...]:
    """Returns the weights from a number for each class, or from NAME:NUMBER for those whose weight is not 1."""
    if all(":" in entry for entry in entries):
        weights = [1.0] * len(class_names)
        for entry in entries:
            name, _, number = entry.rpartition(":")
            if name not in class_names:
                raise UserError(f"class_weights names {name[:80]}, which is no class.{did_you_mean(name, class_names)}")
            weights[class_names.index(name)] = _parse_weight(number)
    else:
        weights = [_parse_weight(entry) for entry in entries]
        if len(weights) != len(class_names):
            raise UserError(f"class_weights has {len(weights)} numbers, but there are {len(class_names):,} classes.")
    if not any(weights):
        raise UserError("class_weights are all 0, so nothing would be learnt.")
    return tuple(weights)


def resolve(params: Params, train: Split) -> tuple[float, ...]:
    """Returns each class's weight, or nothing if none is asked for. `balanced` reads the whole split."""
    if not (params.class_weights and params.task.has_classes):
        return ()
    if [entry.lower() for entry in params.class_weights] != ["balanced"]:
        return listed(params.class_weights, params.class_names)
    counts = [0] * params.num_label_classes
    for label, count in record_scan.count_labels(train).items():
        for index in train.classes_of(label) or ():
            counts[index] += count
    return classification.required(params.task).balanced_weights(counts, train.count)
