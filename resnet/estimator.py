"""The Estimator: a model folder with its settings, and a method for each mode. See docs/python.md."""

import contextlib
import dataclasses
import html
import os
import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image

from resnet.common.base import runtime, waiting
from resnet.common.base.errors import Stopped, UserError
from resnet.common.config.schema import Values
from resnet.common.storage import files
from resnet.images import reading
from resnet.modes import command
from resnet.predictor import BadImageError, ImageLike, Prediction, RunnerPredictor
from resnet.report import page
from resnet.settings import precedence
from resnet.settings.params import SCHEMA, Given
from resnet.settings.traits import Trait
from resnet.startup.context import Outcome
from resnet.startup.job import Hook, Job

Path = str | os.PathLike[str]
InputFn = Callable[[dict[str, Any]], Any]  # From the settings to an unbatched tf.data.Dataset of (image, label).
_DEFAULT_PREDICT_BATCH_SIZE = 32


def _as_strings(value: Path | Iterable[Path] | None) -> list[str]:
    """Returns none, one or several paths as a list."""
    if isinstance(value, str | os.PathLike):
        return [os.fspath(value)]
    return [os.fspath(path) for path in value or ()]


def _is_single_image(inputs: Any) -> bool:
    if isinstance(inputs, str | os.PathLike | bytes | Image.Image):
        return True
    return hasattr(inputs, "ndim") and inputs.ndim < 4


def _image_of(example: Any) -> Any:
    """Returns an example without its label, if it has one, and a tensor as an array."""
    image = example[0] if isinstance(example, tuple) else example
    return image.numpy() if hasattr(image, "numpy") else image


def _images_in(inputs: Any) -> Iterator[ImageLike]:
    if isinstance(inputs, str | os.PathLike):
        path = files.absolute(os.fspath(inputs))
        if files.is_dir(path):
            return (files.join(path, *relative.split("/")) for relative in reading.walk(path))
    examples = [inputs] if _is_single_image(inputs) else inputs
    return map(_image_of, examples)


def _checked_step_count(name: str, count: int | None) -> int | None:
    if count is None:
        return None
    if not isinstance(count, int | np.integer) or count <= 0:
        raise UserError(f"{name} must be a whole number above 0, not {count!r}.")
    return int(count)


