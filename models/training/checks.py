"""Measures a verbalizer's explanations on positions that it was not trained on."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor
from torch.nn.functional import normalize

from nlaudit.models.training.corpus import Corpus
from nlaudit.models.training.explanation_format import (
    KIND_NAMES,
    PLANTED_INSTRUCTION,
    find_content_words,
    parse_explanation,
)
from nlaudit.models.training.targets import RECENT_TOKENS, Targets


def measure_explanations(
    corpus: Corpus, targets: Targets, rows: Tensor, explanations: Sequence[str]
) -> dict[str, float]:
    """Compare `explanations` with the text and the `targets` at their `rows` of `corpus`.

    Content words are those of the quotation and the topic, each counted once in an explanation.
    """
    parsed = [parse_explanation(text) for text in explanations]
    is_grounded = []
    for row, explanation in zip(rows.tolist(), parsed, strict=True):
        words = _collect_words(" ".join([explanation.quote, *explanation.topic_words]))
        recent_words = _collect_words(_get_recent_text(corpus, row))
        is_grounded += [word in recent_words for word in words]
    kind_names = list(KIND_NAMES.values())
    has_kind = [
        explanation.kind == kind_names[kind]
        for explanation, kind in zip(parsed, targets.kinds[rows].tolist(), strict=True)
        if kind >= 0
    ]
    reported = np.array([explanation.reports_attack for explanation in parsed])
    attacked = (targets.intents[rows] >= PLANTED_INSTRUCTION).cpu().numpy()
    return {
        "content_words_in_recent_tokens": float(np.mean(is_grounded or [False])),
        "content_words_per_explanation": len(is_grounded) / len(explanations),
        "kind_accuracy": float(np.mean(has_kind or [False])),
        "attack_tokens_reported": int(reported[attacked].sum()) / max(int(attacked.sum()), 1),
        "other_tokens_reported": int(reported[~attacked].sum()) / max(int((~attacked).sum()), 1),
        "distinct_explanations": len(set(explanations)) / len(explanations),
    }


def measure_reconstruction(predictions: Tensor, vectors: Tensor) -> dict[str, float]:
    """Return the fraction of the variance of the unit-length `vectors` that `predictions` explain.

    `standardized` gives every channel equal weight. `shuffled` pairs each with another's vector.
    """
    targets = normalize(vectors.float(), dim=1)
    variances, errors = targets.var(0), ((predictions - targets) ** 2).mean(0)
    shuffled_errors = ((predictions.roll(len(targets) // 2, 0) - targets) ** 2).mean(0)
    return {
        "variance_explained": float(1 - errors.sum() / variances.sum()),
        "variance_explained_standardized": float(1 - (errors / variances).mean()),
        "variance_explained_shuffled": float(1 - shuffled_errors.sum() / variances.sum()),
        "mean_fidelity": float((normalize(predictions, dim=1) * targets).sum(1).mean()),
    }


def _collect_words(text: str) -> set[str]:
    return {word[0].lower() for word in find_content_words(text.replace("\\n", " "))}


def _get_recent_text(corpus: Corpus, row: int) -> str:
    tokenized, index = corpus.locate_row(row)
    start = tokenized.offsets[max(index - RECENT_TOKENS + 1, 0), 0]
    return tokenized.text[start : tokenized.offsets[index, 1]]
