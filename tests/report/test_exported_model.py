"""The report describes the model that is exported: with its temperature and threshold, or as all its folds."""

import shutil
import statistics

import numpy as np
import pytest

from resnet.report import page
from tests import browser, helpers
from tests.report import made_up
from tests.report.made_up import COUNT, STEP, Folder, page_text

ADVICE = "--calibrate"
both_tasks = pytest.mark.parametrize("multi_label", [False, True], ids=["classes", "tags"])


@both_tasks
def test_the_temperature_and_the_threshold_are_stated(multi_label, tmp_path):
    folder = Folder(tmp_path, multi_label=multi_label)
    before, after = folder.store_calibration()
    folder.conclude(calibrate=True, reject_unknown=0.95)
    text = page_text(tmp_path)
    assert f"calibration_error {after:.3f}" in text
    assert f"2.5 temperature It takes the calibration error (ECE) on the validation images from {before:.1%}" in text
    assert f"at temperature 2.5: calibration error {after:.1%}" in text
    assert "0.025 out-of-distribution threshold" in text
    assert "It keeps 95.0% of the validation images: 38 of 40." in text
    assert ADVICE not in text


def test_a_plain_model_is_advised_to_calibrate_and_stores_no_fit(tmp_path):
    Folder(tmp_path).conclude()
    text = page_text(tmp_path)
    assert ADVICE in text
    assert "temperature" not in text
    assert "out-of-distribution" not in text
    assert [path.name for path in (tmp_path / "report").iterdir()] == ["evaluation.json"]


def test_the_fit_of_an_earlier_checkpoint_is_not_shown(tmp_path):
    folder = Folder(tmp_path)
    folder.store_calibration()
    folder.conclude(calibrate=True, reject_unknown=0.95)
    folder.reporter().add_evaluation(folder.scored(step=2 * STEP))
    text = page_text(tmp_path)
    assert "temperature" not in text
    assert "out-of-distribution" not in text


def test_a_temperature_that_was_turned_off_is_not_shown(tmp_path):
    folder = Folder(tmp_path)
    before, _ = folder.store_calibration()
    folder.conclude(calibrate=True, reject_unknown=0.95)
    assert not folder.reporter().shows_another_model(folder.model(calibrate=True))
    assert folder.reporter().shows_another_model(folder.model())
    folder.conclude(reject_unknown=0.5)
    text = page_text(tmp_path)
    assert f"calibration_error {before:.3f}" in text
    assert "temperature" not in text
    assert "It keeps 50.0%" in text


def test_a_folder_that_stored_only_its_calibration_shows_that(tmp_path):
    folder = Folder(tmp_path)
    folder.conclude()
    before, after = folder.store_calibration()
    text = page_text(tmp_path)
    assert f"from {before:.1%} to {after:.1%}" in text
    assert ADVICE not in text


def mean_and_deviation(scores):
    values = [scored.metrics[scored.task.main_metric] for scored in scores]
    return f"{statistics.fmean(values):.1%} ± {statistics.stdev(values):.1%}"


@both_tasks
def test_folds_are_shown_together_and_then_side_by_side(multi_label, tmp_path):
    root, scores = made_up.cross_validation(tmp_path, multi_label=multi_label)
    root.reporter("test").add_evaluation(root.scored(), is_headline=False, is_latest=False)
    page.write([str(tmp_path)])
    assert f"of {3 * COUNT} out-of-fold images" in helpers.read_json(tmp_path / "diagnosis.json")["summary"]
    with browser.opened((tmp_path / "report.html").as_uri()) as shown:
        mean, pooled, test = shown.locator("body > .cards > div").all_inner_texts()
        assert mean.startswith(mean_and_deviation(scores))
        assert f"out-of-fold\n{3 * COUNT} images" in pooled
        assert f"test\n{COUNT} images" in test
        assert "--num_folds" not in shown.inner_text("body > .diagnosis")

        images_by_class = shown.locator("body > .scroll .classes td:first-of-type").all_inner_texts()
        assert sorted(images_by_class) == ["39", "39", "42"]
        mistakes = shown.locator("body > .pictures .wrong small").all_inner_texts()
        assert {file.partition("-")[0] for file in mistakes} == {"1", "2", "3"}
        if not multi_label:
            diagonal = shown.locator("body > details:not(.other) .matrix .right").all_inner_texts()
            assert sum(map(int, diagonal)) == round(sum(scored.metrics["top_1_accuracy"] for scored in scores) * COUNT)

        assert shown.locator("h2:visible").all_inner_texts()[-3:] == [
            "Other evaluations",
            "The folds side by side",
            "Settings",
        ]
        assert shown.locator(".folds .runs th bdi").all_inner_texts() == ["fold-1", "fold-2", "fold-3"]
        assert browser.fits_the_screen(shown)
        assert shown.faults == []


def test_calibrated_folds_state_their_temperatures_and_the_ensembles_threshold(tmp_path):
    made_up.cross_validation(tmp_path, calibrate=True, reject_unknown=0.95)
    together = page_text(tmp_path).partition("The folds side by side")[0]
    assert "Each fold has its own: 2.5, 2.5, 2.5." in together
    assert "95.0% of the first fold's validation images" in together
    assert ADVICE not in together


def test_the_verdict_on_folds_compares_their_training_with_the_pooled_answers(tmp_path):
    _, scores = made_up.cross_validation(tmp_path, training_accuracy=1.0)
    accuracy = np.mean([scored.metrics["top_1_accuracy"] for scored in scores])
    finding = helpers.read_json(tmp_path / "diagnosis.json")["findings"]["overfitting"]
    assert f"100% of its training images right, but {accuracy:.0%} of the out-of-fold images" in finding


@both_tasks
def test_folds_without_a_pooled_evaluation_begin_with_their_means(multi_label, tmp_path):
    root, scores = made_up.cross_validation(tmp_path, multi_label=multi_label)
    shutil.rmtree(tmp_path / "report")
    root.reporter("test").add_evaluation(root.scored())
    text = page_text(tmp_path)
    assert text.startswith(mean_and_deviation(scores))
    assert f", test {COUNT} images" in text
    assert f"of {3 * COUNT} out-of-fold images; on new ones" in text


def test_folds_that_have_not_all_ended_have_a_page(tmp_path):
    Folder(tmp_path, num_folds=3)
    Folder(tmp_path / "fold-1", num_folds=3, fold=1).conclude()
    text = page_text(tmp_path)
    assert "no result over the folds until all 3 have ended" in text
    assert "fold-1" in text


def test_two_folders_of_folds_are_compared_by_their_out_of_fold_answers(tmp_path):
    for name in ("a", "b"):
        made_up.cross_validation(tmp_path / name, num_folds=2)
    page.write([str(tmp_path / "a"), str(tmp_path / "b")], str(tmp_path / "both.html"))
    text = (tmp_path / "both.html").read_text()
    assert "<h1>2 runs</h1>" in text
    assert "No difference shows between a and b" in text
    assert f"{2 * COUNT} out-of-fold" in text
