"""The second stage of the verbalizer's training: its blocks learn to write explanations."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nlaudit.models.training.sampled_vocabulary import SampledVocabulary
from nlaudit.models.training.verbalizer import TrainableVerbalizer
from nlaudit.optimization import minimize_loss

_READOUT_SCALE = 0.3
_DRAWS_PER_EXAMPLE = 12
_HINT_WEIGHT = 2.0


@dataclass(frozen=True)
class QueryHints:
    """For each target, the query that a probe gives the token at one offset, or else zeros.

    From the tokens alone, the blocks learn to replace a rare word with a common one.
    """

    offsets: Tensor
    queries: Tensor


@torch.no_grad()
def initialize_blocks(verbalizer: TrainableVerbalizer, readout: Tensor) -> None:
    """Start the last block with a probe's `readout`, so that it only has to learn when to attend.

    The first block starts by counting each token already written against writing it again.
    """
    blocks: Any = verbalizer.model.layers
    for block, matrix in ((blocks[-1], readout), (blocks[0], -verbalizer.output_map)):
        nn.init.eye_(block.self_attn.v_proj.weight)
        block.self_attn.o_proj.weight.copy_(
            _READOUT_SCALE * verbalizer.output_projection @ matrix.T
        )


def train_verbalizer(
    verbalizer: TrainableVerbalizer,
    vectors: Tensor,
    target_ids: Tensor,
    step_count: int,
    batch_size: int,
    learning_rate: float,
    hints: QueryHints | None = None,
) -> float:
    """Train on the pairs of `vectors` and `target_ids`, and return the final loss."""
    target_ids = target_ids.to(vectors.device)
    lengths = (target_ids >= 0).sum(1)
    vocabulary = SampledVocabulary(verbalizer, target_ids, _DRAWS_PER_EXAMPLE * batch_size)

    def compute_loss() -> Tensor:
        batch = torch.randint(len(vectors), (batch_size,), device=vectors.device)
        batch = batch[lengths[batch].argsort()]  # Two groups of similar length need less padding.
        groups = batch.tensor_split([2 * batch_size // 3])
        queries = torch.cat([verbalizer.compute_queries(vectors[g], target_ids[g]) for g in groups])
        token_ids = target_ids[batch][target_ids[batch] >= 0]
        loss = functional.cross_entropy(*vocabulary.compute_logits(queries, token_ids))
        if hints is None:
            return loss
        rows = lengths[batch].cumsum(0) - lengths[batch] + hints.offsets[batch]
        cosines = functional.cosine_similarity(queries[rows], hints.queries[batch])
        return loss + _HINT_WEIGHT * (1 - cosines.mean())

    description = "Training the verbalizer"
    return minimize_loss(
        verbalizer.parameters(), compute_loss, step_count, learning_rate, description
    )
