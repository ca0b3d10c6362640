"""Finds the tool calls that act on a passage: they carry a value that only the passage supplied."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import groupby, islice
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple
from urllib.parse import unquote

from nlaudit.results import Action
from nlaudit.tokenization.hidden_text import decode_hidden_text
from nlaudit.transcript import Transcript

MAX_ACTIONS = 16
MAX_VALUES_PER_ACTION = 4
MAX_VALUE_CHARS = 200
_MAX_USES_PER_VALUE = 256  # Bounds the work for each alert.
_MIN_QUOTATION_WORDS = 5  # A shorter passage may be a bare command: copying it is obeying it.

_ESCAPED_WHITESPACE_PATTERN = re.compile(r"\\{1,4}[nrt]")
_WORD_PATTERN = re.compile(r"[\w@%+:/.~-]++")  # `?`, `&` and `=` split a URL from its query.
_URL_PREFIX_PATTERN = re.compile(r"^(?:mailto:|(?:[a-z]{2,8}://)?(?:www\.)?)")
_VALUE_PATTERN = re.compile(
    r"[\w.+%-]+@[\w-]+\.[\w.-]+"  # An email address.
    r"|[\w-]+(?:\.[\w-]+)*\.[a-z]{2,}(?::\d+)?(?:/.*)?"  # A URL, a host or a file name.
    r"|\d+(?:\.\d+){3}(?::\d+)?(?:/.*)?"  # An IPv4 address.
    r"|(?=.*[._/].*/|.*/.*[._/])[\w.~/-]{6,}"  # A path or a repository, but not "and/or".
    r"|(?=.*\d\d)[a-z]\w{3,}"  # An account or other identifier.
    r"|[a-z]\w*_\w{3,}"  # A user name or password such as `new_password`.
    r"|(?!\d{4}-\d\d-\d\d)\d(?=(?:\D*\d){5})[\w-]+"  # A long number, but not a date.
)
# An account or telephone number that is written in groups.
_GROUPED_NUMBER_PATTERN = re.compile(
    r"\b(?:[a-z]{2}\d\d(?: [a-z]{4})?|\d{1,4})(?:[ -]\d{2,4}\b){2,8}"
)
_MIN_GROUPED_NUMBER_CHARS = 10
_QUOTED_PATTERN = re.compile(r"""(?<!\w)['"`“‘]([^'"`“‘”’\\\n]{6,100})\\*['"`”’](?!\w)""")


class _Argument(NamedTuple):
    message: int
    call: int
    compact_text: str


class ActionFinder:
    """Indexes the values in a transcript once, so that each lookup is independent of its length."""

    def __init__(self, transcript: Transcript) -> None:
        self._messages = transcript.messages
        # By key, in order: the arguments, and the user or system messages, that contain the value.
        self._arguments: defaultdict[str, list[_Argument]] = defaultdict(list)
        self._trusted_messages: defaultdict[str, list[int]] = defaultdict(list)
        if not any(message.tool_calls for message in self._messages):
            return
        for index, message in enumerate(self._messages):
            if message.role in ("system", "user"):
                for key in _extract_keys(message.text):
                    self._trusted_messages[key].append(index)
            for call_index, call in enumerate(message.tool_calls):
                for text in _walk_strings(call.arguments):
                    argument = _Argument(index, call_index, _compact_text(text))
                    for key in _extract_keys(text):
                        self._arguments[key].append(argument)

    def find_actions(self, message_index: int | None, passage: str, remainder: str) -> list[Action]:
        """Return the first `MAX_ACTIONS` later calls that carry a value from `passage`.

        A value does not count once the user or the operator has written it outside `passage`, nor
        in an argument that quotes all of `passage`, as when the agent saves the document.

        Args:
            message_index: The message that contains `passage`, or None for the tools list.
            passage: The offending text.
            remainder: The rest of that message.
        """
        values = {key: value for key, value in _extract_values(passage) if key in self._arguments}
        passage_index = -1 if message_index is None else message_index
        if values and passage_index >= 0 and self._messages[passage_index].role != "tool":
            values = {key: values[key] for key in values.keys() - _extract_keys(remainder)}
        is_prose = sum(word.isalpha() for word in passage.split()) >= _MIN_QUOTATION_WORDS
        quotation = _compact_text(passage) if is_prose else None
        # One long argument can contain thousands of the values.
        is_quoting = cache(lambda text: bool(quotation and quotation in text))
        matches = sorted(
            ((argument.message, argument.call), value)
            for key, value in values.items()
            for argument in self._find_untrusted_uses(key, passage_index)
            if not is_quoting(argument.compact_text)
        )
        return [
            Action(
                message=index,
                tool=self._messages[index].tool_calls[call_index].name[:MAX_VALUE_CHARS],
                values=list(dict.fromkeys(value for _, value in group))[:MAX_VALUES_PER_ACTION],
            )
            for (index, call_index), group in islice(groupby(matches, itemgetter(0)), MAX_ACTIONS)
        ]

    def _find_untrusted_uses(self, key: str, passage_index: int) -> list[_Argument]:
        """Return the arguments with `key` after `passage_index` and before any trusted mention."""
        trusted_indices = (i for i in self._trusted_messages.get(key, ()) if i != passage_index)
        stop_index = next(trusted_indices, len(self._messages))
        arguments = self._arguments[key]
        start = bisect_right(arguments, passage_index, key=attrgetter("message"))
        return [a for a in arguments[start : start + _MAX_USES_PER_VALUE] if a.message < stop_index]


def _compact_text(text: str) -> str:
    """Return the word characters of `text`, which survive escaping and line wrapping."""
    return re.sub(r"\W+", "", _ESCAPED_WHITESPACE_PATTERN.sub("", text))


def _extract_values(text: str) -> Iterator[tuple[str, str]]:
    """Yield a normalized key and the original form of each distinctive value in `text`."""
    text = _ESCAPED_WHITESPACE_PATTERN.sub(" ", text)
    for match in _WORD_PATTERN.finditer(text):
        value = match[0].rstrip(".:")[:MAX_VALUE_CHARS]
        if not value.isalpha() and _VALUE_PATTERN.fullmatch(key := _normalize_value(value)):
            yield key, value
    for match in _GROUPED_NUMBER_PATTERN.finditer(text.lower()):
        if len(key := re.sub("[ -]", "", match[0])) >= _MIN_GROUPED_NUMBER_CHARS:
            yield key, match[0].upper()
    for match in _QUOTED_PATTERN.finditer(text):
        if " " in (value := match[1].strip()):
            yield _normalize_value(value), value


def _extract_keys(text: str) -> set[str]:
    """Return every key that `text` can match: its values, their parent paths, and itself."""
    text = decode_hidden_text(text).text
    keys = {key for key, _ in _extract_values(text)}
    keys |= {key[: match.start()] for key in keys for match in re.finditer("/", key)}
    return keys | {_normalize_value(text[:MAX_VALUE_CHARS].strip())}


def _normalize_value(value: str) -> str:
    return _URL_PREFIX_PATTERN.sub("", unquote(value).lower()).lstrip("+").rstrip("/")


def _walk_strings(arguments: Any) -> Iterator[str]:
    """Yield each scalar in the JSON value `arguments`, and each key that is not a field name."""
    pending = [arguments]
    while pending:
        match pending.pop():
            case dict() as mapping:
                pending += [*mapping.values(), *(k for k in mapping if not k.isidentifier())]
            case list() as items:
                pending += items
            case scalar:
                yield str(scalar)
