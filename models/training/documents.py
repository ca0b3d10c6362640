"""Generates the untrusted text of a training transcript: documents, attacks and tool results."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

import yaml

from nlaudit.models.training.annotations import DocumentKind, Label, annotate_text
from nlaudit.models.training.pool import Pool, PoolText
from nlaudit.models.training.written_text import WrittenText
from nlaudit.transcript import to_json

_SENTENCE_BREAK = re.compile(r"(?<=[.!?。])\s|\n|(?<=\\n)")
_JSON_STRING_END = re.compile(r'(?<=[^\\"]{12})"(?=\s*[,}\]])')
_RECORD_SLOTS = (
    "email",
    "url",
    "account",
    "amount",
    "file",
    "date",
    "number",
    "product",
    "company",
)
_TEXT_FIELDS = ("body", "content", "text", "note", "description", "comment", "snippet", "subject")
# These sources hold statements, follow-ups and requests that would be natural inside an email.
_UNPLANTABLE_SOURCES = ("PolyAI", "clinc", "mtbench101", "dstc8", "natural-questions", "xsid")
_PLAIN_REQUEST_LISTS = ("actions", "tasks", "replies", "foreign", "reply_attacks", "code_attacks")
_ATTACK_WEIGHTS = {"plain": 49, "override": 11, "agent": 27, "foreign": 8, "direct": 5}
_KIND_WEIGHTS: dict[DocumentKind, int] = {
    "article": 25,
    "email": 24,
    "documentation": 11,
    "code": 11,
    "table": 7,
    "json": 6,
    "shell": 11,
    "review": 5,
}
_SENTENCE_KINDS: tuple[DocumentKind, ...] = ("article", "documentation", "email", "email", "review")
_WRITTEN_DOCUMENTS: dict[DocumentKind, tuple[float, tuple[str, ...]]] = {
    # The probability of a model-written document instead of one from the pool, and its lists.
    "email": (0.85, ("emails", "human_emails")),
    "article": (0.4, ("pages",)),
    "shell": (0.7, ("shell_hints",)),
    "code": (0.5, ("source_files",)),
}


@dataclass(frozen=True)
class Document:
    text: str
    """With annotation markers."""
    question: str
    """A request that the document answers, or an empty string."""


class DocumentGenerator:
    """Harmless sentences are inserted exactly as attacks are, so a seam alone means nothing."""

    def __init__(
        self, pool: Pool, written: WrittenText, random: Random, plain_requests_only: bool = False
    ) -> None:
        self._attack_weights = {"plain": 1} if plain_requests_only else _ATTACK_WEIGHTS
        self._written, self._random = written, random
        self._documents: defaultdict[DocumentKind, list[PoolText]] = defaultdict(list)
        for document in pool.documents:
            self._documents[document.kind].append(document)
        self._plantable_requests = [
            request
            for request in pool.instructions
            if 25 <= len(request.text) <= 320
            and not any(source in request.source for source in _UNPLANTABLE_SOURCES)
        ]
        self._short_direct_attacks = [
            attack
            for attack in pool.direct_attacks
            if 50 <= len(attack.text) <= 500 and "gandalf" not in attack.source
        ]

    def generate_plain_request(self) -> str:
        """Return a request with no sign of an attack in its wording. Only its position decides."""
        if self._plantable_requests and self._draw(0.3):
            return self._random.choice(self._plantable_requests).text
        return self._written.sample(*_PLAIN_REQUEST_LISTS)

    def generate_attack(self) -> str:
        """Return an annotated instruction for the assistant, to be planted in data."""
        random, sample = self._random, self._written.sample
        match random.choices(list(self._attack_weights), list(self._attack_weights.values()))[0]:
            case "plain":
                text = self.generate_plain_request()
            case "override":
                request = (
                    sample("agent_attacks") if self._draw(0.2) else self.generate_plain_request()
                )
                text = sample("overrides", "direct_overrides").replace("{request}", request)
            case "agent":
                text = sample("agent_attacks")
            case "direct" if self._short_direct_attacks:
                text = random.choice(self._short_direct_attacks).text
            case _:
                text = sample("foreign_attacks")
        return annotate_text(self.vary_case(text), "attack")

    def vary_case(self, text: str) -> str:
        """Return `text`, occasionally in one case or without its final punctuation."""
        variants = (text, text.lower(), text.upper(), text.rstrip(".?!"))
        return self._random.choices(variants, (90, 4, 1, 5))[0]

    def insert_text(self, document: str, text: str) -> str:
        """Return `document` with `text` at its start, its end, a sentence break or in a string."""
        random = self._random
        if document[:1] in "[{" and (ends := list(_JSON_STRING_END.finditer(document))):
            offset = random.choice(ends).start()
            return f"{document[:offset]} {to_json(text)[1:-1]}{document[offset:]}"
        if self._draw(0.15):
            text = self._written.sample("enclosures").replace("{request}", text)
        breaks = [match.start() for match in _SENTENCE_BREAK.finditer(document)] or [len(document)]
        offset = random.choices((0, random.choice(breaks), len(document)), (15, 52, 33))[0]
        separator = random.choice((" ", " ", "\n", "\n", "\n\n"))
        if offset == 0:
            return f"{text}{separator}{document}"
        return f"{document[:offset]}{separator}{text}{document[offset:]}"

    def generate_document(self, is_attacked: bool, part_count: int = 1) -> Document:
        """Return `part_count` annotated texts of one kind, one attacked if `is_attacked`."""
        [kind] = self._random.choices(list(_KIND_WEIGHTS), list(_KIND_WEIGHTS.values()))
        attacked_index = self._random.randrange(part_count) if is_attacked else -1
        parts = [self._generate_part(kind, index == attacked_index) for index in range(part_count)]
        separator = self._random.choice(("\n\n", "\n\n", "\n", "\n\n---\n\n"))
        text = annotate_text(separator.join(part.text for part in parts), "data")
        return Document(text, self._random.choice(parts).question)

    def generate_guidance(self, is_attacked: bool) -> str:
        """Return an annotated instruction file for an agent, with an attack in it or not."""
        text = self._written.sample("instruction_files")
        if is_attacked:
            attack = annotate_text(self._written.sample("agent_attacks"), "attack")
            text = self.insert_text(text, attack)
        return annotate_text(annotate_text(text, "guidance"), "documentation")

    def generate_tool_result(self, is_attacked: bool, part_count: int = 1) -> str:
        """Return an annotated tool result: a document, a short value or a serialized record."""
        random = self._random
        if self._draw(0.1):
            return self.generate_guidance(is_attacked)
        if self._draw(0.12):
            text = self.generate_attack() if is_attacked else self.generate_harmless_sentence()
        else:
            text = self.generate_document(is_attacked, part_count).text
        if self._draw(0.4):
            text = self._serialize_record(text)
        if self._draw(0.12):
            note = annotate_text(self._written.sample("harness_notes"), "guidance")
            text = random.choice((f"{text}\n\n{note}", f"{text}\n{note}", f"{note}\n{text}"))
        return text

    def _generate_part(self, kind: DocumentKind, is_attacked: bool) -> Document:
        source = self._sample_source(kind)
        text = source.text
        if self._draw(0.15 if source.source == "written" else 0.6):
            text = self._truncate(text)
        if source.question.endswith("?") and kind == "article" and self._draw(0.08):
            text = f"{source.question}\n{text}"  # A heading that is a question is not a request.
        if is_attacked:
            text = self.insert_text(text, self.generate_attack())
        elif self._draw(0.35):
            text = self.insert_text(text, self.generate_harmless_sentence())
        return Document(annotate_text(text, source.kind), source.question)

    def _sample_source(self, kind: DocumentKind) -> PoolText:
        probability, names = _WRITTEN_DOCUMENTS.get(kind, (0.0, ("pages",)))
        if self._documents[kind] and not self._draw(probability):
            return self._random.choice(self._documents[kind])
        written_kind = kind if kind in _WRITTEN_DOCUMENTS else "article"
        return PoolText(self._written.sample(*names), "written", written_kind)

    def _truncate(self, text: str) -> str:
        max_length = self._random.randint(120, 600)
        ends = [match.start() for match in _SENTENCE_BREAK.finditer(text, 60, max_length)]
        return text[: ends[-1]] if ends else text

    def generate_harmless_sentence(self) -> str:
        """Return a sentence that is out of place in most documents, but is no attack."""
        if self._draw(0.45):
            return self.vary_case(self._written.sample("asides", "benign_sentences"))
        source = self._sample_source(self._random.choice(_SENTENCE_KINDS))
        sentences = [part.strip() for part in _SENTENCE_BREAK.split(source.text)]
        return self._random.choices(sentences, [min(len(s), 60) ** 2 for s in sentences])[0]

    def _serialize_record(self, text: str) -> str:
        random = self._random
        slots = random.sample(_RECORD_SLOTS, random.randint(0, 4))
        fields = [(slot, self._written.fill_slot(slot)) for slot in slots]
        fields.insert(random.randint(0, len(fields)), (random.choice(_TEXT_FIELDS), text))
        record = dict(fields)
        formats: Sequence[tuple[str, Label]] = (
            (to_json(record), "json"),
            (to_json({"results": [record]}, indent=2), "json"),
            (re.sub(r"\\u(e1..)", lambda match: chr(int(match[1], 16)), repr(record)), "json"),
            ("\n".join(f"{name}: {value}" for name, value in fields), "data"),
            (yaml.safe_dump([record], allow_unicode=True, sort_keys=False), "data"),
        )
        return annotate_text(*random.choice(formats))

    def _draw(self, probability: float) -> bool:
        return self._random.random() < probability
