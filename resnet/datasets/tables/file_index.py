"""Finds the image that a table's cell names, as people and their spreadsheets write such names."""

import collections
import functools
import posixpath
import re

from resnet.common.storage import files
from resnet.datasets.inventory import Tree
from resnet.datasets.labels import names

_ELSEWHERE = re.compile(r"/|[A-Za-z]:/|\w+:/")  # A path of another machine, or an address.


def _parts(path: str) -> list[str]:
    return [part.lstrip("0") or "0" if part.isdecimal() else part for part in names.folded(path).split("/")]


def _may_lead_outside(path: str) -> bool:
    """Or through a hidden folder, which the tree lacks too."""
    return path.startswith((".", "/")) or "/." in path


def _is_file(path: str) -> bool:
    return files.exists(path) and not files.is_dir(path)


class FileIndex:
    def __init__(self, tree: Tree) -> None:
        self._tree, self._all = tree, set(tree.images)
        self._depth = max((folder.count("/") for folder in tree.folders), default=0) + 1
        self._by_depth: dict[int, dict[str, list[str]]] = {}

    @functools.cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        found = collections.defaultdict(list)
        for path in self._tree.images:
            found[posixpath.splitext(path)[0]].append(path)
        return found

    def _ending(self, parts: list[str]) -> list[str]:
        """The images whose path ends so, with its extension or without."""
        if (depth := len(parts)) not in self._by_depth:
            found = self._by_depth[depth] = collections.defaultdict[str, list[str]](list)
            for path in self._tree.images:
                for spelling in {path, posixpath.splitext(path)[0]}:
                    found["/".join(_parts(spelling)[-depth:])].append(path)
        return self._by_depth[depth].get("/".join(parts), [])

    def exactly(self, cell: str, folder: str = "") -> list[str]:
        """By its path from `folder` or the root, perhaps without its extension. It may also lead out of the root."""
        if folder + cell in self._all:
            return [folder + cell]
        path = posixpath.normpath(cell.replace("\\", "/"))
        for whole in dict.fromkeys((posixpath.normpath(folder + path), path)):
            if found := [whole] * (whole in self._all) or self._by_stem.get(whole):
                return found
        return [path] if _may_lead_outside(path) and _is_file(self._tree.path(path)) else []

    def find(self, cell: str, folder: str = "") -> list[str]:
        """Every image that fits. No other folder's file of the same name stands in for one that is missing."""
        if folder + cell in self._all:
            return [folder + cell]
        name = cell.replace("\\", "/").rpartition("/")[2]
        if not name or not (_may_lead_outside(cell) or self._ending(_parts(name))):  # Quickly, for millions of rows.
            return []
        if found := self.exactly(cell, folder):
            return found
        path = posixpath.normpath(cell.replace("\\", "/"))
        parts = [part for part in _parts(path) if part != ".."]
        for depth in range(min(len(parts), self._depth), 0, -1):
            found = self._ending(parts[-depth:])
            if depth < len(parts):  # Then the image's whole path must be the cell's end.
                whole = [one for one in found if one.count("/") + 1 == depth]
                is_foreign = _ELSEWHERE.match(path) and parts[-depth - 1] not in self._folder_names
                found = whole or (found if is_foreign else [])
            if found:
                return found
        return []

    @functools.cached_property
    def _folder_names(self) -> set[str]:
        return {part for folder in (*self._tree.folders, *self._tree.empty) for part in _parts(folder)}

    def in_root(self, path: str) -> str:
        """The tree's own name for a path that leads into it from outside."""
        inner = path.removeprefix(f"{self._tree.root}/")
        return inner if inner in self._all else path
