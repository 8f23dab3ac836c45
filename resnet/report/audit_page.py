"""audit.csv, audit.html and the audit's last lines."""

import collections
import hashlib
import itertools
import shlex
from collections.abc import Iterator, Sequence

from resnet.audit.findings import DUPLICATE, LABEL, LEAK, OUTLIER, Audit, Finding, Images
from resnet.common.base import console
from resnet.common.base.errors import UserError, some
from resnet.common.storage import files, text_files
from resnet.datasets.discovery import DataSet
from resnet.datasets.folders import corrections
from resnet.datasets.tfrecords import record_files
from resnet.report import pictures, rendering
from resnet.settings.params import Params

FORMAT_VERSION = 1
_HEADER = ("file", "issue", "score", "label", "suggested_label", "other_file")
_MOST_SHOWN, _FEWEST_TO_LEARN, _FEWEST_TO_MEASURE, _LEAST_AGREEMENT = 120, 10, 5, 0.75
_TWO_LABELS = "two labels"
_SECTIONS = {
    LABEL: ("Probably wrong labels", "A model that never saw this image's label prefers another."),
    LEAK: ("Copies across splits", "They make the score too high. The table drops the left one."),
    _TWO_LABELS: ("Copies with two labels", "One label is wrong. The table drops the left one."),
    DUPLICATE: ("Copies within a split", "They count twice. The table drops the left one."),
    OUTLIER: ("Images unlike the rest", "They may not belong here. The table drops them."),
}


def _label(classes: tuple[int, ...] | None, params: Params) -> str:
    return "" if classes is None else "; ".join(params.class_names[index] for index in classes) or corrections.NO_TAG


def _small_classes(images: Images, params: Params) -> Iterator[str]:
    pairs = zip(images.splits, images.classes, strict=True)
    counts = collections.Counter((split, index) for split, classes in pairs for index in classes)
    for split, least, purpose in (("train", _FEWEST_TO_LEARN, "learn"), ("validation", _FEWEST_TO_MEASURE, "measure")):
        small = sorted((counts[split, at], name) for at, name in enumerate(params.class_names))
        if split in images.splits and (named := [f"{name} ({count})" for count, name in small if count < least]):
            yield f"Too small to {purpose}, with under {least} {split} images: {some(named, 20)}."


def _cautions(images: Images, audit: Audit, params: Params) -> Iterator[str]:
    yield from _small_classes(images, params)
    if audit.agreement < _LEAST_AGREEMENT:
        yield (
            f"These weights predict only {audit.agreement:.0%} of the labels, so many of the suspects are their own "
            "mistakes. Trust the first rows alone, or audit with a trained model folder as --resnet_checkpoint."
        )


def _write_table(params: Params, text: str) -> str:
    """Returns its path. A table that was edited, or that serves as corrections, is never written over."""
    record, content = files.join(params.model_dir, "audit.json"), text.encode(errors="backslashreplace")
    try:
        ours = dict(text_files.read_json(record, FORMAT_VERSION, dict)["tables"]) if files.exists(record) else {}
    except (UserError, KeyError, TypeError, ValueError):
        ours = {}
    for number in itertools.count(1):
        path = files.join(params.model_dir, name := "audit.csv" if number == 1 else f"audit-{number}.csv")
        is_ours = not files.exists(path) or hashlib.sha256(files.read_bytes(path)).hexdigest() == ours.get(name)
        if is_ours and path != params.corrections:
            break
        console.notice(f"{path} {'holds the corrections' if is_ours else 'was edited'}, so it stays as it is.")
    with files.replacing(path) as file:
        file.write(content)
    text_files.write_json(record, FORMAT_VERSION, {"tables": ours | {name: hashlib.sha256(content).hexdigest()}})
    return path


def _pictures(data: DataSet, images: Images, places: Sequence[int], rows: set[int]) -> dict[int, str]:
    found: dict[int, str] = {}
    for name, split in data.splits.items():
        wanted = {places[row]: row for row in rows if images.splits[row] == name}
        found |= {wanted[at]: shown for at, (shown, _) in pictures.ExamplePictures(split).get(wanted).items()}
    return found


def write(params: Params, data: DataSet, images: Images, places: Sequence[int], audit: Audit) -> None:
    """`places` has each image's place in its split."""
    sections: dict[str, list[Finding]] = {name: [] for name in _SECTIONS}
    rows: list[Sequence[object]] = [_HEADER]
    for one in audit.findings:
        sections[one.issue].append(one)
        if one.other is not None and images.classes[one.other] != images.classes[one.image]:
            sections[_TWO_LABELS].append(one)
        labels = _label(images.classes[one.image], params), _label(one.suggested, params)
        other = "" if one.other is None else images.names[one.other]
        rows.append((images.names[one.image], one.issue, round(one.score, 4), *labels, other))
    table = _write_table(params, "".join(map(text_files.csv_line, rows)))
    shown = {at for found in sections.values() for one in found[:_MOST_SHOWN] for at in (one.image, one.other)}
    cautions, flag = list(_cautions(images, audit, params)), shlex.quote(f"--corrections={table}")
    if audit.findings and record_files.find(data.location):
        cautions.append("Records cannot be corrected. Give --corrections with the images that they were made from.")
    page = rendering.template("audit").render(
        facts=[
            ("Data", f"{data.location}: {len(images.names):,} images of {params.num_label_classes:,} classes"),
            ("Weights", f"{params.resnet_checkpoint} at {params.pixels}"),
            ("Agreement", f"{audit.agreement:.1%} of the labels are what the other images predict"),
        ],
        sections=[(*_SECTIONS[name], found[:_MOST_SHOWN], len(found)) for name, found in sections.items()],
        pictures=_pictures(data, images, places, {at for at in shown if at is not None}),
        images=images,
        label=lambda classes: _label(classes, params),
        cautions=cautions,
        table=files.basename(table),
        flag=flag,
    )
    files.write_text(path := files.join(params.model_dir, "audit.html"), page)
    for name, found in sections.items():
        console.info(f"{len(found):>7,}  {_SECTIONS[name][0].lower()}")
    for text in cautions:
        console.warning(text)
    remedy = f" Delete the rows of {table} that you disagree with, and train with {flag}" * bool(audit.findings)
    console.info(f"The pictures are in {path}.{remedy}")
