"""One reading of a folder: what the layouts ask about it, and what they note down."""

import collections
import functools
import posixpath
import re
from collections.abc import Callable, Collection, Iterable, Sequence

from resnet.common.base import console
from resnet.common.base.errors import UserError, some
from resnet.common.storage import files
from resnet.datasets.inventory import Account, Reason, Tree, as_text
from resnet.datasets.labels import names
from resnet.datasets.labels.hints import Hints
from resnet.datasets.splits.splitting import SPLIT_NAMES, Labelled
from resnet.datasets.tables import table_rows
from resnet.datasets.tables.file_index import FileIndex
from resnet.datasets.tables.label_files import Table, folder_split
from resnet.datasets.tables.table_columns import NotOfImagesError

Splits = dict[str, Labelled]  # Images that are in no split come under the empty name.
UNUSED_TABLE = Reason("tables that are not used")
OTHER_TABLE = Reason("tables that may give other classes than the folders, for --labels_csv", matters=True)
_USUAL_NAMES = re.compile(r"(_?(labels?|classes|metadata|annotations?|solution|groundtruth|loc))*")
_NO_LABELS = re.compile(r"submission|predictions|readme|licen[cs]e", re.IGNORECASE)
_MOST_TABLES = 40  # More in one folder are notes on single images.


