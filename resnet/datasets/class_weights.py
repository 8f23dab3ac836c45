"""The weight of each class in the loss."""

import math
from collections.abc import Sequence

from resnet.common.base.errors import UserError, did_you_mean
from resnet.datasets.tfrecords import record_scan
from resnet.datasets.tfrecords.records import Split
from resnet.settings.params import Params


def _number(text: str) -> float:
    try:
        if math.isfinite(weight := float(text)) and weight >= 0:
            return weight
    except ValueError:
        pass
    raise UserError(
        f"class_weights has {text[:60]!r}. Give balanced, a number of at least 0 for each class, or NAME:NUMBER."
    )


def listed(entries: Sequence[str], class_names: Sequence[str]) -> tuple[float, ...]:
    if not all(":" in entry for entry in entries):
        weights = [_number(entry) for entry in entries]
        if len(weights) != len(class_names):
            raise UserError(f"class_weights has {len(weights)} numbers, but there are {len(class_names):,} classes.")
    else:
        weights = [1.0] * len(class_names)
        for name, _, number in (entry.rpartition(":") for entry in entries):
            if name not in class_names:
                raise UserError(f"class_weights names {name[:80]}, which is no class.{did_you_mean(name, class_names)}")
            weights[class_names.index(name)] = _number(number)
    if not any(weights):
        raise UserError("class_weights are all 0, so nothing would be learnt.")
    return tuple(weights)


def resolve(params: Params, train: Split) -> tuple[float, ...]:
    if not params.class_weights:
        return ()
    if [entry.lower() for entry in params.class_weights] != ["balanced"]:
        return listed(params.class_weights, params.class_names)
    counts = [0] * params.num_label_classes
    for label, count in record_scan.count_labels(train).items():
        for index in train.classes_of(label) or ():
            counts[index] += count
    return params.task.balanced_weights(counts, train.count)
