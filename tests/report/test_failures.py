"""A report that fails stops nothing."""

from resnet.report import page
from resnet.tools import report as report_tool
from tests import helpers


def test_a_failing_report_does_not_end_a_run(photos, tmp_path, monkeypatch, report_failures, capsys):
    def read_run(*arguments, **options):
        raise RuntimeError("a fault of the report's")

    monkeypatch.setattr(page, "read_run", read_run)
    helpers.train_small(photos, tmp_path, train_steps=2, steps_per_eval=1)
    assert "Warning: The report could not be brought up to date: RuntimeError: a fault" in capsys.readouterr().err
    assert helpers.read_json(tmp_path / "eval_results.json")["global_step"] == 2
    assert not (tmp_path / "report.html").exists()
    assert len(report_failures) >= 2  # After the first evaluation, and at the end.
    assert all("a fault of the report's" in failure for failure in report_failures)
    report_failures.clear()


def test_a_damaged_part_is_left_out(tmp_path, report_failures):
    helpers.write(tmp_path / "metrics.jsonl", '{"step": 1, "loss": 0.5}\n')
    helpers.write(tmp_path / "verdict.json", '{"format_version": 1}')
    report_tool.run([str(tmp_path)])
    assert "<svg" in (tmp_path / "report.html").read_text()
    assert "leaves out the verdict" in report_failures.pop()
