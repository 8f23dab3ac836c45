"""The notebook for Colab and Kaggle, cell by cell in a real kernel."""

import importlib.metadata
import shutil
import zipfile

import nbclient
import nbformat

from tests import helpers


def test_its_cells_install_train_predict_and_export_under_jax(photos, tmp_path, monkeypatch):
    junk = shutil.ignore_patterns(".*", "__pycache__", "build", "dist", "runs", "*.egg-info", "tests")
    source = shutil.copytree(helpers.ROOT, tmp_path / "source", symlinks=True, ignore=junk)
    (folder := tmp_path / "content").mkdir()
    # pip takes nothing from a registry, and installs beside the test. Its variable for build isolation is inverted.
    options = {"PIP_NO_INDEX": "1", "PIP_NO_DEPS": "1", "PIP_NO_BUILD_ISOLATION": "0", "PIP_NO_COMPILE": "0"}
    for name, value in (options | dict.fromkeys(("PIP_TARGET", "PYTHONPATH"), str(tmp_path / "site"))).items():
        monkeypatch.setenv(name, value)
    notebook = nbformat.read(helpers.ROOT / "docs" / "free_tpu.ipynb", 4)
    nbformat.validate(notebook)
    [parameters] = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())]
    flags = helpers.flags(engine="jax", train_steps=2, **helpers.TINIEST | {"bn_refresh_batches": 0})
    parameters.source += f"\nSOURCE, DATA, FLAGS = {str(source)!r}, {str(photos)!r}, {flags!r}"
    nbclient.NotebookClient(notebook, timeout=300, resources={"metadata": {"path": folder}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    report, table = (output.data["text/html"] for output in outputs if "data" in output)
    assert ("&lt;svg" in report, table.count("<tr>")) == (True, 7)
    assert "Engine:    JAX" in "".join(output.get("text", "") for output in outputs)
    assert f"jax=={importlib.metadata.version('jax')}" in (folder / "held.txt").read_text().splitlines()
    assert "1/saved_model.pb" in zipfile.ZipFile(folder / "export.zip").namelist()
