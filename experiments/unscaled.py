"""The GEAR paper's attacks on a `gear` model's logits without the scale that it trained at.

They are weaker than the built-in ones, and serve only to explain the paper's metrics.
"""

from functools import partial

from torch import Tensor

from fedtemper.attacks.ascent import Model
from fedtemper.attacks.standard import STANDARD_ATTACKS
from fedtemper.attacks.threat import ThreatModel
from fedtemper.methods.margin import Gear
from fedtemper.seeding import create_generator


def _unscaled(name: str, model: Model, images: Tensor, labels: Tensor, threat: ThreatModel) -> Tensor:
    rng = create_generator("unscaled", device=images.device)
    return STANDARD_ATTACKS[name](lambda x: model(x) / Gear.default_logit_scale, images, labels, threat, rng)


fgsm, bim, pgd = (partial(_unscaled, name) for name in ("fgsm", "bim", "pgd"))
