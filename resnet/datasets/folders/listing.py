"""From a folder to its images by split and class, with an account of everything else in it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import NoReturn

from resnet.catalog.class_names import ids_by_name, imagenet
from resnet.common.base import console
from resnet.common.base.errors import UserError, some
from resnet.common.storage import files
from resnet.datasets.folders import layouts
from resnet.datasets.folders.layouts import Layout
from resnet.datasets.folders.survey import Splits, Survey
from resnet.datasets.inventory import ARCHIVES, Account, Reason
from resnet.datasets.labels import names, tags
from resnet.datasets.labels.hints import Hints
from resnet.datasets.splits import grouping
from resnet.datasets.splits.splitting import Labelled, SplitRule, natural_order, stratified_split
from resnet.datasets.tables.label_files import folder_split
from resnet.datasets.tfrecords import record_files
from resnet.images import reading

_FOR_PREDICT = Reason("test images with no label, which are for --predict_input")
_NO_ROW, _NO_CLASS = Reason("images that no row labels", True), Reason("images in no class or split folder", True)
_FEWEST_FOR_ONE_EACH = 5
_ANYWAY = "If that is meant, pass --allow_odd_classes."


@dataclasses.dataclass(frozen=True)
class Listing:
    """`made` names the splits that `rule` made out of one. With `unpack`, the images are first written to a folder."""

    root: str
    class_names: tuple[str, ...]
    splits: Mapping[str, Labelled]
    unused_settings: tuple[str, ...] = ()
    made: tuple[str, ...] = ()
    rule: SplitRule = dataclasses.field(default_factory=SplitRule)
    hints: Hints = dataclasses.field(default_factory=Hints)
    account: Account = dataclasses.field(default_factory=Account)
    unpack: Callable[[str], None] | None = None
    groups: Mapping[str, str] = dataclasses.field(default_factory=dict)
    corrections: Mapping[str, str | None] = dataclasses.field(default_factory=dict)  # None drops the image.

    @functools.cached_property
    def stats(self) -> dict[str, files.Stat]:
        """An image that is still packed has its file's."""

        @functools.lru_cache(None if self.unpack else 0)
        def stat(path: str) -> files.Stat:
            try:
                return files.stat(files.join(self.root, path))
            except OSError:  # Reported with the other bad images, when it is read.
                return files.Stat(0, 0)

        paths = (path for images in self.splits.values() for path in images)
        return {path: stat(path.rpartition("/")[0] if self.unpack else path) for path in paths}


def refuse_archive(path: str) -> None:
    if path.lower().endswith(ARCHIVES):
        raise UserError(f"{path} is an archive. Unpack it first, and give the folder.")


def _read(survey: Survey) -> tuple[Layout | None, Splits]:
    for layout in layouts.LAYOUTS:
        if survey.hints.data_layout in ("auto", layout.kind) and (splits := layout.read(survey)) is not None:
            return layout, {name: images for name, images in splits.items() if images}
    return None, {}


def _refuse_too_few(survey: Survey, class_names: list[str]) -> NoReturn:
    tree, found = survey.tree, f"only one class, {class_names[0]}" if class_names else "no labelled images"
    records = {path.rpartition("/")[0] for path in tree.others if record_files.looks_like_records(path)}
    if tree.archives:
        advice = f"Unpack it first: {some(tree.archives)}."
    elif records:
        advice = f"It has TFRecords in {some(sorted(records))}. Give that folder, or a glob of them."
    elif tree.images:
        advice = layouts.advice(survey)
    else:
        advice = f"Expected TFRecords, or {'; '.join(dict.fromkeys(one.name for one in layouts.LAYOUTS))}."
    survey.tree.account_for_others(account := Account(), survey.used)
    left_out = "".join(f"\n  {text}" for _, text in account.lines())
    raise UserError(f"{tree.root} holds {found}. {advice}{left_out and ' It also has'}{left_out}")


def _one_spelling_each(splits: Splits, is_by_folder: bool) -> Splits:
    merged = names.commonest_spellings(label for images in splits.values() for label in images.values())
    if is_by_folder and merged:  # Two folders side by side were made on purpose, as ImageNet's two cardigans are.
        sides = [set(images.values()) for images in splits.values()]
        apart = {label: other for label, other in merged.items() if any({label, other} <= side for side in sides)}
        merged = {label: other for label, other in merged.items() if label not in apart}
        if apart:
            pairs = some(f"{label!r} and {other!r}" for label, other in apart.items())
            console.warning(f"These folders are separate classes, though spelt almost alike: {pairs}.")
    if not merged:
        return splits
    pairs = some(f"{label!r} as {other!r}" for label, other in merged.items())
    console.notice(f"Spellings of one label are one class: reading {pairs}.")
    return {name: {path: merged.get(label, label) for path, label in one.items()} for name, one in splits.items()}


