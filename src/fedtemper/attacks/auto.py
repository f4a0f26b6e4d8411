"""The stages of AutoAttack, run through pyautoattack for any class count from 2."""

from dataclasses import dataclass

from torch import Tensor, nn

from fedtemper.attacks.threat import ThreatModel
from fedtemper.host import silence_logger
from fedtemper.seeding import seed_global_rng
from fedtemper.tasks import MULTICLASS


@dataclass(frozen=True)
class AutoAttackStage:
    name: str
    max_image_count: int | None = None  # attack only this many of the still-correct images
    queries: int = 5000  # Square's

    def compute_robust_mask(
        self,
        model: nn.Module,
        images: Tensor,
        labels: Tensor,
        class_count: int,
        threat: ThreatModel,
        seed: int,
    ) -> Tensor:
        """Run this stage, and return a mask of the `images` that `model` still classifies correctly."""
        from pyautoattack import AutoAttack

        auto_attack = AutoAttack(
            model,
            norm=threat.norm.capitalize(),
            eps=threat.epsilon,
            seed=seed,
            device=images.device,
            version="standard",
        )
        auto_attack.attacks_to_run = [self.name]
        auto_attack.apgd_targeted.n_target_classes = auto_attack.fab.n_target_classes = min(
            9, class_count - 1
        )
        auto_attack.square.n_queries = self.queries
        # It reseeds the global generator, and its checks repeat ours for every batch.
        with seed_global_rng(seed), silence_logger("auto-attack"):
            adversarial, _ = auto_attack.run_standard_evaluation(
                images.contiguous(), labels, batch_size=len(images)
            )
        return MULTICLASS.is_correct(model(adversarial), labels)


def get_attack_suite(name: str, class_count: int) -> tuple[str, list[AutoAttackStage]]:
    """Return the label and stages of "autoattack", or of its cheaper subset "apgd"."""
    # The DLR loss needs three classes, and its targeted form four.
    apgd = [AutoAttackStage("apgd-ce")]
    if class_count >= 3:
        apgd.append(AutoAttackStage("apgd-t" if class_count > 3 else "apgd-dlr"))
    stages = (
        [*apgd, AutoAttackStage("square", max_image_count=100)]
        if name == "apgd"
        else [*apgd, AutoAttackStage("fab-t"), AutoAttackStage("square")]
    )
    parts = ", ".join(stage.name.upper() for stage in stages[:-1])
    if name == "apgd":
        return f"AutoAttack stand-in ({parts}; Square on 100 survivors)", stages
    return (
        "AutoAttack" if class_count > 3 else f"AutoAttack for {class_count} classes ({parts}, Square)"
    ), stages
