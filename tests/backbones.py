"""Tiny timm models with seeded weights in a local file, and images that they can classify."""

import numpy as np
import timm
import torch
from safetensors.torch import save_file

CONVOLUTIONAL, TRANSFORMER = "test_resnet", "test_vit"


def write_weights(architecture=TRANSFORMER):
    """Return the settings that select `architecture` with weights from a file."""
    torch.manual_seed(0)
    model = timm.create_model(architecture)
    for parameter in model.parameters():
        if not parameter.any():  # such as the last gain of a residual block
            torch.nn.init.normal_(parameter, std=0.2)
    save_file(model.state_dict(), path := f"{architecture}.safetensors")
    return {"model": f"timm:{architecture}", "weights": path}


def make_tinted_images(count, seed=0, positive_fraction=0.5):
    """Return noisy color images whose class shifts the red channel, and their labels."""
    rng = np.random.default_rng(seed)
    labels = (np.arange(count) < positive_fraction * count).astype(int)
    images = rng.integers(0, 128, (count, 8, 8, 3)) + rng.integers(0, 32, (count, 1, 1, 3))
    images[..., 0] += 32 * labels[:, None, None]
    return images.astype(np.uint8), labels