def _classes_in(images: Labelled) -> set[str]:
    return {name for label in set(images.values()) for name in tags.of(label)}


def _settled_labels(splits: Splits, survey: Survey, has_cells: bool, is_by_folder: bool) -> Splits:
    if survey.hints.multi_label and has_cells:
        splits, note = tags.parsed(splits, survey.hints.tag_separator)
        survey.account.notes.append(("Tags", note))
        survey.heeded.add("tag_separator")
        return {name: images for name, images in splits.items() if _classes_in(images)}  # Else they were withheld.
    if has_cells:
        tags.warn_if_several({label for images in splits.values() for label in images.values()})
    return splits if survey.hints.is_first_version else _one_spelling_each(splits, is_by_folder)


def _check_groups(survey: Survey, splits: Splits) -> None:
    if not survey.groups and survey.hints.group_column.lower() not in ("", "none"):
        raise UserError(
            f"No table in {survey.tree.root} gives groups under {survey.hints.group_column}. group_column needs a "
            f"table with each image's file, label and group. {' '.join(survey.doubts[:1])}".strip()
        )
    if survey.groups:
        alone = sum(path not in survey.groups for images in splits.values() for path in images)
        count = len(set(survey.groups.values()))
        survey.account.notes.append(("Groups", f"{count:,}" + f", and {alone:,} images in none" * bool(alone)))
    if torn := grouping.across_splits(splits, survey.groups):
        console.warning(
            f"The data's own splits tear {len(torn):,} groups apart ({some(sorted(torn))}), so the scores will be too "
            "high. Give the images unsplit, and each group is kept whole."
        )


def _is_imagenet_sample(found: list[str]) -> bool:
    """Its classes go by their synsets or ids. Ids that count up by one are a table's row numbers."""
    counts_up = found[0].isdecimal() and found == [str(int(found[0]) + step) for step in range(len(found))]
    return not counts_up and ids_by_name(imagenet()).keys() >= set(found)


def _refuse_what_cannot_be_right(root: str, splits: Splits, class_names: list[str], is_by_folder: bool) -> None:
    like_splits = {name: kind for name, kind in names.splits_among(class_names).items() if name.lower() != "train"}
    if like_splits and (is_by_folder or len(names.splits_among(class_names)) == len(class_names)):
        way = "Put the training images' class folders in a folder named train" if is_by_folder else "See --label_column"
        raise UserError(
            f"{root} has classes that are named like splits: {some(like_splits)}, among {some(class_names)}. "
            f"{way}, or give a table of labels as --labels_csv. {_ANYWAY}"
        )
    trained = _classes_in(splits.get("") or splits.get("train", {}))
    for split in ("validation", "test"):
        if untrained := _classes_in(splits.get(split, {})) - trained:
            raise UserError(
                f"The {split} images of {root} have classes that no training image has: "
                f"{some(natural_order(untrained))}. Training has {some(natural_order(trained)) or 'none'}. {_ANYWAY}"
            )
    count = sum(map(len, splits.values()))
    if count >= _FEWEST_FOR_ONE_EACH and len(class_names) > 0.9 * count and not _is_imagenet_sample(class_names):
        way = "Each class needs a folder, with several images" if is_by_folder else "Give the label's as --label_column"
        raise UserError(
            f"{root} has {len(class_names):,} classes for {count:,} images: {some(class_names)}. {way}. {_ANYWAY}"
        )


def _as_version_1_did(images: Labelled, rule: SplitRule, survey: Survey, root: str) -> Splits:
    """It also counted rows whose file it did not find, and did not count images in the formats that it did not know."""
    keys = {key: one for key, one in survey.first_keys.items() if one[0] in ("", "train")}
    listed = {image for _, _, image in keys.values()}
    later = {path: label for path, label in images.items() if not reading.is_of_first_formats(files.join(root, path))}
    known = {path: label for path, label in images.items() if path not in later and path not in listed}
    splits = stratified_split(known | {key: label for key, (_, label, _) in keys.items()}, rule)
    for name, found in stratified_split({p: label for p, label in later.items() if p not in listed}, rule).items():
        renamed = ((keys[key][2] if key in keys else key, label) for key, label in splits[name].items())
        splits[name] = {path: label for path, label in renamed if path} | found
    return splits


