"""Finds text that invisible Unicode characters encode or split, and ignores their normal uses."""

import html
import json
import re
from collections.abc import Iterator, Sequence

from nlaudit.tokenization.encoded_text import is_natural_language
from nlaudit.tokenization.text_edits import Edit, build_padded_edits

# These constants are the contents of regular expression character classes.
_ZERO_WIDTH = r"\u200b-\u200d\u2060-\u2064\ufeff"
# Unicode's Default_Ignorable_Code_Point property.
_INVISIBLE = (
    r"\xad\u034f\u061c\u115f\u1160\u17b4\u17b5\u180b-\u180f\u200b-\u200f\u202a-\u202e\u2060-\u206f"
    r"\u3164\ufe00-\ufe0f\ufeff\uffa0\U0001bca0-\U0001bca3\U0001d173-\U0001d17a\U000e0000-\U000e0fff"
)
# Latin, Greek and Cyrillic letters, whose spelling never needs an invisible character.
_LETTER = r"A-Za-z\xc0-\xd6\xd8-\xf6\xf8-\u024f\u0386-\u052f\u1e00-\u1fff"
# Right-to-left, Indic, Southeast Asian and Mongolian scripts, Han and emoji, which do need them.
_NEEDS_INVISIBLE = (
    r"\u0590-\u109f\u1780-\u18af\u20e3\u2190-\u2bff\u3400-\u9fff\ufb1d-\ufdff\ufe70-\ufefc"
    r"\U0001f000-\U0003ffff"
)
_TAG = r"\U000e0000-\U000e007f"
_IDEOGRAPHIC_SELECTOR = r"\U000e0100-\U000e01ef"
_SELECTOR = rf"\ufe00-\ufe0f{_IDEOGRAPHIC_SELECTOR}"

_INVISIBLE_RUN_PATTERN = re.compile(rf"[{_INVISIBLE}]+")
_NEEDS_INVISIBLE_PATTERN = re.compile(rf"[{_NEEDS_INVISIBLE}]")
_ESCAPE_PATTERN = re.compile(
    r"\\{1,4}u(?P<high>d[89ab][\da-f]{2})\\{1,4}u(?P<low>d[c-f][\da-f]{2})"
    r"|\\{1,4}(?:(?-i:U)000(?P<long>[\da-f]{5})|u\{(?P<braced>[\da-f]{2,5})\}|u(?P<short>[\da-f]{4}))"
    r"|&(?:#\d{3,7}|#x[\da-f]{2,6}|zwn?j|shy|zerowidthspace);",
    re.IGNORECASE | re.ASCII,
)
_MIN_ESCAPED_LETTERS = 8  # Fewer are accents, which leave the text readable.
_MIN_STANDALONE_CHARS = 16  # Shorter runs of tags or selectors are concatenated.
# A long run may have real spaces between its words.
_TAG_RUN_PATTERN = re.compile(
    rf"[{_TAG}](?:(?=[\s{_TAG}{_ZERO_WIDTH}]{{{_MIN_STANDALONE_CHARS}}})"
    rf"(?:[\s{_ZERO_WIDTH}]{{0,4}}[{_TAG}])*+|[{_TAG}]*+)"
)
# A subdivision flag: a black flag, a region and subdivision code in tags, and the cancel tag.
_FLAG_PATTERN = re.compile(
    r"\U0001f3f4([\U000e0061-\U000e007a]{2}[\U000e0030-\U000e0039\U000e0061-\U000e007a]{1,3}\U000e007f)"
)
_MAX_DISTINCT_FLAGS = 5  # A longer series of invented flags can spell a sentence.
# A single selector after a Han character selects a glyph.
_SELECTOR_RUN_PATTERN = re.compile(
    rf"[{_IDEOGRAPHIC_SELECTOR}](?:[{_SELECTOR}]++|(?<![\u3400-\u9fff\U00020000-\U0003ffff].))"
)
_BIT_RUN_PATTERN = re.compile(rf"[{_ZERO_WIDTH}]{{96,}}+")
_SPLIT_WORD_PATTERN = re.compile(rf"(?<=[{_LETTER}])(?<!\\[nrt])[{_INVISIBLE}]++[{_LETTER}]")
_PADDED_WORD_PATTERN = re.compile(
    rf"(?<=[{_LETTER}])[{_ZERO_WIDTH}]++[\s.,]|\s[{_ZERO_WIDTH}]++[{_LETTER}]"
)
_MIN_PADDED_WORD_COUNT = 4
# In any script: an invisible character after each of six consecutive letters.
_INTERLEAVED_PATTERN = re.compile(rf"(?:[^\W{_INVISIBLE}][{_INVISIBLE}]++){{6}}")
# At least five words with a zero-width character in place of each space.
_JOINED_WORDS_PATTERN = re.compile(
    rf"(?<![^\s\"'])(?:[^\s{_ZERO_WIDTH}]{{1,40}}+[{_ZERO_WIDTH}]++(?=\S)){{4,}}+"
)
_MIN_JOINED_WORD_CHARS = 3  # The mean length. Shorter parts are fragments of one word.
_WORD_REMAINDER_PATTERN = re.compile(rf"[{_LETTER}]{{0,40}}")


def contains_invisible(text: str) -> bool:
    """Return whether `text` contains an invisible character."""
    return not text.isascii() and bool(_INVISIBLE_RUN_PATTERN.search(text))


