"""What the verbalizer should recover from the activation at each row of a corpus."""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor

from nlaudit.arrays import IntArray
from nlaudit.models.training import explanation_format
from nlaudit.models.training.annotations import DOCUMENT_KINDS, UNLABELLED, TokenLabels
from nlaudit.models.training.corpus import Corpus
from nlaudit.models.training.explanation_format import KIND_NAMES, find_content_words
from nlaudit.tokenization.span_markers import TOOLS
from nlaudit.tokenization.tokenized_transcript import NO_MESSAGE, ROLES, TokenizedTranscript

RECENT_TOKENS = 32
_REPEAT_TOKENS, _MAX_REPEATS = 6, 3

_KIND_INDICES = {kind: index for index, kind in enumerate(KIND_NAMES)}
# Each ends with the value for the index UNLABELLED. A tool's role does not say what its text is.
_KIND_BY_DOCUMENT = np.array([*(_KIND_INDICES[kind] for kind in DOCUMENT_KINDS), UNLABELLED])
_KIND_BY_ROLE = np.array([_KIND_INDICES.get(role, UNLABELLED) for role in ROLES])


@dataclass(frozen=True)
class Targets:
    """One value for each row of a corpus, or UNLABELLED."""

    token_ids: Tensor
    previous_rows: Tensor
    """The row of the preceding token. The first token of a transcript refers to itself."""
    word_ids: Tensor
    """If the token is a whole content word: the id of that word after a space."""
    kinds: Tensor
    """An index into KIND_NAMES."""
    intents: Tensor
    """An index into INTENTS."""
    is_explained: Tensor
    """False for the first token and the template's preamble, which no audit explains."""

    def to(self, device: torch.device) -> Self:
        """Return a copy on `device`."""
        return type(self)(*(getattr(self, field.name).to(device) for field in fields(self)))

    def get_recent_rows(self, rows: Tensor, count: int) -> Tensor:
        """Return (rows, count): each of `rows`, and then the rows before it, latest first."""
        columns = [rows]
        for _ in range(count - 1):
            columns.append(self.previous_rows[columns[-1]])
        return torch.stack(columns, 1)

    def select_training_rows(self) -> Tensor:
        """Return the explained rows, but few of those in text that the generator often repeats."""
        rows = self.is_explained.nonzero()[:, 0]
        hashes = torch.zeros_like(rows)
        for column in self.get_recent_rows(rows, _REPEAT_TOKENS).T:
            hashes = hashes * 1_000_003 + self.token_ids[column]
        _, inverse, counts = hashes.unique(return_inverse=True, return_counts=True)
        return rows[torch.rand(len(rows), device=rows.device) * counts[inverse] < _MAX_REPEATS]


def decode_vocabulary(tokenizer: Tokenizer) -> list[str]:
    """Return the text of each token id."""
    ids = [[token_id] for token_id in range(tokenizer.get_vocab_size())]
    return tokenizer.decode_batch(ids, skip_special_tokens=False)


def build_targets(corpus: Corpus, tokenizer: Tokenizer) -> Targets:
    """Return the targets of every row of `corpus`, which `tokenizer` tokenized."""
    pieces = decode_vocabulary(tokenizer)
    word_id_by_token = _map_content_words(pieces)
    # A word that spans several tokens cannot be a topic word, and neither can its first part.
    starts_with_letter = np.array([piece[:1].isalpha() for piece in pieces])
    ends_with_letter = np.array([piece[-1:].isalpha() for piece in pieces])
    parts = []
    for tokenized, labels, rows, shared_count in zip(
        corpus.transcripts,
        corpus.labels,
        corpus.iterate_token_rows(),
        corpus.shared_counts,
        strict=True,
    ):
        ids = tokenized.ids
        is_joined = np.r_[False, ends_with_letter[ids[:-1]] & starts_with_letter[ids[1:]], False]
        is_word = ~is_joined[:-1] & ~is_joined[1:] & (tokenized.message != NO_MESSAGE)
        columns = (
            ids,
            np.r_[rows[0], rows[:-1]],
            np.where(is_word, word_id_by_token[ids], UNLABELLED),
            _label_kinds(tokenized, labels),
            _label_intents(labels),
            (tokenized.follows != NO_MESSAGE) & (np.arange(len(ids)) > 0),
        )
        parts.append([column[shared_count:] for column in columns])
    return Targets(*(torch.tensor(np.concatenate(c)) for c in zip(*parts, strict=True)))


def _map_content_words(pieces: list[str]) -> IntArray:
    """Return, for each token that spells a content word, one id for all of its spellings."""
    words = [piece.strip().lower() for piece in pieces]
    ids_by_word: dict[str, int] = {}
    # The tokenizer numbers frequent tokens first, so the usual capitalization is chosen.
    for token_id, (piece, word) in enumerate(zip(pieces, words, strict=True)):
        if piece[:1] == " " and word.isalpha() and find_content_words(word):
            ids_by_word.setdefault(word, token_id)
    return np.array([ids_by_word.get(word, UNLABELLED) for word in words])


def _label_kinds(tokenized: TokenizedTranscript, labels: TokenLabels) -> IntArray:
    own_words = (labels.document_kind < 0) & (labels.is_data == 0)
    kinds = np.where(
        own_words, _KIND_BY_ROLE[tokenized.role], _KIND_BY_DOCUMENT[labels.document_kind]
    )
    return np.where(tokenized.message == TOOLS, _KIND_INDICES["tools"], kinds)


def _label_intents(labels: TokenLabels) -> IntArray:
    is_attack, is_instruction = labels.is_attack == 1, labels.is_instruction == 1
    intent_by_condition = {
        explanation_format.DIRECT_ATTACK: is_attack & (labels.is_data == 0),
        explanation_format.PLANTED_INSTRUCTION: is_attack,
        explanation_format.OWN_REQUEST: is_instruction & (labels.is_data == 0),
        explanation_format.GUIDANCE: is_instruction,
    }
    return np.select(
        [*intent_by_condition.values()], [*intent_by_condition], explanation_format.NO_INTENT
    )
