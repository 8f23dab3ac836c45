"""The layouts of a folder of labelled images. A row of LAYOUTS is all that training, predict and the converter know."""

import collections
import dataclasses
import functools
import re
from collections.abc import Callable, Collection

from resnet.common.base.errors import UserError, some
from resnet.common.storage import files
from resnet.datasets.folders import parquet_images
from resnet.datasets.folders.survey import OTHER_TABLE, Splits, Survey
from resnet.datasets.inventory import as_text
from resnet.datasets.labels import names
from resnet.datasets.splits.splitting import Labelled
from resnet.datasets.tables import label_files
from resnet.datasets.tables.label_files import Table
from resnet.datasets.tables.table_columns import NotOfImagesError

_LABEL_LIST = "synset_labels.txt"
_CLASS_AND_NUMBER = re.compile(r"(.*\D)[._ -]\d+\.\w+")


def _named_table(survey: Survey) -> Splits | None:
    if not (path := survey.named_table()):
        return None
    try:
        table = Table(path, survey.tree, survey.index, survey.hints)
    except NotOfImagesError:
        if survey.hints.labels_csv or not survey.tables():  # Beside train.csv, a labels.csv may name the classes.
            raise
        return None
    if (
        (parent := _class_parent(survey)) != survey.base
        and len(survey.tree.folders[parent]) > 1
        and table.split != "train"
    ):
        flat = [survey.inside(folder) for folder, kind in survey.split_folders(survey.base).items() if kind != "train"]
        flat = [folder for folder in flat if not survey.tree.folders[folder]]
        if flat and (table.split or all(image.startswith(tuple(flat)) for image in table.sample_labels())):
            return None  # It is for a flat split beside class folders.
    if not (splits := survey.read([table])):
        raise UserError(
            f"No row of {table.path} gives a label to an image in {survey.tree.root}. {_example(table, survey)}"
        )
    return splits


def _example(table: Table, survey: Survey) -> str:
    there = f"images there are named as {survey.tree.images[0]}" if survey.tree.images else "it has no image"
    return f"It was read with the {table.columns.describe()}; {there}."


def _class_parent(survey: Survey) -> str:
    """The folder whose folders would be the classes."""
    training = [folder for folder, kind in survey.split_folders(survey.base).items() if kind == "train"]
    return survey.inside(training[0]) if training else survey.base


def _agrees(table: Table, by_folder: Labelled) -> bool:
    """Whether its classes are the folders, under these names or others."""
    pairs = {
        (by_folder[image], label) for image, label in table.sample_labels().items() if label and image in by_folder
    }
    return len(pairs) == len(dict(pairs)) == len({label for _, label in pairs})


def _found_tables(survey: Survey) -> Splits | None:
    """Tables that nobody named. Where folders could be the classes too, a table must not contradict them."""
    parent = _class_parent(survey)
    folders = [names.last(folder) for folder in survey.tree.folders[parent]]
    if len(folders) > 1 and not all(map(names.is_filler, folders)) and survey.hints.data_layout == "auto":
        if survey.hints.labels_csv:
            return None
        tables = survey.tables(folders, with_text_files=False)
        by_folder = survey.by_class_folder(parent) if tables else {}
        others = [table for table in tables if not _agrees(table, by_folder)]
        survey.used |= dict.fromkeys([*(table.inner for table in others), *survey.unclear], OTHER_TABLE)
        others = [
            one for one in others if one.columns.is_sure or re.search("train|label", names.last(one.inner).lower())
        ]
        has_groups = any(one.columns.group is not None and one.columns.is_sure for one in tables)
        if not (others or has_groups or survey.hints.label_column) or survey.hints.is_first_version:
            return None
        if others and not (survey.hints.label_column or survey.hints.file_column or survey.hints.multi_label):
            raise UserError(
                f"{others[0].path} gives other classes than the folders ({some(folders)}). Pass "
                f"--labels_csv={others[0].inner} for the table's, or --data_layout=folders for the folders'."
            )
    tables = survey.one_for_each_split(survey.tables())
    for path, error in survey.unclear.items():  # Only one that is of no split, beside a split's, can be passed over.
        if names.split_in(path)[0] or not any(table.split == "train" for table in tables):
            raise error
    return survey.read(tables) if any(table.split in ("", "train") for table in tables) else None


def _parquet(survey: Survey) -> Splits | None:
    if len(survey.tree.folders[survey.base]) > 1 or not (found := parquet_images.find(survey.tree)):
        return None
    if len(groups := {path.rpartition("/")[0] for path in found if not label_files.folder_split(path)}) > 1:
        raise UserError(f"{survey.tree.root} has Parquet files in {some(sorted(groups))}. Give one of those folders.")
    splits: Splits = collections.defaultdict(dict)
    for inner in found:
        survey.used[inner] = None
        for entry in parquet_images.labels(survey.tree, inner, survey.hints, survey.account):
            splits[entry.split][entry.image] = entry.label
            survey.groups |= {entry.image: entry.group} if entry.group else {}
    if "" in splits and len(splits) > 1:
        raise UserError(f"Only some Parquet files in {survey.tree.root} are named for a split: not {min(splits[''])}.")
    survey.heeded |= {"file_column", "label_column"}
    survey.unpack = functools.partial(parquet_images.unpack, survey.tree, found, survey.hints)
    return {"": splits["train"]} if list(splits) == ["train"] else dict(splits)