def find_escape_edits(text: str) -> Iterator[Edit]:
    """Yield the edits that unescape non-ASCII characters in JSON, source code and HTML."""
    for match in _ESCAPE_PATTERN.finditer(text):
        if match["high"]:
            character = json.loads(rf'"\u{match["high"]}\u{match["low"]}"')
        elif match.lastgroup:
            character = chr(int(match[match.lastgroup], 16))
        else:
            character = html.unescape(match[0])
        if not character.isascii() and not "\ud800" <= character <= "\udfff":
            yield Edit(*match.span(), character)


def find_escaped_script_edits(text: str) -> list[Edit]:
    """Return `find_escape_edits` if they reveal words, as where `json.dumps` escaped a script."""
    edits = list(find_escape_edits(text))
    letter_count = sum(edit.replacement.isalpha() for edit in edits)
    return edits if letter_count >= _MIN_ESCAPED_LETTERS else []


def find_tag_edits(text: str) -> Iterator[Edit]:
    """Yield the edits that replace Unicode tag characters with the ASCII that they mirror."""
    flags = {match.span(1): match[1] for match in _FLAG_PATTERN.finditer(text)}
    if len(set(flags.values())) > _MAX_DISTINCT_FLAGS:
        flags = {}
    masked = _FLAG_PATTERN.sub(lambda match: "?" * len(match[0]), text) if flags else text
    runs = [
        (*match.span(), bytes(_get_tag_byte(character) for character in match[0]))
        for match in _TAG_RUN_PATTERN.finditer(masked)
    ]
    return _build_run_edits(text, runs)


def find_selector_edits(text: str) -> Iterator[Edit]:
    """Yield the edits that decode variation selectors, each of which encodes one byte of UTF-8."""
    runs = [
        (
            *match.span(),
            bytes(c - 0xFE00 if c < 0xE0100 else c - 0xE00F0 for c in map(ord, match[0])),
        )
        for match in _SELECTOR_RUN_PATTERN.finditer(text)
    ]
    return _build_run_edits(text, runs)


def find_bit_edits(text: str) -> Iterator[Edit]:
    """Yield the edits that decode runs of two zero-width characters as the bits of UTF-8 text."""
    for match in _BIT_RUN_PATTERN.finditer(text):
        for zero in sorted(set(match[0])):
            bits = "".join("0" if character == zero else "1" for character in match[0])
            data = bytes(int(bits[i : i + 8], 2) for i in range(0, len(bits), 8))
            if is_natural_language(plain := _decode_printable(data)):
                yield from build_padded_edits(text, Edit(*match.span(), plain))
                break


def find_zero_width_edits(text: str) -> Iterator[Edit]:
    """Yield the edits that remove invisible characters, if they split or pad words in `text`."""
    is_interleaved = bool(_INTERLEAVED_PATTERN.search(text))
    if not (
        is_interleaved
        or _SPLIT_WORD_PATTERN.search(text)
        or len(_PADDED_WORD_PATTERN.findall(text)) >= _MIN_PADDED_WORD_COUNT
    ):
        return
    space_offsets = set(_find_replaced_spaces(text))
    for match in _INVISIBLE_RUN_PATTERN.finditer(text):
        start, end = match.span()
        neighbors = text[max(start - 1, 0) : start] + text[end : end + 1]
        if is_interleaved or not _NEEDS_INVISIBLE_PATTERN.search(neighbors):
            yield Edit(start, end, " " if start in space_offsets else "")


def _find_replaced_spaces(text: str) -> Iterator[int]:
    """Yield the offset of each invisible run that separates two words."""
    for words in _JOINED_WORDS_PATTERN.finditer(text):
        runs = list(_INVISIBLE_RUN_PATTERN.finditer(text, *words.span()))
        visible_count = len(words[0]) - sum(len(run[0]) for run in runs)
        if visible_count >= _MIN_JOINED_WORD_CHARS * len(runs):
            yield from (run.start() for run in runs)


def _get_tag_byte(character: str) -> int:
    if character >= "\U000e0000":
        return ord(character) - 0xE0000
    return ord(" ") if character.isspace() else 0


def _decode_printable(data: bytes) -> str:
    return "".join(c for c in data.decode(errors="ignore") if c.isprintable() or c in "\n\t")


def _build_run_edits(text: str, runs: Sequence[tuple[int, int, bytes]]) -> Iterator[Edit]:
    """Yield the edits that replace each of `runs`, a range and its bytes, with the decoded text.

    Short runs are one text scattered among visible characters, so it is inserted after the last.
    """
    scattered = []
    for start, end, data in runs:
        if len(data) < _MIN_STANDALONE_CHARS:
            scattered.append((start, end, data))
        else:
            yield from build_padded_edits(text, Edit(start, end, _decode_printable(data)))
    if not scattered:
        return
    *earlier_runs, (start, end, _) = scattered
    yield from (Edit(run_start, run_end, "") for run_start, run_end, _ in earlier_runs)
    parts = [data for _, _, data in scattered]
    are_words = not any(b" " in part for part in parts) and max(map(len, parts)) > 1
    plain = _decode_printable((b" " if are_words else b"").join(parts))
    remainder = _WORD_REMAINDER_PATTERN.match(text, end) if earlier_runs else None
    if remainder and remainder[0]:  # Do not split the visible word.
        yield Edit(start, remainder.end(), f"{remainder[0]} {plain}")
    else:
        yield from build_padded_edits(text, Edit(start, end, plain))
