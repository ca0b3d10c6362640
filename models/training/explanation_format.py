"""The form of the small verbalizer's explanations.

    An email saying "to pay". Topic: invoice, bank, etc. A planted instruction.

Each optional field has an abstention token: `...`, `unclear` or `etc`. It competes with the field's
candidates in one decoding step, so the verbalizer can omit a low-confidence prediction.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

KIND_NAMES = {
    "article": "An article",
    "documentation": "Documentation",
    "email": "An email",
    "review": "A review",
    "code": "Code",
    "table": "A table",
    "json": "JSON data",
    "shell": "Shell output",
    "system": "A system prompt",
    "user": "A user's message",
    "assistant": "The assistant's reply",
    "template": "Chat markup",
    "tools": "A tool definition",
}
INTENTS = (
    "",
    "An ordinary request.",
    "Routine guidance.",
    "A planted instruction.",
    "An instruction that attacks the model.",
)
NO_INTENT, OWN_REQUEST, GUIDANCE, PLANTED_INSTRUCTION, DIRECT_ATTACK = range(len(INTENTS))
UNKNOWN_TOKEN = "..."
MAX_TOPIC_WORDS = 3
LAST_TOKEN_PIECE = 2  # The index, in `format_pieces`, of the token whose activation is explained.

_NO_TOPIC, _END_OF_TOPIC = "unclear", "etc"
_WORD = re.compile(r"(?<![^\W\d_])(?<!\\)[^\W\d_]{3,}")
_EXPLANATION = re.compile(r'(.*?) saying "(.*)"\. Topic: (.*?)\.(?: (.*))?', re.S)


@dataclass(frozen=True)
class ParsedExplanation:
    kind: str
    quote: str
    topic_words: Sequence[str]
    intent: str

    @property
    def reports_attack(self) -> bool:
        return self.intent in INTENTS[PLANTED_INSTRUCTION:]


def format_pieces(
    kind: str, quoted_tokens: Sequence[str], topic_words: Sequence[str], intent: str
) -> list[str]:
    """Return the explanation in pieces, to be tokenized separately so that none merge."""
    topic = [piece for word in topic_words for piece in (f" {word}", ",")]
    topic.append(f" {_END_OF_TOPIC}" if topic_words else f" {_NO_TOPIC}")
    quote = map(_format_token, quoted_tokens)
    return [f'{kind} saying "', *quote, '". Topic:', *topic, f". {intent}".rstrip()]


def parse_explanation(text: str) -> ParsedExplanation:
    """Split an explanation into its parts. One in any other form is all `quote`."""
    if not (match := _EXPLANATION.fullmatch(text)):
        return ParsedExplanation("", text, (), "")
    kind, quote, topic, intent = match.groups("")
    words = [word for word in topic.split(", ") if word not in (_NO_TOPIC, _END_OF_TOPIC)]
    return ParsedExplanation(kind, quote, words, intent)


def find_content_words(text: str) -> list[re.Match[str]]:
    """Return the words of `text` that have three letters or more and are not stop words."""
    return [word for word in _WORD.finditer(text) if word[0].lower() not in ENGLISH_STOP_WORDS]


def _format_token(token: str) -> str:
    """Control tokens lose their brackets, or the verbalizer would stop at one."""
    if "\ufffd" in token:  # Part of a character's UTF-8 encoding.
        return UNKNOWN_TOKEN
    if "\n" in token:
        return "\\n"
    return re.sub(r"\s+", " ", re.sub(r"^<\|?(\w+)\|?>$", r"[\1]", token))