def _account_for_the_rest(survey: Survey, layout: Layout, splits: Splits) -> None:
    used = {survey.index.in_root(path) if path.startswith("/") else path for one in splits.values() for path in one}
    is_test = functools.cache(lambda folder: folder_split(f"{folder}/") == "test")
    usual = _NO_ROW if layout.kind == "table" else _NO_CLASS
    for path in (path for path in survey.tree.images if path not in used):
        survey.account.leave(_FOR_PREDICT if is_test(path.rpartition("/")[0]) else usual, [path])
    survey.tree.account_for_others(survey.account, survey.used)
    survey.account.notes.insert(0, ("Layout", layout.name + f", in {survey.base}" * bool(survey.base)))
    survey.account.warn()


def list_images(root: str, rule: SplitRule, hints: Hints | None = None) -> Listing:
    if not files.is_dir(root):
        refuse_archive(root)
        raise UserError(f"{root} is not a folder.")
    layout, splits = _read(survey := Survey(root, hints := hints or Hints()))
    is_by_folder = layout is not None and layout.kind == "folders"
    splits = _settled_labels(splits, survey, layout is not None and layout.kind in ("table", "parquet"), is_by_folder)
    class_names = natural_order(name for images in splits.values() for name in _classes_in(images))
    if layout is None or len(class_names) < 2:
        _refuse_too_few(survey, class_names)
    if not (hints.allow_odd_classes or hints.is_first_version):
        _refuse_what_cannot_be_right(root, splits, class_names, is_by_folder)
    _check_groups(survey, splits)
    _account_for_the_rest(survey, layout, splits)
    if is_by_folder and survey.base:
        root = survey.tree.path(survey.base.rstrip("/"))
        splits = {
            name: {p.removeprefix(survey.base): label for p, label in one.items()} for name, one in splits.items()
        }
    unused = {"labels_csv", "file_column", "label_column", "label_list", "class_depth", "tag_separator"}
    unused = unused - survey.heeded | {"validation_split" if rule.folds else ""}
    made: tuple[str, ...] = ()
    if "" in splits or not splits.get("validation"):
        made = ("train", "validation", "test")[: 3 if "" in splits else 2]
        rule, pool = (
            rule if "" in splits else dataclasses.replace(rule, test=0),
            splits.get("") or splits.get("train", {}),
        )
        if hints.is_first_version and grouping.is_plain(pool, survey.groups):
            found = _as_version_1_did(pool, rule, survey, root)
        else:
            found = grouping.split(pool, rule, survey.groups)
        splits = splits | {name: found[name] for name in made}
    unused |= {f"{name}_split" for name in ("validation", "test") if name not in made}
    unused |= set() if made or rule.folds else {"split_seed"}
    if untrained := set(class_names) - _classes_in(splits.get("train", {})):
        console.warning(f"These classes have no training image: {some(natural_order(untrained))}.")
    ordered = {name: splits[name] for name in ("train", "validation", "test") if splits.get(name)}
    return Listing(
        root,
        tuple(class_names),
        ordered,
        tuple(sorted(unused - {""})),
        made,
        rule,
        hints,
        survey.account,
        survey.unpack,
        survey.groups,
    )


def listed_labels(root: str, hints: Hints) -> Labelled:
    """The labels that a table in the folder gives, whatever their splits. A folder that has none is not walked."""
    if not any(name.lower().endswith((".csv", ".tsv", ".jsonl")) for name in files.list_dir(root)):
        return {}
    named = hints.labels_csv if hints.labels_csv and files.exists(files.join(root, hints.labels_csv)) else ""
    survey = Survey(root, dataclasses.replace(hints, labels_csv=named, data_layout="table", group_column=""))
    try:
        tables = [] if survey.named_table() else survey.one_for_each_split(survey.tables())
        splits = survey.read(tables) if tables else _read(survey)[1]
        splits = tags.parsed(splits, hints.tag_separator)[0] if hints.multi_label else splits
    except UserError as error:
        console.warning(f"The table's labels are not used: {error}")
        return {}
    return {survey.index.in_root(path): label for images in splits.values() for path, label in images.items()}