class Survey:
    """`used` has the files, other than images, that were read (None) or have a reason of their own not to be."""

    def __init__(self, root: str, hints: Hints) -> None:
        self.tree, self.hints, self.account = Tree(root), hints, Account()
        self.used: dict[str, Reason | None] = {}
        self.heeded: set[str] = set()  # The hints that had an effect.
        self.first_keys: dict[str, tuple[str, str, str]] = {}  # Version 1's key, to its split, label and image.
        self.groups: dict[str, str] = {}  # By image.
        self.unpack: Callable[[str], None] | None = None
        self.doubts: list[str] = []  # Why tables were passed over, should no layout fit.
        self.unclear: dict[str, UserError] = {}
        self.base = ""  # Below the folders that unpacking an archive leaves.
        while len(inside := self.tree.folders[self.base]) == 1 and self.tree.folders[inside[0]]:
            if names.last(inside[0]).lower() in SPLIT_NAMES and not self._has_splits(inside[0]):
                break
            self.base = inside[0]

    def _has_splits(self, folder: str) -> bool:
        return len(set(names.splits_among(list(map(names.last, self.tree.folders[folder]))).values())) > 1

    @functools.cached_property
    def index(self) -> FileIndex:
        return FileIndex(self.tree)

    def split_folders(self, parent: str) -> dict[str, str]:
        """The folders in `parent` that are named as splits, each with its split."""
        folders = {names.last(folder): folder for folder in self.tree.folders[parent]}
        found = names.splits_among(list(folders))
        exact = {name: SPLIT_NAMES[name.lower()] for name in folders if name.lower() in SPLIT_NAMES}
        if self.hints.is_first_version and "train" in exact.values():
            found = {}
        found = exact | {name: kind for name, kind in found.items() if kind not in exact.values()}
        return {folders[name]: kind for name, kind in found.items()}

    def inside(self, folder: str, classes: Collection[str] = ()) -> str:
        """Steps into a split's only folder, where that is no class: training_set/training_set, val/images."""
        while len(inner := self.tree.folders[folder]) == 1 and not self.tree.direct[folder]:
            name = names.last(inner[0])
            has_classes = len(self.tree.folders[inner[0]]) > 1 or bool(classes)
            if name in classes or not (names.is_filler(name) or (has_classes and self.tree.folders[inner[0]])):
                break
            folder = inner[0]
        return folder

    def by_class_folder(self, parent: str) -> Labelled:
        self.heeded.add("class_depth")
        found, level = dict[str, str](), self.tree.folders[parent]
        for _ in range(self.hints.class_depth - 1):
            level = [inner for folder in level for inner in self.tree.folders[folder] or [folder]]
        for folder in level:
            found |= dict.fromkeys(self.tree.under(folder), as_text(folder[len(parent) : -1]))
        return found

    def check_merged_folders(self, parent: str) -> None:
        level = [parent]
        for _ in range(self.hints.class_depth):
            level = [inner for folder in level for inner in self.tree.folders[folder]]
        merged, classes = [one for one in level if len(self.tree.folders[one]) > 1], set(map(names.last, level))
        for folder in () if self.hints.allow_odd_classes or self.hints.is_first_version else merged:
            name, within = names.last(folder), set(map(names.last, self.tree.folders[folder]))
            is_again = len(within & (others := classes - {name})) >= max(0.9 * len(others), 2)
            if is_again or (names.split_in(name)[0] and name.lower() != "train"):
                what = "holds the whole set again" if is_again else "is named like a split"
                raise UserError(
                    f"{self.tree.path(folder)} would be a class, but it has the folders {some(sorted(within))} and "
                    f"{what}. Move or rename it, or give it alone. If that is meant, pass --allow_odd_classes."
                )
        if merged:
            inner = some(map(names.last, self.tree.folders[merged[0]]), 3)
            console.warning(
                f"The subfolders of {len(merged):,} classes are merged: {merged[0]} has {inner}. If those are the "
                f"classes, pass --class_depth={self.hints.class_depth + 1} to keep them apart."
            )

    def named_table(self) -> str:
        """The one that the user names, or else labels.csv."""
        if path := self.hints.labels_csv:
            if not files.exists(self.tree.path(path)):
                raise UserError(f"labels_csv {self.tree.path(path)} does not exist. For none, pass --labels_csv=null.")
            return path.removeprefix(f"{self.tree.root}/")
        return next((path for path in self.tree.others if path.lower() == "labels.csv"), "")

    @functools.cached_property
    def _table_files(self) -> list[str]:
        """Those beside the data, in a split's folder, or in a folder that has no images."""
        by_folder = collections.defaultdict(list)
        for path in self.tree.others:
            if path.lower().endswith(table_rows.EXTENSIONS) and not _NO_LABELS.search(names.last(path)):
                by_folder[path[: path.rfind("/") + 1]].append(path)
        splits = self.split_folders(self.base)
        near = {*splits, *map(self.inside, splits), *filter(names.is_filler, self.tree.folders[self.base])}
        places = (f for f in by_folder if self.base.startswith(f) or f in near or f not in self.tree.folders)
        return [path for folder in places if len(by_folder[folder]) <= _MOST_TABLES for path in by_folder[folder]]

    def tables(self, classes: Collection[str] = (), with_text_files: bool = True) -> list[Table]:
        """Those whose first rows label images that are here. `unclear` gets the errors of those that may."""
        found = []
        for path in (path for path in self._table_files if with_text_files or not _is_text(path)):
            try:
                if (table := Table(path, self.tree, self.index, self.hints, classes)).sample:
                    found.append(table)
                    self.used.setdefault(path, UNUSED_TABLE)
            except UserError as error:
                if not _is_text(path):
                    self.doubts.append(str(error))
                    self.used.setdefault(path, UNUSED_TABLE)
                    if not isinstance(error, NotOfImagesError) and names.split_in(names.last(path))[0] != "test":
                        self.unclear[path] = error
        return found

    def one_for_each_split(self, tables: Iterable[Table]) -> list[Table]:
        groups = collections.defaultdict(list)
        for table in tables:
            groups[table.split, posixpath.dirname(table.inner) if table.split else ""].append(table)
        chosen = []
        for group in groups.values():
            group = [table for table in group if not _is_text(table.inner)] or group
            group = [table for table in group if _is_usual(table)] or group
            if len(group) > 1:
                raise UserError(
                    f"{some(table.inner for table in group)} all label the images. Give one as --labels_csv."
                )
            chosen += group
        if training := [table for table in chosen if table.split == "train"]:
            label = _label_names(training[0])  # A test table has other columns, and often no label.
            return [table for table in chosen if table.split and _label_names(table) == label]
        return chosen

    def read(self, tables: Sequence[Table]) -> Splits:
        """An image's split is the one that its row says, or else its table's name, or else its folder's."""
        self.heeded |= {"labels_csv", "file_column", "label_column"}
        found: dict[str, tuple[str, str, str]] = {}
        by_name = len({table.split for table in tables}) > 1
        for table in tables:
            self.used[table.inner] = None
            for entry in table.entries(self.account):
                said = entry.split or table.split * by_name
                if entry.group:
                    self.groups[entry.image] = entry.group
                if entry.first_key != entry.image:
                    self.first_keys[entry.first_key] = said, entry.label, entry.image
                if entry.image and found.setdefault(entry.image, new := (entry.label, said, table.inner)) != new:
                    raise UserError(f"{entry.image} is in both {found[entry.image][2]} and {table.inner}. Keep one.")
        of_folder = functools.cache(lambda folder: folder_split(f"{folder}/"))
        kinds = {image: said or of_folder(posixpath.dirname(image)) for image, (_, said, _) in found.items()}
        is_split = {"train"} < set(kinds.values()) and "" not in kinds.values() and not self.hints.is_first_version
        splits: Splits = collections.defaultdict(dict)
        for image, (label, said, _) in found.items():
            splits[kinds[image] if is_split else said][image] = label
        return dict(splits)


def _is_text(path: str) -> bool:
    return path.lower().endswith(".txt")


def _is_usual(table: Table) -> bool:
    return bool(_USUAL_NAMES.fullmatch("".join(names.split_in(posixpath.splitext(names.last(table.inner))[0])[1])))


def _label_names(table: Table) -> object:
    columns = table.columns
    return "one-hot" if len(columns.label) > 1 else names.folded(columns.header[columns.label[0]])
