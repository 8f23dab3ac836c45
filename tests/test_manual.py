"""The manual: its links resolve, and the commands of its walk-through work as printed."""

import json
import os
import re
import shlex
import shutil
import subprocess

import huggingface_hub.constants
import numpy as np
import pytest
import safetensors.numpy

from resnet import resnet_main
from resnet.search import candidates
from tests import helpers, processes

README = helpers.ROOT / "README.md"
DOCS = helpers.ROOT / "docs"
PAGES = [README, *sorted(DOCS.glob("*.md"))]
INSTALLATION = ["make install", ". .venv/bin/activate"]
SERVER_ADDRESS = "http://127.0.0.1:8501/"


def prose_of(page):
    """Returns the page's text without its code blocks, in which `#` and brackets mean something else."""
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors_of(page):
    """Returns the anchors that GitHub makes of the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def relative_links_of(page):
    links = re.findall(r"\]\(([^)\s]+)\)", prose_of(page))
    return [link for link in links if "://" not in link]


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    if not target.exists():
        return False
    return not anchor or anchor in anchors_of(target)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_and_anchor_resolves(page):
    assert [link for link in relative_links_of(page) if not resolves(link, page)] == []


def test_the_readme_lists_every_page_by_its_title():
    listed = dict(re.findall(r"^\| \[([^]]+)\]\(docs/(\w+\.md)\) \|", prose_of(README), re.MULTILINE))
    titles = {prose_of(page).splitlines()[0].removeprefix("# "): page.name for page in DOCS.glob("*.md")}
    assert listed == titles


def commands_of(page):
    """Returns the shell commands of the page in order, each on one line."""
    blocks = re.findall(r"^```sh\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    return "".join(blocks).replace("\\\n", "").replace("|\n", "|").splitlines()


def tiny_dinov2_tensors(width, blocks):
    """Returns random weights under transformers' names."""
    random = np.random.default_rng(0)
    tensors = {
        "embeddings.cls_token": np.zeros((1, 1, width)),
        "embeddings.position_embeddings": np.zeros((1, 5, width)),
    }
    kernel_shapes = {"embeddings.patch_embeddings.projection": (width, 3, 14, 14)}
    norms = ["layernorm"]
    for number in range(blocks):
        block = f"encoder.layer.{number}"
        for layer in ("attention.query", "attention.key", "attention.value", "output.dense"):
            kernel_shapes[f"{block}.attention.{layer}"] = (width, width)
        for index in (1, 2):
            kernel_shapes[f"{block}.mlp.fc{index}"] = (width, width)
            tensors[f"{block}.layer_scale{index}.lambda1"] = np.ones(width)
            norms.append(f"{block}.norm{index}")
    for layer, shape in kernel_shapes.items():
        tensors[f"{layer}.weight"] = random.normal(0, 0.1, shape)
        tensors[f"{layer}.bias"] = np.zeros(width)
    for layer in norms:
        tensors[f"{layer}.weight"] = np.ones(width)
        tensors[f"{layer}.bias"] = np.zeros(width)
    return {name: tensor.astype(np.float32) for name, tensor in tensors.items()}


@pytest.fixture
def tiny_dinov2(tmp_path, monkeypatch):
    """Puts a tiny network where the hub's client caches facebook/dinov2-small, and searches only that."""
    weights = candidates.Weights(candidates.DINOV2_SMALL.name, (32,) * 4, 0.001, 0, 0, side_multiple=14)
    monkeypatch.setattr(candidates, "LADDER", [(weights, 28)])
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "hub" / "models--facebook--dinov2-small"
    revision = "0" * 40
    snapshot = repository / "snapshots" / revision
    config = {"model_type": "dinov2", "num_hidden_layers": 4, "num_attention_heads": 1}
    helpers.write(repository / "refs" / "main", revision)
    helpers.write(snapshot / "config.json", json.dumps(config))
    tensors = tiny_dinov2_tensors(width=16, blocks=config["num_hidden_layers"])
    safetensors.numpy.save_file(tensors, snapshot / "model.safetensors")


@pytest.fixture
def checkout(tmp_path):
    """The reader's working directory, with the recipes and photographs. One rose is filed as a daisy."""
    folder = tmp_path / "checkout"
    helpers.write_classes(folder / "photos", {"daisy": 20, "rose": 20, "tulip": 20})
    shutil.move(folder / "photos" / "rose" / "0.jpg", folder / "photos" / "daisy" / "misfiled.jpg")
    (folder / "new_photos").mkdir()
    shutil.move(folder / "photos" / "tulip" / "0.jpg", folder / "new_photos" / "flower.jpg")
    (folder / "configs").symlink_to(helpers.ROOT / "configs")
    return folder


def run_in_shell(command, folder):
    """Returns what the command prints."""
    environment = os.environ | {"no_proxy": "127.0.0.1"}
    return subprocess.check_output(["sh", "-c", command], cwd=folder, env=environment, timeout=60)


def run_step(command, checkout):
    """Runs the trainer in this process, which has imported TensorFlow already, and anything else in a shell."""
    words = shlex.split(command)
    if words[:2] == ["python", "resnet/resnet_main.py"]:
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(checkout)  # Only for the command: forked processes import the tests from the working directory.
            resnet_main.run(words[2:])
    else:
        run_in_shell(command, checkout)


def address_of(server):
    """Returns the address that the server prints once it listens. Fails with its output if it ends before that."""
    output = ""
    for line in server.stdout:
        output += line
        address = re.search(r"http://127\.0\.0\.1:\d+/", line)
        if address:
            return address.group()
    pytest.fail(output)


def serve_and_request(serve_command, request_command, checkout):
    """Returns the server's reply. The server takes a free port, and the request is sent there."""
    _, script, export_flag = shlex.split(serve_command)
    export_dir = checkout / export_flag.removeprefix("--export_dir=")
    with processes.forked(helpers.ROOT / script, export_dir=export_dir, port=0) as server:
        address = address_of(server)
        assert SERVER_ADDRESS in request_command
        return json.loads(run_in_shell(request_command.replace(SERVER_ADDRESS, address), checkout))


@pytest.mark.slow
def test_the_walkthrough_leads_from_photographs_to_a_served_model(tiny_dinov2, checkout):
    if not shutil.which("curl"):
        helpers.unavailable("curl is needed for the walk-through's request")
    commands = commands_of(DOCS / "walkthrough.md")
    assert commands[: len(INSTALLATION)] == INSTALLATION
    *steps, serve_command, request_command = commands[len(INSTALLATION) :]

    for command in steps:
        run_step(command, checkout)
    reply = serve_and_request(serve_command, request_command, checkout)

    named_files = set(re.findall(r"`(run/[\w./]+)`", prose_of(DOCS / "walkthrough.md")))
    assert "run/report.html" in named_files
    assert [name for name in named_files if not (checkout / name).exists()] == []

    corrections = helpers.read_csv(checkout / "corrections.csv")
    relabelled = {row["file"]: row["suggested_label"] for row in corrections if row["issue"] == "label"}
    assert relabelled == {"daisy/misfiled.jpg": "rose"}

    results = helpers.read_json(checkout / "run" / "eval_results.json")
    assert (results["split"], results["top_1_accuracy"]) == ("test", 1)

    [predicted] = helpers.read_csv(checkout / "run" / "predictions.csv")
    [served] = reply["predictions"]
    assert set(served) == {"class_names", "classes", "probabilities", "known", "familiarity"}
    assert predicted["class_name"] == served["class_names"] == "tulip"
    assert max(served["probabilities"]) == pytest.approx(float(predicted["probability"]), abs=1e-3)
