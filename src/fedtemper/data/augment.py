"""Random shifts and flips of a whole batch, while it is still in its compact type."""

import torch
import torch.nn.functional as F
from torch import Tensor


def to_pixel_shift(fraction: float, height: int, width: int) -> int:
    side = min(height, width)
    return min(side - 1, max(1, round(fraction * side))) if fraction else 0


def augment(
    stored: Tensor, shift: int, flip: bool, generator: torch.Generator, reflect: bool = False
) -> Tensor:
    """Return the N,H,W,C batch `stored` with random shifts of up to `shift` pixels and, with `flip`, random
    mirroring.
    """
    count, height, width, _ = stored.shape
    device = stored.device
    if flip:
        mirrored = torch.rand(count, 1, 1, 1, generator=generator, device=device) < 0.5
        stored = torch.where(mirrored, stored.flip(2), stored)
    if shift:
        top, left = torch.randint(2 * shift + 1, (2, count), generator=generator, device=device)
        padded = F.pad(stored, (0, 0, shift, shift, shift, shift), "reflect" if reflect else "constant")
        crops = padded.unfold(1, height, 1).unfold(2, width, 1).permute(0, 1, 2, 4, 5, 3)
        stored = crops[torch.arange(count, device=device), top, left].contiguous()
    return stored
