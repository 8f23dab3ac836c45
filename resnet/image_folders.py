"""Lists a folder of labelled images, and splits it where it is not split."""

import collections
import dataclasses
import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence

from resnet import image_files, label_files
from resnet.common import console, files
from resnet.common.errors import UserError, some
from resnet.label_files import SPLIT_NAMES

Labelled = dict[str, str]  # From an image's path, relative to the root, to its class name.


@dataclasses.dataclass(frozen=True)
class SplitRule:
    validation: float = 0.1
    test: float = 0.1
    seed: int = 0


@dataclasses.dataclass(frozen=True)
class Listing:
    """`unused_settings` names the parts of the SplitRule that a folder with its own splits had no use for."""

    root: str
    class_names: tuple[str, ...]
    splits: Mapping[str, Labelled]
    unused_settings: tuple[str, ...] = ()


def natural_order(names: Iterable[str]) -> list[str]:
    """Sorts 2 before 10."""

    def key(name: str) -> tuple[list[str | int], str]:
        return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]{1,30})", name))], name

    return sorted(set(names), key=key)


def shuffled(paths: Iterable[str], seed: object) -> list[str]:
    """Orders paths by a hash, so that adding a file leaves the order of the others as it was."""
    return sorted(paths, key=lambda path: hashlib.blake2b(f"{seed}/{path}".encode(errors="replace")).digest())


def stratified_split(images: Labelled, rule: SplitRule) -> dict[str, Labelled]:
    """Splits each class alike. A small class gives one image to training first, then to validation, then to test."""
    if rule.validation + rule.test >= 1:
        raise UserError("validation_split and test_split together must be below 1.")
    by_class = collections.defaultdict(list)
    for path, name in images.items():
        by_class[name].append(path)
    splits: dict[str, Labelled] = {"train": {}, "validation": {}, "test": {}}
    for name, paths in by_class.items():
        rest = shuffled(paths, rule.seed)
        # Held-out images come from opposite ends, so changing one share does not move the other split.
        for split, share in (("validation", rule.validation), ("test", rule.test)):
            count = min(max(round(share * len(paths)), 1), len(rest) - 1) if share else 0
            splits[split] |= dict.fromkeys(rest[:count], name)
            rest = rest[count:][::-1]
        splits["train"] |= dict.fromkeys(rest, name)
    return splits


def _subfolders(folder: str) -> list[str]:
    names = (name for name in files.list_dir(folder) if not image_files.is_junk(name))
    return [name for name in names if files.is_dir(files.join(folder, name))]


def _by_class_folder(paths: Sequence[str], prefix: str, folder: str) -> Labelled:
    loose = [path for path in paths if "/" not in path]
    if loose:
        console.warning(f"Not used, since they are in {folder} and not in a class folder: {some(loose)}.")
    return {prefix + path: path.partition("/")[0] for path in paths if "/" in path}


def _split_folder(root: str, name: str, label_list: str) -> Labelled:
    folder = files.join(root, name)
    paths = list(image_files.walk(folder))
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


def _from_folders(root: str, label_list: str) -> dict[str, Labelled]:
    """Returns the splits that the folder has; an unsplit one comes under the empty name."""
    folders = _subfolders(root)
    named = [name for name in folders if name.lower() in SPLIT_NAMES]
    kinds = [SPLIT_NAMES[name.lower()] for name in named]
    # `train` beside `car` and `bus` is a class; beside `val`, or with folders inside, it is a split.
    is_split = "train" in kinds and (len(named) > 1 or bool(_subfolders(files.join(root, named[0]))))
    if not is_split:
        if label_list:
            raise UserError(f"A label list needs train and validation folders, which {root} does not have.")
        paths = list(image_files.walk(root))
        return {"": _by_class_folder(paths, "", root)} if any("/" in path for path in paths) else {}
    if len(set(kinds)) < len(kinds):
        raise UserError(f"{root} has two folders for one split: {some(named)}. Keep one of each.")
    if others := [name for name in folders if name not in named]:
        console.notice(f"Not used, since they are not named train, validation or test: {some(others)}.")
    return {kind: _split_folder(root, name, label_list) for kind, name in zip(kinds, named, strict=True)}


def _without_wrapper(root: str) -> str:
    """Steps into the one folder that unpacking an archive leaves."""
    folders = _subfolders(root)
    if len(folders) == 1 and folders[0].lower() not in SPLIT_NAMES and _subfolders(files.join(root, folders[0])):
        return files.join(root, folders[0])
    return root


def list_images(root: str, rule: SplitRule, labels_csv: str = "", label_list: str = "") -> Listing:
    if not files.is_dir(root):
        raise UserError(f"{root} is not a folder.")
    labels_csv = labels_csv or label_files.find_csv(root)
    if labels_csv:
        splits = label_files.read_csv(labels_csv, root)
    else:
        root = _without_wrapper(root)
        splits = _from_folders(root, label_list)
    class_names = natural_order(name for images in splits.values() for name in images.values())
    if len(class_names) < 2:
        found = f"only one class, {class_names[0]}" if class_names else "no labelled images"
        raise UserError(
            f"{root} holds {found}. Expected two or more class folders (as in {files.join(root, 'cat', '1.jpg')}), "
            "train and validation folders of those, images with a labels.csv, or TFRecords."
        )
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