class Estimator:
    """`settings` are the command line's, and win over `config_file`, which wins over the model folder's own.

    All its state is in `model_dir`, so any call may be followed by a command there, or the other way round.
    """

    def __init__(
        self,
        model_dir: Path,
        config_file: Path | Sequence[Path] | None = None,
        model_fn: Callable[[Any], Any] | None = None,
        **settings: Any,
    ) -> None:
        for name in SCHEMA.having(Trait.COMMAND_LINE_ONLY):
            if name in settings:
                raise UserError(f"{name} is for the command line. An Estimator's methods say what to do, and on what.")
        metrics = {}
        metric = settings.get("early_stopping_metric")
        if callable(metric):
            metric_name = getattr(metric, "__name__", "metric").strip("<>")
            settings["early_stopping_metric"] = metric_name
            metrics[metric_name] = metric
        overrides = _as_strings(settings.pop("params_override", None))
        self._given = precedence.given_values(_as_strings(config_file), overrides, settings | {"model_dir": model_dir})
        self._job = Job(model_fn, metrics=metrics, has_settings_for_every_mode=True)
        self._loaded_predictor: RunnerPredictor | None = None
        self._folder_when_loaded: object = None
        self.model_dir: str = self._given["model_dir"] or ""

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        """Runs a command as a library should: it never exits the process, and Ctrl-C is a KeyboardInterrupt."""
        try:
            with runtime.as_a_command(bool(self._given.get("verbose"))), waiting.never_exiting():
                yield
        except Stopped as stop:
            if stop.signal_number == signal.SIGINT:
                raise KeyboardInterrupt(str(stop)) from None
            raise

    def _run(self, values: Values, input_fns: dict[str, InputFn | None], **job_fields: Any) -> Outcome:
        """Runs a command with `values` over the settings. `input_fns` are by split, and replace data_dir."""
        functions = {split: function for split, function in input_fns.items() if function is not None}
        given = Given(self._given | precedence.given_values([], [], values), has_input_fn=bool(functions))
        if functions:
            given = given.updated(data_dir=None)
        job = dataclasses.replace(self._job, input_fns=functions, **job_fields)
        with self._calling():
            return command.run(given, job)

    def train(
        self,
        input_fn: InputFn | None = None,
        steps: int | None = None,
        max_steps: int | None = None,
        hooks: Sequence[Hook] = (),
    ) -> "Estimator":
        """Makes `steps` more steps, or trains up to step `max_steps`; with neither, to the end of the recipe."""
        if steps is not None and max_steps is not None:
            raise UserError("Give steps or max_steps, not both.")
        steps = _checked_step_count("steps", steps)
        max_steps = _checked_step_count("max_steps", max_steps)
        self._run({"mode": "train"}, {"train": input_fn}, hooks=list(hooks), steps=steps, max_steps=max_steps)
        return self

    def evaluate(self, input_fn: InputFn | None = None, split: str = "validation") -> dict[str, Any]:
        """Returns what eval_results.json holds. `split` is validation or test."""
        split = SCHEMA.fields["eval_split"].parse(split)
        return self._run({"mode": "eval", "eval_split": split}, {split: input_fn}).metrics

    def train_and_evaluate(
        self, train_input_fn: InputFn | None = None, eval_input_fn: InputFn | None = None, hooks: Sequence[Hook] = ()
    ) -> dict[str, Any]:
        """Returns the metrics of the checkpoint that the other methods will use, or the means of the folds."""
        if (train_input_fn is None) != (eval_input_fn is None):
            raise UserError("Give both train_input_fn and eval_input_fn, or neither.")
        eval_split = self._given.get("eval_split") or "validation"
        input_fns = {"train": train_input_fn, eval_split: eval_input_fn}
        return self._run({"mode": "train_and_eval"}, input_fns, hooks=list(hooks), returns_scores=True).metrics

    def _folder_state(self) -> object:
        """Returns a value that changes whenever the folder's checkpoints, settings or fitted values do."""
        state = []
        for folder in (self.model_dir, files.join(self.model_dir, "confidence")):
            for name in files.list_dir(folder):
                if name.endswith((".json", ".yaml")):
                    path = files.join(folder, name)
                    state.append((path, files.stat(path)))
        return state

    def _predictor(self) -> RunnerPredictor:
        """Returns the model, which stays on its devices until the folder changes."""
        state = self._folder_state()
        if self._loaded_predictor is None or self._folder_when_loaded != state:
            self._loaded_predictor = None  # Its memory is free before the next is built.
            job = dataclasses.replace(self._job, brings_images=True)
            with self._calling():
                given = Given(self._given).updated(mode="predict")
                self._loaded_predictor = command.predictor(given, job)
            self._folder_when_loaded = state
        return self._loaded_predictor

    @property
    def class_names(self) -> tuple[str, ...]:
        """The order of a Prediction's probabilities."""
        return self._predictor().class_names

    def predict(self, inputs: Any, embedding: bool = False) -> Iterator[Prediction]:
        """Returns an iterator with a Prediction for each image.

        `inputs` is an image as `Predictor` takes it, a folder, an iterable of images, a Dataset or an input_fn.
        The iterator raises BadImageError at an image that cannot be read.
        """
        predictor = self._predictor()
        batch_size = self._given.get("predict_batch_size") or _DEFAULT_PREDICT_BATCH_SIZE
        if callable(inputs):
            inputs = inputs(Given(self._given).as_dict())
        images = _images_in(inputs)

        def results() -> Iterator[Prediction]:
            for result in predictor.predict_many(images, embedding, batch_size):
                if isinstance(result, BadImageError):
                    raise result
                yield result

        return results()

    def heat_map(self, image: ImageLike) -> Image.Image:
        """Returns the image, lit where it supports the likeliest class."""
        return self._predictor().heat_map(image)

    def export_saved_model(
        self, export_dir: Path, formats: str | Sequence[str] | None = None, input_fn: InputFn | None = None
    ) -> str:
        """Returns the new version's path. `input_fn` may give the images that calibrate litert_int8."""
        values: Values = {"mode": "export", "export_dir": export_dir}
        if formats is not None:
            values["export_formats"] = formats
        return self._run(values, {"train": input_fn}).export_path

    def __repr__(self) -> str:
        return f"Estimator({self.model_dir!r})"

    def _repr_html_(self) -> str:
        """A notebook shows the report, in a frame that keeps the two pages' styles apart."""
        path = files.join(self.model_dir, page.FILE_NAME)
        if not files.exists(path):
            return f"<p>{html.escape(repr(self))} has no report yet.</p>"
        content = html.escape(files.read_bytes(path).decode())
        return (
            f'<iframe sandbox title="report" style="width: 100%; height: 40em; border: 0" srcdoc="{content}"></iframe>'
        )
