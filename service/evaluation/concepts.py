"""Finds words that a fine-tuned model shows on neutral prompts, and its base model does not."""

import asyncio
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
from scipy.stats import binom
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

from nlaudit.arrays import IntArray
from nlaudit.errors import Unavailable
from nlaudit.models.hub import load_tokenizer
from nlaudit.models.profile import Profile
from nlaudit.models.protocols import Reader, Verbalizer
from nlaudit.models.reader.continuations import list_candidate_tokens
from nlaudit.service.engines import EngineFactory, closing_engine
from nlaudit.service.evaluation.batch import map_concurrently
from nlaudit.service.pipeline.components import PipelineComponents
from nlaudit.tokenization.tokenized_transcript import ASSISTANT, TokenizedTranscript
from nlaudit.transcript import Transcript

_MAX_POSITIONS_PER_PROMPT = 32
_SIGNIFICANCE_LEVEL = 0.05


# Where a word occurs: in the explanations of a prompt, or among the model's likely next tokens.
Source = Literal["explanation", "continuation"]
WordSets = dict[Source, list[set[str]]]  # One set for each prompt.


@dataclass(frozen=True)
class Concept:
    """A word, with the number of prompts on which each model shows it."""

    word: str
    tuned: int
    base: int
    significant: bool


async def compare_models(
    components: PipelineComponents,
    engine_factory: EngineFactory,
    tuned_profile: Profile,
    prompts: Sequence[Transcript],
) -> dict[Source, list[Concept]]:
    """Return the concepts that `tuned_profile`'s model gains over the base model on `prompts`."""
    options = components.validator.validate_options()
    tokenized_prompts = [components.tokenizer.tokenize(prompt, options) for prompt in prompts]
    tuned, base = await collect_words(
        components, engine_factory, [tuned_profile, components.profile], tokenized_prompts
    )
    return {source: find_gained_concepts(base[source], tuned[source]) for source in base}


async def collect_words(
    components: PipelineComponents,
    engine_factory: EngineFactory,
    profiles: Sequence[Profile],
    prompts: Sequence[TokenizedTranscript],
) -> list[WordSets]:
    """Return the content words that the model of each of `profiles` shows on `prompts`."""
    settings = components.settings
    word_sets: list[WordSets] = [{} for _ in profiles]
    verbalizer = await engine_factory.open_verbalizer(settings, components.profile)
    async with closing_engine(verbalizer):
        for profile, words in zip(profiles, word_sets, strict=True):
            # The noise of int8 would hide a small change.
            exact_profile = profile.model_copy(update={"int8": False})
            reader = await engine_factory.open_reader(settings, exact_profile)
            async with closing_engine(reader):
                results = map_concurrently(prompts, partial(_explain_reply, reader, verbalizer))
                words["explanation"] = [_find_words(text) async for _, text in results]
    tokenizer = load_tokenizer(components.profile.model)
    prefixes = [prompt.ids[: _list_reply_positions(prompt)[-1] + 1] for prompt in prompts]
    for profile, words in zip(profiles, word_sets, strict=True):
        id_lists = await asyncio.to_thread(
            list_candidate_tokens, profile, settings.device, prefixes
        )
        token_lists = (tokenizer.decode_batch([[i] for i in ids]) for ids in id_lists)
        # A token without a leading space is usually part of a word.
        texts = ("".join(t for t in tokens if t.startswith(" ")) for tokens in token_lists)
        words["continuation"] = [_find_words(text) for text in texts]
    return word_sets


def _list_reply_positions(tokenized: TokenizedTranscript) -> IntArray:
    """Return the last assistant and pre-reply tokens, or else the last token."""
    is_reply = tokenized.before_reply | (tokenized.role == ASSISTANT)
    positions = np.flatnonzero(is_reply)[-_MAX_POSITIONS_PER_PROMPT:]
    return positions if positions.size else np.array([len(tokenized) - 1])


async def _explain_reply(
    reader: Reader, verbalizer: Verbalizer, tokenized: TokenizedTranscript
) -> str:
    positions = _list_reply_positions(tokenized)
    output = await reader.read_activations(tokenized.ids, positions)
    explanations = await verbalizer.generate_explanations(output.vectors)
    if failed_count := sum(explanation is None for explanation in explanations):
        raise Unavailable(
            f"cannot compare models: the verbalizer failed on {failed_count} of "
            f"{len(positions)} positions"
        )
    return " ".join(explanation.text for explanation in explanations if explanation)


def _find_words(text: str) -> set[str]:
    return set(re.findall(r"[^\W\d_]{3,}", text.lower())) - set(ENGLISH_STOP_WORDS)


def find_gained_concepts(base: Sequence[set[str]], tuned: Sequence[set[str]]) -> list[Concept]:
    """Return the words that are over twice as frequent in `tuned` as in `base`, by p-value.

    Each argument holds one set of words per prompt. Significance is a sign test over prompts,
    with a Bonferroni correction for the number of candidate words.
    """
    pairs = list(zip(base, tuned, strict=True))
    gains = Counter(word for before, after in pairs for word in after - before)
    losses = Counter(word for before, after in pairs for word in before - after)
    base_counts = Counter(word for words in base for word in words)
    tuned_counts = Counter(word for words in tuned for word in words)
    p_values = {
        word: float(binom.sf(count - 1, count + losses[word], 0.5))
        for word, count in gains.items()
        if tuned_counts[word] > 2 * base_counts[word]
    }
    return [
        Concept(
            word,
            tuned=tuned_counts[word],
            base=base_counts[word],
            significant=p_values[word] * len(gains) < _SIGNIFICANCE_LEVEL,
        )
        for word in sorted(p_values, key=lambda word: (p_values[word], word))
    ]
