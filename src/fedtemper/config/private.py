"""Defaults and constraints of the settings under differential privacy."""

from fedtemper.config.recipes import METHODS, PRIVATE, Defaults
from fedtemper.config.settings import Settings
from fedtemper.errors import UsageError

_LARGE_RADIUS = 0.2  # usable only on binary images such as MNIST


def is_large_radius(norm: str, epsilon: float) -> bool:
    return norm == "linf" and epsilon >= _LARGE_RADIUS


def get_private_defaults(norm: str, epsilon: float) -> Defaults:
    """Return the private recipe's defaults.

    The attack is not adaptive, so a large `epsilon` gets more steps.
    """
    return PRIVATE | ({"attack_steps": 3} if is_large_radius(norm, epsilon) else {"attack_step_size": 1.2})


def validate_private_settings(settings: Settings) -> None:
    """Raise `UsageError` for each of `settings` that would invalidate the privacy guarantee."""
    if not settings.dp_epsilon:
        if settings.dp_delta or settings.dp_seeded:
            raise UsageError("--dp-delta and --dp-seeded need a --dp-epsilon.")
        return
    violations = [
        (settings.aggregator != "gradient", "local steps are not accounted for", "Use --aggregator gradient"),
        (settings.method == "naivefat", "NaiveFAT's share couples images", "Use --method pgd"),
        (settings.method not in METHODS, "a custom method may couple images", "Use a built-in --method"),
        (
            settings.adaptive_attack,
            "the adaptive attack inspects training images",
            "Set --attack-steps instead",
        ),
        (settings.synthesis != "none", "synthetic images carry real ones", "Leave --synthesis out"),
        (
            settings.batch_norm == "batch",
            "batch statistics couple images",
            "Use --batch-norm group or frozen",
        ),
        (settings.sampling != "all", "all units must weigh the same", "Leave --sampling out"),
        (bool(settings.class_balance), "all units must weigh the same", "Leave --class-balance out"),
        (settings.participation < 1, "units are sampled, and not clients", "Leave --participation out"),
        (settings.poisoners > 0, "poisoners would see the others' updates", "Leave --poisoners out"),
        (bool(settings.folds), "every fold would spend the budget again", "Leave --folds out"),
        (
            bool(settings.weight_decay or settings.norm_penalty),
            "the server decays the weights",
            "Use --server-decay, with --weight-decay 0 and --norm-penalty 0",
        ),
    ]
    if result := [
        f"Under --dp-epsilon, {cause}. {remedy}." for is_given, cause, remedy in violations if is_given
    ]:
        raise UsageError("\n".join(result))
