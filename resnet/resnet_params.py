"""Every setting of the trainer: its type, default, limits and help. Each is also a flag."""

import dataclasses

from resnet import backbones
from resnet.architecture import BLOCKS_PER_STAGE, Architecture
from resnet.common.settings import Schema, Scope, setting
from resnet.head import Head

COMMAND, DEVICE, DATA, MODEL, RECIPE = Scope.COMMAND, Scope.DEVICE, Scope.DATA, Scope.MODEL, Scope.RECIPE
FAKE_DATA = ("fake", "null")
BUILT_IN_DATA = ("demo", "flowers", *FAKE_DATA)
_LENGTH = ("train_steps", "train_epochs", "train_batch_size")
_TUNING = ("optimizer", "enable_lars", "freeze", "unfreeze_epoch")
AUGMENTATIONS = (
    *("augment_name", "color_jitter", "random_erasing", "mixup_alpha", "cutmix_alpha", "repeated_augmentation"),
    *("random_shift", "train_image_sizes"),
)


@dataclasses.dataclass(frozen=True)
class Params:
    """The settings in force. The defaults written here are tensorflow/tpu's; `auto` ones apply to ImageNet only."""

    mode: str = setting(
        "train_and_eval", COMMAND, "What to do.", choices=("train", "eval", "train_and_eval", "predict", "export")
    )
    model_dir: str = setting(
        "",
        COMMAND,
        "The folder for checkpoints, settings, logs and results. Training resumes it. "
        "Eval and predict also take an export.",
    )
    export_dir: str = setting("", COMMAND, "Where numbered exports go. With it, training also exports when it ends.")
    checkpoint: str = setting(
        "latest",
        COMMAND,
        "What eval, predict and export use: latest, best or a step number.",
        auto="best for a run with early stopping, else latest",
    )
    eval_split: str = setting("validation", COMMAND, "The split to evaluate.", choices=("validation", "test"))
    eval_after_training: bool = setting(False, COMMAND, "With --mode=train, evaluate once at the end.")
    eval_timeout: float | None = setting(
        None,
        COMMAND,
        "Makes --mode=eval follow a running job, until it ends or no checkpoint comes for this many seconds.",
        at_least=0,
    )
    predict_input: str = setting(
        "", COMMAND, "An image, a folder (searched to any depth), a glob or TFRecords.", auto="the test split"
    )
    predict_top_k: int = setting(5, COMMAND, "Classes per row of predictions.csv, at most the class count.", at_least=1)
    predict_embeddings: bool = setting(False, COMMAND, "Also write embeddings.npy, with a row for each prediction.")
    num_test_images: int | None = setting(None, COMMAND, "Predict only the first so many images.", at_least=1)
    export_formats: tuple[str, ...] = setting(
        ("saved_model",),
        COMMAND,
        "What to export; or which format of an export eval and predict use.",
        choices=("saved_model", "litert", "litert_float16", "litert_int8", "onnx", "keras"),
    )
    calibration_images: int = setting(200, COMMAND, "Training images that set the ranges of litert_int8.", at_least=1)
    list_backbones: bool = setting(False, COMMAND, "List the networks with their sizes, and exit.")
    verbose: bool = setting(False, COMMAND, "Show TensorFlow's own messages.")
    export_to_tpu: bool = setting(False, COMMAND, "Add a graph tagged serve,tpu to the SavedModel.")
    export_moving_average: bool = setting(
        False, COMMAND, "Export the moving average of the weights, which eval and predict use."
    )
    add_warmup_requests: bool = setting(False, COMMAND, "Add TF Serving warm-up requests to the export.")
    model_name: str = setting("resnet", COMMAND, "The model's name in warm-up requests.")
    inference_batch_sizes: tuple[int, ...] = setting(
        (8,), COMMAND, "Batch sizes of the warm-up requests.", at_least=1, at_most=4096
    )
    preview: bool = setting(
        False, COMMAND, "In place of training, write the schedule and a batch of images to MODEL_DIR/preview.html."
    )
    profile_every_n_steps: int = setting(0, COMMAND, "Steps between profiler traces. 0 takes none.", at_least=0)
    profile_every_n_secs: float = setting(0.0, COMMAND, "Seconds between profiler traces. 0 takes none.", at_least=0)
    tpu_profile_duration: int = setting(
        2000, COMMAND, "Length of a trace in milliseconds, on any device.", at_least=1, at_most=600_000
    )
    keep_profiles_max: int = setting(5, COMMAND, "Newest traces kept, within 1 GiB together.", at_least=1)
    profiler_service: str = setting(
        "", COMMAND, "Profiler services to trace, as HOST:PORT,...", auto="a remote TPU's workers, else this process"
    )
    eval_master: str = setting("", COMMAND, "Has no effect, as in tensorflow/tpu.")

    tpu: str = setting(
        "", DEVICE, "The TPU: local, grpc://HOST:PORT or a name.", auto="the one that the environment offers"
    )
    tpu_zone: str = setting("", DEVICE, "The zone of a named TPU.")
    gcp_project: str = setting("", DEVICE, "The project of a named TPU.")
    use_tpu: bool = setting(True, DEVICE, "Run on a TPU. Gives way to the hardware present.", auto="from the hardware")
    num_cores: int = setting(
        8, DEVICE, "Number of replicas. Gives way to the hardware present.", auto="from the hardware", at_least=1
    )
    logical_devices: int = setting(
        1, DEVICE, "Split the CPU into so many replicas, for testing.", at_least=1, at_most=64
    )
    connect_timeout: float = setting(1200.0, DEVICE, "Seconds to wait for a TPU or for the other workers.", above=0)
    jit_compile: bool = setting(
        False, DEVICE, "Compile the steps with XLA, as a TPU always does.", auto="true on a GPU"
    )
    tuned_cpu_kernels: bool = setting(
        False,
        DEVICE,
        "Use Winograd's 3x3 convolutions and our own wide batch norm where they are faster. Only rounding differs.",
        auto="true on a CPU without XLA",
    )
    grad_accum_steps: int = setting(
        1,
        DEVICE,
        "Parts in which each replica works through its batch.",
        auto="the fewest that fit in memory",
        at_least=1,
    )
    precision: str = setting(
        "bfloat16",
        DEVICE,
        "The type of activations. Weights stay float32, and float16 uses loss scaling.",
        auto="bfloat16 on a TPU or a recent GPU, float16 on an older GPU, float32 on a CPU",
        choices=("float32", "bfloat16", "float16"),
    )
    data_format: str = setting(
        "channels_last", DEVICE, "The layout of activations.", choices=("channels_last", "channels_first")
    )
    transpose_input: bool = setting(True, DEVICE, "Send batches to a TPU as HWCN.", auto="true on a TPU")
    iterations_per_loop: int = setting(
        1251, DEVICE, "Most steps per call of the compiled loop, which is also cut to two seconds' worth.", at_least=1
    )
    eval_batch_size: int = setting(1024, DEVICE, "Images per evaluation step.", auto="fits the machine", at_least=1)
    predict_batch_size: int = setting(1024, DEVICE, "Images per prediction step.", auto="eval_batch_size", at_least=1)
    num_parallel_calls: int = setting(8, DEVICE, "Images decoded at once.", auto="from the core count", at_least=1)
    use_cache: bool = setting(True, DEVICE, "Keep records, evaluation images and frozen layers' output in memory.")
    cache_memory_mb: int = setting(
        0, DEVICE, "The most memory for those caches, in MiB.", auto="a third of the free memory", at_least=0
    )
    skip_host_call: bool = setting(False, DEVICE, "Write no TensorBoard events for training steps.")
    use_async_checkpointing: bool = setting(False, DEVICE, "Write checkpoints while training goes on.")

    data_dir: str = setting(
        "",
        DATA,
        "A folder or glob of TFRecords; a folder of images by class, split or not, or with a labels.csv; "
        "demo (built in); flowers (downloaded once); fake or null (constant tensors, for timing).",
        words=("null",),
    )
    num_train_images: int = setting(1281167, DATA, "Images per epoch of the schedule.", auto="counted", at_least=1)
    num_eval_images: int = setting(50000, DATA, "Evaluate only the first so many images.", auto="all", at_least=1)
    label_offset: int | None = setting(
        None, DATA, "The label of the first class in TFRecords.", auto="from the records' layout", at_least=0
    )
    validation_split: float = setting(
        0.1, DATA, "The share held out for validation, where the data has no such split.", at_least=0, below=1
    )
    test_split: float = setting(
        0.1, DATA, "The share of an unsplit image folder held out for test.", at_least=0, below=1
    )
    split_seed: int = setting(0, DATA, "Decides which images of a folder are held out.", at_least=0)

    backbone: str = setting(
        backbones.RESNET, MODEL, "resnet, or a Keras Applications model such as Xception. See --list_backbones."
    )
    resnet_depth: int = setting(50, MODEL, "Layers.", choices=tuple(BLOCKS_PER_STAGE))
    width_multiplier: float = setting(1.0, MODEL, "Scales a ResNet's channels, in multiples of 8.", above=0, at_most=8)
    pre_activation: bool = setting(False, MODEL, "Put batch norm and ReLU before the convolutions (ResNet v2).")
    resnet_variant: str = setting(
        "tpu",
        MODEL,
        "Whose details to follow: the padding of the stem's pooling, and the first shortcut of ResNet-18 and -34.",
        choices=("tpu", "torchvision"),
    )
    num_label_classes: int = setting(1000, MODEL, "Number of classes.", auto="from the data", at_least=2)
    class_names: tuple[str, ...] = setting(
        (), MODEL, "A list, or a file with one name a line, for records that carry none.", auto="from the data"
    )
    norm_act_layer: str = setting(
        "bn_relu",
        MODEL,
        "Batch norm with ReLU, or an EvoNorm, which needs pre_activation.",
        choices=("bn_relu", "evonorm_b0", "evonorm_s0"),
    )
    use_resnetd_stem: bool = setting(False, MODEL, "ResNet-D's stem: three 3x3 convolutions for the 7x7 one.")
    resnetd_shortcut: bool = setting(False, MODEL, "ResNet-D's shortcut: average pooling in place of a stride.")
    replace_stem_max_pool: bool = setting(False, MODEL, "A 3x3 convolution with stride 2 for the stem's pooling.")
    small_image_stem: bool = setting(False, MODEL, "A 3x3 stem with no stride and no pooling, for about 32 px.")
    se_ratio: float | None = setting(
        None, MODEL, "Squeeze-and-excitation in each block, with this share of its channels.", at_least=0, at_most=1
    )
    head_stages: tuple[int, ...] = setting(
        (4,),
        MODEL,
        "The stages whose pooled output the head reads, side by side. It must have 4.",
        at_least=1,
        at_most=4,
    )
    head_pooling: str = setting(
        "avg", MODEL, "How a feature map becomes a vector.", choices=("avg", "max", "avg_max", "flatten")
    )
    head_layers: tuple[str, ...] = setting(
        (),
        MODEL,
        "Layers between the pooling and the logits: dense:UNITS (with ReLU), dense:UNITS:ACTIVATION, dropout:RATE, "
        "batch_norm, layer_norm.",
    )
    quantization_aware: bool = setting(False, MODEL, "Round weights and activations to 8 bits, as litert_int8 does.")

    resnet_checkpoint: str = setting(
        "",
        RECIPE,
        "Start weights: a hub name such as timm/resnet50.a1_in1k, a safetensors file, a TF1 checkpoint or its folder, "
        "or a model folder; for a Keras backbone, imagenet (Keras's download) or an .h5 or .keras file. "
        "Without training it serves eval, predict and export as it is.",
    )
    seed: int = setting(0, RECIPE, "Decides the first weights, the data order and every crop.", at_least=0, below=2**31)
    train_epochs: float | None = setting(
        None, RECIPE, "Length of the run in epochs. Clears train_steps.", auto="from the data", above=0
    )
    train_steps: int = setting(
        112590, RECIPE, "The step at which training ends. Clears train_epochs.", auto="from train_epochs", at_least=1
    )
    min_train_steps: int = setting(0, RECIPE, "Lengthens a run of train_epochs on few images to this.", at_least=0)
    train_batch_size: int = setting(1024, RECIPE, "Images per training step.", auto="fits the machine", at_least=1)
    optimizer: str = setting(
        "momentum",
        RECIPE,
        "Nesterov momentum with L2, Adam with decoupled decay, or LARS or LAMB for large batches.",
        auto="lars with enable_lars; adamw for fine-tuning, unless base_learning_rate or momentum is given; "
        "else momentum",
        choices=("momentum", "adamw", "lars", "lamb"),
        follows=("enable_lars",),
    )
    enable_lars: bool = setting(False, RECIPE, "The same as optimizer=lars.")
    poly_rate: float = setting(0.0, RECIPE, "LARS's peak rate. 0 takes tensorflow/tpu's for the batch.", at_least=0)
    base_learning_rate: float = setting(
        0.1,
        RECIPE,
        "The peak rate at batch 256. It is scaled linearly with the batch.",
        auto="0.1 from scratch with momentum; else from the optimizer and what is frozen",
        above=0,
        follows=_TUNING,
    )
    lr_schedule: str = setting(
        "step",
        RECIPE,
        "After the warm-up: a tenth of the rate at 30/90, 60/90 and 80/90 of the run; a cosine; a square that ends "
        "with the run; or lr_decay_per_epoch.",
        auto="poly with LARS, step for ImageNet, else cosine",
        choices=("step", "cosine", "poly", "exponential"),
        follows=("enable_lars",),
    )
    warmup_epochs: float | None = setting(
        None, RECIPE, "Length of the warm-up.", auto="5/90 of the run; with LARS, from the batch", at_least=0
    )
    hold_epochs: float = setting(0.0, RECIPE, "Epochs at the peak rate after the warm-up.", at_least=0)
    lr_decay_per_epoch: float = setting(0.8, RECIPE, "The exponential schedule's factor.", above=0, at_most=1)
    start_learning_rate: float = setting(
        0.0, RECIPE, "Where the warm-up starts. Not scaled with the batch.", at_least=0
    )
    min_learning_rate: float = setting(0.0, RECIPE, "What the decay tends to. Not scaled with the batch.", at_least=0)
    backbone_lr_factor: float = setting(1.0, RECIPE, "The backbone's rate, as a share of the head's.", above=0)
    layer_lr_decay: float = setting(
        1.0, RECIPE, "Each stage's rate, and the stem's, as a share of the next stage's.", above=0, at_most=1
    )
    clip_gradient_norm: float = setting(
        0.0,
        RECIPE,
        "Scales the gradients down to this norm. 0 leaves them.",
        auto="1 with lamb, else 0",
        at_least=0,
        follows=("optimizer", "enable_lars"),
    )
    momentum: float = setting(0.9, RECIPE, "Momentum, or the first beta of Adam and LAMB.", at_least=0, below=1)
    weight_decay: float = setting(
        1e-4,
        RECIPE,
        "L2 with momentum and lars, decoupled with adamw and lamb. Norms are spared; with lars and lamb, biases too.",
        auto="0.05 with adamw, 0.02 with lamb, else 0.0001",
        at_least=0,
        follows=("optimizer", "enable_lars"),
    )
    loss: str = setting(
        "cross_entropy",
        RECIPE,
        "The training loss. The binary one is the mean over the classes.",
        choices=("cross_entropy", "binary_cross_entropy"),
    )
    bce_target_threshold: float | None = setting(
        None,
        RECIPE,
        "With the binary loss, a class with more than this share of an image is present.",
        above=0,
        below=1,
    )
    class_weights: tuple[str, ...] = setting(
        (), RECIPE, "Each class's weight in the loss: balanced, a number for each class, or NAME:NUMBER for some."
    )
    label_smoothing: float = setting(
        0.0,
        RECIPE,
        "The share of each target spread over all classes.",
        auto="0.1 for fine-tuning, else 0",
        at_least=0,
        below=1,
    )
    bn_momentum: float = setting(0.9, RECIPE, "Decay of batch norm's moving statistics.", at_least=0, below=1)
    sync_batch_norm: bool = setting(False, RECIPE, "Take batch-norm statistics over all replicas, not over each.")
    bn_refresh_batches: int = setting(
        0,
        RECIPE,
        "Training batches on which batch-norm statistics are measured again before each checkpoint.",
        auto="0 for ImageNet, else 256 images' worth",
        at_least=0,
        follows=("train_batch_size",),
    )
    freeze: str = setting(
        "none",
        RECIPE,
        "The last part of the network that does not train.",
        auto="stage3 for fine-tuning on a CPU, else none",
        choices=("none", "stem", "stage1", "stage2", "stage3", "backbone"),
    )
    unfreeze_epoch: float | None = setting(None, RECIPE, "From this epoch on, every layer trains.", at_least=0)
    augment_while_frozen: bool = setting(
        True,
        RECIPE,
        "Augment while layers are frozen. Without it their output is computed once and kept.",
        auto="false if freeze is stage3 or backbone and no further augmentation is asked for",
        follows=("freeze", *AUGMENTATIONS),
    )
    input_pipeline: str = setting(
        "optimized",
        RECIPE,
        "basic is tensorflow/tpu's preprocessing on one thread, with no cache and no prefetch.",
        choices=("basic", "optimized"),
    )
    image_size: int = setting(224, RECIPE, "Side of the network's input.", at_least=8, at_most=4096)
    train_image_sizes: tuple[int, ...] = setting(
        (),
        RECIPE,
        "Sides to train at, each for an equal part of the run. Evaluation and the export keep image_size.",
        at_least=8,
        at_most=4096,
    )
    random_crop: bool = setting(True, RECIPE, "Train on random crops, not on the centre crop.")
    random_flip: bool = setting(True, RECIPE, "Mirror half of the training images.")
    min_crop_area: float = setting(
        0.08,
        RECIPE,
        "A random crop's least share of the image.",
        auto="0.08 for ImageNet, else 0.35",
        above=0,
        at_most=1,
    )
    train_resize: str = setting(
        "bilinear", RECIPE, "How the optimized pipeline resizes random crops.", choices=("bilinear", "bicubic")
    )
    fast_jpeg_decode: bool = setting(
        True, RECIPE, "The optimized pipeline decodes random crops with the fast DCT and plain chroma upsampling."
    )
    eval_resize: str = setting(
        "bicubic",
        RECIPE,
        "How the centre crop is resized.",
        auto="the start weights' own; bicubic for ImageNet; else antialiased_bicubic",
        choices=("bicubic", "antialiased_bicubic", "antialiased_bilinear"),
    )
    eval_crop_fraction: float | None = setting(
        None,
        RECIPE,
        "The centre crop's share of the short side.",
        auto="the start weights' own, else image_size / (image_size + 32)",
        above=0,
        at_most=1,
    )
    eval_flip: bool = setting(
        False, RECIPE, "Eval, predict and the export average each image's logits with its mirror's."
    )
    mean_rgb: tuple[float, ...] = setting(backbones.IMAGENET_MEAN, RECIPE, "Subtracted from pixels in 0..1.", length=3)
    stddev_rgb: tuple[float, ...] = setting(backbones.IMAGENET_STDDEV, RECIPE, "Divides the result.", length=3, above=0)
    steps_per_eval: int = setting(
        1251,
        RECIPE,
        "Steps between evaluations.",
        auto="an epoch, or a tenth of a run of many short ones",
        at_least=1,
        follows=_LENGTH,
    )
    log_step_count_steps: int = setting(
        64, RECIPE, "Steps between log rows.", auto="64, less in a short run", at_least=1, follows=_LENGTH
    )
    save_checkpoints_steps: int | None = setting(
        None, RECIPE, "Steps between checkpoints, beside those at evaluations and at the end.", at_least=1
    )
    save_checkpoints_secs: float = setting(300.0, RECIPE, "The longest time between checkpoints.", above=0)
    keep_checkpoint_max: int = setting(3, RECIPE, "Newest checkpoints kept beside the best; 0 keeps all.", at_least=0)
    early_stopping_patience: int | None = setting(
        None, RECIPE, "End the run after so many evaluations in a row with no gain.", at_least=1
    )
    early_stopping_metric: str = setting(
        "top_1_accuracy", RECIPE, "What must gain.", choices=("top_1_accuracy", "loss")
    )
    early_stopping_min_delta: float = setting(0.0, RECIPE, "A gain must be more than this.", at_least=0)
    augment_name: str | None = setting(
        None,
        RECIPE,
        "An augmentation policy: tensorflow/tpu's two, or timm's RandAugment (rand-mstd0.5-inc1).",
        choices=("randaugment", "autoaugment", "randaugment_timm"),
    )
    randaug_magnitude: int | None = setting(None, RECIPE, "RandAugment's strength.", auto="9", at_least=0, at_most=30)
    randaug_num_layers: int | None = setting(
        None, RECIPE, "RandAugment's operations per image.", auto="2", at_least=1, at_most=8
    )
    color_jitter: tuple[float, ...] = setting(
        (),
        RECIPE,
        "How far brightness, contrast and saturation vary about 1: three values, or one for all.",
        at_least=0,
    )
    random_shift: int = setting(0, RECIPE, "Move each image by up to so many pixels, over black.", at_least=0)
    random_erasing: float = setting(
        0.0, RECIPE, "The share of images in which a rectangle becomes noise.", at_least=0, at_most=1
    )
    mixup_alpha: float = setting(0.0, RECIPE, "Blend pairs of images, by a draw from Beta(alpha, alpha).", at_least=0)
    cutmix_alpha: float = setting(
        0.0, RECIPE, "Swap a square between pairs of images. With mixup too, each gets half of the batches.", at_least=0
    )
    repeated_augmentation: int = setting(
        1, RECIPE, "Use each image so many times in a row, each augmented anew. An epoch is no longer.", at_least=1
    )
    dropblock_groups: tuple[int, ...] = setting((), RECIPE, "Stages with DropBlock.", at_least=1, at_most=4)
    dropblock_keep_prob: float | None = setting(
        None,
        RECIPE,
        "DropBlock's keep rate in stage 4 at the end of the run. Each stage before drops a quarter as much.",
        auto="0.9",
        above=0,
        at_most=1,
    )
    dropblock_size: int = setting(7, RECIPE, "Side of a dropped block.", at_least=1)
    drop_connect_rate: float | None = setting(
        None,
        RECIPE,
        "Stochastic depth: a block of stage N is skipped at (N + 1) / 5 of this rate.",
        at_least=0,
        below=1,
    )
    dropout_rate: float | None = setting(None, RECIPE, "Dropout just before the logits.", at_least=0, below=1)
    moving_average_decay: float = setting(
        0.0, RECIPE, "Keep a moving average of the weights, for eval and predict. 0 keeps none.", at_least=0, below=1
    )
    target_sparsity: float = setting(
        0.0, RECIPE, "Prune this share of each kernel, the smallest weights first.", at_least=0, below=1
    )
    pruning_start: float = setting(0.0, RECIPE, "The share of the run after which pruning starts.", at_least=0, below=1)
    pruning_end: float = setting(
        0.6, RECIPE, "The share of the run at which it reaches its target.", above=0, at_most=1
    )
    pruning_frequency: int | None = setting(None, RECIPE, "Steps between prunings.", auto="20 prunings", at_least=1)
    prune_2_of_4: bool = setting(False, RECIPE, "Keep two of every four input channels' weights, from the first step.")
    weight_clusters: int | None = setting(
        None, RECIPE, "Let each kernel have only so many different values.", at_least=3, at_most=256
    )

    @property
    def prunes(self) -> bool:
        return bool(self.target_sparsity or self.prune_2_of_4)

    @property
    def compresses(self) -> bool:
        return self.prunes or bool(self.weight_clusters) or self.quantization_aware

    @property
    def calibrates(self) -> bool:
        return self.exports and "litert_int8" in self.export_formats

    @property
    def trains(self) -> bool:
        return self.mode in ("train", "train_and_eval")

    @property
    def evaluates(self) -> bool:
        return self.mode in ("eval", "train_and_eval") or (self.mode == "train" and self.eval_after_training)

    @property
    def profiles(self) -> bool:
        return bool(self.profile_every_n_steps or self.profile_every_n_secs)

    @property
    def exports(self) -> bool:
        return self.mode == "export" or (self.trains and bool(self.export_dir))

    @property
    def architecture(self) -> Architecture:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(Architecture)}
        return Architecture(**values)

    @property
    def head(self) -> Head:
        return Head(self.head_stages, self.head_pooling, self.head_layers)

    @property
    def takes_bgr(self) -> bool:
        return self.backbone != backbones.RESNET and backbones.find(self.backbone).takes_bgr

    @property
    def largest_image_size(self) -> int:
        return max((self.image_size, *self.train_image_sizes))

    def describe_network(self) -> str:
        return self.architecture.describe() if self.backbone == backbones.RESNET else self.backbone

    @property
    def steps_per_epoch(self) -> float:
        return self.num_train_images / self.train_batch_size


SCHEMA = Schema(Params, aliases={"resnet_size": "resnet_depth"})
