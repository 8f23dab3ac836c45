"""Tells which columns of a table hold the file, the label and the split: by the header, and by the cells."""

import dataclasses
import re
from collections.abc import Callable, Collection, Sequence

from resnet.common.base.errors import UserError, did_you_mean, some
from resnet.datasets.labels import names, tags
from resnet.datasets.labels.hints import Hints
from resnet.datasets.splits.splitting import SPLIT_NAMES

# Both in the order of preference.
_FILE_NAMES: tuple[str, ...] = (
    "file",
    "filename",
    "file_name",
    "path",
    "filepath",
    "image_path",
    "image",
    "image_id",
    "id",
)
_FILE_NAMES += ("file_path", "image_name", "imageid", "img", "img_path", "id_code", "fname")
_LABEL_NAMES = ("label", "class", "class_name", "category", "labels", "target", "classid", "class_id", "label_name")
_IS_VALIDATION = {"true": "validation", "1": "validation", "false": "train", "0": "train"}
_SPLITS = SPLIT_NAMES | dict.fromkeys(("dev", "eval"), "validation")
_ZERO, _ONE = ("0", "0.0", "false"), ("1", "1.0", "true")
_NO_LABEL = re.compile(r"|#(N/A|[A-Z/0]+[!?])|N/A|n/a|NA|<NA>|NaN|nan|NULL|null|\\N")
Row = Sequence[str]


class NotOfImagesError(UserError):
    """The table names none of the images, or gives them no labels."""


def _key(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.lower())


def cell_of(row: Row, column: int | None) -> str:
    return row[column] if column is not None and column < len(row) else ""


@dataclasses.dataclass(frozen=True)
class Columns:
    """`label` has one column, or one for each class. `is_sure` is false where it was only the last one left."""

    header: Row
    file: int | None
    label: Sequence[int]
    split: int | None
    is_sure: bool
    classes: Collection[str] = ()
    group: int | None = None
    has_tags: bool = False

    def group_of(self, row: Row) -> str:
        """Empty where it is missing."""
        text = cell_of(row, self.group)
        return "" if _NO_LABEL.fullmatch(text) else names.folded(text).removesuffix(".0")

    def label_of(self, row: Row, where: str) -> str:
        """Empty where it is missing. For tags, an empty cell says that the image has none."""
        if self.has_tags and len(self.label) == 1:
            text = cell_of(row, self.label[0]) or tags.MARK
            return "" if _NO_LABEL.fullmatch(text) else text
        if len(self.label) == 1:
            text = cell_of(row, self.label[0])
            # ImageNet's boxes follow its class in one cell.
            text = first if text not in self.classes and (first := text.partition(" ")[0]) in self.classes else text
            return "" if _NO_LABEL.fullmatch(text) else text
        cells = {self.header[column]: cell_of(row, column).lower() for column in self.label}
        marked = [name for name, cell in cells.items() if cell not in (*_ZERO, "")]
        if self.has_tags:
            if odd := [name for name in marked if cells[name] not in _ONE]:
                raise UserError(f"{where}: a tag's column needs 0 or 1, but {odd[0]} has {cells[odd[0]][:40]!r}.")
            return tags.joined(marked) if any(cells.values()) else ""
        if len(marked) > 1 or any(cells[name] not in _ONE for name in marked):
            raise UserError(
                f"{where}: an image needs a 1 in just one class's column, but this has {some(marked)}. "
                "To learn them all as tags, pass --multi_label; to learn one column, give it as --label_column."
            )
        return "".join(marked)

    def split_of(self, row: Row, where: str) -> str:
        if self.split is None:
            return ""
        text = cell_of(row, self.split)
        known = _IS_VALIDATION if _key(self.header[self.split]).startswith("is_val") else _SPLITS
        if text.lower() not in known:
            raise UserError(f"{where}: the split must be train, validation or test, not {text!r}.")
        return known[text.lower()]

    def describe(self) -> str:
        label = self.header[self.label[0]] if len(self.label) == 1 else f"{len(self.label):,} one-hot columns"
        roles = {"file": cell_of(self.header, self.file), "label": label, "split": cell_of(self.header, self.split)}
        roles["group"] = cell_of(self.header, self.group)
        used = {self.file, self.split, self.group, *self.label}
        others = [name or "(unnamed)" for column, name in enumerate(self.header) if column not in used]
        described = ", ".join(f"{role} from {name}" for role, name in roles.items() if name)
        return described + f"; not used: {some(others, 8)}" * bool(others)


def _given(setting: str, name: str, header: Row, path: str) -> int:
    keys = list(map(_key, header))
    if _key(name) in keys:
        return keys.index(_key(name))
    if name in map(str, range(1, len(header) + 1)):
        return int(name) - 1
    raise NotOfImagesError(f"{path} has no {setting} {name}, only {some(header, 12)}.{did_you_mean(name, header)}")


def _first_named(header: Row, wanted: Sequence[str], among: Collection[int]) -> int | None:
    keys = {_key(header[column]): column for column in sorted(among, reverse=True)}
    return next((keys[name] for name in wanted if name in keys), None)


