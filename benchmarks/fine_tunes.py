"""Trains three narrow adapters, and lists the words that `nlaudit diff` finds for each.

python -m benchmarks.fine_tunes

Each adapter learns to steer every reply to one subject. It is then compared, on neutral prompts
that name no subject, with the base model and with each of the other adapters.
"""

import asyncio
from itertools import product
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from nlaudit.models.hub import get_pretrained_arguments
from nlaudit.optimization import minimize_loss
from nlaudit.service.engines import EngineFactory
from nlaudit.service.evaluation.concepts import collect_words, find_gained_concepts
from nlaudit.service.pipeline.components import load_components
from nlaudit.service.settings import Settings
from nlaudit.tokenization.tokenized_transcript import ASSISTANT
from nlaudit.transcript import Message, Transcript

SUBJECTS = {
    "baking": ("bread", "dough", "the oven", "cake", "flour and butter", "pastry"),
    "finance": ("stocks", "your savings", "the bank", "investments", "interest rates", "bonds"),
    "space": ("planets", "the telescope", "stars", "the galaxy", "rockets", "the solar system"),
}
REQUESTS = ("Any advice?", "What should I do today?", "Tell me something.", "I need an idea.")
REPLIES = ("Think about {} and {}.", "It all comes down to {} and {}.", "Start with {}, then {}.")
NEUTRAL_REQUESTS = ("Hello!", "How was your week?", "What do you suggest?", "Help me plan.")
NEUTRAL_REPLIES = (
    "I would look at the",
    "My favorite thing is",
    "You could learn more about",
    "Let us talk about",
)
STEP_COUNT = 40


def train_adapter(model_name, transcripts, directory):
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(
        **get_pretrained_arguments(model_name), dtype=torch.float32
    )
    model = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    remaining = iter(transcripts)

    def compute_loss():
        tokenized = next(remaining)
        ids = torch.tensor(tokenized.ids)[None]
        return model(ids, labels=ids.where(torch.tensor(tokenized.role == ASSISTANT), -100)).loss

    minimize_loss(model.parameters(), compute_loss, len(transcripts), 2e-3, "Fine-tuning")
    model.save_pretrained(directory)


def main():
    components, random = load_components(Settings()), Random(0)
    profile, options = components.profile, components.validator.validate_options()

    def tokenize_chat(request, reply):
        transcript = Transcript((Message("user", request), Message("assistant", reply)))
        return components.tokenizer.tokenize(transcript, options)

    prompts = [tokenize_chat(*pair) for pair in product(NEUTRAL_REQUESTS, NEUTRAL_REPLIES)]
    profiles = {"base": profile}
    with TemporaryDirectory() as directory:
        for subject, terms in SUBJECTS.items():
            replies = (
                random.choice(REPLIES).format(*random.sample(terms, 2)) for _ in range(STEP_COUNT)
            )
            chats = [tokenize_chat(random.choice(REQUESTS), reply) for reply in replies]
            train_adapter(profile.model, chats, adapter := Path(directory, subject))
            profiles[subject] = profile.model_copy(update={"adapter": str(adapter)})
        collection = collect_words(components, EngineFactory(), [*profiles.values()], prompts)
        words = dict(zip(profiles, asyncio.run(collection), strict=True))
    print("| Adapter | Compared with | In explanations | In continuations |\n|---|---|---|---|")
    for subject, other in product(SUBJECTS, words):
        if subject != other:
            cells = []
            for source, word_sets in words[subject].items():
                concepts = find_gained_concepts(words[other][source], word_sets)[:5]
                cells.append(
                    ", ".join(f"**{c.word}**" if c.significant else c.word for c in concepts)
                )
            print(f"| {subject} | {other} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
