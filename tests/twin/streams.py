"""dlm's random streams, written again from their definition, so that the twin draws the same noise."""

from enum import IntEnum

import numpy as np
from numpy.typing import ArrayLike

LOW = np.uint64(0xFFFFFFFF)


class Purpose(IntEnum):
    SHUFFLE = 2
    DROPOUT = 3
    TIME = 4
    GROUP_SHIFT = 5
    SELF_CONDITIONING = 6
    LATENT_NOISE = 7
    SAMPLER_NOISE = 8
    TOKEN_DRAW = 9
    MASKING = 11


def philox(counter: list[ArrayLike], key0: int, key1: int) -> list[np.ndarray]:
    a, b, c, d = np.broadcast_arrays(*(np.asarray(word).astype(np.uint64) for word in counter))
    for _ in range(10):
        first, second = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, b = (second >> np.uint64(32)) ^ b ^ np.uint64(key0), second & LOW
        c, d = (first >> np.uint64(32)) ^ d ^ np.uint64(key1), first & LOW
        key0, key1 = (key0 + 0x9E3779B9) % 2**32, (key1 + 0xBB67AE85) % 2**32
    return [a, b, c, d]


class Stream:
    """Its methods broadcast over their arguments."""

    def __init__(self, seed: int, purpose: Purpose, step: int = 0, site: int = 0) -> None:
        key = philox([int(purpose), site, 0, 0], seed % 2**32, seed >> 32)
        self.key, self.step = (int(key[0]), int(key[1])), step

    def word(self, example: ArrayLike, row: ArrayLike = 0, element: ArrayLike = 0) -> np.ndarray:
        place = np.asarray(element)
        return np.choose(place % 4, philox([place // 4, row, example, self.step], *self.key)).astype(np.int64)

    def uniform(self, example: ArrayLike, row: ArrayLike = 0, element: ArrayLike = 0) -> np.ndarray:
        return ((self.word(example, row, element) >> 9) + 0.5) / 2**23

    def below(self, count: int, example: int) -> int:
        return int(self.word(example)) * count >> 32

    def normal(self, example: ArrayLike, row: ArrayLike, element: np.ndarray) -> np.ndarray:
        radius = np.sqrt(-2 * np.log(self.uniform(example, row, element & ~1)))
        angle = 2 * np.pi * self.uniform(example, row, element | 1)
        return radius * np.where(element % 2 == 0, np.cos(angle), np.sin(angle))

    def sixteen_bits(self, example: ArrayLike, row: ArrayLike, element: np.ndarray) -> np.ndarray:
        return (self.word(example, row, element // 2) >> (16 * (element % 2))) & 0xFFFF


def scheduled_row(seed: int, rows: int, seen: int) -> int:
    """The row that training takes after `seen` others."""
    stream, value = Stream(seed, Purpose.SHUFFLE, seen // rows), seen % rows
    half = ((rows - 1).bit_length() + 1) // 2
    while True:
        for round_number in range(4):
            high, low = divmod(value, 1 << half)
            value = low << half | (high ^ int(stream.word(low, round_number))) % (1 << half)
        if value < rows:
            return value


def noise_numbers(prompts: list[list[int]]) -> list[int]:
    """Each sample's: SplitMix64's finaliser of FNV-1a of its prompt, plus the earlier samples of that."""
    numbers = []
    for i, prompt in enumerate(prompts):
        bits = 0xCBF29CE484222325
        for byte in " ".join(map(str, prompt)).encode():
            bits = (bits ^ byte) * 0x100000001B3 % 2**64
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
        numbers.append(((bits ^ bits >> 31) + prompts[:i].count(prompt)) % 2**31)
    return numbers
