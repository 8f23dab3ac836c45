"""The pictures of the report: a training batch, and evaluation examples by their place in the split."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np
import tensorflow as tf
from PIL import Image

from resnet import image_files
from resnet.common import files, report_data, runtime
from resnet.common.machine import MemoryBudget
from resnet.common.specs import InputContext, until_the_end
from resnet.imagenet_input import ImageNetInput
from resnet.job import Job
from resnet.model_fn import IMAGES
from resnet.phases import Plan
from resnet.records import Layout, Split

GRID = 24


def _caption(label: np.ndarray, names: Sequence[str]) -> str:
    if label.ndim == 0:
        return names[int(label)]
    return " + ".join(f"{label[index]:.0%} {names[index]}" for index in np.argsort(-label)[:2] if label[index] >= 0.005)


def training_batch(job: Job, plan: Plan) -> report_data.Batch:
    """From a pipeline of its own, so that training loses no batch. Several small batches show several mixings."""
    split = job.require_data().split("train")
    pipeline = ImageNetInput(split, job.label_map, job.params, MemoryBudget(0), 1)
    images = []
    with runtime.on_this_cpu():
        batches = iter(
            tf.autograph.experimental.do_not_convert(pipeline.training)(
                InputContext(GRID // 4), plan.augmented, plan.image_size
            )
        )
        for _ in range(4):
            features, labels = next(batches)
            for pixels, label in zip(features[IMAGES].numpy(), labels.numpy(), strict=True):
                picture = report_data.thumbnail(Image.fromarray(pixels.clip(0, 255).astype(np.uint8)))
                images.append((picture, _caption(label, job.params.class_names)))
    return report_data.Batch(plan.image_size, images)


def _picture_and_name(record: bytes, layout: Layout) -> tuple[str, str]:
    found = tf.train.Example.FromString(record).features.feature
    names = found[layout.file_name].bytes_list.value if layout.file_name else ()
    try:
        image = image_files.open_header(found[layout.image].bytes_list.value[0])
        picture = report_data.thumbnail(image_files.upright_rgb(image, report_data.PICTURE_SIDE))
    except image_files.BadImageError:
        picture = ""
    return picture, names[0].decode(errors="replace") if names else ""


def _records_at(split: Split, places: Collection[int]) -> Iterator[tuple[int, str, bytes]]:
    """Opens only the shards that hold them, where the shards were counted, and reads no further than it must."""
    first = 0
    for shard in split.shards:
        inside = [place for place in places if place >= first and (shard.count is None or place < first + shard.count)]
        seen = 0
        if inside:
            for batch in until_the_end(shard.read().take(max(inside) - first + 1).batch(64)):
                records = batch.numpy()
                for place in (place for place in inside if 0 <= place - first - seen < len(records)):
                    yield place, f"{files.basename(shard.path)}#{place - first}", records[place - first - seen]
                seen += len(records)
        first += seen if shard.count is None else shard.count


class ExamplePictures:
    """Remembers the last ones asked for: the sample is the same at every evaluation, and most mistakes are."""

    def __init__(self, split: Split) -> None:
        self._split = split
        self._known: dict[int, tuple[str, str]] = {}

    def get(self, places: Collection[int]) -> dict[int, tuple[str, str]]:
        """Each example's picture and file name."""
        with runtime.on_this_cpu():
            for place, where, record in _records_at(self._split, set(places) - self._known.keys()):
                picture, name = _picture_and_name(record, self._split.layout)
                self._known[place] = picture, name or where
        self._known = {place: self._known.get(place, ("", "")) for place in places}
        return self._known
