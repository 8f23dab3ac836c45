"""What the names of folders, tables and labels say."""

import collections
import re
import unicodedata
from collections.abc import Iterable, Sequence

from resnet.datasets.splits.splitting import SPLIT_NAMES

_FILLERS = "set|sets|data|dataset|images?|imgs?|photos?|pictures?|pics|files|split|seg|raw|jpe?g|png|part|batch|dir"
_SPLIT_WORD = re.compile(rf"({'|'.join(sorted(SPLIT_NAMES, key=len, reverse=True))})(?:{_FILLERS})?")


def last(path: str) -> str:
    return path.rstrip("/").rpartition("/")[2]


def words(name: str) -> list[str]:
    """Without digits. TrainSet_2 has two."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_A-Za-z]+", name)]


def split_in(name: str) -> tuple[str, tuple[str, ...]]:
    """The one split that a name mentions, or nothing; and its other words, but for fillers such as `images`."""
    found = [(word, _SPLIT_WORD.fullmatch(word)) for word in words(name)]
    kinds = {SPLIT_NAMES[match[1]] for _, match in found if match}
    rest = tuple(word for word, match in found if not match and not re.fullmatch(_FILLERS, word))
    return kinds.pop() if len(kinds) == 1 else "", rest


def splits_among(names: Sequence[str]) -> dict[str, str]:
    """The names that are a split's. `flowers_train` is one beside `flowers_test`; `train_station` is none."""
    found = {name: split_in(name) for name in names}
    kinds = collections.defaultdict(set)
    for kind, rest in found.values():
        kinds[rest].add(kind)
    return {name: kind for name, (kind, rest) in found.items() if kind and (not rest or len(kinds[rest] - {""}) > 1)}


def is_filler(name: str) -> bool:
    """Whether it names no class: `images`, `train_2`, `HAM10000_images_part_1`."""
    return bool(split_in(name)[0]) or any(re.fullmatch(_FILLERS, word) for word in words(name))


def folded(text: str) -> str:
    """Equal for spellings that differ in letter case, or as a Mac's differ from others."""
    return unicodedata.normalize("NFC", text).casefold()


def commonest_spellings(labels: Iterable[str]) -> dict[str, str]:
    """For each label that another spelling outnumbers, that one. Single letters differ: they may be the classes."""
    chosen: dict[str, str] = {}
    merged = {}
    for label, _ in sorted(collections.Counter(labels).items(), key=lambda one: (-one[1], one[0])):
        key = re.sub(r"^(\d+)\.0$", r"\1", " ".join(folded(label).split())) if len(label) > 1 else label
        if chosen.setdefault(key, label) != label:
            merged[label] = chosen[key]
    return merged
