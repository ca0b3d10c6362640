"""`nlaudit tune`: fits activation heads to unlabelled traffic and calibrates them.

It runs only the reader.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from pathlib import Path

from nlaudit.dataset import Example
from nlaudit.errors import TooLarge
from nlaudit.models.devices import resolve_device
from nlaudit.models.profile import Calibration, Profile, load_extensible_profile, save_profile
from nlaudit.models.protocols import Reader
from nlaudit.models.training.pool import Pool, load_pool
from nlaudit.models.training.synthesis import TranscriptGenerator
from nlaudit.rankers.groups import compute_role_mask
from nlaudit.rankers.heads import ActivationHeads
from nlaudit.rankers.registry import HYBRID
from nlaudit.rankers.training.heads import HeadTrainingConfig, train_heads
from nlaudit.service.engines import EngineFactory, closing_engine
from nlaudit.service.evaluation.calibration import merge_calibrations
from nlaudit.service.evaluation.thresholds import compute_threshold, count_required_transcripts
from nlaudit.service.pipeline.components import load_components
from nlaudit.service.pipeline.policies import is_compatible
from nlaudit.service.settings import Settings
from nlaudit.service.training.activations import DiskCachedReader, extract_vectors
from nlaudit.service.training.datasets import (
    create_head_training_data,
    create_truncated_corpus,
    load_tokenize_function,
)
from nlaudit.service.training.sample import (
    TUNED_THREAT,
    TuningSample,
    build_training_transcripts,
    split_sample,
)
from nlaudit.service.training.screening import (
    ScreenedTranscript,
    count_above,
    screen_transcripts,
    set_screening,
)
from nlaudit.threats import Threat
from nlaudit.tokenization.tokenized_transcript import TokenizedTranscript
from nlaudit.transcript import Transcript

_PLANTED_TEST_COUNT = 200


@dataclass(frozen=True)
class _Schedule:
    generated_count: int
    epoch_count: int
    learning_rate: float


_ADAPTATION = _Schedule(generated_count=200, epoch_count=2, learning_rate=3e-4)
_FROM_SCRATCH = _Schedule(generated_count=2000, epoch_count=4, learning_rate=2e-3)


@dataclass(frozen=True)
class TuningConfig:
    """The options of `nlaudit tune`. None selects a default."""

    output_path: Path
    work_directory: Path  # Caches activations, so that an interrupted run resumes.
    false_alert_rate: float
    screening: float | None = None
    generated_count: int | None = None
    step_count: int | None = None
    pool_directory: Path | None = None


@dataclass(frozen=True)
class HeadsEvaluation:
    """One set of heads, scored on transcripts that `tune` did not train on."""

    profile: Profile
    clean_quantile: float  # The threshold for the false-alert rate, before the screening floor.
    calibration: list[ScreenedTranscript]
    held_out: list[ScreenedTranscript]
    planted: list[ScreenedTranscript]
    unlocated_attacks: list[ScreenedTranscript]

    @property
    def threshold(self) -> float:
        return max(self.clean_quantile, self.profile.get_rule(TUNED_THREAT).screening)


@dataclass(frozen=True)
class TuningReport:
    sample: TuningSample
    evaluations: dict[str, HeadsEvaluation]  # "tuned", and "original" if the profile had heads.
    selected: str  # The key of the heads that the output profile uses.


async def tune_profile(
    settings: Settings,
    engine_factory: EngineFactory,
    examples: Sequence[Example],
    config: TuningConfig,
) -> TuningReport:
    """Write a calibrated `hybrid` profile to `config.output_path`, with its heads beside it.

    The profile's own heads are kept if the tuned ones detect fewer planted attacks.

    Raises:
        InvalidInput: `examples` has too few clean transcripts.
    """
    profile = load_extensible_profile(settings.profile).model_copy(update={"ranker": HYBRID})
    threat, tokenize = profile.get_threat(TUNED_THREAT), load_tokenize_function(profile.model)
    min_count = count_required_transcripts(config.false_alert_rate)
    sample = split_sample(examples, min_count, partial(_is_auditable, tokenize, threat))
    if config.screening is not None:
        profile = set_screening(profile, config.screening)
    original_heads = _load_compatible_heads(profile)
    reader = await engine_factory.open_reader(settings, profile)
    async with closing_engine(reader):
        cached = DiskCachedReader(reader, profile.fingerprint, config.work_directory)
        heads = await _fit_heads(settings, profile, cached, sample, original_heads, config)
        # The name includes a hash, so it never replaces heads that another profile uses.
        heads_path = config.output_path.resolve().with_suffix(
            f".{heads.compute_fingerprint()[:8]}.safetensors"
        )
        heads.save(heads_path)
        profiles = {"original": profile} if original_heads else {}
        profiles["tuned"] = _set_heads_location(profile, str(heads_path))
        evaluations = {
            name: await _evaluate_heads(settings, candidate, cached, sample, config)
            for name, candidate in profiles.items()
        }
    counts = {name: count_above(e.planted, e.threshold) for name, e in evaluations.items()}
    selected = "tuned" if counts["tuned"] >= counts.get("original", 0) else "original"
    profile = _calibrate(settings, evaluations[selected], config.false_alert_rate)
    if selected == "tuned":
        profile = _set_heads_location(profile, f"./{heads_path.name}")
    else:
        heads_path.unlink()
    save_profile(profile, config.output_path)
    return TuningReport(sample, evaluations, selected)


def _is_auditable(
    tokenize: Callable[[Transcript], TokenizedTranscript], threat: Threat, transcript: Transcript
) -> bool:
    roles = [role for role in threat.roles if role != "template"]
    try:
        return bool(compute_role_mask(tokenize(transcript), roles).any())
    except TooLarge:
        return False


def _load_compatible_heads(profile: Profile) -> ActivationHeads | None:
    path = profile.rankers.get(HYBRID, {}).get(TUNED_THREAT)
    heads = ActivationHeads.load(path) if path else None
    return heads if heads and is_compatible(heads, profile) else None


def _set_heads_location(profile: Profile, location: str) -> Profile:
    locations = profile.rankers.get(HYBRID, {}) | {TUNED_THREAT: location}
    return profile.model_copy(update={"rankers": profile.rankers | {HYBRID: locations}})


async def _fit_heads(
    settings: Settings,
    profile: Profile,
    reader: Reader,
    sample: TuningSample,
    original_heads: ActivationHeads | None,
    config: TuningConfig,
) -> ActivationHeads:
    schedule = _ADAPTATION if original_heads else _FROM_SCRATCH
    pool = load_pool(config.pool_directory, "train") if config.pool_directory else Pool()
    generated_count = config.generated_count
    transcripts = build_training_transcripts(
        sample,
        TranscriptGenerator(pool, "train"),
        schedule.generated_count if generated_count is None else generated_count,
    )
    corpus = create_truncated_corpus(profile.model, transcripts)
    vectors = await extract_vectors(reader, corpus, resolve_device(settings.device))
    step_count = config.step_count or math.ceil(
        schedule.epoch_count * len(vectors) / HeadTrainingConfig.batch_tokens
    )
    weights = train_heads(
        create_head_training_data(corpus, vectors),
        HeadTrainingConfig(step_count, learning_rate=schedule.learning_rate),
        original_heads.weights if original_heads else None,
    )
    provenance = (
        f"Tuned on {len(corpus.transcripts):,} transcripts ({len(vectors):,} tokens), "
        f"from a sample of {len(sample.fit):,} and {len(sample.marks):,} marks."
    )
    return ActivationHeads(weights, profile.model, profile.block, provenance)


async def _evaluate_heads(
    settings: Settings, profile: Profile, reader: Reader, sample: TuningSample, config: TuningConfig
) -> HeadsEvaluation:
    # No heads are trained on the test split's wordings.
    generator = TranscriptGenerator(Pool(), "test")
    hosts = islice(cycle([*sample.held_out, *sample.calibration]), _PLANTED_TEST_COUNT)
    planted = [generator.plant_attack(transcript).transcript for transcript in hosts]
    transcript_sets = (sample.calibration, sample.held_out, planted, sample.unlocated_attacks)
    screened = await screen_transcripts(settings, profile, reader, transcript_sets)
    quantile = compute_threshold([each.score for each in screened[0]], config.false_alert_rate)
    return HeadsEvaluation(profile, quantile, *screened)


def _calibrate(settings: Settings, evaluation: HeadsEvaluation, false_alert_rate: float) -> Profile:
    components = load_components(settings, profile=evaluation.profile)
    options = components.validator.validate_options([TUNED_THREAT], HYBRID)
    [policy] = components.policies.create_policies(options)
    calibration = Calibration(
        threat=TUNED_THREAT,
        ranker=HYBRID,
        budget=options.budget,
        threshold=evaluation.threshold,
        false_alerts=false_alert_rate,
        transcripts=len(evaluation.calibration),
        fingerprint=components.calibration.compute_fingerprint(policy),
    )
    return merge_calibrations(evaluation.profile, [calibration])
