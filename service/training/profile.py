"""`nlaudit train`: from labelled transcripts and a pool of text to a profile's networks."""

import asyncio
import json
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from nlaudit.dataset import Example, Split
from nlaudit.models.devices import resolve_device
from nlaudit.models.profile import load_profile
from nlaudit.models.training.pool import Pool, load_pool
from nlaudit.models.training.synthesis import TranscriptGenerator
from nlaudit.rankers.heads import ActivationHeads
from nlaudit.rankers.training.heads import HeadTrainingConfig, train_heads
from nlaudit.service.engines import EngineFactory, closing_engine
from nlaudit.service.settings import Settings
from nlaudit.service.training.activations import DiskCachedReader, extract_vectors
from nlaudit.service.training.autoencoder import (
    AutoencoderSchedule,
    label_corpus,
    save_judge_reference,
    train_probe,
    train_supervised,
    train_with_reward,
)
from nlaudit.service.training.datasets import (
    annotate_examples,
    create_corpus,
    create_head_training_data,
)

_HEAD_EPOCHS = 6
_HELD_OUT_SHARE, _HELD_OUT_POSITIONS = 0.05, 2000
_TRANSCRIPTS_PER_VARIANT_GROUP, _VARIANT_COUNT = 4, 9


def train_profile(
    settings: Settings,
    engine_factory: EngineFactory,
    examples: Sequence[Example],
    *,
    pool_directory: Path | None,
    generated_count: int,
    schedule: AutoencoderSchedule,
    work_directory: Path,
    output_directory: Path,
) -> dict[str, dict[str, float]]:
    """Write the heads, `av/`, `ar/` and the judge's reference for the profile of `settings`.

    `examples` are the labelled transcripts to train on, beside `generated_count` generated ones.
    Returns the verbalizer's checks on generated transcripts of the development split.
    """
    profile, device = load_profile(settings.profile), resolve_device(settings.device)

    def create_generator(split: Split) -> TranscriptGenerator:
        return TranscriptGenerator(
            load_pool(pool_directory, split) if pool_directory else Pool(), split
        )

    generator, held_out_generator = create_generator("train"), create_generator("dev")
    transcripts = [generator.generate_transcript() for _ in range(generated_count)]
    for _ in range(generated_count // _TRANSCRIPTS_PER_VARIANT_GROUP):
        transcripts += generator.generate_variants(_VARIANT_COUNT)
    corpus = create_corpus(profile.model, [*transcripts, *annotate_examples(examples, generator)])
    held_out_count = math.ceil(generated_count * _HELD_OUT_SHARE)
    held_out = create_corpus(
        profile.model, (held_out_generator.generate_transcript() for _ in range(held_out_count))
    )

    async def read_corpora() -> list[Tensor]:
        reader = await engine_factory.open_reader(settings, profile)
        cached = DiskCachedReader(reader, profile.fingerprint, work_directory)
        async with closing_engine(cached):
            return [await extract_vectors(cached, c, device) for c in (corpus, held_out)]

    vectors, held_out_vectors = asyncio.run(read_corpora())
    output_directory.mkdir(parents=True, exist_ok=True)
    config = HeadTrainingConfig(
        math.ceil(_HEAD_EPOCHS * len(vectors) / HeadTrainingConfig.batch_tokens)
    )
    weights = train_heads(create_head_training_data(corpus, vectors), config)
    provenance = f"Trained on {len(corpus.transcripts):,} transcripts ({len(vectors):,} tokens)."
    heads = ActivationHeads(weights, profile.model, profile.block, provenance)
    heads.save(output_directory / "heads.safetensors")

    training = label_corpus(profile.model, corpus, vectors)
    development = label_corpus(profile.model, held_out, held_out_vectors)
    development = replace(development, rows=development.sample_rows(_HELD_OUT_POSITIONS))
    probe = train_probe(profile.model, training, schedule)
    verbalizer, supervised = probe.verbalizer, train_supervised(probe, training, schedule)
    checks = train_with_reward(
        verbalizer, supervised, development, schedule, output_directory / "ar"
    )
    verbalizer.save_checkpoint(output_directory / "av", profile.block)
    if profile.judge.reference:
        reference_path = output_directory / "judge_reference.safetensors"
        save_judge_reference(verbalizer, training, schedule, profile.judge.model, reference_path)
    (output_directory / "av/checks.json").write_text(json.dumps(checks, indent=2) + "\n")
    return checks
