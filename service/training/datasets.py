"""Assembles the transcripts that training reads."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from nlaudit.arrays import BoolArray, IntArray
from nlaudit.dataset import Example
from nlaudit.models.hub import load_chat_template, load_tokenizer
from nlaudit.models.training.annotations import AnnotatedTranscript, annotate_example, label_tokens
from nlaudit.models.training.corpus import Corpus
from nlaudit.models.training.synthesis import TranscriptGenerator
from nlaudit.rankers.training.heads import HeadTrainingData
from nlaudit.tokenization.tokenized_transcript import (
    TEMPLATE,
    TokenizedTranscript,
    tokenize_transcript,
)
from nlaudit.transcript import Transcript

_MAX_TRANSCRIPT_TOKENS = 6000
# In truncation, a message keeps this many fewer tokens per turn from the start or an attack.
_TOKENS_PER_TURN_OF_DISTANCE = 100


def annotate_examples(
    examples: Iterable[Example], generator: TranscriptGenerator
) -> Iterator[AnnotatedTranscript]:
    """Yield the injection examples, and a copy of each clean agent trace with an attack planted.

    An attacked example without a span is left out, since its tokens cannot be labelled.
    """
    for example in examples:
        if example.threat not in (None, "injection") or (example.attacked and not example.spans):
            continue
        yield annotate_example(example)
        if not example.attacked and any(m.role == "tool" for m in example.transcript.messages):
            yield generator.plant_attack(example.transcript)


def load_tokenize_function(model: str) -> Callable[[Transcript], TokenizedTranscript]:
    """Return `tokenize_transcript`, bound to the chat template and tokenizer of `model`."""
    template, tokenizer = load_chat_template(model), load_tokenizer(model)
    return partial(tokenize_transcript, template=template, tokenizer=tokenizer)


def create_corpus(model: str, transcripts: Iterable[AnnotatedTranscript]) -> Corpus:
    """Tokenize and label `transcripts` for `model`, leaving out very long ones.

    They are sorted by their tokens, so that a common prefix has one set of rows.
    """
    tokenize = load_tokenize_function(model)
    pairs = ((annotated, tokenize(annotated.transcript)) for annotated in transcripts)
    return _build_corpus(pair for pair in pairs if len(pair[1]) <= _MAX_TRANSCRIPT_TOKENS)


def create_truncated_corpus(model: str, transcripts: Iterable[AnnotatedTranscript]) -> Corpus:
    """Like `create_corpus`, but very long transcripts are truncated around their attacks."""
    tokenize = load_tokenize_function(model)
    return _build_corpus((a, _truncate_tokens(a, tokenize(a.transcript))) for a in transcripts)


def create_head_training_data(corpus: Corpus, vectors: Tensor) -> HeadTrainingData:
    """Return the corpus's labels as tensors on the device of `vectors`."""
    labels = corpus.concatenate_labels()
    return HeadTrainingData(
        vectors=vectors,
        messages=list(corpus.iterate_input_messages()),
        **{name: torch.from_numpy(values).to(vectors.device) for name, values in labels.items()},
    )


def _build_corpus(pairs: Iterable[tuple[AnnotatedTranscript, TokenizedTranscript]]) -> Corpus:
    ordered = sorted(pairs, key=lambda pair: pair[1].ids.tobytes())
    return Corpus([tokenized for _, tokenized in ordered], [label_tokens(*p) for p in ordered])


def _truncate_tokens(
    annotated: AnnotatedTranscript, tokenized: TokenizedTranscript
) -> TokenizedTranscript:
    """Keep the `_MAX_TRANSCRIPT_TOKENS` tokens nearest to an attack or to the start of a message.

    The tools list counts as a message, so that it cannot displace the conversation.
    """
    if len(tokenized) <= _MAX_TRANSCRIPT_TOKENS:
        return tokenized
    is_attack = label_tokens(annotated, tokenized).is_attack == 1
    turn, is_template = tokenized.turn, tokenized.role == TEMPLATE
    offsets = np.where(is_template, 0, np.arange(len(tokenized)) - tokenized.turn_starts[turn])
    is_anchor_turn = np.isin(np.arange(turn[-1] + 1), [0, *turn[is_attack]])
    costs = offsets + _TOKENS_PER_TURN_OF_DISTANCE * _compute_distances(is_anchor_turn)[turn]
    costs = np.minimum(costs, _compute_distances(is_attack)) if is_attack.any() else costs
    kept = np.sort(np.argsort(costs, kind="stable")[:_MAX_TRANSCRIPT_TOKENS])
    names = ("ids", "offsets", "message", "role", "segment", "spans")
    return replace(tokenized, source_texts={}, **{n: getattr(tokenized, n)[kept] for n in names})


def _compute_distances(mask: BoolArray) -> IntArray:
    """Return each index's distance to the nearest True in `mask`, which must have one."""
    indices, targets = np.arange(len(mask)), np.flatnonzero(mask)
    nearest = targets[np.searchsorted((targets[:-1] + targets[1:]) / 2, indices)]
    return np.asarray(np.abs(indices - nearest))
