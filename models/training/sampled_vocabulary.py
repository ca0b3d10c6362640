"""Estimates a loss over the whole vocabulary from a sample of it, at a fraction of the cost."""

import torch
from torch import Tensor
from torch.nn import functional

from nlaudit.models.training.verbalizer import TrainableVerbalizer


class SampledVocabulary:
    """The sample is a batch's own tokens plus `draw_count` draws.

    Each logit is corrected by its token's probability of being in the sample. `token_ids` are all
    the training targets, and are negative where there is none.
    """

    def __init__(self, verbalizer: TrainableVerbalizer, token_ids: Tensor, draw_count: int) -> None:
        counts = token_ids[token_ids >= 0].bincount(minlength=verbalizer.config["vocab_size"])
        self._verbalizer, self._draw_count = verbalizer, draw_count
        self.frequencies = counts / counts.sum()
        self._proposal = functional.normalize((counts + 0.1) ** 0.3, p=1, dim=0)

    def compute_logits(self, queries: Tensor, token_ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (queries, sample) logits, and the column of each of `token_ids`."""
        draws = self._proposal.multinomial(self._draw_count, replacement=True)
        candidates, inverse = torch.cat([token_ids, draws]).unique(return_inverse=True)
        expected_counts = self._draw_count * self._proposal + len(token_ids) * self.frequencies
        log_inclusion = (-torch.expm1(-expected_counts[candidates])).log()
        logits = queries @ self._verbalizer.compute_keys(candidates).T - log_inclusion
        return logits, inverse[: len(token_ids)]
