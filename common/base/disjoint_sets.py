"""Union-find: items that belong together, directly or by way of others."""

from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class DisjointSets(Generic[T]):
    """An item that was never joined is a set by itself."""

    def __init__(self) -> None:
        self._parents: dict[T, T] = {}

    def leader(self, item: T) -> T:
        """Returns the item that stands for this one's set."""
        parent = self._parents.get(item, item)
        while parent != item:
            self._parents[item] = self._parents.get(parent, parent)  # Shortens the path for the next time.
            item = parent
            parent = self._parents.get(item, item)
        return item

    def join(self, first: T, second: T) -> None:
        """Makes their sets one, whose leader is that of `second`."""
        self._parents[self.leader(first)] = self.leader(second)
