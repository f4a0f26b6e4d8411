"""A round of adversarial training: `cnn`, 32x32 colour, 5 clients at beta 0.1, batch 128, 10 attack steps."""

import copy

import numpy as np
import torch
import torch.nn.functional as F
from common import DEVICE, random_images, round_seconds, seconds, without_unused_imports
from torch import nn

from fedtemper.data.partition import partition_dirichlet

IMAGES = 50_000 if DEVICE == "cuda" else 1000
EPSILON, STEP, STEPS, BATCH = 8 / 255, 2 / 255, 10, 128
SGD = {"lr": 0.01, "momentum": 0.9, "weight_decay": 2e-3}


def fedtemper(precision="auto"):
    elapsed, images = round_seconds(random_images(IMAGES), recipe="gear", augment="none", precision=precision)
    return images / elapsed, ""


def fedtemper_float32():
    return fedtemper("float32")


def authors_cnn():
    layers = [
        nn.Conv2d(3, 128, 3),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(128, 128, 3),
        nn.ReLU(),
        nn.MaxPool2d(2),
    ]
    return nn.Sequential(*layers, nn.Conv2d(128, 128, 3), nn.ReLU(), nn.Flatten(), nn.Linear(2048, 10)).to(
        DEVICE
    )


def federated(train_client):
    """FedAvg around a peer's local epoch."""
    stored, labels = random_images(IMAGES)
    images = (stored.permute(0, 3, 1, 2) / 255).contiguous()
    parts = partition_dirichlet(labels.numpy(), 5, 0.1, np.random.default_rng(0))
    server = authors_cnn()

    def one_round():
        mean = dict.fromkeys(server.state_dict(), 0)
        for part in parts:
            model = copy.deepcopy(server)
            train_client(model, images[part], labels[part])
            for name, value in model.state_dict().items():
                mean[name] = mean[name] + value * len(part) / IMAGES
        server.load_state_dict(mean)

    train_client(copy.deepcopy(server), images[:BATCH], labels[:BATCH])
    return IMAGES / seconds(one_round), ""


def plain_loop(use_bfloat16=False):
    """With `use_bfloat16`, the loop uses autocast and the channels-last memory format, as fedtemper does."""
    memory_format = torch.channels_last if use_bfloat16 else torch.contiguous_format

    def train_client(network, images, labels):
        def model(inputs):
            with torch.autocast(DEVICE, torch.bfloat16, enabled=use_bfloat16):
                return network(inputs).float()

        network.to(memory_format=memory_format)
        images, labels = images.to(DEVICE, memory_format=memory_format), labels.to(DEVICE)
        optimizer = torch.optim.SGD(network.parameters(), **SGD)
        counts = labels.bincount(minlength=10)
        margins = 0.5 * (counts[counts > 0].min() / counts.clamp(min=1)) ** 0.25
        for index in torch.randperm(len(images), device=DEVICE).split(BATCH):
            x, y = images[index], labels[index]
            with torch.no_grad():
                clean = model(x).softmax(1)
            attacked = x + 0.001 * torch.randn_like(x)
            for _ in range(STEPS):
                attacked.requires_grad_()
                (gradient,) = torch.autograd.grad(F.cross_entropy(model(attacked), clean), attacked)
                attacked = (
                    (attacked.detach() + STEP * gradient.sign()).clamp(x - EPSILON, x + EPSILON).clamp(0, 1)
                )
            optimizer.zero_grad()
            F.cross_entropy(10 * (model(attacked) - F.one_hot(y, 10) * margins), y).backward()
            optimizer.step()

    return federated(train_client)


def plain_loop_bfloat16():
    return plain_loop(use_bfloat16=True)


def fluke():
    without_unused_imports()
    from fluke import DDict, FlukeENV
    from fluke.algorithms.gear import GEARClient
    from fluke.config import OptimizerConfigurator
    from fluke.data import FastDataLoader

    FlukeENV().set_device(DEVICE)

    def train_client(model, images, labels):
        loader = FastDataLoader(
            images, labels, num_labels=10, batch_size=BATCH, shuffle=True, skip_singleton=False
        )
        optimizer = OptimizerConfigurator(DDict(name="SGD", **SGD))
        client = GEARClient(
            0, loader, None, optimizer, None, 1, eps=EPSILON, delta=0.5, alpha=STEP, adv_iters=STEPS
        )
        client.model = model
        client.fit()

    return federated(train_client)


def art():
    from art.attacks.evasion import ProjectedGradientDescent
    from art.defences.trainer import AdversarialTrainer
    from art.estimators.classification import PyTorchClassifier

    def train_client(model, images, labels):
        optimizer = torch.optim.SGD(model.parameters(), **SGD)
        classifier = PyTorchClassifier(
            model, nn.CrossEntropyLoss(), (3, 32, 32), 10, optimizer, clip_values=(0, 1)
        )
        attack = ProjectedGradientDescent(
            classifier, eps=EPSILON, eps_step=STEP, max_iter=STEPS, batch_size=BATCH, verbose=False
        )
        AdversarialTrainer(classifier, attack, ratio=1).fit(
            images.numpy(), labels.numpy(), BATCH, nb_epochs=1
        )

    return federated(train_client)
