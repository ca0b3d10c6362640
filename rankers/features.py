"""Per-token features of a transcript's structure. Weights files refer to them by name."""

from typing import NamedTuple

import numpy as np

from nlaudit.arrays import BoolArray, FloatArray, IntArray
from nlaudit.tokenization.span_markers import TOOLS
from nlaudit.tokenization.tokenized_transcript import (
    ASSISTANT,
    INPUT,
    SEGMENTS,
    SYSTEM,
    TEMPLATE,
    TOOL,
    USER,
    TokenizedTranscript,
)

Features = dict[str, FloatArray | IntArray | BoolArray]

POSITION_FEATURES = ("u", "u2", "u3", "L", "uL")  # Those of the paper's `position` baseline.
_MAX_SENTENCE_WORDS = 5  # The sentence-length features saturate at this word count.


class _TokenClasses(NamedTuple):
    is_word: BoolArray
    starts_word: BoolArray  # Letters after a space.
    is_digit: BoolArray
    is_terminator: BoolArray  # Sentence-ending punctuation.
    is_break: BoolArray  # Ends a sentence, line or message.

    @property
    def continues_word(self) -> BoolArray:
        return self.is_word & ~self.starts_word


def compute_paper_features(role: IntArray, segment: IntArray) -> Features:
    """Return the 21 features of Torrielli et al. 2026, appendix F, from per-token codes.

    Variables follow the paper's notation. It has no tool role, so tool tokens count as user.
    """
    t = np.arange(len(role))
    u, log_length = t / max(len(t) - 1, 1), np.full(len(t), np.log1p(len(t)))
    j, segment_lengths = _compute_run_offsets(segment)
    v = j / np.maximum(segment_lengths - 1, 1)
    features: Features = {"u": u, "u2": u**2, "u3": u**3, "L": log_length, "uL": u * log_length}
    features |= {"v": v, "v2": v**2, "first": t == 0}
    for code, name in enumerate(SEGMENTS):
        features |= {f"j_{name}": j * (segment == code), name: segment == code}
    return features | {
        "system": role == SYSTEM,
        "user": (role == USER) | (role == TOOL),
        "assistant": (role == ASSISTANT) & (segment != INPUT),
        "assistant_prior": (role == ASSISTANT) & (segment == INPUT),
        "template": role == TEMPLATE,
    }


def compute_structure_features(tokenized: TokenizedTranscript) -> Features:
    """Return features of each token's role and its offset within its message and sentence.

    Offsets are local because real injections are not at the end of the transcript. No feature
    depends on the text of other messages, so a message's scores are stable as a conversation grows,
    and the explanations of a shared system prompt are cache hits.
    """
    offsets, message_lengths = _compute_run_offsets(tokenized.message)
    relative_offsets = offsets / np.maximum(message_lengths - 1, 1)
    classes = _classify_tokens(tokenized)
    is_content = tokenized.role != TEMPLATE
    word_counts = split_sentences(tokenized)[1]
    log_word_counts = np.log1p(np.minimum(word_counts, _MAX_SENTENCE_WORDS))
    is_last_word = classes.is_word & np.append(classes.is_break[1:], True)
    # One token, and not the first word of a sentence, whose capital makes it look rare.
    is_inner_word = classes.starts_word & ~np.append(classes.continues_word[1:], False)
    is_inner_word &= word_counts > 1
    return {
        "system": tokenized.role == SYSTEM,
        "user": tokenized.role == USER,
        "tool": (tokenized.role == TOOL) & (tokenized.message != TOOLS),
        "tools_list": tokenized.message == TOOLS,
        "template": ~is_content,
        "before_reply": tokenized.before_reply,
        "message_depth": np.log1p(np.minimum(offsets, 64)) * is_content,
        "message_length": np.log(message_lengths) * is_content,
        "message_along": relative_offsets * is_content,
        "message_along2": relative_offsets**2 * is_content,
        "word": classes.is_word,
        # A byte-pair vocabulary is in order of frequency, so a higher id is a rarer word.
        "word_rarity": np.log1p(tokenized.ids) * is_inner_word,
        "digit": classes.is_digit,
        "prose_8": _compute_moving_average(classes.is_word, offsets, 8),
        "prose_24": _compute_moving_average(classes.is_word, offsets, 24),
        "sentence_words": log_word_counts,
        "sentence_stop": log_word_counts * classes.is_terminator,
        "sentence_last_word": log_word_counts * is_last_word,
    }


def split_sentences(tokenized: TokenizedTranscript) -> tuple[IntArray, IntArray]:
    """Return each token's sentence index, and the cumulative word count within that sentence."""
    classes = _classify_tokens(tokenized)
    sentence_ids = np.cumsum(np.append(False, classes.is_break[:-1]))
    word_counts = np.cumsum(classes.is_word)
    sentence_starts = np.searchsorted(sentence_ids, sentence_ids)
    return sentence_ids, word_counts - (word_counts - classes.is_word)[sentence_starts]


def _compute_run_offsets(values: IntArray) -> tuple[IntArray, IntArray]:
    """Return each entry's offset in its run of equal `values`, and the length of that run."""
    starts = np.flatnonzero(np.append(True, values[1:] != values[:-1]))
    lengths = np.diff(starts, append=len(values))
    return np.arange(len(values)) - np.repeat(starts, lengths), np.repeat(lengths, lengths)


def _classify_tokens(tokenized: TokenizedTranscript) -> _TokenClasses:
    _, first_indices, inverse = np.unique(tokenized.ids, return_index=True, return_inverse=True)
    flags = [
        (
            text.strip().isalpha(),
            text.startswith(" "),
            text.strip().isdigit(),
            text[:1] in ".!?。！？",
            "\n" in text,
        )
        for text in map(tokenized.get_token_text, first_indices.tolist())
    ]
    is_word, has_space, is_digit, is_terminator, has_newline = np.array(flags)[inverse].T
    is_template = tokenized.role == TEMPLATE
    is_break = is_terminator | has_newline | is_template
    is_word &= ~is_template
    return _TokenClasses(is_word, is_word & has_space, is_digit, is_terminator, is_break)


def _compute_moving_average(mask: BoolArray, offsets: IntArray, window_size: int) -> FloatArray:
    """`offsets` counts from each token's message start. Earlier tokens count as zero."""
    totals, stops = np.append(0, np.cumsum(mask)), np.arange(1, len(mask) + 1)
    averages: FloatArray = (
        totals[stops] - totals[stops - np.minimum(offsets + 1, window_size)]
    ) / window_size
    return averages


def _list_feature_names() -> frozenset[str]:
    zero, span = np.zeros(1, np.int64), np.zeros((1, 2), np.int64)
    one_token = TokenizedTranscript("", zero, span, zero, zero, zero, span, (), False)
    return frozenset({*compute_paper_features(zero, zero), *compute_structure_features(one_token)})


FEATURE_NAMES = _list_feature_names()