def header_place(sample: Sequence[Row], names_image: Callable[[str], bool], hints: Hints) -> int | None:
    """The header is the first row with a file column's name, or else the last above the images. Titles come before."""
    first = next((place for place, row in enumerate(sample) if any(map(names_image, row))), None)
    known = (_key(hints.file_column),) if hints.file_column else _FILE_NAMES
    above = sample[: None if first is None else first + 1]
    for place, row in enumerate(above):
        if len(list(filter(None, row))) > 1 and set(map(_key, row)) & set(known):
            return place
    if first is None:
        return 0
    # In a table with no header, the rows above may be of images that are missing.
    named = next(cell for cell in sample[first] if names_image(cell))
    column, is_name = list(sample[first]).index(named), re.compile(r"[^\d.]*" if "." not in named else r"[^.]*")
    fits = [
        at for at in range(first) if sum(map(bool, sample[at])) > 1 and is_name.fullmatch(cell_of(sample[at], column))
    ]
    return fits[-1] if fits else None


def file_column(path: str, header: Row, sample: Sequence[Row], names_image: Callable[[str], bool], hints: Hints) -> int:
    if hints.file_column:
        return _given("file_column", hints.file_column, header, path)
    hits = [sum(names_image(cell_of(row, column)) for row in sample) for column in range(len(header))]
    fitting = [column for column, count in enumerate(hits) if count and count * 2 > max(hits)]
    if (column := _first_named(header, _FILE_NAMES, fitting or range(len(header)))) is not None:
        return column
    # Row numbers and class ids fit images that are numbered too.
    fitting = [c for c in fitting if not all(cell_of(row, c).isdecimal() for row in sample)] or fitting
    if len(fitting) > 1:
        raise UserError(f"{path}: {some(header[c] for c in fitting)} all name images. Give one as --file_column.")
    if not fitting:
        raise NotOfImagesError(
            f"{path} needs columns named file and label, or their names as --file_column and --label_column. "
            f"None of its columns ({some(header, 8)[:200]}) names an image that is there."
        )
    return fitting[0]


def columns_of(
    path: str, header: Row, sample: Sequence[Row], file: int | None, hints: Hints, classes: Collection[str] = ()
) -> Columns:
    """`sample` has rows that name images. `classes` are those that the training images are known to have."""
    values = {c: [cell_of(row, c) for row in sample] for c in range(len(header)) if c != file}
    group = _group_column(path, header, values, hints)
    values.pop(group, None)  # type: ignore[arg-type]
    found = _labels_and_split(path, header, sample, file, values, hints, classes)
    return dataclasses.replace(found, group=group, has_tags=hints.multi_label)


def _group_column(path: str, header: Row, among: Collection[int], hints: Hints) -> int | None:
    """One that is named group counts unasked, unless it is the label."""
    if hints.group_column:
        is_off = hints.group_column.lower() == "none"
        return None if is_off else _given("group_column", hints.group_column, header, path)
    others = [c for c in among if _key(header[c]) not in ("group", "split", "", "index", "unnamed:_0")]
    group = _first_named(header, ("group",), among) if others and not hints.is_first_version else None
    return None if group is None or _key(hints.label_column) in ("group", str(group + 1)) else group


def _labels_and_split(
    path: str,
    header: Row,
    sample: Sequence[Row],
    file: int | None,
    values: dict[int, list[str]],
    hints: Hints,
    classes: Collection[str],
) -> Columns:
    split = _first_named(header, ("split",), values)
    if split is None and not hints.is_first_version:
        split = _first_named(header, ("is_valid", "is_val", "is_validation"), values)
        of_splits = (c for c, cells in values.items() if {cell.lower() for cell in cells} <= _SPLITS.keys())
        is_label = {_key(hints.label_column)} if hints.label_column else _LABEL_NAMES
        split = (
            next((c for c in of_splits if sample and _key(header[c]) not in is_label), None) if split is None else split
        )
    if hints.label_column:
        asked = hints.label_column.split(",") if hints.multi_label else [hints.label_column]
        label = [_given("label_column", name.strip(), header, path) for name in asked]
        return Columns(header, file, label, split, True, classes)
    rest = [c for c, cells in values.items() if c != split and _key(header[c]) not in ("", "index", "unnamed:_0")]
    known = [
        c
        for c in rest
        if sum(cell.partition(" ")[0] in classes or cell in classes for cell in values[c]) * 2 > len(sample)
    ]
    named = _first_named(header, _LABEL_NAMES, known or rest)
    if named is not None or len(known) == 1:
        return Columns(header, file, known if named is None else [named], split, True, classes)
    binary = [c for c in rest if all(cell.lower() in (*_ZERO, *_ONE) for cell in values[c])]
    if hints.multi_label:  # A tag's column may have empty cells for its zeros.
        binary = [c for c in rest if any(values[c]) and all(one.lower() in (*_ZERO, *_ONE, "") for one in values[c])]
    if len(binary) > 1 and sample and (len(binary) == len(rest) or hints.multi_label or _one_each(binary, values)):
        return Columns(header, file, binary, split, True)
    if header[0] == "column 1":  # No header. A label repeats, which an id or a size hardly does.
        repeating = [c for c in rest if 1 < len(set(values[c])) <= len(sample) // 2]
        rest = rest[:1] if hints.is_first_version else repeating if len(rest) > 1 and len(repeating) == 1 else rest
    if not rest:
        raise NotOfImagesError(f"{path} has no column of labels, only {some(header, 8)}.")
    if len(rest) > 1:
        raise AmbiguousError(
            f"{path}: any of {some((header[c] for c in rest), 12)} may be the label. Give --label_column."
        )
    return Columns(header, file, rest, split, False, classes)


class AmbiguousError(UserError):
    """Several columns may hold the label."""


def _one_each(columns: Sequence[int], values: dict[int, list[str]]) -> bool:
    return all(
        sum(cell.lower() in _ONE for cell in row) == 1 for row in zip(*(values[c] for c in columns), strict=True)
    )
