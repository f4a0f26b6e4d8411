"""The settings as keyword arguments, for editors. Written by tools/generate.py."""

from collections.abc import Sequence
from os import PathLike
from typing import Any, Literal, TypedDict


class InspectKeywords(TypedDict, total=False):
    data_dir: str | PathLike[str]
    validation: float | str
    test_fraction: float | str
    folds: int
    fold: int
    train_samples: int
    image_size: int | str | tuple[int, int]
    max_side: int
    channels: int
    window: str | tuple[float, float]
    file_column: str | int
    label_column: str | int
    site_column: str | int
    patient_column: str | int
    split_column: str | int
    subgroups: str | Sequence[str]
    label_case: Literal["refuse", "merge", "keep"]
    positive_label: str
    layout: str
    patients: bool
    patient_pattern: str
    blank_patients: Literal["separate", "above"]
    near_copies: bool
    keep_masks: bool


class EvaluateKeywords(InspectKeywords, total=False):
    data: Any
    norm: Literal["linf", "l2"]
    epsilon: float | str
    attacks: str | Sequence[Any]
    samples: int
    operating_point: str
    positive_class: str
    prevalence: float | str
    split: Literal["test", "validation", "all"]
    seed: int
    device: Any


class TrainKeywords(InspectKeywords, total=False):
    data: Any
    rounds: int
    clients: int
    partition: Literal["dirichlet", "iid", "one-class", "by-site"]
    beta: float | str
    partition_seed: int
    scarce_clients: int
    scarce_fraction: float | str
    participation: float | str
    sampling: Literal["all", "stratified"]
    only_client: int
    pool_clients: bool
    method: str | type
    norm: Literal["linf", "l2"]
    epsilon: float | str
    epsilon_warmup: float | str
    attack_steps: int
    attack_step_size: float | str
    adaptive_attack: bool
    margin: float | str
    logit_scale: float | str
    kl_weight: float | str
    adversarial_share: float | str
    share_of: Literal["batch", "clients"]
    sigma: float | str
    weight_decay: float | str
    norm_penalty: float | str
    augment: Literal["none", "shift", "shift-flip"]
    shift: float | str
    shift_fill: Literal["black", "reflection"]
    views: int
    aggregator: str
    secure_sum: bool
    server_optimizer: Literal["sgd", "momentum", "adam", "muon"]
    server_rate: float | str
    server_decay: float | str
    round_images: int
    class_balance: float | str
    learning_rate: float | str
    momentum: float | str
    batch_size: int
    local_epochs: int
    local_steps: int
    mu: float | str
    synthesis: Literal["none", "pooled", "ensemble", "repeat"]
    synthesis_clients: Literal["scarce", "all"]
    synthetic_share: float | str
    gan_epochs: int
    discriminator_start: bool
    model: Any
    finetune: Literal["none", "head", "lora", "full"]
    weights: str | PathLike[str]
    depth: int
    distillation: float | str
    init: str | PathLike[str]
    pretrained: bool
    batch_norm: Literal["batch", "frozen", "group"]
    task: Literal["multiclass", "ordinal"]
    class_order: str | Sequence[str]
    calibrate: bool
    operating_point: str
    positive_class: str
    prevalence: float | str
    dp_epsilon: float | str
    dp_delta: float | str
    dp_seeded: bool
    poisoners: int
    poison: Any
    combine: Any
    tolerate: int
    recipe: str
    out: str | PathLike[str]
    seed: int
    device: Any
    precision: Literal["auto", "float32", "bfloat16"]
    compile: bool
    workers: int
    threads: int
    deterministic: bool
    eval_every: int
    attacks: str | Sequence[Any]
    samples: int
    tracker: Literal["tensorboard", "mlflow"]
    report: bool
    show_images: bool
