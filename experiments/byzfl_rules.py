"""ByzFL's rules, to set beside fedtemper's. Install it with `pip install --no-deps byzfl==0.0.11`."""

import importlib
import importlib.util
import sys

from fedtemper.seeding import seed_global_rng


def load(part):
    """Its aggregators or attacks alone: the package's own __init__ imports torchvision."""
    if "byzfl" not in sys.modules:
        sys.modules["byzfl"] = importlib.util.module_from_spec(importlib.util.find_spec("byzfl"))
    return importlib.import_module(f"byzfl.{part}")


def best(updates, weights, tolerate):
    """Adaptive clipping and then the covariance filter, which did best of six on held-out images."""
    rules = load("aggregators")
    with seed_global_rng(0):  # its power iteration starts at random
        return rules.CAF(tolerate)(rules.ARC(tolerate)(updates.clone()))
