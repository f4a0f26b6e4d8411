"""A private step on 4,096 colour images at 32x32, on `tempernet-private` and without an adversary."""

import torch
from common import DEVICE, random_images, round_seconds, seconds

from fedtemper.data.dataset import to_pixels
from fedtemper.models import tempernet

IMAGES, PASS = 4096, 128


def _ours(precision):
    elapsed, images = round_seconds(
        random_images(2 * IMAGES),
        dp_epsilon=8,
        epsilon=0,
        round_images=IMAGES,
        partition="iid",
        clients=2,
        precision=precision,
    )
    return images / elapsed, "with whitening, secret noise and the server's step"


def fedtemper():
    return _ours("auto")


def fedtemper_float32():
    return _ours("float32")


def _opacus(mode, in_bfloat16=False):
    from opacus import PrivacyEngine

    network = tempernet.build_private((3, 32, 32), 10).to(DEVICE)
    for block in network.modules():  # Opacus would otherwise fall back on its slow path for these
        if isinstance(block, tempernet.Residual):
            gain = block.gain.detach()
            del block.gain
            block.gain = gain
    stored, labels = random_images(IMAGES)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(stored, labels), PASS)
    criterion = torch.nn.CrossEntropyLoss()
    private = PrivacyEngine().make_private(
        module=network,
        optimizer=torch.optim.SGD(network.parameters(), 0.1),
        data_loader=loader,
        criterion=criterion,
        noise_multiplier=1,
        max_grad_norm=1,
        poisson_sampling=False,
        grad_sample_mode=mode,
    )
    model, optimizer = private[:2]
    loss_of = private[2] if mode == "ghost" else criterion

    def step():
        for start in range(0, IMAGES, PASS):
            optimizer.signal_skip_step(start + PASS < IMAGES)
            with torch.autocast(DEVICE, torch.bfloat16, enabled=in_bfloat16):
                logits = model(to_pixels(stored[start : start + PASS]).to(DEVICE))
            loss_of(logits.float(), labels[start : start + PASS].to(DEVICE)).backward()
            optimizer.step()
            optimizer.zero_grad()

    step()
    return IMAGES / seconds(step), ""


def opacus_hooks():
    return _opacus("hooks")


def opacus_ghost():
    return _opacus("ghost")


def opacus_hooks_bfloat16():
    return _opacus("hooks", in_bfloat16=True)


def opacus_ghost_bfloat16():
    return _opacus("ghost", in_bfloat16=True)
