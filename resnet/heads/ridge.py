"""Ridge regression, with every group's out-of-fold answers for every penalty from one eigendecomposition."""

from collections.abc import Callable, Iterator

import numpy as np

RowsOf = Callable[[np.ndarray], np.ndarray]  # From row numbers to those rows of a matrix that may not fit in memory.
_ROWS_AT_ONCE = 4096
_LEAST_EIGENVALUE = 1e-7  # As a share of the largest. Below it, float32 products hold only rounding.


def blocks_of_whole_groups(groups: np.ndarray) -> Iterator[np.ndarray]:
    """Yields all row numbers, a few thousand at a time, with the rows of each group side by side."""
    order = np.argsort(groups, kind="stable")
    ranked = groups[order]
    start = 0
    while start < len(order):
        last_group = ranked[min(start + _ROWS_AT_ONCE, len(order)) - 1]
        end = int(np.searchsorted(ranked, last_group, "right"))
        yield order[start:end]
        start = end


def _eigen(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the eigenvalues that are more than rounding, and their vectors as columns."""
    values, vectors = np.linalg.eigh(matrix.astype(np.float64))
    is_kept = values > _LEAST_EIGENVALUE * values[-1]
    return values[is_kept], vectors[:, is_kept]


def _left_out_residuals(roots: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """Returns (I - H)⁻¹ · residuals, where H = roots · rootsᵀ is one group's block of the hat matrix."""
    count, rank = roots.shape
    if count <= rank:
        return np.asarray(np.linalg.solve(np.eye(count) - roots @ roots.T, residuals))
    inner = np.linalg.solve(np.eye(rank) - roots.T @ roots, roots.T @ residuals)  # By Woodbury's identity.
    return np.asarray(residuals + roots @ inner)


class Ridge:
    """The intercept is not penalised. Memory grows with the smaller of `count` and the design's width, squared."""

    def __init__(self, design: RowsOf, targets: RowsOf, count: int) -> None:
        self._design = design
        self._targets = targets
        self._count = count
        self._all_coordinates: np.ndarray | None = None
        blocks = np.array_split(np.arange(count), -(-count // _ROWS_AT_ONCE))
        self._target_mean = sum(targets(rows).sum(0, dtype=np.float64) for rows in blocks) / count
        if count <= design(blocks[0][:1]).shape[1]:
            self._decompose_by_rows()
        else:
            self._decompose_by_columns(blocks)

    def _decompose_by_rows(self) -> None:
        rows = np.arange(self._count)
        design = self._design(rows)
        self._mean = design.mean(0)
        self._centred = design - self._mean
        self._values, vectors = _eigen(self._centred @ self._centred.T)
        self._all_coordinates = vectors * np.sqrt(self._values)
        self._moments = self._all_coordinates.T @ (self._targets(rows) - self._target_mean)

    def _decompose_by_columns(self, blocks: list[np.ndarray]) -> None:
        shift = self._design(blocks[0]).mean(0)  # Near the mean, so that float32 products lose few digits.
        gram = np.zeros((len(shift), len(shift)))
        moments = np.zeros((len(shift), np.size(self._target_mean)))
        total = np.zeros(len(shift))
        for rows in blocks:
            shifted = self._design(rows) - shift
            gram += shifted.T @ shifted
            moments += shifted.T @ (self._targets(rows) - self._target_mean).astype(np.float32)
            total += shifted.sum(0, dtype=np.float64)
        self._mean = (shift + total / self._count).astype(np.float32)
        self._values, vectors = _eigen(gram - np.outer(total, total) / self._count)
        self._moments = vectors.T @ moments
        self._axes = vectors.astype(np.float32)

    def coordinates(self, rows: np.ndarray) -> np.ndarray:
        """Returns those rows of the centred design, along its principal axes."""
        if self._all_coordinates is not None:
            return np.asarray(self._all_coordinates[rows])
        return np.asarray((self._design(rows) - self._mean) @ self._axes, np.float64)

    def out_of_fold(self, rows: np.ndarray, coordinates: np.ndarray, groups: np.ndarray, penalty: float) -> np.ndarray:
        """Returns what a fit without its group predicts for each row. `rows` is one of `blocks_of_whole_groups`."""
        damping = 1 / (self._values + penalty)
        targets = self._targets(rows)
        residuals = targets - self._target_mean - coordinates @ (self._moments * damping[:, None])
        roots = np.column_stack([coordinates * np.sqrt(damping), np.full(len(rows), self._count**-0.5)])
        leverage = np.square(roots).sum(1, keepdims=True)
        left_out = residuals / np.maximum(1 - leverage, 1e-9)
        _, starts, sizes = np.unique(groups[rows], return_index=True, return_counts=True)
        for start, size in zip(starts[sizes > 1], sizes[sizes > 1], strict=True):
            group = slice(start, start + size)
            left_out[group] = _left_out_residuals(roots[group], residuals[group])
        return np.asarray(targets - left_out, np.float32)

    def solution(self, penalty: float) -> tuple[np.ndarray, np.ndarray]:
        """Returns the weights and the intercept of the fit to all rows."""
        along_axes = self._moments / (self._values + penalty)[:, None]
        if self._all_coordinates is None:
            weights = self._axes @ along_axes
        else:
            weights = self._centred.T @ (self._all_coordinates @ (along_axes / self._values[:, None]))
        return weights, self._target_mean - self._mean @ weights
