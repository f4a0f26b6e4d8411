"""A private run's guarantee, for result.json and in plain words."""

import math
from collections.abc import Mapping
from typing import Any

from fedtemper.config.settings import Settings
from fedtemper.privacy.accounting import SampledGaussian, compute_dp_epsilon

COVERED_FILES = ["model.safetensors", "checkpoint.safetensors", "best.safetensors", "model.onnx"]


def build_privacy_record(planned: Mapping[str, Any], settings: Settings) -> dict[str, Any]:
    """Return the `privacy` entry of result.json from the values of a `PrivacyConfig`."""
    public = [
        "which images are held out, and each client's number of images and patients",
        "the class names, the image size, and the window and rough brightness of high-bit-depth images",
        *(["the starting weights"] if settings.init or settings.pretrained else []),
        *(["the validation images, which chose the round and the calibration"] if settings.calibrate else []),
    ]
    return {
        **{
            name: planned[name]
            for name in ("delta", "unit", "noise_multiplier", "sampling_rate", "is_seeded")
        },
        "epsilon": None if planned["is_seeded"] else planned["epsilon"],
        "replacement_epsilon": None if planned["is_seeded"] else compute_replacement_epsilon(planned),
        "rounds": planned["rounds"],
        "covers": [] if planned["is_seeded"] else COVERED_FILES,
        "taken_as_public": public,
        "other_releases": ["metrics on the held-out images, without noise"],
    }


def compute_replacement_epsilon(planned: Mapping[str, Any]) -> float:
    """Return the DP epsilon for replacing one unit by another, which leaves the public sizes unchanged."""
    rounds = SampledGaussian(planned["sampling_rate"], planned["noise_multiplier"], planned["rounds"])
    return compute_dp_epsilon((rounds,), planned["delta"], replaces_unit=True)


def format_guarantee(privacy: Mapping[str, Any]) -> str:
    if privacy["is_seeded"]:
        return "This run is NOT private: under --dp-seeded, anybody with the seed can take the noise out."
    epsilon = math.ceil(100 * privacy["epsilon"]) / 100
    return (
        f"The model is differentially private for each training {privacy['unit']}, at DP epsilon "
        f"{epsilon:g} and delta {privacy['delta']:.2g}: adding or removing one changes the chance of any "
        f"conclusion from it at most {math.ceil(math.exp(epsilon)):,}-fold, but for a chance of delta. For "
        f"replacing one, the DP epsilon is {math.ceil(100 * compute_replacement_epsilon(privacy)) / 100:g}."
    )


def format_coverage(record: Mapping[str, Any]) -> str:
    """Return sentences on what the guarantee in `record` covers, or "" for a seeded run."""
    if not record["covers"]:
        return ""
    return (
        f"That covers the weights ({', '.join(record['covers'])}), and no other file, nor the report. "
        f"Taken to be public: {'; '.join(record['taken_as_public'])}. "
        f"Also released: {'; '.join(record['other_releases'])}."
    )
