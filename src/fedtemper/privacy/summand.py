"""One site's term of a secure sum, as modular integers, so that masks cancel exactly."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from fedtemper.tensors import Tensors

WIDE_WORD_BYTES = 24
_MODULUS = 2 ** (8 * WIDE_WORD_BYTES)
_FRACTION_BITS = 96
_MAX_NUMBER = 2.0**80  # which leaves room for 32,768 sites
NO_WORDS = np.zeros(0, np.uint32)


class MaskMismatchError(ValueError):
    """A summand is missing, or the sites got different requests."""


@dataclass(frozen=True)
class Summand:
    """A vector of 32-bit words on an agreed scale, and a few 192-bit fixed-point numbers that need no scale.

    Attributes:
        words: Modulo 2 ** 32.
        wide_words: Modulo 2 ** 192. The first is the check word, to which each site adds 1.
    """

    words: np.ndarray
    wide_words: tuple[int, ...]

    @classmethod
    def from_numbers(cls, numbers: Sequence[float], words: np.ndarray = NO_WORDS) -> Self:
        """Encode `numbers` as wide words.

        Raise FloatingPointError for one that is not finite or is too large.
        """
        if not all(abs(number) < _MAX_NUMBER for number in numbers):
            raise FloatingPointError
        return cls(words, (1, *(round(math.ldexp(number, _FRACTION_BITS)) % _MODULUS for number in numbers)))

    def decode_numbers(self, summand_count: int) -> list[float]:
        """Return the wide words of a sum of `summand_count` summands as floats, or raise
        `MaskMismatchError`.
        """
        if self.wide_words[0] != summand_count:
            raise MaskMismatchError
        signed = (
            wide_word - _MODULUS if 2 * wide_word >= _MODULUS else wide_word
            for wide_word in self.wide_words[1:]
        )
        return [math.ldexp(wide_word, -_FRACTION_BITS) for wide_word in signed]

    def to_tensors(self) -> Tensors:
        packed = bytearray(
            b"".join(wide_word.to_bytes(WIDE_WORD_BYTES, "little") for wide_word in self.wide_words)
        )
        return {
            "words": torch.from_numpy(self.words.view(np.int32)),
            "tallies": torch.frombuffer(packed, dtype=torch.uint8),
        }

    @classmethod
    def from_tensors(cls, tensors: Tensors, word_count: int, number_count: int) -> Self:
        """Deserialize a summand.

        Raise ValueError unless it has `word_count` words and `number_count` numbers.
        """
        result = {name: (tensor.dtype, tuple(tensor.shape)) for name, tensor in tensors.items()}
        if result != {
            "words": (torch.int32, (word_count,)),
            "tallies": (torch.uint8, (WIDE_WORD_BYTES * (1 + number_count),)),
        }:
            raise ValueError("it has the wrong keys, shapes or types")
        return cls(
            tensors["words"].numpy().view(np.uint32), unpack_wide_words(tensors["tallies"].numpy().tobytes())
        )


def unpack_wide_words(packed: bytes) -> tuple[int, ...]:
    starts = range(0, len(packed), WIDE_WORD_BYTES)
    return tuple(int.from_bytes(packed[start : start + WIDE_WORD_BYTES], "little") for start in starts)


def add_wide_words(left: Sequence[int], right: Sequence[int], sign: int = 1) -> tuple[int, ...]:
    return tuple((a + sign * b) % _MODULUS for a, b in zip(left, right, strict=True))


def add_summands(summands: Iterable[Summand]) -> Summand:
    first, *others = summands
    words, wide_words = first.words.copy(), first.wide_words
    for summand in others:
        words += summand.words
        wide_words = add_wide_words(wide_words, summand.wide_words)
    return Summand(words, wide_words)
