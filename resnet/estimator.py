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


def _texts(value: Path | Iterable[Path] | None) -> list[str]:
    return [os.fspath(one) for one in ([value] if isinstance(value, str | os.PathLike) else value or ())]


def _images_in(inputs: Any) -> Iterator[ImageLike]:
    if isinstance(inputs, str | os.PathLike) and files.is_dir(folder := files.absolute(os.fspath(inputs))):
        return (files.join(folder, *inner.split("/")) for inner in reading.walk(folder))
    if isinstance(inputs, str | os.PathLike | bytes | Image.Image) or getattr(inputs, "ndim", 4) < 4:
        inputs = [inputs]
    firsts = (one[0] if isinstance(one, tuple) else one for one in inputs)
    return (one.numpy() if hasattr(one, "numpy") else one for one in firsts)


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
        if refused := [name for name in SCHEMA.having(Trait.COMMAND_LINE_ONLY) if name in settings]:
            raise UserError(
                f"{refused[0]} is for the command line. An Estimator's methods say what to do, and on what."
            )
        metrics = {}
        if callable(metric := settings.get("early_stopping_metric")):
            name = settings["early_stopping_metric"] = getattr(metric, "__name__", "metric").strip("<>")
            metrics = {name: metric}
        overrides = _texts(settings.pop("params_override", None))
        self._given = precedence.given_values(_texts(config_file), overrides, settings | {"model_dir": model_dir})
        self._job = Job(model_fn, metrics=metrics, has_settings_for_every_mode=True)
        self._loaded: tuple[object, RunnerPredictor] | None = None
        self.model_dir: str = self._given["model_dir"] or ""

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        try:
            with runtime.as_a_command(bool(self._given.get("verbose"))), waiting.never_exiting():
                yield
        except Stopped as stop:
            if stop.signal_number == signal.SIGINT:
                raise KeyboardInterrupt(str(stop)) from None
            raise

    def _run(self, values: Values, input_fns: dict[str, InputFn | None], **job: Any) -> Outcome:
        functions = {split: function for split, function in input_fns.items() if function is not None}
        given = Given(self._given | precedence.given_values([], [], values), has_input_fn=bool(functions))
        if functions:
            given = given.updated(data_dir=None)
        with self._calling():
            return command.run(given, dataclasses.replace(self._job, input_fns=functions, **job))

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
        for name, count in {"steps": steps, "max_steps": max_steps}.items():
            if count is not None and not (isinstance(count, int | np.integer) and count > 0):
                raise UserError(f"{name} must be a whole number above 0, not {count!r}.")
        counts = {"steps": steps and int(steps), "max_steps": max_steps and int(max_steps)}
        self._run({"mode": "train"}, {"train": input_fn}, hooks=list(hooks), **counts)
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
        input_fns = {"train": train_input_fn, self._given.get("eval_split") or "validation": eval_input_fn}
        return self._run({"mode": "train_and_eval"}, input_fns, hooks=list(hooks), returns_scores=True).metrics

    def _predictor(self) -> RunnerPredictor:
        """The model stays on its devices until the folder changes."""
        folders = self.model_dir, files.join(self.model_dir, "confidence")
        paths = [files.join(folder, name) for folder in folders for name in files.list_dir(folder)]
        state = [(path, files.stat(path)) for path in paths if path.endswith((".json", ".yaml"))]
        if self._loaded is None or self._loaded[0] != state:
            self._loaded = None
            with self._calling():
                given = Given(self._given).updated(mode="predict")
                self._loaded = state, command.predictor(given, dataclasses.replace(self._job, brings_images=True))
        return self._loaded[1]

    @property
    def class_names(self) -> tuple[str, ...]:
        """The order of a Prediction's probabilities."""
        return self._predictor().class_names

    def predict(self, inputs: Any, embedding: bool = False) -> Iterator[Prediction]:
        """For an image as `Predictor` takes it, a folder, an iterable of images, a Dataset or an input_fn.

        The iterator raises BadImageError at an image that cannot be read.
        """
        predictor, size = self._predictor(), self._given.get("predict_batch_size") or 32
        images = _images_in(inputs(Given(self._given).as_dict()) if callable(inputs) else inputs)

        def results() -> Iterator[Prediction]:
            for result in predictor.predict_many(images, embedding, size):
                if isinstance(result, BadImageError):
                    raise result
                yield result

        return results()

    def heat_map(self, image: ImageLike) -> Image.Image:
        """The image, lit where it speaks for the likeliest class."""
        return self._predictor().heat_map(image)

    def export_saved_model(
        self, export_dir: Path, formats: str | Sequence[str] | None = None, input_fn: InputFn | None = None
    ) -> str:
        """Returns the new version's path. `input_fn` may give the images that calibrate litert_int8."""
        values = {"mode": "export", "export_dir": export_dir} | ({} if formats is None else {"export_formats": formats})
        return self._run(values, {"train": input_fn}).export_path

    def __repr__(self) -> str:
        return f"Estimator({self.model_dir!r})"

    def _repr_html_(self) -> str:
        """A notebook shows the report, in a frame that keeps the two pages' styles apart."""
        if not files.exists(path := files.join(self.model_dir, page.FILE_NAME)):
            return f"<p>{html.escape(repr(self))} has no report yet.</p>"
        content = html.escape(files.read_bytes(path).decode())
        return (
            f'<iframe sandbox title="report" style="width: 100%; height: 40em; border: 0" srcdoc="{content}"></iframe>'
        )