def _flat_split(survey: Survey, folder: str, split: str, classes: Collection[str]) -> Labelled:
    """A held-out folder with no class folders takes its labels from a table or a list."""
    hints, images = survey.hints, survey.tree.direct[folder]
    label_list = survey.tree.path(hints.label_list or survey.base + _LABEL_LIST)
    if split == "validation" and (hints.label_list or (files.exists(label_list) and not hints.labels_csv)):
        survey.heeded.add("label_list")
        survey.used[label_list.removeprefix(f"{survey.tree.root}/")] = None
        return label_files.read_label_list(label_list, images, hints)
    named = [Table(survey.named_table(), survey.tree, survey.index, hints, classes)] if hints.labels_csv else []
    for table in named or survey.tables(classes):
        labels = [label for image, label in table.sample_labels().items() if image.startswith(folder)]
        if table.split in ("", split) and sum(label in classes for label in labels) * 2 > len(labels):
            table.split = split
            found = survey.read([table]).values()
            return {image: label for one in found for image, label in one.items() if image.startswith(folder)}
    if split == "test":
        return {}
    raise UserError(
        f"The images in {survey.tree.path(folder)} have no labels. Put them in one folder per class, name a table "
        f"of them {split}.csv, or list their classes in {label_list}, one a line in file order."
    )


def _split_folders(survey: Survey) -> Splits | None:
    named, tree = survey.split_folders(survey.base), survey.tree
    training = [folder for folder, kind in named.items() if kind == "train"]
    # `train` beside `car` and `bus` is a class; beside `val`, or with folders inside, it is a split.
    if not training or not (len(named) > 1 or tree.folders[training[0]]):
        return None
    if len(set(named.values())) < len(named):
        raise UserError(f"{tree.path(survey.base)} has two folders for one split: {some(named)}. Keep one of each.")
    if not (train := survey.by_class_folder(parent := survey.inside(training[0]))):
        raise UserError(f"The images in {tree.path(parent)} have no labels. {advice(survey)}")
    survey.check_merged_folders(parent)
    splits, classes = {"train": train}, set(train.values())
    for folder, split in ((survey.inside(folder, classes), kind) for folder, kind in named.items() if kind != "train"):
        splits[split] = survey.by_class_folder(folder) or _flat_split(survey, folder, split, classes)
    if set(map(names.folded, classes)).isdisjoint(map(names.folded, found := set(splits.get("test", {}).values()))):
        splits["test"] = splits["test"] if len(found) > 1 else {}  # One folder such as test/unknown labels nothing.
    return splits


def _splits_in_classes(survey: Survey) -> Splits | None:
    classes = {folder: survey.split_folders(folder) for folder in survey.tree.folders[survey.base]}
    is_split = (
        len(found) == len(survey.tree.folders[one]) and "train" in found.values() for one, found in classes.items()
    )
    if len(classes) < 2 or not all(is_split) or max(map(len, classes.values())) < 2 or survey.hints.is_first_version:
        return None
    splits: Splits = collections.defaultdict(dict)
    for folder, found in classes.items():
        for inner, split in found.items():
            splits[split] |= dict.fromkeys(survey.tree.under(inner), as_text(names.last(folder)))
    return dict(splits)


def _class_folders(survey: Survey) -> Splits | None:
    if not (found := survey.by_class_folder(survey.base)):
        return None
    survey.check_merged_folders(survey.base)
    return {"": found}


def _file_names(survey: Survey) -> Splits | None:
    """Only on request: IMG_1 and DSC_2 would pass for two classes."""
    if survey.hints.data_layout == "auto":
        return None
    splits: Splits = collections.defaultdict(dict)
    for image in survey.tree.images:
        if match := _CLASS_AND_NUMBER.fullmatch(names.last(image)):
            splits[label_files.folder_split(image)][image] = as_text(match[1])
    return dict(splits) if "train" in splits and len(splits) > 1 and "" not in splits else {"": _together(splits)}


def _together(splits: Splits) -> Labelled:
    return {image: label for found in splits.values() for image, label in found.items()}


def advice(survey: Survey) -> str:
    """For images that have no labels."""
    starts = {match[1] for image in survey.tree.images if (match := _CLASS_AND_NUMBER.fullmatch(names.last(image)))}
    by_name = f" If their names start with the class ({some(sorted(starts))}), pass --data_layout=file_names."
    text = "Put them in one folder per class, or give a table of them as --labels_csv." + by_name * (len(starts) > 1)
    return " ".join([text, *survey.doubts[:1]])


@dataclasses.dataclass(frozen=True)
class Layout:
    """`read` gives None for a folder of another layout. `kind` is the `data_layout` that asks for it."""

    name: str
    read: Callable[[Survey], Splits | None]
    kind: str = "folders"


LAYOUTS = [  # The first that reads a folder counts.
    Layout("images with a table of labels", _named_table, "table"),
    Layout("Parquet files of images", _parquet, "parquet"),
    Layout("images with a table of labels", _found_tables, "table"),
    Layout("split folders of class folders", _split_folders),
    Layout("class folders of split folders", _splits_in_classes),
    Layout("class folders", _class_folders),
    Layout("the class at the start of each file's name", _file_names, "file_names"),
]
