import gc
import importlib
import inspect
import os
import shutil
import sys
import tempfile

import filelock
import hypothesis
import pytest

from resnet.common.base import runtime
from resnet.inference.formats import FORMATS
from tests import fake_gcs, helpers
from tests.report_failures import all_report_failures, report_failures  # noqa: F401 - they are fixtures

# No library may look for a cloud's metadata server or a real device, and no test may touch the user's cache.
os.environ |= {"NO_GCE_CHECK": "True", "TPU_SKIP_MDS_QUERY": "1", "CUDA_VISIBLE_DEVICES": ""}
for name in ("TF_CONFIG", "TPU_NAME", "TPU_ACCELERATOR_TYPE", "COLAB_TPU_ADDR", "KUBE_GOOGLE_CLOUD_TPU_ENDPOINTS"):
    os.environ.pop(name, None)
os.environ["RESNET_CACHE_DIR"] = tempfile.mkdtemp(prefix="resnet-tests-")

os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")  # Tiny networks gain nothing from more, and idle threads spin.
# Tests of the JAX engine wait for its compiler, and not for its steps.
os.environ |= {"XLA_FLAGS": "--xla_backend_optimization_level=0", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
os.environ["JAX_COMPILATION_CACHE_DIR"] = os.path.join(os.environ["RESNET_CACHE_DIR"], "jax")

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
hypothesis.settings.load_profile("seeded")

SHARED_RUN = {"train_steps": 30, "steps_per_eval": 15, "log_step_count_steps": 5, "bn_refresh_batches": 4}


def pytest_sessionstart(session):
    if session.config.pluginmanager.has_plugin("dsession"):  # This process only hands the tests to xdist's workers.
        return
    assert "tensorflow" not in sys.modules, "it was imported early, so the tests would lack the kernels that runs have"
    runtime.use_tf_keras()
    runtime.tensorflow()
    # Before JAX starts. A run in this process takes as many of them as it asks for.
    importlib.import_module("jax").config.update("jax_num_cpu_devices", 4)
    importlib.import_module("tests.shortcuts").take()
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)  # Tracing makes millions of objects. This takes a quarter off its time.


def pytest_collection_modifyitems(items):
    """A test is slow if it has photographs to train on, but for one that only reads the shared run."""
    for item in items:
        own = set(inspect.signature(item.function).parameters)
        if item.get_closest_marker("hub") or ("photos" in item.fixturenames and not own <= {"trained"}):
            item.add_marker(pytest.mark.slow)


def pytest_unconfigure():
    shutil.rmtree(os.environ["RESNET_CACHE_DIR"], ignore_errors=True)


@pytest.fixture
def tmp_path(tmp_path):
    """Emptied after each test, since a checkpoint takes 90 MB."""
    yield tmp_path
    shutil.rmtree(tmp_path, ignore_errors=True)


@pytest.fixture(scope="session")
def built_once(tmp_path_factory):
    """A function that returns the folder of a name. The first of xdist's workers to ask has `build` fill it."""
    root = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        root = root.parent

    def folder_of(name, build):
        link = root / f"{name}.built"
        with filelock.FileLock(root / f"{name}.lock"):
            if not link.exists():
                folder = tmp_path_factory.mktemp(name)
                build(folder)
                link.symlink_to(folder)
        return link.resolve()

    return folder_of


@pytest.fixture(scope="session")
def photos(built_once):
    """Three colours, split as 48 train, 37 validation and 6 test images."""

    def write(root):
        splits = {"train": (16, 16, 16), "val": (13, 12, 12), "test": (2, 2, 2)}
        for seed, (split, counts) in enumerate(splits.items()):
            helpers.write_classes(root / split, dict(zip(helpers.COLOURS, counts, strict=True)), seed)

    return built_once("photos", write)


@pytest.fixture(scope="session")
def trained(photos, built_once):
    """A ResNet's finished run of 30 steps with one export. Tests that write to it take `model_dir` instead."""

    def train(root):
        helpers.train(photos, root / "run", export_dir=root / "run" / "export", **SHARED_RUN)

    return built_once("trained", train) / "run"


@pytest.fixture(scope="session")
def small_trained(photos, built_once):
    """The same run of the small network, with no export. Tests that write to it take `small_dir` instead."""

    def train(root):
        helpers.train_small(photos, root / "run", **SHARED_RUN)

    return built_once("small_trained", train) / "run"


@pytest.fixture(scope="session")
def exported(trained, built_once):
    """The ResNet's run in every format."""
    values = {
        "export_formats": ",".join(FORMATS),
        "add_warmup_requests": True,
        "inference_batch_sizes": "1,5",
        "model_name": "colours",
        "export_to_tpu": True,
    }

    def export(folder):
        helpers.run(mode="export", model_dir=trained, export_dir=folder, **values)

    return built_once("exported", export)


@pytest.fixture
def model_dir(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run", ignore=shutil.ignore_patterns("export"))


@pytest.fixture
def small_dir(small_trained, tmp_path):
    return shutil.copytree(small_trained, tmp_path / "run")


@pytest.fixture
def without_report_batch(monkeypatch):
    """Spares a run of any network the input pipeline that only its report's pictures need."""
    monkeypatch.setattr("resnet.report.reporter.Reporter.add_training_images", lambda reporter, phase: None)


@pytest.fixture
def with_grappler():
    """Optimises graphs as users' runs do, for a test of exact numbers or timings, or one with much to compute."""
    from tests import shortcuts  # It imports TensorFlow.

    shortcuts.use_grappler(True)
    yield
    shortcuts.use_grappler(False)


@pytest.fixture
def imagenet_sample():
    folder = helpers.ROOT.parent / "shared" / "data" / "imagenet_sample"
    if not folder.is_dir():
        helpers.unavailable("the ImageNet sample is not in ../shared/data")
    return folder


@pytest.fixture
def gcs(tmp_path, monkeypatch):
    """Sends every gs:// request, of this process and of those that it starts, to a fake on loopback."""
    if not shutil.which("openssl"):
        helpers.unavailable("openssl is needed for the fake bucket's certificate")
    with fake_gcs.FakeGcs(tmp_path) as server:
        monkeypatch.delenv("NO_PROXY", raising=False)
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        yield server
        server.shutdown()
