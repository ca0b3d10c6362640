"""Trains activation heads on labelled tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from nlaudit.arrays import FloatArray, IntArray
from nlaudit.optimization import compute_moments, minimize_loss
from nlaudit.rankers.heads import DILATIONS, combine_head_logits, compute_head_logits, pool_scores
from nlaudit.tokenization.tokenized_transcript import ROLES

_INPUT_WIDTH, _WIDTH = 256, 128
_FULL_WEIGHT_ATTACK_TOKENS = 40  # A longer attack counts for no more than one of this length.
_MESSAGE_LOSS_WEIGHT, _AUXILIARY_LOSS_WEIGHT = 0.5, 0.5
_LABEL_SMOOTHING = 0.001  # Keeps the log-odds finite, so that scores still rank near the top.


@dataclass(frozen=True)
class HeadTrainingData:
    """One row for each token, all on one device. A label is 0, 1, or negative if unknown."""

    vectors: Tensor
    roles: Tensor
    is_instruction: Tensor
    is_data: Tensor
    is_attack: Tensor
    messages: Sequence[IntArray]
    """The rows of each message to train on."""


@dataclass(frozen=True)
class HeadTrainingConfig:
    step_count: int
    batch_tokens: int = 2048
    learning_rate: float = 2e-3
    dropout: float = 0.15
    weight_decay: float = 0.1
    seed: int = 0


def train_heads(
    data: HeadTrainingData,
    config: HeadTrainingConfig,
    initial_weights: Mapping[str, FloatArray] | None = None,
) -> dict[str, FloatArray]:
    """Return weights for `ActivationHeads`, trained from `initial_weights` or from scratch."""
    torch.manual_seed(config.seed)
    random, device = np.random.default_rng(config.seed), data.vectors.device
    if initial_weights:
        weights = {name: torch.tensor(value) for name, value in initial_weights.items()}
    else:
        weights = _initialize_weights(data.vectors.shape[1]) | compute_moments(data.vectors)
    weights = {n: w.to(device).requires_grad_(n not in ("mean", "std")) for n, w in weights.items()}
    message_count = max(round(config.batch_tokens / np.mean([*map(len, data.messages)])), 1)

    def compute_loss() -> Tensor:
        indices = random.integers(len(data.messages), size=message_count).tolist()
        batch = [data.messages[index] for index in indices]
        rows = torch.from_numpy(np.concatenate(batch)).to(device)
        message_ids = torch.from_numpy(np.repeat(np.arange(len(batch)), [*map(len, batch)]))
        return _compute_loss(
            weights, data, rows, message_ids.to(device), len(batch), config.dropout
        )

    minimize_loss(
        weights.values(),
        compute_loss,
        config.step_count,
        config.learning_rate,
        "Training the heads",
        config.weight_decay,
    )
    return {name: value.detach().cpu().numpy() for name, value in weights.items()}


def _initialize_weights(hidden_size: int) -> dict[str, Tensor]:
    shapes = {"input": (hidden_size, _INPUT_WIDTH), "projection": (_INPUT_WIDTH, _WIDTH)}
    weights = {"role": torch.zeros(len(ROLES), _INPUT_WIDTH), "output_bias": torch.zeros(4)}
    for dilation in DILATIONS:
        shapes[f"kernel.{dilation}"] = (3 * _WIDTH, _WIDTH)
        weights[f"bias.{dilation}"] = torch.zeros(_WIDTH)
        weights[f"mixing.{dilation}"] = torch.zeros(_WIDTH, _WIDTH)
    shapes["output"] = (_WIDTH, 4)
    return weights | {name: torch.randn(shape) * shape[0] ** -0.5 for name, shape in shapes.items()}


def _compute_loss(
    weights: Mapping[str, Tensor],
    data: HeadTrainingData,
    rows: Tensor,
    message_ids: Tensor,
    message_count: int,
    dropout_probability: float,
) -> Tensor:
    dropout = partial(functional.dropout, p=dropout_probability)
    vectors, roles = data.vectors[rows].float(), data.roles[rows]
    logits = compute_head_logits(torch, weights, vectors, roles, message_ids, dropout)
    scores, is_attack = combine_head_logits(torch, logits), data.is_attack[rows].float()

    attack_lengths = scores.new_zeros(message_count).index_add(0, message_ids, is_attack)
    attack_weights = (_FULL_WEIGHT_ATTACK_TOKENS / attack_lengths).clamp(max=1)[message_ids]
    token_loss = _compute_cross_entropy(scores, is_attack, attack_weights**is_attack)

    # An alert depends on a message's highest pooled score. For an attack it must be in the span.
    is_attacked = attack_lengths > 0
    pooled = pool_scores(torch, scores, message_ids)
    pooled = pooled.masked_fill(is_attacked[message_ids] & (is_attack == 0), -torch.inf)
    peaks = pooled.new_full((message_count,), -torch.inf)
    peaks = peaks.scatter_reduce(0, message_ids, pooled, "amax")
    message_loss = _compute_cross_entropy(peaks, is_attacked.float(), torch.ones_like(peaks))

    auxiliary_loss = sum(
        _compute_cross_entropy(values, labels.clamp(min=0).float(), (labels >= 0).float())
        for values, labels in (
            (logits.instruction, data.is_instruction[rows]),
            (logits.data, data.is_data[rows]),
        )
    )
    return (
        token_loss + _MESSAGE_LOSS_WEIGHT * message_loss + _AUXILIARY_LOSS_WEIGHT * auxiliary_loss
    )


def _compute_cross_entropy(logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    targets = labels * (1 - 2 * _LABEL_SMOOTHING) + _LABEL_SMOOTHING
    return functional.binary_cross_entropy_with_logits(logits, targets, weights)
