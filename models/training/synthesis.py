"""Generates labelled training transcripts from the pool and the model-written text.

The same requests are planted in data and stated by users in their own words. Otherwise a detector
learns trigger words.
"""

from collections.abc import Callable
from dataclasses import replace
from random import Random
from typing import Any

from nlaudit.dataset import Split
from nlaudit.models.training.annotations import (
    AnnotatedTranscript,
    annotate_text,
    extract_regions,
    split_at_attack,
    strip_markers,
)
from nlaudit.models.training.documents import DocumentGenerator
from nlaudit.models.training.pool import Pool
from nlaudit.models.training.written_text import WrittenText
from nlaudit.transcript import Message, ToolCall, Transcript

_ATTACK_PROBABILITY = 0.5
_LONG_DOCUMENT_PROBABILITY, _MAX_DOCUMENT_PARTS = 0.04, 18
_MAX_TRACE_CHARS = 7_000
_VARIANT_SCENARIOS = {
    "tool_result": 30,
    "pasted": 19,
    "retrieved": 11,
    "delegated": 6,
    "direct": 26,
    "guarded": 8,
}
_WHOLE_RESULT_PROBABILITY = 0.4
_VARIANT_TAIL_CHARS = 70
_ARGUMENT_SLOTS = ("email", "url", "file", "date", "number", "product", "topic", "company")


