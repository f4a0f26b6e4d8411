"""Resolves each config of a run from the requested settings. Every automatic choice is made here."""

import math
from dataclasses import dataclass

from torch import nn

from fedtemper.attacks.threat import ThreatModel
from fedtemper.config.grades import resolve_grades
from fedtemper.config.image_format import ImageFormat
from fedtemper.config.private import is_large_radius
from fedtemper.config.recipes import MIRRORING_RECIPES
from fedtemper.config.resolved import (
    BatchNorm,
    ClientConfig,
    DecisionConfig,
    EvaluationConfig,
    MethodConfig,
    ModelConfig,
    PartitionConfig,
    PrivacyConfig,
    RuntimeConfig,
    ScheduleConfig,
    ServerConfig,
    SynthesisConfig,
)
from fedtemper.config.settings import Settings, SiteSettings
from fedtemper.errors import UsageError
from fedtemper.evaluation.evaluate import MONITORED_ATTACKS, MONITORED_IMAGES
from fedtemper.evaluation.positive_class import infer_positive_class, resolve_positive_class
from fedtemper.federation.algorithms import load_algorithm_class
from fedtemper.federation.messages import ClientSize
from fedtemper.federation.planning import Planner
from fedtemper.hardware import choose_precision, count_available_cores, resolve_device
from fedtemper.methods.base import Method
from fedtemper.models import batch_norm
from fedtemper.models.profile import ModelProfile
from fedtemper.models.tempernet import choose_tempernet
from fedtemper.privacy.planning import choose_round_units, plan_privacy
from fedtemper.synthesis.amounts import choose_synthetic_counts
from fedtemper.workers import choose_workers
from fedtemper.workflows.cuda_graphs import can_use_cuda_graphs, count_max_streams

_MONITORING_FRACTION = 0.03  # of the training time
_ROUND_IMAGES = 4000  # of 32x32 color images
_RATES_FOR_WEIGHTS = {"sgd": 1.0, "momentum": 1.0, "adam": 0.01, "muon": 0.25}
_RATES_FOR_GRADIENTS = {"sgd": 0.1, "momentum": 0.3, "adam": 0.003, "muon": 0.25}
_FINE_TUNING_FACTOR = 0.2
_MIN_FINETUNING_ROUND_IMAGES, _FINETUNING_ADAM_RATE = 128, 1e-3
# With it, the main holder of a class cannot outweigh the sites that have a few of its images.
_ROBUST_CLASS_BALANCE = 0.75


@dataclass(frozen=True)
class DataStatistics:
    """The statistics of the data that automatic choices depend on. A coordinator knows them too."""

    classes: tuple[str, ...]
    format: ImageFormat
    sizes: list[int]  # of the clients' training sets
    monitored_images: int
    has_validation: bool = False
    privacy_unit: str = "image"
    unit_count: int | None = None  # in training, if the unit is not the image


def resolve_partition_config(settings: Settings) -> PartitionConfig:
    return PartitionConfig.from_settings(settings, partition_seed=settings.seed)


def resolve_runtime_config(settings: Settings | SiteSettings) -> RuntimeConfig:
    """Return the device and precision for `settings`. The default is one worker that uses all cores."""
    device = resolve_device(settings.device)
    precision = choose_precision(device) if settings.precision == "auto" else settings.precision
    resolved = settings.model_copy(update={"device": str(device), "precision": precision})
    return RuntimeConfig.from_settings(
        resolved, workers=1, threads=count_available_cores(), compile=False, deterministic=False
    )


def resolve_method_config(settings: Settings, method: type[Method], classes: tuple[str, ...]) -> MethodConfig:
    grades = resolve_grades(settings, classes)
    return MethodConfig.from_settings(settings, logit_scale=method.default_logit_scale, grades=grades)


def resolve_schedule_config(settings: Settings, client_count: int, has_adversary: bool) -> ScheduleConfig:
    """Return the schedule, which has no attack steps unless the method `has_adversary` and
    epsilon is not 0.
    """
    only_some_clients_attack = settings.method == "naivefat" and settings.share_of == "clients"
    schedule = ScheduleConfig.from_settings(
        settings,
        attacking_clients=settings.adversarial_share if only_some_clients_attack else 1,
        secure_sum=settings.partition == "by-site" and client_count > 1,
    )
    return schedule if has_adversary and settings.epsilon else schedule.model_copy(update={"attack_steps": 0})


def resolve_decision_config(settings: Settings, classes: tuple[str, ...]) -> DecisionConfig:
    """Return the calibration settings, with the positive class if `settings` or `classes` identify it."""
    name = settings.positive_class
    if settings.positive_label and not name:
        name = infer_positive_class(classes) or classes[1]
    positive_class = resolve_positive_class(classes, name, settings.operating_point)
    return DecisionConfig.from_settings(settings, grades=resolve_grades(settings, classes)).model_copy(
        update={"positive_class": positive_class}
    )


