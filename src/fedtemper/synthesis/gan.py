"""Training a class-conditional DCGAN on a few hundred images."""

import copy
import threading
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedtemper.data.dataset import Images, to_stored
from fedtemper.models.build import INITIAL_WEIGHTS
from fedtemper.models.classic import Shape
from fedtemper.models.dcgan import NOISE_SIZE, Discriminator, Generator
from fedtemper.models.flat import FlatNetwork
from fedtemper.seeding import create_generator, seed_global_rng
from fedtemper.tensors import Tensors, add_key_prefix, select_by_prefix
from fedtemper.workers import CancelledError

BATCH_SIZE = 32
_RATE, _BETAS = 4e-4, (0.5, 0.99)
_AVERAGING = 0.99
_MIN_STEPS = 1500


def choose_epoch_count(image_count: int) -> int:
    """Return the paper's 100 epochs, or more if `image_count` would give too few steps."""
    return max(100, _MIN_STEPS // max(1, image_count // BATCH_SIZE))


def shift_randomly(images: Tensor, rng: torch.Generator) -> Tensor:
    """Return `images` with a differentiable random shift, which keeps the discriminator from memorizing."""
    count, _, height, width = images.shape
    shift = max(1, min(height, width) // 12)
    padded = F.pad(images.permute(0, 2, 3, 1), (0, 0, shift, shift, shift, shift))
    top, left = torch.randint(2 * shift + 1, (2, count, 1, 1), generator=rng, device=images.device)
    rows, columns = (torch.arange(side, device=images.device) for side in (height, width))
    cells = ((top + rows[:, None]) * padded.shape[2] + left + columns).view(count, -1, 1)
    moved = padded.flatten(1, 2).gather(1, cells.expand(-1, -1, padded.shape[3]))
    return moved.view(count, height, width, -1).permute(0, 3, 1, 2)


class _OptimizedNetwork:
    def __init__(self, network: nn.Module) -> None:
        self.flat = FlatNetwork(network, channels_last=True)
        self.parameters = list(network.parameters())
        self.flat.parameters.grad = self.flat.gradient
        self.optimizer = torch.optim.Adam([self.flat.parameters], _RATE, _BETAS, fused=True)

    def compute_gradients(self, loss: Tensor, *, retain_graph: bool = False) -> None:
        self.flat.gradient.zero_()
        loss.backward(inputs=self.parameters, retain_graph=retain_graph)


class Gan:
    def __init__(
        self, shape: Shape, class_count: int, seed: int, device: torch.device, precision: str
    ) -> None:
        # Seeded as the global model is, so every discriminator starts from the global trunk: otherwise
        # averaging them would mix unrelated units.
        with seed_global_rng(seed, INITIAL_WEIGHTS):
            self.discriminator = Discriminator(shape, class_count).to(device)
            self.generator = Generator(shape, class_count).to(device)
        self.averaged = FlatNetwork(copy.deepcopy(self.generator), channels_last=True)
        self.players = {
            "generator": _OptimizedNetwork(self.generator),
            "discriminator": _OptimizedNetwork(self.discriminator),
        }
        self.seed, self.device, self.precision, self.epochs_done = seed, device, precision, 0

    def _use_autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.precision == "bfloat16")

    def train(self, images: Images, epochs: int, cancelled: threading.Event) -> Iterator[int]:
        """Train until `epochs`, and yield the number of finished epochs after each."""
        steps = max(1, len(images) // BATCH_SIZE)
        while self.epochs_done < epochs:
            order = torch.randperm(
                len(images), generator=create_generator(self.seed, "gan order", self.epochs_done)
            )
            rng = create_generator(self.seed, "gan", self.epochs_done, device=self.device)
            # Always full batches: the generator's BatchNorm is then the same in training and in sampling.
            for step, index in enumerate(
                order[torch.arange(steps * BATCH_SIZE) % len(images)].split(BATCH_SIZE)
            ):
                if cancelled.is_set():
                    raise CancelledError
                self._step(
                    images.get_pixels(index).to(self.device), images.labels[index].to(self.device), rng
                )
                done = self.epochs_done * steps + step
                fraction = max(1 - _AVERAGING, 9 / (done + 10))
                self.averaged.parameters.lerp_(self.players["generator"].flat.parameters, fraction)
            self.epochs_done += 1
            yield self.epochs_done

    def _step(self, real: Tensor, labels: Tensor, rng: torch.Generator) -> None:
        """Update both networks simultaneously, from one pass over the generated images."""
        noise = torch.randn(BATCH_SIZE, NOISE_SIZE, generator=rng, device=self.device)
        with self._use_autocast():
            real_scores = self.discriminator.score(shift_randomly(real, rng), labels)
            fake_scores = self.discriminator.score(shift_randomly(self.generator(noise, labels), rng), labels)
        self.players["generator"].compute_gradients(F.softplus(-fake_scores).mean(), retain_graph=True)
        self.players["discriminator"].compute_gradients(
            (F.softplus(-real_scores) + F.softplus(fake_scores)).mean()
        )
        for player in self.players.values():
            player.optimizer.step()

    @torch.no_grad()
    def sample(self, like: Images, count: int) -> Images:
        """Generate `count` images with the class distribution of `like`."""
        rng = create_generator(self.seed, "samples")
        padded = -(-count // BATCH_SIZE) * BATCH_SIZE
        order = torch.cat([torch.randperm(len(like), generator=rng) for _ in range(-(-padded // len(like)))])
        labels, noise = like.labels[order[:padded]], torch.randn(padded, NOISE_SIZE, generator=rng)
        with self._use_autocast():
            batches = [
                to_stored(self.averaged.network(z.to(self.device), y.to(self.device)), like.store.dtype).cpu()
                for z, y in zip(noise.split(BATCH_SIZE), labels.split(BATCH_SIZE), strict=True)
            ]
        return Images.from_store(torch.cat(batches)[:count], labels[:count])

    def is_finite(self) -> bool:
        return all(bool(player.flat.parameters.isfinite().all()) for player in self.players.values())

    def get_trunk(self) -> Tensors:
        return {
            name: value
            for name, value in self.discriminator.state_dict().items()
            if name.startswith("trunk.")
        }

    def state_dict(self) -> Tensors:
        state = {"epochs": torch.tensor(self.epochs_done), "averaged": self.averaged.parameters}
        for name, player in self.players.items():
            state |= {
                name: player.flat.parameters,
                **add_key_prefix(name, player.optimizer.state[player.flat.parameters]),
            }
        return state

    def load_state_dict(self, state: Tensors) -> None:
        self.epochs_done = int(state["epochs"])
        self.averaged.parameters.copy_(state["averaged"])
        for name, player in self.players.items():
            player.flat.parameters.copy_(state[name])
            moments = {key: value.to(self.device) for key, value in select_by_prefix(name, state).items()}
            player.optimizer.state[player.flat.parameters] = moments
