"""Opens the model folder that `teacher` names, and matches its classes to the student's."""

import dataclasses

from resnet.catalog import class_names, sizes
from resnet.common.base import console
from resnet.common.base.errors import UserError, some
from resnet.common.storage import checkpoints, files
from resnet.datasets.discovery import DataSet
from resnet.settings import checks, model_folder
from resnet.settings.params import FROM_PYTHON, SCHEMA, Params
from resnet.settings.resolution import resolve
from resnet.startup import provenance, start
from resnet.trained import origin as origins
from resnet.trained.origin import ModelFn
from resnet.training import distillation
from resnet.training.distillation import Teacher

_AS_THE_STUDENT = ("precision", "tuned_cpu_kernels")


def _classes(teacher: Params, student: Params) -> list[int]:
    if teacher.multi_label != student.multi_label:
        raise UserError(
            f"The teacher was trained {'with' if teacher.multi_label else 'without'} --multi_label. Match it."
        )
    try:
        found = class_names.label_map(student.class_names, student.num_label_classes, teacher.class_names, False)
    except class_names.OtherClassesError:
        raise UserError(
            f"The teacher must know each class of the data. {student.teacher} has {some(teacher.class_names)}, and the "
            f"data has {some(student.class_names)}."
        ) from None
    if len(found) < teacher.num_label_classes:
        console.notice(f"Only {len(found):,} of the teacher's {teacher.num_label_classes:,} classes are taught.")
    return found


def _opened(student: Params) -> Teacher:
    command = {"mode": "predict", "model_dir": student.teacher, "predict_input": FROM_PYTHON}
    settings = resolve(command, facts := start.folder_facts(SCHEMA.build(command)))
    origin = origins.find(settings, facts)
    own, side = origin.applied_to(settings).params, student.teacher_image_size
    size = sizes.with_long_side(own.image_size, side) if side else own.image_size
    if size != own.image_size and own.head_pooling == "flatten":
        raise UserError("The teacher's head is tied to its own image size. Drop teacher_image_size.")
    devices = {name: getattr(student, name) for name in _AS_THE_STUDENT}
    own = dataclasses.replace(own, image_size=size, train_image_sizes=(), sync_batch_norm=False, **devices)
    checks.refuse_conflicts(own, {})
    console.titled([("Teacher", f"{student.teacher}, step {origin.step:,}: {own.describe_network()} at {own.pixels}")])
    return Teacher(own, checkpoints.model_weights(origin.arrays, averaged=True), _classes(own, student))


def joined_to(model_fn: ModelFn | None, params: Params, data: DataSet, first_step: int) -> ModelFn | None:
    """The user's `model_fn`, and then the teacher. A run that has ended no longer needs one."""
    if not params.teacher or (first_step >= params.train_steps and not params.is_dry_run):
        return model_fn
    if not files.exists(files.join(params.teacher, model_folder.FILE_NAME)):
        raise UserError(f"teacher {params.teacher} is not a model folder: it has no {model_folder.FILE_NAME}.")
    teacher = _opened(params)
    for split in ("validation", "test"):
        if count := provenance.seen_by(params.teacher, data, split):
            console.warning(f"The teacher was trained on {count:,} of these {split} images, so that score is too high.")
    return lambda spec: distillation.taught(model_fn(spec) if model_fn else spec, params, teacher)