def resolve_model_config(
    settings: Settings, data: DataStatistics, network: nn.Module, logit_scale: float, pretrained: bool
) -> ModelConfig:
    """Return the model's name, its treatment of BatchNorm and its test-time augmentation."""
    choices = {
        "model": choose_model(settings, data.format, sum(data.sizes)),
        "batch_norm": _choose_batch_norm(settings, network, pretrained),
    }
    is_mirrored = settings.recipe in MIRRORING_RECIPES and settings.augment == "shift-flip"
    return ModelConfig.from_settings(
        settings.model_copy(update=choices), logit_scale=logit_scale, views=2 if is_mirrored else 1
    )


def resolve_client_config(
    settings: Settings, data: DataStatistics, model: ModelConfig, attack_steps: int
) -> ClientConfig:
    """Return the client config, with the number of images in a round."""
    value_count, image_count = math.prod(data.format.shape), sum(data.sizes)
    if settings.finetune == "none":
        round_images = data.unit_count or image_count
        settings = settings.model_copy(update={"round_images": None})  # its sums take every image
    elif settings.dp_epsilon:
        round_images = choose_round_units(data.unit_count or image_count, value_count, attack_steps)
    else:
        has_two_passes = attack_steps > 0 or settings.method == "smoothing"
        round_images = choose_round_images(image_count, value_count, has_two_passes)
        if settings.finetune:
            round_images = min(round_images, max(_MIN_FINETUNING_ROUND_IMAGES, image_count // 8))
    is_balanced = settings.combine != "mean" and not (settings.dp_epsilon or is_trained_locally(settings))
    return ClientConfig.from_settings(
        settings.model_copy(update={"batch_norm": model.batch_norm}),
        round_images=round_images,
        shift_fill="black",
        class_balance=_ROBUST_CLASS_BALANCE if is_balanced else 0,
    )


def resolve_privacy_config(
    settings: Settings, data: DataStatistics, round_units: int
) -> PrivacyConfig | None:
    """Return the sampling rate and noise for `round_units` units a round, or None without `dp_epsilon`."""
    if not settings.dp_epsilon:
        return None
    return plan_privacy(
        settings.dp_epsilon,
        settings.dp_delta,
        data.unit_count or sum(data.sizes),
        round_units,
        settings.rounds,
        unit=data.privacy_unit,
        shares_noise=settings.secure_sum is not False,
        is_seeded=settings.dp_seeded,
    )


def resolve_server_config(
    settings: Settings,
    data: DataStatistics,
    round_images: int,
    privacy: PrivacyConfig | None,
    pretrained: bool,
) -> ServerConfig:
    """Return the server's optimizer, rate and weight decay, and the tolerance of its aggregation rule."""
    gradient_optimizer = "adam" if settings.finetune and not privacy else "muon"
    optimizer = settings.server_optimizer or ("sgd" if is_trained_locally(settings) else gradient_optimizer)
    if settings.finetune and optimizer == "adam":
        rate, decay = _FINETUNING_ADAM_RATE, 0.0
    elif privacy and optimizer == "muon":
        signal_to_noise = privacy.sampling_rate * privacy.units / privacy.noise_multiplier
        rate = min(0.12, 0.1 * (signal_to_noise / 5500) ** (1 / 3)) * (
            _FINE_TUNING_FACTOR if pretrained else 1
        )
        decay = 0.05
    else:
        rate = choose_server_rate(optimizer, is_trained_locally(settings), pretrained)
        # More epochs need more decay, against robust overfitting.
        epoch_count = settings.rounds * min(1, round_images / sum(data.sizes))
        decay = min(0.3, max(0.1, epoch_count / 400))
    return ServerConfig.from_settings(
        settings,
        server_optimizer=optimizer,
        server_rate=rate,
        server_decay=0 if pretrained or optimizer != "muon" else decay,
        pretrained=pretrained,
        tolerate=_choose_tolerate(settings, len(data.sizes)),
    )


def estimate_client_costs(
    settings: Settings, data: DataStatistics, client: ClientConfig, schedule: ScheduleConfig
) -> list[float]:
    """Return the number of real and synthetic images that each client trains on in round one."""
    synthetic_counts = choose_synthetic_counts(data.sizes, SynthesisConfig.from_settings(settings))
    sizes = list(map(ClientSize, data.sizes, synthetic_counts))
    planner = Planner(schedule, ThreatModel(0), load_algorithm_class(client.aggregator)(client), sizes)
    plans = planner.plan_round(1, schedule.attack_steps)
    return [plan.images * sizes[plan.client].total / sizes[plan.client].real for plan in plans]


def resolve_parallelism(
    settings: Settings, model_name: str, profile: ModelProfile, client_count: int, costs: list[float]
) -> RuntimeConfig:
    """Return the runtime config with workers and threads.

    They follow from `costs`, and never from timings.
    """
    runtime, core_count, workers = resolve_runtime_config(settings), count_available_cores(), settings.workers
    device, batch_size = runtime.device, settings.batch_size
    if can_use_cuda_graphs(device, model_name, settings.method, settings.aggregator, batch_size, profile):
        max_workers = min(client_count, count_max_streams(device, batch_size, profile))
        workers = min(workers or max_workers, max_workers)
    elif profile.draws_random_numbers or device != "cpu" or runtime.compile:
        workers = 1  # threads would share Dropout's generator, or the device
    elif not workers:
        slot_count = max(1, core_count // (settings.threads or 1))
        workers = choose_workers(costs, slot_count)
        if (
            settings.threads or 1
        ) > 1:  # an operation's threads spin-wait, so they must not be oversubscribed
            workers = min(workers, slot_count)
    return runtime.model_copy(
        update={"workers": workers, "threads": settings.threads or max(1, core_count // workers)}
    )


def resolve_evaluation_config(
    settings: Settings, data: DataStatistics, view_count: int, passes_per_round: float
) -> EvaluationConfig:
    """Return the evaluation config, with monitoring that costs little beside `passes_per_round`."""
    if settings.finetune == "none":
        return EvaluationConfig.from_settings(settings, eval_every=settings.rounds)
    image_count = data.monitored_images
    pass_count = min(image_count, MONITORED_IMAGES) + 10 * min(image_count, MONITORED_ATTACKS)
    interval = math.ceil(pass_count * view_count / passes_per_round / _MONITORING_FRACTION)
    return EvaluationConfig.from_settings(
        settings, eval_every=min(max(1, interval), math.ceil(settings.rounds / 10))
    )


def is_trained_locally(settings: Settings) -> bool:
    """Return whether clients take local steps, instead of sending one gradient."""
    return load_algorithm_class(settings.aggregator).trains_locally


def choose_model(settings: Settings, image_format: ImageFormat, train_images: int) -> str:
    """Return `settings.model`, or the built-in model that "auto" means for this data."""
    if settings.model != "auto":
        return settings.model
    if settings.dp_epsilon:
        return "tempernet-ink" if is_large_radius(settings.norm, settings.epsilon) else "tempernet-private"
    return choose_tempernet(image_format.shape, train_images)


def choose_round_images(train_images: int, image_values: int, has_two_passes: bool) -> int:
    """Return the images in an average round: all of a small set, and fewer for very small or large images."""
    ratio = image_values / (3 * 32 * 32)
    max_count = _ROUND_IMAGES * math.sqrt(min(ratio, 1 / ratio))
    if not has_two_passes:  # an image then costs about half as much
        max_count *= 2
    return round(min(train_images, max_count, max(1000, train_images / 6)))


def choose_server_rate(optimizer: str, trains_locally: bool, pretrained: bool) -> float:
    rate = (_RATES_FOR_WEIGHTS if trains_locally else _RATES_FOR_GRADIENTS)[optimizer]
    is_normalized = optimizer in ("adam", "muon")  # such a step ignores how small the update is
    return rate * _FINE_TUNING_FACTOR if pretrained and is_normalized else rate


def _choose_tolerate(settings: Settings, client_count: int) -> int:
    if settings.poisoners >= client_count:
        raise UsageError(f"--poisoners should be fewer than the clients ({client_count}).")
    if settings.combine == "mean":
        return 0
    tolerated = max(1, client_count // 5) if settings.tolerate is None else settings.tolerate
    if 2 * tolerated >= client_count:
        raise UsageError(
            f"No rule holds against {tolerated} of {client_count} clients. Lower --tolerate, or add clients."
        )
    return tolerated


def _choose_batch_norm(settings: Settings, network: nn.Module, pretrained: bool) -> BatchNorm | None:
    if not batch_norm.list_batch_norm_layers(network):
        return None
    is_replaceable = batch_norm.is_replaceable(network)
    if settings.batch_norm == "group" and not is_replaceable:
        raise UsageError("This model's BatchNorm layers are of a class of its own. Use --batch-norm frozen.")
    if settings.finetune in ("none", "head", "lora"):
        return "frozen"
    if settings.batch_norm or is_trained_locally(settings):
        return settings.batch_norm or "batch"
    return "group" if is_replaceable and not pretrained else "frozen"
