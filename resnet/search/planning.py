"""Chooses the next pass from what has been tried and the time that is left. It imports no TensorFlow."""

from collections.abc import Callable, Sequence

from resnet.common.config.schema import Values
from resnet.search import candidates
from resnet.search.candidates import Pass

_SHARE_FOR_A_QUICK_MODEL = 0.06
_SHARE_FOR_THE_QUICKEST_MODEL = 0.15
_SECONDS_WITHOUT_A_MODEL = 60


def _first(ladder: Sequence[Pass], left: float, trying: Callable[[Pass], float], fits: Callable[[Pass], bool]) -> Pass:
    """Returns the best pass that fits; or a quick one, so that a model exists early, if the best takes long."""
    best = next((one_pass for one_pass in reversed(ladder) if fits(one_pass)), ladder[0])
    quick = [one_pass for one_pass in ladder if trying(one_pass) <= _SHARE_FOR_A_QUICK_MODEL * left]
    if not quick and trying(ladder[0]) <= _SHARE_FOR_THE_QUICKEST_MODEL * left:
        quick = [ladder[0]]
    if best in quick or not quick or trying(best) <= _SECONDS_WITHOUT_A_MODEL:
        return best
    return quick[-1]


def _better_rungs(ladder: Sequence[Pass], tried: Sequence[Pass]) -> list[Pass]:
    """Returns the passes that are higher than any that was tried with their weights, the highest first."""
    better = []
    reached = set()
    for one_pass in reversed(ladder):
        if one_pass in tried:
            reached.add(one_pass.weights)
        elif one_pass.weights not in reached:
            better.append(one_pass)
    return better


def next_pass(
    ladder: Sequence[Pass],
    given: Values,
    tried: Sequence[Pass],
    leader: Pass | None,
    left: float,
    trying: Callable[[Pass], float],
    finishing: Callable[[Pass], float],
) -> Pass | None:
    """Returns the most promising pass that ends in time, or None. Without a `leader` there is always one.

    `trying` gives the seconds to try a pass, and `finishing` those to score, report and export it if it wins.
    """

    def fits(one_pass: Pass) -> bool:
        ending = max(finishing(one_pass), finishing(leader)) if leader else finishing(one_pass)
        return trying(one_pass) + ending <= left

    if leader is None:
        return _first(ladder, left, trying, fits)
    rungs = _better_rungs(ladder, tried)
    highest_tried = max((ladder.index(one_pass) for one_pass in tried if one_pass in ladder), default=-1)
    higher = [rung for rung in rungs if ladder.index(rung) > highest_tried]
    of_the_leader = [rung for rung in rungs if rung.weights == leader.weights]
    variations = []
    for variation in candidates.VARIATIONS:
        varied = candidates.within(variation.of(leader), given)
        if trying(varied) <= variation.most_share * left:
            variations.append(varied)
    options = [*higher, *of_the_leader, *variations, *rungs]
    return next((option for option in options if option not in tried and fits(option)), None)
