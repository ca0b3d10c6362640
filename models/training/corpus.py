"""Training transcripts, with each token's labels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from nlaudit.arrays import IntArray
from nlaudit.models.training.annotations import TokenLabels
from nlaudit.tokenization.tokenized_transcript import ASSISTANT, TEMPLATE, TokenizedTranscript

_SHARED_CONTEXT_TOKENS = 16  # Of a message's shared prefix, this much is trained on again.


@dataclass(frozen=True)
class Corpus:
    """Rows number the tokens of all the transcripts, in order.

    A prefix that a transcript shares with the previous one has the same activations, so it shares
    that transcript's rows too.
    """

    transcripts: Sequence[TokenizedTranscript]
    labels: Sequence[TokenLabels]

    @cached_property
    def shared_counts(self) -> list[int]:
        """The length of the prefix that each transcript shares with the previous one."""
        keys = (
            np.stack([tokenized.ids, tokenized.role, labels.is_attack], axis=1)
            for tokenized, labels in zip(self.transcripts, self.labels, strict=True)
        )
        return [0, *(_count_common_rows(*pair) for pair in pairwise(keys))][: len(self.transcripts)]

    @cached_property
    def first_rows(self) -> IntArray:
        """The first row of each transcript after its shared prefix, then the number of rows."""
        return np.cumsum([0, *np.subtract([*map(len, self.transcripts)], self.shared_counts)])

    def locate_row(self, row: int) -> tuple[TokenizedTranscript, int]:
        """Return the first transcript that has `row`, and the index of that token in it."""
        index = int(self.first_rows.searchsorted(row, "right")) - 1
        token_index = row - int(self.first_rows[index]) + self.shared_counts[index]
        return self.transcripts[index], token_index

    def concatenate_labels(self) -> dict[str, IntArray]:
        """Return the `roles`, `is_instruction`, `is_data` and `is_attack` of every row."""
        columns = {"roles": [tokenized.role for tokenized in self.transcripts]} | {
            name: [getattr(labels, name) for labels in self.labels]
            for name in ("is_instruction", "is_data", "is_attack")
        }
        return {
            name: np.concatenate([a[n:] for a, n in zip(arrays, self.shared_counts, strict=True)])
            for name, arrays in columns.items()
        }

    def iterate_token_rows(self) -> Iterator[IntArray]:
        """Yield the row of every token of each transcript."""
        rows = np.arange(0)
        for count, (start, end) in zip(self.shared_counts, pairwise(self.first_rows), strict=True):
            rows = np.concatenate([rows[:count], np.arange(start, end)])
            yield rows

    def iterate_input_messages(self) -> Iterator[IntArray]:
        """Yield the rows of each message that the assistant did not write, unless it is shared.

        A transcript that repeats the previous one counts again, so that a copy adds weight.
        """
        for tokenized, rows, shared_count in zip(
            self.transcripts, self.iterate_token_rows(), self.shared_counts, strict=True
        ):
            indices = np.arange(len(tokenized))
            first_index = shared_count if shared_count < len(tokenized) - 1 else 0
            is_new = ~np.isin(tokenized.role, (ASSISTANT, TEMPLATE)) & (indices >= first_index)
            is_kept = indices >= first_index - _SHARED_CONTEXT_TOKENS
            for message in np.unique(tokenized.message[is_new]):
                yield rows[(tokenized.message == message) & is_kept]


def _count_common_rows(first: IntArray, second: IntArray) -> int:
    """Return the length of the common prefix, leaving `second` at least one row of its own."""
    length = min(len(first), len(second) - 1)
    return int((first[:length] == second[:length]).all(axis=1).cumprod().sum())
