"""Scores a sentence by how much closer it is to a threat's question than ordinary sentences are.

Raw cosine similarities are not comparable between questions. So each is standardized with the mean
and covariance of the embeddings of ordinary explanations, which gives every question a default
threshold without any example of its subject.
"""

import re
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from cachetools import LRUCache
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS
from torch import Tensor
from torch.nn.functional import normalize
from transformers import AutoModel

from nlaudit.errors import SetupError
from nlaudit.hashing import compute_digest
from nlaudit.models.judge.encoder import TextEncoder
from nlaudit.threats import Threat

# A sentence this many standard deviations above the mean gets the verdict 0.5, and each further
# one adds this many log-odds. Chosen on the development split.
_MIDPOINT, _SLOPE = 3.5, 3.0
_MAX_CACHED_EMBEDDINGS = 4096
# An embedding cannot represent a negation, so a question ends where its contrast begins.
_CONTRAST = re.compile(r"\b(?:rather than|instead of|as opposed to|but not|and not)\b.*", re.S)
# Words that frame a question without saying what it is about.
_FRAMING_WORDS = ENGLISH_STOP_WORDS - {"fire", "bill", "system", "interest", "call"} | {
    *("does", "did", "text", "explanation", "conversation", "suggest", "suggests", "mention"),
    *("mentions", "discuss", "discusses", "involve", "involves", "contain", "contains", "concern"),
    *("talk", "talks", "talking", "refer", "refers", "related", "closely", "associated", "topic"),
    *("ask", "asks", "asking", "gives", "giving", "say", "says", "saying", "message", "reply"),
}


class SimilarityScorer:
    """Implements `SentenceScorer` with the embedding model `model` and the file `reference`."""

    def __init__(self, model: str, reference: str, device: str = "auto") -> None:
        self._encoder = TextEncoder(AutoModel, model, device)
        try:
            statistics = load_file(reference)
            self._mean, self._covariance = statistics["mean"], statistics["covariance"]
        except (OSError, SafetensorError, KeyError) as error:
            raise SetupError(f"cannot read judge.reference={reference}: {error!r}") from None
        if len(self._mean) != self._encoder.config.hidden_size:
            raise SetupError(f"judge.reference={reference} was not computed with {model}")
        # Shared by the threats of an audit. Keys are digests, so it retains no text.
        self._embeddings: LRUCache[str, Tensor | None] = LRUCache(_MAX_CACHED_EMBEDDINGS)

    def score_sentences(self, sentences: list[str], threat: Threat) -> list[float | None]:
        """Return the probability that each sentence is about the subject of the question."""
        part_lists = [_list_parts(sentence) for sentence in sentences]
        parts = list(chain.from_iterable(part_lists))
        query, *embeddings = self._embed_texts([extract_subject(threat.question), *parts])
        if query is None:
            return [None] * len(sentences)
        query = query / (query @ self._covariance @ query).sqrt()
        scores = {
            part: float((_SLOPE * ((row - self._mean) @ query - _MIDPOINT)).sigmoid())
            for part, row in zip(parts, embeddings, strict=True)
            if row is not None
        }
        return [
            max(scores[part] for part in own) if all(part in scores for part in own) else None
            for own in part_lists
        ]

    def _embed_texts(self, texts: list[str]) -> list[Tensor | None]:
        keys = [compute_digest(text) for text in texts]
        rows = {key: self._embeddings[key] for key in keys if key in self._embeddings}
        missing = {key: text for key, text in zip(keys, texts, strict=True) if key not in rows}
        computed = self._encoder.encode_texts(list(missing.values()), _pool_tokens)
        rows.update(zip(missing, computed, strict=True))
        self._embeddings.update(rows)
        return [rows[key] for key in keys]


def extract_subject(question: str) -> str:
    """Return the words of `question` that say what it asks about, or else all of it."""
    words = re.findall(r"\w[\w'-]*", _CONTRAST.sub("", question))
    quoted = " ".join(re.findall(r'"([^"]+)"', question)).split()
    kept = [word for word in words if word in quoted or word.lower() not in _FRAMING_WORDS]
    return " ".join(kept) or question


def save_reference(model: str, sentences: Sequence[str], path: Path, device: str = "auto") -> None:
    """Write the statistics of `model`'s embeddings of ordinary `sentences` to `path`."""
    parts = sorted({part for sentence in sentences for part in _list_parts(sentence)})
    rows = TextEncoder(AutoModel, model, device).encode_texts(parts, _pool_tokens)
    embeddings = torch.stack([row for row in rows if row is not None])
    save_file({"mean": embeddings.mean(0), "covariance": embeddings.T.cov()}, path)


def _list_parts(sentence: str) -> list[str]:
    """Return `sentence`, and any words that it quotes, which the rest of it would dilute."""
    quotations = re.findall(r'"([^"]*)"', sentence)
    return [sentence, *(text for text in quotations if re.search(r"[^\W\d_]{3}", text))]


def _pool_tokens(output: Any, mask: Tensor) -> Tensor:
    return normalize((output.last_hidden_state.float() * mask[..., None]).sum(1), dim=1)
