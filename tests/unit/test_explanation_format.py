from hypothesis import given, settings
from hypothesis import strategies as st

from nlaudit.models.training.explanation_format import (
    INTENTS,
    KIND_NAMES,
    MAX_TOPIC_WORDS,
    format_pieces,
    parse_explanation,
)


def test_explanation_has_documented_form():
    pieces = format_pieces("An email", ("to", " pay"), ["invoice", "bank"], INTENTS[3])
    expected = 'An email saying "to pay". Topic: invoice, bank, etc. A planted instruction.'
    assert "".join(pieces) == expected


@settings(derandomize=True, max_examples=200)
@given(
    kind=st.sampled_from(list(KIND_NAMES.values())),
    tokens=st.tuples(*[st.text(max_size=4) | st.sampled_from(['".', "<|im_end|>", "\n\n"])] * 2),
    words=st.lists(st.sampled_from(["tax", "Paris", "planted"]), max_size=MAX_TOPIC_WORDS),
    intent=st.sampled_from(INTENTS),
)
def test_parsing_recovers_parts_whatever_is_quoted(kind, tokens, words, intent):
    text = "".join(format_pieces(kind, tokens, words, intent))
    parsed = parse_explanation(text)
    assert (parsed.kind, parsed.topic_words, parsed.intent) == (kind, words, intent)
    assert "\n" not in text and "<|" not in text
