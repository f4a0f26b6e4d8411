"""GAN epochs for two scarce clients of 320 colour images at 32x32, with the same networks, on all cores."""

import torch
import torch.nn.functional as F
from common import DEVICE, random_images, seconds

from fedtemper.models.dcgan import NOISE_SIZE, Discriminator, Generator

CLIENTS, IMAGES, EPOCHS, BATCH, SHAPE = 2, 320, 4, 32, (3, 32, 32)


def fedtemper():
    import threading

    from fedtemper.data.dataset import Images
    from fedtemper.hardware import choose_precision
    from fedtemper.synthesis.gan import Gan
    from fedtemper.workers import WorkerPool

    device, images = torch.device(DEVICE), Images.from_store(*random_images(IMAGES))
    gans = [Gan(SHAPE, 10, seed, device, choose_precision(device)) for seed in range(CLIENTS)]
    workers = WorkerPool([threading.Event() for _ in gans], 1, threading.Event.set)

    def train_until(epochs):
        list(workers.map(lambda stop, gan: list(gan.train(images, epochs, stop)), gans, cost=lambda _: 1))

    train_until(1)
    return CLIENTS * IMAGES * EPOCHS / seconds(lambda: train_until(1 + EPOCHS)), ""


def plain_loop():
    stored, labels = random_images(IMAGES)
    images, labels = (stored.permute(0, 3, 1, 2) / 255).contiguous().to(DEVICE), labels.to(DEVICE)
    generator, discriminator = Generator(SHAPE, 10).to(DEVICE), Discriminator(SHAPE, 10).to(DEVICE)
    optimizers = [torch.optim.Adam(net.parameters(), 4e-4, (0.5, 0.99)) for net in (generator, discriminator)]

    def descend(optimizer, loss):
        optimizer.zero_grad()
        loss.mean().backward()
        optimizer.step()

    def train(epochs):
        for _ in range(epochs):
            for index in torch.randperm(IMAGES).split(BATCH):
                real, y = images[index], labels[index]
                fake = generator(torch.randn(BATCH, NOISE_SIZE, device=DEVICE), y)
                on_real, on_fake = discriminator.score(real, y), discriminator.score(fake.detach(), y)
                descend(optimizers[1], F.softplus(-on_real) + F.softplus(on_fake))
                descend(optimizers[0], F.softplus(-discriminator.score(fake, y)))

    train(1)
    return CLIENTS * IMAGES * EPOCHS / seconds(lambda: train(CLIENTS * EPOCHS)), ""
