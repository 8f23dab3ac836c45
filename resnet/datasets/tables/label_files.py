"""Labels that come in a file: a table that names each image, or ImageNet's list with one line for each."""

import dataclasses
import itertools
import posixpath
import re
from collections.abc import Collection, Iterator, Sequence

from resnet.common.base.errors import UserError, some
from resnet.common.storage import text_files
from resnet.datasets.inventory import Account, Reason, Tree
from resnet.datasets.labels import names, tags
from resnet.datasets.labels.hints import Hints
from resnet.datasets.splits.splitting import Labelled, natural_order
from resnet.datasets.tables import table_columns, table_rows
from resnet.datasets.tables.file_index import FileIndex
from resnet.datasets.tables.table_columns import NotOfImagesError, cell_of

NO_FILE = Reason("rows that name no image", matters=True, of_files=False)
NO_LABEL = Reason("rows with no label", matters=True, of_files=False)
_NO_DATA = Reason("titles, repeated headers and repeated rows", of_files=False)
_SAMPLE_ROWS = 1000


def read_label_list(path: str, images: Sequence[str], hints: Hints) -> Labelled:
    lines = filter(None, map(str.strip, text_files.lines(path, table_rows.MOST_BYTES)))
    labels = list(itertools.islice(lines, len(images)))
    if (count := len(labels) + sum(1 for _ in lines)) != len(images):
        raise UserError(
            f"{path} has {count:,} labels but {posixpath.dirname(images[0])} has {len(images):,} images. "
            "It needs one line for each image, in the order of their names."
        )
    by_text, by_number = (dict(zip(order(images), labels, strict=True)) for order in (sorted, natural_order))
    is_numbered = len({re.sub(r"\d+", "", posixpath.splitext(image)[0]) for image in images}) * 2 <= len(images)
    if is_numbered and by_text != by_number and not hints.is_first_version:
        raise UserError(
            f"{path} may follow the files by number (2 before 10) or as text (10 before 2), and the labels differ. "
            "Put each file's name before its label, with a comma between, and give that table as --labels_csv."
        )
    return by_text


@dataclasses.dataclass(frozen=True)
class Entry:
    """`split` is from the table's column, if it has one. `first_key` is the name by which version 1 split the image."""

    image: str
    label: str
    split: str
    first_key: str
    group: str = ""


class Table:
    """Opening one reads its first rows, to tell its columns. `inner` is its path from the root, or an absolute one."""

    def __init__(self, inner: str, tree: Tree, index: FileIndex, hints: Hints, classes: Collection[str] = ()) -> None:
        self.inner, self.path, self._index, self._hints = inner, tree.path(inner), index, hints
        folder = posixpath.dirname(inner)
        self._folder = f"{folder}/" if f"{folder}/" in tree.folders else ""
        stem = posixpath.splitext(names.last(inner))[0]
        self.split = names.split_in(stem)[0] or names.split_in(names.last(self._folder))[0]
        sample = [cells for _, cells in itertools.islice(table_rows.read(self.path), _SAMPLE_ROWS)]
        if not sample:
            raise NotOfImagesError(f"{self.path} is empty.")

        def names_image(cell: str) -> bool:
            return bool(index.find(cell, self._folder))

        place = table_columns.header_place(sample, names_image, hints)
        self._skipped, self._has_header = (0, False) if place is None else (place + 1, True)
        rows = sample[self._skipped :]
        width = max((len(row) for row in rows[:20] if any(map(names_image, row))), default=0)
        header = [f"column {number + 1}" for number in range(width)] if place is None else sample[place]
        file = table_columns.file_column(self.path, header, rows, names_image, hints)
        self.sample = [row for row in rows if names_image(cell_of(row, file))]
        self.columns = table_columns.columns_of(self.path, header, self.sample, file, hints, classes)

    def _one(self, found: list[str], split: str, where: str) -> str:
        """Kaggle's sets may give a training and a test image one name. A table that names no split is of training."""
        if len(found) > 1:
            found = [path for path in found if path.startswith(self._folder)] or found
        if len(found) > 1:
            found = [path for path in found if folder_split(path) == (split or self.split or "train")] or found
        if len(found) > 1:
            raise UserError(f"{where}: several images fit: {some(found)}. Write the path from the data's folder.")
        return found[0]

    def sample_labels(self) -> Labelled:
        """Of the images that its first rows name beyond doubt."""
        found = ((self._index.find(cell_of(row, self.columns.file), self._folder), row) for row in self.sample)
        return {paths[0]: self.columns.label_of(row, self.path) for paths, row in found if len(paths) == 1}

    def entries(self, account: Account) -> Iterator[Entry]:
        """With `is_first_version`, also those whose image is missing, which then is empty."""
        columns, name, seen, count = self.columns, names.last(self.inner), dict[str, Entry](), 0
        more_rows = 0
        header = list(map(names.folded, columns.header))
        for count, (line, cells) in enumerate(table_rows.read(self.path), 1):
            cell, where = cell_of(cells, columns.file), f"{self.path}, line {line}"
            is_header = names.folded(cell) == cell_of(header, columns.file) and list(map(names.folded, cells)) == header
            if count <= self._skipped or is_header:
                account.leave(_NO_DATA, [f"{name}:{line}"] * (count != self._skipped))
                continue
            if any("\n" in cell_of(cells, column) for column in (columns.file, *columns.label)):
                raise UserError(f'{where}: a quote (") opens here, and is not closed on this line.')
            if not (found := self._index.find(cell, self._folder)):
                account.leave(NO_FILE, [f"{name}:{line} {cell}"])
                if self._hints.is_first_version and cell and (label := columns.label_of(cells, where)):
                    yield Entry("", label, columns.split_of(cells, where), _as_written(cell))
                continue
            if any(cells[len(header) :]):
                raise UserError(f"{where}: more cells than the first row has. Quote a name that has a comma.")
            if not (label := columns.label_of(cells, where)):
                account.leave(NO_LABEL, [f"{name}:{line} {cell_of(cells, columns.label[0])}".strip()])
                continue
            split = columns.split_of(cells, where)
            image = self._one(found, split, where)
            is_exact = not self._hints.is_first_version or self._index.exactly(cell, self._folder)
            entry = Entry(image, label, split, image if is_exact else _as_written(cell), columns.group_of(cells))
            if (before := seen.setdefault(image, entry)) is entry:
                continue
            is_known = names.folded(label) in names.folded(before.label).split(tags.ROW)
            if (before.split, before.group) != (split, entry.group) or not (is_known or columns.has_tags):
                hint = "" if is_known or columns.has_tags else " If an image may have several, pass --multi_label."
                what = "group" if before.group != entry.group else "label or split"
                raise UserError(f"{where}: {image} was already listed with another {what}.{hint}")
            account.leave(_NO_DATA, [f"{name}:{line}"] * is_known)
            if not is_known:
                seen[image], more_rows = (
                    dataclasses.replace(before, label=before.label + tags.ROW + label),
                    more_rows + 1,
                )
        yield from seen.values()
        used, rows = len(seen) + more_rows, count - self._has_header
        account.notes.append(("Table", f"{self.inner}: {used:,} of {rows:,} rows used; {columns.describe()}"))


def _as_written(cell: str) -> str:
    return posixpath.normpath(cell.replace("\\", "/"))


def folder_split(path: str) -> str:
    """The split that the nearest of an image's folders is named for, or nothing."""
    kinds = (names.split_in(folder) for folder in reversed(path.split("/")[:-1]))
    return next((kind for kind, rest in kinds if kind and not rest), "")
