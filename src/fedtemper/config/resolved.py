"""Immutable configs of a run, with every automatic choice resolved.

A field has the name of the setting that it comes from, and None only where that means "no such thing".
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt

from fedtemper.config.types import (
    AboveZeroToOne,
    AlgorithmName,
    Attacks,
    NonNegative,
    Norm,
    OperatingPoint,
    OptimizerName,
    Positive,
    Prevalence,
    Schema,
    Views,
    ZeroToBelowOne,
)

Name = Annotated[str, Field(min_length=1, max_length=300)]
Grades = tuple[NonNegativeInt, ...]  # of each class in an ordinal task
Augmentation = Literal["none", "shift", "shift-flip"]
BatchNorm = Literal["batch", "frozen", "group"]
Synthesis = Literal["none", "pooled", "ensemble", "repeat"]
Dtype = Literal["float32", "bfloat16"]


class Config(Schema):
    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> Self:
        """Return the config with its fields taken from `values`, which may have more keys."""
        return cls(**{name: values[name] for name in cls.model_fields if name in values})

    @classmethod
    def from_settings(cls, settings: Schema, **defaults: Any) -> Self:
        """Return the config with its fields from `settings`, or from `defaults` where those are None."""
        values = dict(settings)
        return cls.from_values(values | {name: d for name, d in defaults.items() if values.get(name) is None})


def has_shifted_views(views: int, augment: str) -> bool:
    """Return whether test-time augmentation with `views` views needs shifts, and not only a flip."""
    return views > (2 if augment == "shift-flip" else 1)


class PartitionConfig(Config):
    """How a simulation partitions its images among clients."""

    partition: Literal["dirichlet", "iid", "one-class", "by-site"]
    partition_seed: NonNegativeInt
    clients: PositiveInt
    beta: Positive
    scarce_clients: NonNegativeInt
    scarce_fraction: AboveZeroToOne
    only_client: NonNegativeInt | None
    pool_clients: bool
    dp_epsilon: Positive | None = None  # then each patient is at one client


class ModelConfig(Config):
    """The network and its test-time augmentation."""

    model: Name
    seed: NonNegativeInt
    batch_norm: BatchNorm | None  # None if it has no such layers
    logit_scale: Positive
    norm: Norm  # that it was trained to resist
    views: Views
    augment: Augmentation


class MethodConfig(Config):
    """The training objective."""

    method: Name
    norm: Norm
    logit_scale: Positive
    margin: NonNegative
    sigma: Positive
    kl_weight: NonNegative | None  # None for the method's own
    adversarial_share: AboveZeroToOne
    share_of: Literal["batch", "clients"]
    grades: Grades | None = None


class ClientConfig(Config):
    """How a client turns the global weights into an update."""

    aggregator: AlgorithmName
    seed: NonNegativeInt
    round_images: PositiveInt
    learning_rate: Positive
    momentum: ZeroToBelowOne
    batch_size: PositiveInt
    local_epochs: PositiveInt
    local_steps: PositiveInt | None  # None to count in epochs
    mu: NonNegative
    weight_decay: NonNegative
    norm_penalty: NonNegative
    augment: Augmentation
    shift: ZeroToBelowOne
    shift_fill: Literal["black", "reflection"]
    batch_norm: BatchNorm | None
    synthesis: Synthesis
    class_balance: ZeroToBelowOne = 0
    distillation: NonNegative | None = None


class ScheduleConfig(Config):
    """Client selection and the training attack in each round."""

    seed: NonNegativeInt
    rounds: PositiveInt
    participation: AboveZeroToOne
    sampling: Literal["all", "stratified"]
    epsilon_warmup: ZeroToBelowOne
    attack_steps: NonNegativeInt
    attack_step_size: Positive | None  # None to follow the number of steps
    adaptive_attack: bool
    attacking_clients: AboveZeroToOne  # the fraction of them that trains adversarially
    secure_sum: bool


class ServerConfig(Config):
    """The server optimizer and the aggregation rule."""

    server_optimizer: OptimizerName
    server_rate: Positive
    server_decay: NonNegative
    pretrained: bool
    combine: Name = "mean"
    tolerate: NonNegativeInt = 0


class SynthesisConfig(Config):
    """Synthetic images at the clients."""

    synthesis: Synthesis
    seed: NonNegativeInt
    synthesis_clients: Literal["scarce", "all"]
    synthetic_share: Positive | None  # None to top up to a typical client
    gan_epochs: PositiveInt | None  # None to follow each client's size
    discriminator_start: bool


class EvaluationConfig(Config):
    """Monitoring during training, and the final attacks."""

    seed: NonNegativeInt
    eval_every: PositiveInt
    attacks: Attacks
    samples: PositiveInt


class DecisionConfig(Config):
    """Calibration and the operating point."""

    calibrate: bool
    operating_point: OperatingPoint
    positive_class: Name | None  # None unless the user or the names of two classes identify it
    prevalence: Prevalence | None  # None for that of the test images
    grades: Grades | None = None


class PrivacyConfig(Config):
    """Differential privacy. A round samples each unit at `sampling_rate`, and clips it to norm 1."""

    epsilon: NonNegative  # the DP epsilon, as accounted
    delta: Positive
    unit: Name  # patient, study, case, file group or image; several are joined by "or" where sites differ
    units: PositiveInt
    rounds: PositiveInt
    sampling_rate: AboveZeroToOne
    noise_multiplier: Annotated[float, Field(ge=0.1, le=1e4)]
    shares_noise: bool = True  # among the clients of a sum
    is_seeded: bool = False  # and so not private


class RuntimeConfig(Config):
    """Device, precision and parallelism. Each site has its own."""

    device: str
    precision: Dtype
    workers: PositiveInt
    threads: PositiveInt
    deterministic: bool
    compile: bool
