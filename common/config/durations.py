"""Reads a length of time as people type it."""

import re

_SECONDS_BY_UNIT = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
_PART = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(d(?:ays?)?|h(?:(?:ou)?rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)")


def seconds(text: str) -> float:
    """Returns the seconds of `300`, `90s`, `5 min` or `1h30m`, in lower case. Raises ValueError for anything else."""
    if _PART.sub("", text) or not text:
        return float(text)
    return sum(float(number) * _SECONDS_BY_UNIT[unit[0]] for number, unit in _PART.findall(text))
