"""Smoothie's scores and their smoothed embeddings by the plain formula, with whole N×V tensors."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from tests.twin.streams import Stream


def distance_scores(query: Tensor, table: Tensor) -> Tensor:
    """-½|query - table[v]|², as [..., V]."""
    return query @ table.T - query.square().sum(-1, keepdim=True) / 2 - table.square().sum(-1) / 2


def simplex_scores(tokens: Tensor, vocabulary: int) -> Tensor:
    """+1 at the token and -1 elsewhere, as [..., V]."""
    return 2.0 * torch.nn.functional.one_hot(tokens, vocabulary) - 1


def score_noise(stream: Stream, examples: ArrayLike, positions: ArrayLike, vocabulary: int) -> Tensor:
    """The op's ε, as [..., V]. Examples and positions broadcast against each other."""
    example, row = (np.asarray(ids)[..., None] for ids in (examples, positions))
    return torch.from_numpy(stream.normal(example, row, np.arange(vocabulary))).float()


def smoothed(scores: Tensor, table: Tensor) -> Tensor:
    return scores.softmax(-1) @ table
