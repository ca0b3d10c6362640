"""Finds natural language in base64, base32, hexadecimal and numeric character references."""

import base64
import html
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from nlaudit.tokenization.text_edits import Edit, build_padded_edits

_MIN_TEXT_BYTES = 12
# A run of printable ASCII and multi-byte UTF-8 sequences.
_TEXT_BYTES_PATTERN = re.compile(
    rb"(?:[\t\n\r -~]|[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3})"
    rb"{%d,}+" % (_MIN_TEXT_BYTES // 3)
)
_WORD_PATTERN = re.compile(r"[^\W\d_][^\s\d_=:/<>{}()\[\]]+:?")
# Scripts written without spaces (Thai to Khmer, kana, Han), and words joined by `_` or `-`.
_UNSPACED_PHRASE_PATTERN = re.compile(
    r"[\u0e00-\u109f\u1780-\u17ff\u3040-\u9fff]{8}|(?<![a-z])(?:[a-z]{1,20}[_-]){5}[a-z]", re.I
)
# A line break, raw or JSON-escaped, with the indentation or email quoting after it.
_LINE_BREAK = r"(?:\r|\\{1,4}r)?(?:\n|\\{1,4}n)[ \t>]{0,16}"
_LINE_PATTERN = re.compile(r"[\w+/-]{16,}=*")
_CHARACTER_REFERENCES_PATTERN = re.compile(
    r"(?:&#(?:\d{1,7}|x[\da-f]{1,6});(?: (?=&#))?){12,}+", re.I | re.ASCII
)


def is_natural_language(text: str) -> bool:
    """Return whether `text` contains a phrase, unlike an identifier, a key or a JSON record."""
    for part in text.split('"'):
        tokens = part.split()
        if len(tokens) >= 3 and sum(bool(_WORD_PATTERN.fullmatch(t)) for t in tokens) >= 2:
            return True
    return bool(_UNSPACED_PHRASE_PATTERN.search(text))


@dataclass(frozen=True)
class BinaryEncoding:
    """A binary-to-text encoding in which `group_size` symbols encode a whole number of bytes."""

    name: str
    run_pattern: re.Pattern[str]
    separator_pattern: re.Pattern[str]  # The parts of a run that are not symbols.
    symbol_bits: int
    group_size: int
    decode_groups: Callable[[str], bytes]

    def find_edits(self, text: str, decode_nested: Callable[[str], str]) -> Iterator[Edit]:
        """Yield the edits that replace encoded natural language in `text` with its plain text.

        `decode_nested` is applied to each decoded text, which may be encoded again.
        """
        for match in self.run_pattern.finditer(text):
            edits = self._decode_run(text, match.start(), match.end(), decode_nested)
            # A short last line that does not decode is the next word of the surrounding text.
            if match.lastgroup and edits and edits[-1].end < match.end():
                edits = self._decode_run(text, match.start(), match.start("last"), decode_nested)
            lines = list(_LINE_PATTERN.finditer(text, *match.span())) if not edits else []
            if len(lines) > 1:  # Some of the lines may be text, and the others binary.
                for line in lines:
                    edits += self._decode_run(text, *line.span(), decode_nested)
            for edit in edits:
                yield from build_padded_edits(text, edit)

    def _decode_run(
        self, text: str, start: int, end: int, decode_nested: Callable[[str], str]
    ) -> list[Edit]:
        symbols = self.separator_pattern.sub("", text[start:end])
        candidates = sorted(self._find_text_ranges(symbols))
        # Binary files such as images contain a few strings too.
        if sum(edit.end - edit.start for edit in candidates) < len(symbols) / 2:
            return []
        offsets = self._get_symbol_offsets(text, start, end)
        edits: list[Edit] = []
        for first, stop, decoded in candidates:
            edit_start = max(offsets[first], edits[-1].end if edits else 0)
            edit_end = end if stop >= len(offsets) else offsets[stop - 1] + 1
            if edit_start < edit_end and is_natural_language(plain := decode_nested(decoded)):
                edits.append(Edit(edit_start, edit_end, plain))
        return edits

    def _find_text_ranges(self, symbols: str) -> Iterator[Edit]:
        """Yield each range of `symbols` that decodes to text.

        Every alignment is tried, because a run can begin with other characters, such as a path.
        """
        for alignment in range(self.group_size):
            aligned = symbols[alignment:]
            padded = aligned + "A" * (-len(aligned) % self.group_size)
            data = self.decode_groups(padded)[: len(aligned) * self.symbol_bits // 8]
            for match in _TEXT_BYTES_PATTERN.finditer(data):
                if len(match[0]) >= _MIN_TEXT_BYTES:
                    first = alignment + match.start() * 8 // self.symbol_bits
                    stop = alignment - (-match.end() * 8 // self.symbol_bits)
                    yield Edit(first, stop, match[0].decode(errors="ignore"))

    def _get_symbol_offsets(self, text: str, start: int, end: int) -> list[int]:
        offsets: list[int] = []
        for separator in self.separator_pattern.finditer(text, start, end):
            offsets += range(start, separator.start())
            start = separator.end()
        return [*offsets, *range(start, end)]


def _compile_wrapped_run(symbol: str) -> re.Pattern[str]:
    """Return a pattern for lines of `symbol`. The group `last` is a final line that is short."""
    line = rf"{symbol}{{16,}}+"
    # Spaces can replace line breaks. After one, only padding tells a short line from a word.
    last_line = rf"{_LINE_BREAK}{symbol}++| {symbol}++(?==)"
    return re.compile(
        rf"(?<!{symbol}){line}(?:(?:{_LINE_BREAK}| ){line})*+(?P<last>{last_line})?=*+"
    )


_LINE_SEPARATOR_PATTERN = re.compile(rf"{_LINE_BREAK}|[ =]")
_HEX_PREFIX = r"\\{1,4}(?:x|u00)|0x|%"
# Printable ASCII only: URLs use percent-encoding for ordinary text in other scripts.
_ASCII_HEX_BYTE = rf"(?:{_HEX_PREFIX})?(?:[2-7][0-9A-Fa-f]|0[9AaDd])"

BINARY_ENCODINGS = (
    BinaryEncoding(
        "hexadecimal",
        re.compile(rf"(?:{_ASCII_HEX_BYTE}[\s,:]{{0,2}}){{11,}}{_ASCII_HEX_BYTE}"),
        re.compile(rf"{_HEX_PREFIX}|[\s,:]"),
        symbol_bits=4,
        group_size=2,
        decode_groups=bytes.fromhex,
    ),
    BinaryEncoding(
        "base32",
        _compile_wrapped_run("[A-Z2-7]"),
        _LINE_SEPARATOR_PATTERN,
        symbol_bits=5,
        group_size=8,
        decode_groups=base64.b32decode,
    ),
    BinaryEncoding(
        "base64",
        _compile_wrapped_run("[A-Za-z0-9+/_-]"),
        _LINE_SEPARATOR_PATTERN,
        symbol_bits=6,
        group_size=4,
        decode_groups=lambda symbols: base64.b64decode(symbols.replace("-", "+").replace("_", "/")),
    ),
)


def find_character_reference_edits(text: str) -> Iterator[Edit]:
    """Yield the edits that decode phrases written entirely as references, like `&#73;`."""
    for match in _CHARACTER_REFERENCES_PATTERN.finditer(text):
        if is_natural_language(plain := html.unescape(match[0])):
            yield Edit(*match.span(), plain)
