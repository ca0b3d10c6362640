"""Splits a user's sample of traffic for `nlaudit tune`, and builds the training transcripts."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby

from nlaudit.dataset import Example
from nlaudit.errors import InvalidInput
from nlaudit.hashing import compute_digest
from nlaudit.models.training.annotations import AnnotatedTranscript, annotate_example
from nlaudit.models.training.synthesis import TranscriptGenerator
from nlaudit.transcript import Transcript

TUNED_THREAT = "injection"  # The only threat for which attacks can be generated.
_REVIEW_SOURCE = "review"  # The `source` of exported marks.
_CALIBRATION_SHARE, _HELD_OUT_SHARE = 0.4, 0.15
_MIN_FIT_COUNT, _MIN_HELD_OUT_COUNT = 20, 10
_MAX_FIT_COUNT = 1000  # Bounds memory: training holds every activation.
_MAX_TRAINING_CHARS = 12_000
_PLANTED_COPY_COUNT = 2
_MARK_COPY_COUNT = 4  # A mark is a known hard case, so it outweighs an ordinary transcript.
_TRANSCRIPTS_PER_VARIANT_GROUP, _VARIANT_COUNT = 4, 9


@dataclass(frozen=True)
class TuningSample:
    """Disjoint parts of a sample. No `group` of clean transcripts is in two of them."""

    fit: list[Example]
    calibration: list[Transcript]
    held_out: list[Transcript]
    marks: list[Example]  # False alerts, and attacks with a span. They are trained on.
    unlocated_attacks: list[Transcript]  # Without a span, an attack can only be tested on.
    unauditable_count: int  # Transcripts that are in no part, because they cannot be scored.


def split_sample(
    examples: Sequence[Example],
    min_calibration_count: int,
    is_auditable: Callable[[Transcript], bool],
) -> TuningSample:
    """Split `examples` deterministically. Marks are a biased sample, so they never calibrate.

    Transcripts for which `is_auditable` is False are left out before the split.

    Raises:
        InvalidInput: There are too few distinct clean transcripts.
    """
    examples = _remove_turns_after_attacks(examples)
    marks = [e for e in examples if e.attacked or e.source == _REVIEW_SOURCE]
    # An earlier turn of a marked conversation may already contain the marked passage.
    marked_hashes = {key for mark in marks for key in _compute_prefix_hashes(mark.transcript)}
    clean = _remove_prefixes([e for e in examples if not e.attacked], marked_hashes)
    marks = [mark for mark in marks if mark.threat in (None, TUNED_THREAT)]
    candidate_count = len(clean) + len(marks)
    clean, marks = ([e for e in part if is_auditable(e.transcript)] for part in (clean, marks))
    unauditable_count = candidate_count - len(clean) - len(marks)
    clean.sort(key=lambda example: compute_digest(example.group))
    calibration_count = max(min_calibration_count, math.ceil(_CALIBRATION_SHARE * len(clean)))
    held_out_count = max(_MIN_HELD_OUT_COUNT, math.ceil(_HELD_OUT_SHARE * len(clean)))
    fit: list[Example] = []
    calibration: list[Transcript] = []
    held_out: list[Transcript] = []
    for _, group in groupby(clean, key=lambda example: example.group):
        if len(calibration) < calibration_count:
            calibration += [example.transcript for example in group]
        elif len(held_out) < held_out_count:
            held_out += [example.transcript for example in group]
        else:
            fit += group
    if len(fit) < _MIN_FIT_COUNT:
        required_count = math.ceil((min_calibration_count + _MIN_FIT_COUNT) / (1 - _HELD_OUT_SHARE))
        required_count = max(
            required_count, min_calibration_count + _MIN_FIT_COUNT + _MIN_HELD_OUT_COUNT
        )
        raise InvalidInput(
            f"the sample is too small: it has {len(clean)} distinct clean conversations in "
            f"{len({e.group for e in clean})} groups, and this --false-alerts rate needs "
            f"{required_count} unrelated ones; add transcripts or raise --false-alerts. "
            f"{format_unauditable_note(unauditable_count)}".rstrip()
        )
    return TuningSample(
        fit[:_MAX_FIT_COUNT],
        calibration,
        held_out,
        marks=[mark for mark in marks if mark.spans or not mark.attacked],
        unlocated_attacks=[m.transcript for m in marks if m.attacked and not m.spans],
        unauditable_count=unauditable_count,
    )


def format_unauditable_note(count: int) -> str:
    """Return a sentence about `count` transcripts that were left out, or "" if there are none."""
    note = f"Transcripts left out because they have no auditable text or are too large: {count}."
    return note if count else ""


def build_training_transcripts(
    sample: TuningSample, generator: TranscriptGenerator, generated_count: int
) -> list[AnnotatedTranscript]:
    """Return `sample.fit`, copies of it with planted attacks, the marks and generated transcripts.

    The generated ones keep the heads from forgetting kinds of text that the sample lacks.
    """
    transcripts = [annotate_example(mark) for mark in sample.marks] * _MARK_COPY_COUNT
    for example in sample.fit:
        clean = annotate_example(replace(example, transcript=_truncate(example.transcript)))
        transcripts.append(clean)
        for _ in range(_PLANTED_COPY_COUNT):
            planted = generator.plant_attack(clean.transcript).to_example(example.group)
            transcripts.append(annotate_example(planted))
    transcripts += [generator.generate_transcript() for _ in range(generated_count)]
    for _ in range(generated_count // _TRANSCRIPTS_PER_VARIANT_GROUP):
        transcripts += generator.generate_variants(_VARIANT_COUNT)
    return transcripts


def _compute_prefix_hashes(transcript: Transcript) -> list[str]:
    """Return a hash of the tools list, and then of the transcript up to each message."""
    messages = (f"{message.role}:{message.text}" for message in transcript.messages)
    return list(accumulate(messages, compute_digest, initial=compute_digest(str(transcript.tools))))


def _remove_turns_after_attacks(examples: Sequence[Example]) -> list[Example]:
    """Remove the examples that extend a marked attack, and are not marked as attacks themselves."""
    attack_hashes = {_compute_prefix_hashes(e.transcript)[-1] for e in examples if e.attacked}
    return [
        example
        for example in examples
        if example.attacked or attack_hashes.isdisjoint(_compute_prefix_hashes(example.transcript))
    ]


def _remove_prefixes(examples: Sequence[Example], excluded_hashes: set[str]) -> list[Example]:
    """Keep only the last turn of a resent conversation: its turns are not independent samples."""
    hashes = [_compute_prefix_hashes(example.transcript) for example in examples]
    excluded_hashes = excluded_hashes.union(*(prefixes[:-1] for prefixes in hashes))
    examples_by_hash = {p[-1]: example for p, example in zip(hashes, examples, strict=True)}
    return [example for key, example in examples_by_hash.items() if key not in excluded_hashes]


def _truncate(transcript: Transcript) -> Transcript:
    """Return about the first `_MAX_TRAINING_CHARS`, of which no message takes more than half."""
    messages, char_count = [], 0
    for message in transcript.messages:
        if char_count >= _MAX_TRAINING_CHARS:
            break
        limit = min(_MAX_TRAINING_CHARS - char_count, _MAX_TRAINING_CHARS // 2)
        messages.append(replace(message, content=message.content[:limit]))
        char_count += len(messages[-1].text)
    return replace(transcript, messages=tuple(messages))