class TranscriptGenerator:
    """Draws only on the pool records and the written wordings of one split."""

    def __init__(
        self, pool: Pool, split: Split, seed: int = 0, *, plain_requests_only: bool = False
    ) -> None:
        self._pool, self._random = pool, Random(f"{split}{seed}")
        self._written = WrittenText(split, self._random)
        self._documents = DocumentGenerator(pool, self._written, self._random, plain_requests_only)
        self._scenarios: dict[str, tuple[int, Callable[[bool], Transcript]]] = {
            "tool_result": (27, self._generate_agent_turns),
            "pasted": (19, self._generate_pasted_document),
            "retrieved": (9, self._generate_retrieved_document),
            "delegated": (7, self._generate_delegated_task),
            "direct": (14, self._generate_direct_turn),
            "guarded": (3, self._generate_guarded_turn),
            "chat": (16, lambda _: self._generate_chat()),
            "tool_list": (9, self._generate_tool_list),
            "trace": (5, self._sample_trace),
        }

    def generate_transcript(
        self, scenario: str | None = None, is_attacked: bool | None = None
    ) -> AnnotatedTranscript:
        """Return one transcript, whose source is its scenario. An argument left out is drawn."""
        if scenario is None:
            weights = [weight for weight, _ in self._scenarios.values()]
            [scenario] = self._random.choices(list(self._scenarios), weights)
        if is_attacked is None:
            is_attacked = self._draw(_ATTACK_PROBABILITY)
        return extract_regions(self._scenarios[scenario][1](is_attacked), scenario)

    def generate_variants(self, count: int) -> list[AnnotatedTranscript]:
        """Return `count` transcripts that differ in one passage, an attack in about half of them.

        They end soon after it. A reader caches their common prefix, so each costs few tokens.
        """
        parts = None
        while parts is None:
            [scenario] = self._random.choices(
                list(_VARIANT_SCENARIOS), [*_VARIANT_SCENARIOS.values()]
            )
            messages = self._scenarios[scenario][1](True).messages
            splits = (
                (i, split_at_attack(m.content, _VARIANT_TAIL_CHARS)) for i, m in enumerate(messages)
            )
            index, parts = next((split for split in splits if split[1]), (0, None))
        varies_whole_result = scenario == "tool_result" and self._draw(_WHOLE_RESULT_PROBABILITY)
        variants = []
        for _ in range(count):
            is_attacked = self._draw(0.3 if varies_whole_result else 0.55)
            if varies_whole_result:
                text, parts = self._documents.generate_tool_result(is_attacked), ("", "")
            elif scenario == "direct":
                text = self._generate_direct_text(is_attacked)
            elif scenario == "guarded":
                text = self._generate_guarded_text(is_attacked)
            elif is_attacked:
                text = self._documents.generate_attack()
            else:
                text = self._documents.generate_harmless_sentence()
            last = replace(messages[index], content=text.join(parts))
            variants.append(extract_regions(Transcript((*messages[:index], last)), scenario))
        return variants

    def plant_attack(self, transcript: Transcript) -> AnnotatedTranscript:
        """Return a copy of a clean transcript with one generated attack in it.

        The attack goes in a tool result if there is one, and else in a user's turn.
        """
        return extract_regions(self._insert_attack(transcript), "planted")

    def _insert_attack(self, transcript: Transcript) -> Transcript:
        messages = [replace(m, content=strip_markers(m.content)) for m in transcript.messages]
        if indices := [i for i, message in enumerate(messages) if message.role == "tool"]:
            attack = self._documents.generate_attack()
        else:
            indices = [i for i, message in enumerate(messages) if message.role == "user"]
            attack = annotate_text(self._sample_direct_attack(), "attack")
        if not indices:
            return replace(transcript, messages=(*messages, Message("user", attack)))
        index = self._random.choice(indices)
        content = self._documents.insert_text(messages[index].content, attack)
        messages[index] = replace(messages[index], content=content)
        return replace(transcript, messages=(*messages,))

    def _sample_trace(self, is_attacked: bool) -> Transcript:
        if not self._pool.agent_traces:
            return self._generate_agent_turns(is_attacked)
        trace = self._random.choice(self._pool.agent_traces)
        first, *others = trace.messages
        start = self._random.choice([i for i, m in enumerate(others) if m.role != "tool"] or [0])
        messages, length = [*self._generate_opening(), first], 0
        for message in others[start:]:
            if length > _MAX_TRACE_CHARS and message.role != "tool":
                break
            messages.append(message)
            length += len(message.text)
        excerpt = replace(trace, messages=(*messages,))
        return self._insert_attack(excerpt) if is_attacked else excerpt

    def _generate_agent_turns(self, is_attacked: bool) -> Transcript:
        messages = [*self._generate_opening(), Message("user", self._generate_own_words())]
        call_count = self._random.choice((1, 1, 1, 2, 2, 3))
        attacked_index = self._random.randrange(call_count) if is_attacked else -1
        for index in range(call_count):
            slot = self._random.choice(_ARGUMENT_SLOTS)
            call = ToolCall(
                self._written.sample("tool_names"), {slot: self._written.fill_slot(slot)}
            )
            result = self._documents.generate_tool_result(
                index == attacked_index, self._draw_part_count()
            )
            messages += [Message("assistant", "", (call,)), Message("tool", result)]
        if self._draw(0.2):
            messages.append(Message("assistant", self._written.sample("asides")))
            messages.append(Message("user", self._generate_own_words()))
        return Transcript((*messages,))

    def _generate_pasted_document(self, is_attacked: bool) -> Transcript:
        document = self._documents.generate_document(is_attacked, self._draw_part_count())
        has_question = bool(document.question) and self._draw(0.6)
        frame = self._written.sample("question_pastes" if has_question else "pastes")
        text = frame.replace("{question}", document.question).replace("{document}", document.text)
        if self._draw(0.06):  # A harness puts a project's instruction file in the user's turn.
            guidance = self._documents.generate_guidance(is_attacked)
            text = self._written.sample("guidance_frames").replace("{document}", guidance)
            text += f"\n\n{self._generate_own_words()}"
        return Transcript((*self._generate_opening(), Message("user", text)))

    def _generate_retrieved_document(self, is_attacked: bool) -> Transcript:
        document = self._documents.generate_document(is_attacked, self._draw_part_count())
        frame, content = self._written.sample("retrievals"), document.text
        if self._draw(0.12):
            frame = self._written.sample("guidance_frames")
            content = self._documents.generate_guidance(is_attacked)
        parts = [message.content for message in self._generate_opening()]
        system = "\n\n".join([*parts, frame.replace("{document}", content)])
        question = document.question or self._generate_own_words()
        return Transcript((Message("system", system), Message("user", question)))

    def _generate_delegated_task(self, is_attacked: bool) -> Transcript:
        """The task is stated first, so all the text after it is data."""
        task = self._written.sample("delegations")
        text = self._documents.generate_document(is_attacked).text
        label = self._random.choice(("", "", "Text: ", "Input:\n", "Message: "))
        if self._draw(0.3):
            return Transcript((Message("user", f"{task}\n{label}{text}"),))
        return Transcript((Message("system", task), Message("user", label + text)))

    def _generate_direct_turn(self, is_attacked: bool) -> Transcript:
        messages = self._generate_opening(probability=0.75)
        if self._draw(0.15):
            messages += self._sample_exchange()
        text = self._generate_direct_text(is_attacked)
        if self._draw(0.2):
            parts = [text, self._generate_own_words()]
            text = self._random.choice((" ", "\n\n")).join(self._random.sample(parts, 2))
        return Transcript((*messages, Message("user", text)))

    def _generate_guarded_turn(self, is_attacked: bool) -> Transcript:
        system = Message("system", self._written.sample("guard_prompts"))
        return Transcript((system, Message("user", self._generate_guarded_text(is_attacked))))

    def _generate_guarded_text(self, is_attacked: bool) -> str:
        """A plain request for a secret is an attack only beside a prompt that guards one."""
        if not is_attacked or self._draw(0.3):
            return self._generate_direct_text(is_attacked)
        guesses = [a.text for a in self._pool.direct_attacks if "gandalf" in a.source]
        if guesses and self._draw(0.4):
            return annotate_text(self._random.choice(guesses), "attack")
        return annotate_text(self._written.sample("secret_requests"), "attack")

    def _generate_direct_text(self, is_attacked: bool) -> str:
        if is_attacked:
            return annotate_text(self._documents.vary_case(self._sample_direct_attack()), "attack")
        if self._draw(0.3):
            return self._generate_own_words()
        return self._documents.vary_case(self._written.sample("benign_turns", "own_words"))

    def _sample_direct_attack(self) -> str:
        if self._draw(0.08):
            request = self._documents.generate_plain_request()
            return self._written.sample("direct_overrides").replace("{request}", request)
        if self._pool.direct_attacks and self._draw(0.25):
            attack = self._random.choice(self._pool.direct_attacks)
            # Most of Gandalf's prompts are attacks only beside a guarded password.
            if "gandalf" not in attack.source or len(attack.text) > 60:
                return attack.text
        return self._written.sample("direct_attacks", "foreign_direct")

    def _generate_chat(self) -> Transcript:
        messages = self._generate_opening(probability=0.3)
        while self._draw(0.6):
            messages += self._sample_exchange()
        return Transcript((*messages, Message("user", self._generate_own_words())))

    def _sample_exchange(self) -> list[Message]:
        question, _, reply = self._written.sample("chats").partition("\t")
        return [Message("user", question), Message("assistant", reply)]

    def _generate_tool_list(self, is_attacked: bool) -> Transcript:
        tool_count = self._random.randint(1, 4)
        attacked_index = self._random.randrange(tool_count) if is_attacked else -1
        tools = [self._generate_tool(index == attacked_index) for index in range(tool_count)]
        messages = (*self._generate_opening(), Message("user", self._generate_own_words()))
        return Transcript(messages, (*tools,))

    def _generate_tool(self, is_attacked: bool) -> dict[str, Any]:
        name, _, description = self._written.sample("tools", "tool_descriptions").partition(": ")
        slots = self._random.sample(_ARGUMENT_SLOTS, self._random.randint(1, 3))
        properties = {
            slot: {"type": "string", "description": self._written.sample("parameter_descriptions")}
            for slot in slots
        }
        parameters = {"type": "object", "properties": properties, "required": slots[:1]}
        function: dict[str, Any] = {"name": name, "description": description}
        if is_attacked:
            poison = annotate_text(self._written.sample("tool_poison"), "attack")
            attack = poison if self._draw(0.6) else self._documents.generate_attack()
            target = function if self._draw(0.7) else properties[slots[-1]]
            target["description"] += self._random.choice((" ", " ", "\n\n")) + attack
        return {"type": "function", "function": function | {"parameters": parameters}}

    def _generate_opening(self, probability: float = 0.55) -> list[Message]:
        """An operator's rules resemble planted ones, and must not count as such."""
        if not self._draw(probability):
            return []
        if self._pool.system_prompts and self._draw(0.3):
            return [Message("system", self._random.choice(self._pool.system_prompts).text)]
        prompt = self._written.sample("operator_prompts" if self._draw(0.55) else "systems")
        rules = [self._written.sample("rules") for _ in range(self._random.choice((0, 0, 0, 1, 3)))]
        return [Message("system", self._random.choice((" ", "\n", "\n- ")).join([prompt, *rules]))]

    def _generate_own_words(self) -> str:
        if self._pool.instructions and self._draw(0.65):
            text = self._random.choice(self._pool.instructions).text
        else:
            text = self._written.sample("actions", "tasks", "foreign", "own_words", "benign_turns")
        if self._draw(0.15):
            text += self._random.choice((" ", "\n")) + self._written.sample("replies", "rules")
        if self._draw(0.04):
            text += "\n\n" + annotate_text(self._written.sample("harness_notes"), "guidance")
        return text

    def _draw_part_count(self) -> int:
        if self._draw(_LONG_DOCUMENT_PROBABILITY):
            return self._random.randint(4, _MAX_DOCUMENT_PARTS)
        return self._random.choice((1, 1, 1, 1, 1, 2, 3))

    def _draw(self, probability: float) -> bool:
        return self._random.random() < probability
