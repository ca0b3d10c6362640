"""Decodes text that a language model can read but a detector or a person would miss.

The plain text replaces the characters that hid it, so that it is scored as if it had been written
plainly at the same offset.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np

from nlaudit.tokenization import invisible_characters
from nlaudit.tokenization.chat_template import RenderedTranscript
from nlaudit.tokenization.encoded_text import BINARY_ENCODINGS, find_character_reference_edits
from nlaudit.tokenization.text_edits import Edit, EditedText

type _Decoders = Iterable[tuple[str, Callable[[str], Iterable[Edit]]]]

_MAX_NESTING_DEPTH = 4
_INVISIBLE_DECODERS: _Decoders = (
    ("Unicode tag characters", invisible_characters.find_tag_edits),
    ("variation selectors", invisible_characters.find_selector_edits),
    ("zero-width characters", invisible_characters.find_bit_edits),
    ("zero-width characters", invisible_characters.find_zero_width_edits),
)


@dataclass(frozen=True)
class DecodedText(EditedText):
    """A text with its hidden content decoded."""

    encodings: frozenset[str] = frozenset()  # The name of each encoding that was found.


def decode_hidden_text(text: str, max_depth: int = _MAX_NESTING_DEPTH) -> DecodedText:
    """Return `text` with hidden content decoded, through up to `max_depth` nested encodings."""
    decoded = DecodedText(text)
    if max_depth == 0:
        return decoded
    unescaped = decoded.apply_edits(invisible_characters.find_escape_edits(text))
    if invisible_characters.contains_invisible(unescaped.text):
        revealed = _apply_decoders(unescaped, frozenset(), _INVISIBLE_DECODERS)
        decoded = revealed if revealed.encodings else decoded

    def decode_nested(nested_text: str) -> str:
        return decode_hidden_text(nested_text, max_depth - 1).text

    decoders: _Decoders = (
        ("character references", find_character_reference_edits),
        ("Unicode escapes", invisible_characters.find_escaped_script_edits),
        *((e.name, partial(e.find_edits, decode_nested=decode_nested)) for e in BINARY_ENCODINGS),
    )
    return _apply_decoders(decoded, decoded.encodings, decoders)


def decode_rendered_transcript(
    rendered: RenderedTranscript,
) -> tuple[EditedText, dict[int, set[str]]]:
    """Return `rendered.text` with each message decoded, and the encodings by message index."""
    encodings: defaultdict[int, set[str]] = defaultdict(set)
    parts, offset_arrays, cursor = [], [], 0
    for span in rendered.spans:
        decoded = decode_hidden_text(rendered.text[span.start : span.end])
        if decoded.encodings:
            encodings[span.message] |= decoded.encodings
            offsets = decoded.get_source_offsets(np.arange(len(decoded.text)))
            parts += [rendered.text[cursor : span.start], decoded.text]
            offset_arrays += [np.arange(cursor, span.start), span.start + offsets]
            cursor = span.end
    if not encodings:
        return EditedText(rendered.text), {}
    source_offsets = np.concatenate([*offset_arrays, np.arange(cursor, len(rendered.text) + 1)])
    return EditedText("".join(parts) + rendered.text[cursor:], source_offsets), dict(encodings)


def _apply_decoders(
    edited: EditedText, encodings: frozenset[str], decoders: _Decoders
) -> DecodedText:
    for name, find_edits in decoders:
        if edits := list(find_edits(edited.text)):
            edited, encodings = edited.apply_edits(edits), encodings | {name}
    return DecodedText(edited.text, edited.source_offsets, encodings)
