"""What each kind of task stores and shows, and what one gets that has no report of its own."""

import dataclasses

import numpy as np
import pytest

from resnet.report import page, task_reports
from resnet.tasks.scored import Scored
from tests import helpers
from tests.report.made_up import COUNT, STEP, Folder, page_text

COMMON_KEYS = ["format_version", "step", "split", "data", "identity", "metrics", "hits", "reliability"]
COMMON_KEYS += ["folder", "slice_column", "slices", "points"]


@pytest.mark.parametrize(
    ("multi_label", "file_name", "key_in_others", "figures_key", "image_keys"),
    [
        (False, "evaluation.json", "evaluations", "confusion", ["label", "predicted", "probability"]),
        (True, "tagging.json", "taggings", "tags", ["right", "extra", "missed"]),
    ],
)
def test_stored_names_and_keys(multi_label, file_name, key_in_others, figures_key, image_keys, tmp_path):
    folder = Folder(tmp_path, multi_label=multi_label)
    folder.conclude()
    record = helpers.read_json(tmp_path / "report" / file_name)
    assert list(record) == [*COMMON_KEYS, figures_key, "sample", "mistakes"]
    assert list(record["mistakes"][0]) == ["picture", "file", *image_keys, "heat"]

    for step in (10, 20, 10):
        folder.reporter().add_evaluation(folder.scored(step), is_headline=False)
    others = helpers.read_json(tmp_path / "report" / "others.json")
    assert list(others) == ["format_version", "evaluations", "taggings"]
    assert [other["step"] for other in others[key_in_others]] == [10, 20]


def report_regression(path, loss):
    """Reports scores that have no classes, no accuracy and no probabilities."""
    folder = Folder(path)
    values = np.linspace(0, 1, COUNT)
    metrics = {"loss": loss, "mean_absolute_error": 1.25, "num_examples": COUNT}
    scored = Scored(STEP, folder.params.task, metrics, values[:, None], values, probabilities=None)
    folder.reporter().add_evaluation(scored)
    folder.reporter("test").add_evaluation(dataclasses.replace(scored, step=10), is_headline=False)
    folder.reporter().judge()


def test_a_task_without_a_report_gets_its_metrics_and_is_compared_by_its_loss(tmp_path, monkeypatch):
    monkeypatch.setattr(task_reports, "TASK_REPORTS", {})
    report_regression(tmp_path / "worse", loss=3.5)
    report_regression(tmp_path / "better", loss=2.5)
    text = page_text(tmp_path / "better")
    assert f"2.5 loss, validation {COUNT} images of photos at step {STEP} mean_absolute_error 1.250" in text
    assert f"2.5 loss, test {COUNT} images of photos at step 10" in text
    assert not (tmp_path / "better" / "per_class.csv").exists()

    page.write([str(tmp_path / "worse"), str(tmp_path / "better")], str(tmp_path / "both.html"))
    assert "no claim is made. In loss, worse has 3.5, better has 2.5." in (tmp_path / "both.html").read_text()


def test_runs_of_different_tasks_are_listed_by_a_metric_that_both_have(tmp_path):
    Folder(tmp_path / "tags", multi_label=True).conclude()
    Folder(tmp_path / "classes", seed=1).conclude()
    page.write([str(tmp_path / "tags"), str(tmp_path / "classes")], str(tmp_path / "both.html"))
    text = (tmp_path / "both.html").read_text()
    assert "<th>top-1 accuracy</th>" in text and "They cannot be compared" in text
