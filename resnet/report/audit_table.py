"""audit.csv, which the user edits into corrections, and audit.json, whose digests tell whether it was edited."""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence

from resnet.audit.findings import Finding, Images
from resnet.common.base import console
from resnet.common.base.errors import UserError
from resnet.common.storage import files, text_files
from resnet.datasets.folders import corrections

FORMAT_VERSION = 1
_DIGESTS_FILE = "audit.json"
_HEADER = ("file", "issue", "score", "label", "suggested_label", "other_file")


@dataclasses.dataclass(frozen=True)
class _Digests:
    """`tables` has the SHA-256 of each table as it was written, by the name of its file."""

    tables: dict[str, str]


def label_text(classes: tuple[int, ...] | None, class_names: Sequence[str]) -> str:
    """Returns a label as the table spells it, or an empty string for None."""
    if classes is None:
        return ""
    if not classes:
        return corrections.NO_TAG
    return "; ".join(class_names[class_id] for class_id in classes)


def as_csv(findings: Sequence[Finding], images: Images, class_names: Sequence[str]) -> str:
    lines = [text_files.csv_line(_HEADER)]
    for finding in findings:
        file = images.names[finding.image]
        label = label_text(images.classes[finding.image], class_names)
        suggested_label = label_text(finding.suggested, class_names)
        other_file = "" if finding.other is None else images.names[finding.other]
        row = (file, finding.issue, round(finding.score, 4), label, suggested_label, other_file)
        lines.append(text_files.csv_line(row))
    return "".join(lines)


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _read_digests(path: str) -> dict[str, str]:
    """Returns the digests, or none if the file is missing or damaged. Raises if a newer release wrote it."""
    try:
        digests = text_files.read_json_if_there(path, FORMAT_VERSION, _Digests)
    except text_files.NewerFormatError:
        raise
    except UserError as error:
        console.notice(f"{str(error).rstrip('.')}. It is written anew, and the tables beside it count as edited.")
        return {}
    return digests.tables if digests else {}


def _free_name(model_dir: str, digests: Mapping[str, str], corrections_path: str) -> str:
    """Returns the first of audit.csv, audit-2.csv and so on that holds nothing of the user's."""
    name = "audit.csv"
    number = 1
    while True:
        path = files.join(model_dir, name)
        if files.exists(path) and _sha256(files.read_bytes(path)) != digests.get(name):
            console.notice(f"{path} was edited, so it stays as it is.")
        elif path == corrections_path:
            console.notice(f"{path} holds the corrections, so it stays as it is.")
        else:
            return name
        number += 1
        name = f"audit-{number}.csv"


def write(model_dir: str, text: str, corrections_path: str) -> str:
    """Returns the table's path. A table that was edited, or that serves as corrections, is never written over.

    Raises NewerFormatError, and writes nothing, if audit.json is a newer release's.
    """
    digests_path = files.join(model_dir, _DIGESTS_FILE)
    digests = _read_digests(digests_path)
    name = _free_name(model_dir, digests, corrections_path)
    path = files.join(model_dir, name)
    content = text.encode(errors="backslashreplace")
    with files.replacing(path) as file:
        file.write(content)
    digests[name] = _sha256(content)
    text_files.write_json(digests_path, FORMAT_VERSION, _Digests(digests))
    return path
