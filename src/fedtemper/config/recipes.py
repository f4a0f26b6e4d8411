"""Named sets of defaults, for recipes and for the built-in data sets. No logic lives here."""

from typing import Any

Defaults = dict[str, Any]
PROBE_RECIPE = "probe"
DEFAULT_BACKBONE = "timm:vit_small_patch14_dinov2.lvd142m"

_BASELINE: Defaults = {"weight_decay": 2e-4}
_GAN_PAPER: Defaults = {
    "method": "plain",
    "model": "dcgan",
    "rounds": 500,
    "batch_size": 32,
    "learning_rate": 0.001,
    "augment": "none",
}

# What differs from the schema's defaults, which are the GEAR paper's training set-up.
RECIPES: dict[str, Defaults] = {
    "temper": {
        "method": "temper",
        "model": "auto",
        "aggregator": "gradient",
        "attack_steps": 1,
        "adaptive_attack": True,
        "calibrate": True,
        "epsilon_warmup": 0.2,
        "shift": 1 / 16,
        "shift_fill": "reflection",
    },
    # An undefended model fails on nearly every image, which a small sample shows.
    PROBE_RECIPE: {
        "method": "plain",
        "model": "auto",
        "finetune": "none",
        "aggregator": "gradient",
        "rounds": 1,
        "calibrate": True,
        "augment": "none",
        "attacks": ("pgd", "triage"),
        "samples": 32,
    },
    "gear": {"method": "gear", "weight_decay": 2e-3},
    "naivefat": {**_BASELINE, "method": "naivefat"},
    "fedpgd": {**_BASELINE, "method": "pgd"},
    "fedtrades": {**_BASELINE, "method": "trades"},
    "fedmart": {**_BASELINE, "method": "mart"},
    "calfat": {**_BASELINE, "method": "calfat"},
    "fedavg": {**_BASELINE, "method": "plain"},
    "gan-ensemble": {**_GAN_PAPER, "synthesis": "ensemble"},
    "gan-pooled": {**_GAN_PAPER, "synthesis": "pooled", "discriminator_start": False},
    "stratified": {**_GAN_PAPER, "sampling": "stratified"},
}

# What `temper` becomes under differential privacy. A full attack early on stops it learning.
PRIVATE: Defaults = {
    "method": "pgd",
    "adaptive_attack": False,
    "calibrate": False,
    "epsilon_warmup": 0.9,
    "shift": 0,
}

PRIVATE_PROBE: Defaults = {"calibrate": False, "rounds": 16}
TIMM_MODEL: Defaults = {"max_side": 224}
# What `temper` becomes on a pretrained backbone, and then also under attack, which costs five passes an
# image.
FINETUNING: Defaults = {"rounds": 100, "attacks": ("pgd", "triage"), "samples": 200}
ADVERSARIAL_FINETUNING: Defaults = {"max_side": 112, "epsilon_warmup": 0.3}
SMALL_RADIUS_FINETUNING: Defaults = {"adaptive_attack": False, "attack_step_size": 1.25}

# With flips, their model averages an image and its mirror.
MIRRORING_RECIPES = ("temper",)

BUILT_IN_DATA: dict[str, Defaults] = {
    "digits": {"epsilon": 0.1, "augment": "none"},
    "mnist": {"epsilon": 0.3, "augment": "shift"},
    "fashion-mnist": {"epsilon": 0.1, "augment": "shift-flip"},
    "cifar10": {"epsilon": 8 / 255, "augment": "shift-flip"},
    "cifar100": {"epsilon": 8 / 255, "augment": "shift-flip"},
    "svhn": {"epsilon": 8 / 255, "augment": "shift"},
}
L2_EPSILONS = {"mnist": 2.0, "fashion-mnist": 1.0}  # others have 0.5
NEVER_FLIPPED = ("digits", "mnist", "svhn")

# The GEAR authors' code augments CIFAR only, and their paper gives SVHN a penalty of its own.
RECIPE_ON_DATA: dict[tuple[str, str], Defaults] = {
    **{
        (recipe, data): {"augment": "none"}
        for recipe in ("gear", "naivefat", "fedpgd", "fedtrades", "fedmart", "calfat", "fedavg")
        for data in ("mnist", "fashion-mnist", "svhn")
    },
    ("gear", "svhn"): {"augment": "none", "weight_decay": 2e-4},
}

METHODS = {
    "temper": "fedtemper.methods.margin:Temper",
    "gear": "fedtemper.methods.margin:Gear",
    "calfat": "fedtemper.methods.margin:CalFat",
    "pgd": "fedtemper.methods.baselines:Pgd",
    "naivefat": "fedtemper.methods.baselines:NaiveFat",
    "trades": "fedtemper.methods.baselines:Trades",
    "mart": "fedtemper.methods.baselines:Mart",
    "smoothing": "fedtemper.methods.smoothing:Smoothing",
    "plain": "fedtemper.methods.baselines:Plain",
}

# What --aggregator chooses.
ALGORITHMS = {
    "gradient": "fedtemper.federation.algorithms.gradient:Gradient",
    "fedavg": "fedtemper.federation.algorithms.fedavg:FedAvg",
    "fedprox": "fedtemper.federation.algorithms.fedavg:FedProx",
    "scaffold": "fedtemper.federation.algorithms.scaffold:Scaffold",
}

MODELS = {
    "tempernet": "fedtemper.models.tempernet:build_base",
    "tempernet-small": "fedtemper.models.tempernet:build_small",
    "tempernet-grey": "fedtemper.models.tempernet:build_grey",
    "tempernet-medium": "fedtemper.models.tempernet:build_medium",
    "tempernet-large": "fedtemper.models.tempernet:build_large",
    "tempernet-private": "fedtemper.models.tempernet:build_private",
    "tempernet-ink": "fedtemper.models.tempernet:build_ink",
    "cnn": "fedtemper.models.classic:build_cnn",
    "mcmahan": "fedtemper.models.classic:build_mcmahan",
    "resnet18": "fedtemper.models.resnet:build_resnet18",
    "dcgan": "fedtemper.models.dcgan:build_classifier",
}
MODEL_NAMES = ("auto", *MODELS)

RULES = ("mean", "clip", "median", "trimmed-mean", "robust")
POISONS = ("sign-flip", "label-flip", "ipm", "alie", "backdoor", "evasive", "absent")
