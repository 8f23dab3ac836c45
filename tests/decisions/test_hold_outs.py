"""Scoring a whole folder, keeping each result, slices, and comparing models on the images that they share."""

import shutil

import numpy as np
import pytest
from scipy import stats

from resnet.common.base.errors import UserError
from resnet.report import shared_images, uncertainty
from resnet.report.task_report import TOP_1
from resnet.tools import report as report_tool
from tests import browser, helpers
from tests.decisions.conftest import RECIPE

pytestmark = pytest.mark.slow


def evaluate(model_dir, **values):
    helpers.run(mode="eval", model_dir=model_dir, **values)
    return helpers.read_json(model_dir / "eval_results.json")


def test_a_new_folder_is_scored_whole_and_no_result_replaces_another(run_dir, hold_out, tmp_path):
    [own] = run_dir.glob("evaluations/*")
    before = (own / "per_class.csv").read_text()
    results = evaluate(run_dir, data_dir=hold_out)
    assert (results["split"], results["num_examples"]) == ("all", 150)
    assert sum(int(row["examples"]) for row in helpers.read_csv(run_dir / "per_class.csv")) == 150
    assert not (run_dir / "per_slice.csv").exists()

    shutil.copytree(hold_out / "bad", tmp_path / "only" / "Test" / "Bad")
    assert evaluate(run_dir, data_dir=tmp_path / "only")["num_examples"] == len(list(hold_out.glob("bad/*")))
    kept = [helpers.read_json(path) for path in run_dir.glob("evaluations/*/eval_results.json")]
    assert sorted(result["split"] for result in kept) == ["all", "test", "validation"]
    assert (own / "per_class.csv").read_text() == before
    assert own.name in (run_dir / "report.html").read_text()


def test_a_copy_of_the_training_data_is_split_as_before(run_dir, parts, tmp_path, capsys):
    copy = shutil.copytree(parts, tmp_path / "copy")
    trained = helpers.read_json(run_dir / "eval_results.json")
    assert evaluate(run_dir, data_dir=copy)["num_examples"] == trained["num_examples"]
    assert "To score them all, pass --eval_split=all" in capsys.readouterr().err
    assert evaluate(run_dir, eval_split="all")["num_examples"] == 400
    assert "of these 400 images, so the score is too high" in capsys.readouterr().err
    with pytest.raises(UserError, match="would score the training images"):
        helpers.train_small(parts, tmp_path / "new", eval_split="all")


def test_records_are_scored_whole_on_request(small_dir, photos, tmp_path):
    helpers.convert(photos, tmp_path / "records")
    assert evaluate(small_dir, data_dir=tmp_path / "records", eval_split="all")["num_examples"] == 48 + 37 + 6


def test_a_class_that_the_model_lacks_counts_as_wrong_and_is_named(run_dir, hold_out, tmp_path, capsys):
    known = evaluate(run_dir, data_dir=hold_out)["top_1_accuracy"]
    wider = shutil.copytree(hold_out, tmp_path / "wider", ignore=shutil.ignore_patterns("*.csv"))
    helpers.write_classes(wider, {"bent": 50})
    results = evaluate(run_dir, data_dir=wider)
    assert (results["num_examples"], results["top_1_accuracy"]) == (200, pytest.approx(0.75 * known))
    assert "count as wrong in the accuracy: bent (50)" in capsys.readouterr().err
    helpers.run(mode="predict", model_dir=run_dir, predict_input=wider)
    output = capsys.readouterr()
    assert f"Accuracy: {0.75 * known:.2%}" in output.out and "bent (50)" in output.err


def test_slices(inspector, run_dir, hold_out, capsys):
    good, noisy = helpers.read_csv(inspector / "per_slice.csv")
    assert [(row["slice"], row["worse"]) for row in (good, noisy)] == [("a", "false"), ("b", "true")]
    right = sum(int(row["examples"]) * float(row["top_1_accuracy"]) for row in (good, noisy))
    results = helpers.read_json(inspector / "eval_results.json")
    assert right == pytest.approx(results["top_1_accuracy"] * results["num_examples"], abs=1e-3)
    assert float(noisy["top_1_accuracy_high"]) < float(good["top_1_accuracy_low"])
    assert "where line is b" in helpers.read_json(inspector / "diagnosis.json")["findings"]["weak_slices"]

    evaluate(run_dir, data_dir=hold_out, slice_column="Line")
    assert [row["examples"] for row in helpers.read_csv(run_dir / "per_slice.csv")] == ["100", "50"]
    assert "where Line is b" in capsys.readouterr().out
    with pytest.raises(UserError, match=r"slice_column=lime cannot be read.*Did you mean line"):
        evaluate(run_dir, slice_column="lime")


def test_the_tests_of_a_slice_are_the_textbooks():
    errors = np.array([1.0] * 12 + [0.0] * 48)
    is_inside = np.arange(60) % 7 < 2
    is_inside[:9] = True
    table = [[errors[rows].sum(), (1 - errors[rows]).sum()] for rows in (is_inside, ~is_inside)]
    assert uncertainty.worse_p_value(errors, is_inside) == pytest.approx(stats.fisher_exact(table, "greater").pvalue)
    sizes = np.random.default_rng(0).exponential(size=60).round(1)
    expected = stats.mannwhitneyu(sizes[is_inside], sizes[~is_inside], False, "greater", method="asymptotic")
    assert uncertainty.worse_p_value(sizes, is_inside) == pytest.approx(expected.pvalue)


def test_runs_and_exports_are_compared_on_the_images_that_they_share(run_dir, parts, hold_out, tmp_path, capsys):
    weak = tmp_path / "weak"
    helpers.train_small(hold_out, weak, **RECIPE | {"train_steps": 1, "base_learning_rate": 1e-6})
    page = tmp_path / "both.html"
    report_tool.run([str(run_dir), str(weak), f"--output={page}"])
    assert "They cannot be compared" in capsys.readouterr().out

    # The first was trained on some of these, which do not count.
    for model_dir in (run_dir, weak):
        evaluate(model_dir, data_dir=parts, eval_split="all")
    unseen = 400 - helpers.read_json(run_dir / "data.json")["splits"]["train"]["count"]
    report_tool.run([str(run_dir), str(weak), f"--output={page}"])
    verdict = capsys.readouterr().out.splitlines()[-2]
    assert verdict.startswith("run is better than weak") and f"on the same {unseen} images" in verdict
    with browser.opened(page.as_uri()) as opened:
        assert opened.locator(".disagreements img").count() == 60
        assert browser.fits_the_screen(opened)

    helpers.run(mode="export", model_dir=run_dir, export_dir=tmp_path / "export", export_formats="litert")
    file = tmp_path / "export/1/model.tflite"
    with pytest.raises(UserError, match="has not been evaluated"):
        report_tool.run([str(run_dir), str(file)])
    for model in (run_dir, file):
        helpers.run(mode="eval", model_dir=model, data_dir=hold_out)
    report_tool.run([str(run_dir), str(file), f"--output={page}"])
    verdict = capsys.readouterr().out.splitlines()[-2]
    assert verdict.startswith("No difference shows between") and "on the same 150 images" in verdict


def test_one_image_makes_no_winner():
    errors = {"a": np.zeros(40), "b": np.eye(40)[0]}
    assert shared_images.verdict(errors, TOP_1).sentence.startswith("No difference shows between a and b")
