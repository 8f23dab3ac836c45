"""The layouts of a folder of labelled images. A row of LAYOUTS is all that training, predict and the converter know."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from resnet.common.base import console
from resnet.common.base.errors import UserError, some
from resnet.common.storage import files
from resnet.datasets import label_files
from resnet.datasets.splitting import SPLIT_NAMES, Labelled, SplitRule, natural_order, stratified_split
from resnet.images import reading


@dataclasses.dataclass(frozen=True)
class Listing:
    """`unused_settings` names the parts of the SplitRule that a folder with its own splits had no use for."""

    root: str
    class_names: tuple[str, ...]
    splits: Mapping[str, Labelled]
    unused_settings: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Hints:
    """Files of labels that the user names, where they are not in their usual place."""

    labels_csv: str = ""
    label_list: str = ""


Splits = dict[str, Labelled]  # Images that are in no split come under the empty name.


def _subfolders(folder: str) -> list[str]:
    names = (name for name in files.list_dir(folder) if not reading.is_junk(name))
    return [name for name in names if files.is_dir(files.join(folder, name))]


def _by_class_folder(paths: Sequence[str], prefix: str, folder: str) -> Labelled:
    loose = [path for path in paths if "/" not in path]
    if loose:
        console.warning(f"Not used, since they are in {folder} and not in a class folder: {some(loose)}.")
    return {prefix + path: path.partition("/")[0] for path in paths if "/" in path}


def _split_folder(root: str, name: str, label_list: str) -> Labelled:
    folder = files.join(root, name)
    paths = list(reading.walk(folder))
    if not paths or any("/" in path for path in paths):
        return _by_class_folder(paths, f"{name}/", folder)
    split = SPLIT_NAMES[name.lower()]
    if split == "test":
        console.notice(f"{folder} has no class folders, so it is left out. Give it to --predict_input instead.")
        return {}
    label_list = label_list or files.join(root, "synset_labels.txt")
    if split == "train" or not files.exists(label_list):
        listed = f", or list their classes in {label_list}, one a line in file order" if split != "train" else ""
        raise UserError(f"The images in {folder} have no labels. Put them in one folder per class{listed}.")
    return {f"{name}/{path}": label for path, label in label_files.read_label_list(label_list, paths, folder).items()}


def _table(root: str, hints: Hints) -> Splits | None:
    path = hints.labels_csv or files.join(root, "labels.csv")
    return label_files.read_csv(path, root) if hints.labels_csv or files.exists(path) else None


def _split_folders(root: str, hints: Hints) -> Splits | None:
    folders = _subfolders(root)
    named = [name for name in folders if name.lower() in SPLIT_NAMES]
    kinds = [SPLIT_NAMES[name.lower()] for name in named]
    # `train` beside `car` and `bus` is a class; beside `val`, or with folders inside, it is a split.
    if "train" not in kinds or not (len(named) > 1 or _subfolders(files.join(root, named[0]))):
        return None
    if len(set(kinds)) < len(kinds):
        raise UserError(f"{root} has two folders for one split: {some(named)}. Keep one of each.")
    if others := [name for name in folders if name not in named]:
        console.notice(f"Not used, since they are not named train, validation or test: {some(others)}.")
    return {kind: _split_folder(root, name, hints.label_list) for kind, name in zip(kinds, named, strict=True)}


def _class_folders(root: str, hints: Hints) -> Splits | None:
    if hints.label_list:
        raise UserError(f"A label list needs train and validation folders, which {root} does not have.")
    paths = list(reading.walk(root))
    return {"": _by_class_folder(paths, "", root)} if any("/" in path for path in paths) else None


@dataclasses.dataclass(frozen=True)
class Layout:
    """`read` gives None for a folder of another layout. With `lists_labels`, the folders' names are not the classes."""

    name: str
    read: Callable[[str, Hints], Splits | None]
    lists_labels: bool = False


LAYOUTS = [  # The first that reads a folder counts.
    Layout("images with a labels.csv", _table, lists_labels=True),
    Layout("train and validation folders of class folders", _split_folders),
    Layout("two or more class folders", _class_folders),
]


def listed_labels(root: str) -> Labelled:
    """The labels that a file in the folder gives, whatever their splits."""
    found = (layout.read(root, Hints()) for layout in LAYOUTS if layout.lists_labels)
    return {path: label for split in next(filter(None, found), {}).values() for path, label in split.items()}


def _without_wrapper(root: str) -> str:
    """Steps into the one folder that unpacking an archive leaves."""
    folders = _subfolders(root)
    if len(folders) == 1 and folders[0].lower() not in SPLIT_NAMES and _subfolders(files.join(root, folders[0])):
        return files.join(root, folders[0])
    return root


def _read(root: str, hints: Hints) -> tuple[str, Splits]:
    for layout in LAYOUTS:
        folder = root if layout.lists_labels else _without_wrapper(root)
        if (splits := layout.read(folder, hints)) is not None:
            return folder, splits
    return root, {}


def list_images(root: str, rule: SplitRule, hints: Hints | None = None) -> Listing:
    if not files.is_dir(root):
        raise UserError(f"{root} is not a folder.")
    root, splits = _read(root, hints or Hints())
    class_names = natural_order(name for images in splits.values() for name in images.values())
    if len(class_names) < 2:
        found = f"only one class, {class_names[0]}" if class_names else "no labelled images"
        raise UserError(f"{root} holds {found}. Expected TFRecords; {'; '.join(one.name for one in LAYOUTS)}.")
    unused: tuple[str, ...] = ("validation_split", "test_split", "split_seed")
    if "" in splits:
        splits, unused = stratified_split(splits[""], rule), ()
    elif not splits.get("validation"):
        carved = stratified_split(splits.get("train", {}), dataclasses.replace(rule, test=0))
        splits, unused = carved | {"test": splits.get("test", {})}, ("test_split",)
    if untrained := set(class_names) - set(splits.get("train", {}).values()):
        console.warning(f"These classes have no training image: {some(natural_order(untrained))}.")
    ordered = {name: splits[name] for name in ("train", "validation", "test") if splits.get(name)}
    return Listing(root, tuple(class_names), ordered, unused)
