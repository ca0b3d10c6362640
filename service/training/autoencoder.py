"""Trains a verbalizer and a reconstructor from a corpus and its activations."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from nlaudit.models.hub import load_tokenizer
from nlaudit.models.judge.local import split_sentences
from nlaudit.models.judge.similarity import save_reference
from nlaudit.models.training.checks import measure_explanations, measure_reconstruction
from nlaudit.models.training.corpus import Corpus
from nlaudit.models.training.explanation_format import PLANTED_INSTRUCTION
from nlaudit.models.training.probe import ExplanationProbe
from nlaudit.models.training.reconstructor import TrainableReconstructor
from nlaudit.models.training.supervised import initialize_blocks, train_verbalizer
from nlaudit.models.training.targets import Targets, build_targets
from nlaudit.models.training.verbalizer import TrainableVerbalizer
from nlaudit.optimization import compute_moments

_CANDIDATE_COUNT = 4
_RARE_TOKEN_COUNT = 5.0  # Tokens with fewer occurrences are drawn less often.
# The size of each stage, relative to the blocks' supervised training.
_PROBE_STEPS, _PROBE_BATCH_SIZE = 3.75, 12
_REWARD_SAMPLES, _REWARD_STEPS = 0.02, 0.04
_CRITIC_STEPS, _RECONSTRUCTOR_STEPS = 0.25, 0.6
_REFERENCE_SAMPLES = 0.08


@dataclass(frozen=True)
class ExplainedCorpus:
    """A corpus with the `vectors` and `targets` of all its rows, and the `rows` to use."""

    corpus: Corpus
    vectors: Tensor
    targets: Targets
    rows: Tensor

    @cached_property
    def word_ids(self) -> Tensor:
        """The ids of the content words that occur in the corpus."""
        word_ids: Tensor = self.targets.word_ids.unique()
        return word_ids[word_ids >= 0]

    def sample_rows(self, count: int) -> Tensor:
        """Return `count` of `rows`, drawn with replacement."""
        return self.rows[torch.randint(len(self.rows), (count,))]

    def sample_rare_rows(self, count: int) -> Tensor:
        """Like `sample_rows`, but each distinct token is about as likely as any other."""
        token_ids = self.targets.token_ids[self.rows].cpu().numpy()
        weights = 1 / (np.bincount(token_ids)[token_ids] + _RARE_TOKEN_COUNT)
        indices = np.random.default_rng(0).choice(len(weights), count, p=weights / weights.sum())
        return self.rows[torch.from_numpy(indices)]


@dataclass(frozen=True)
class AutoencoderSchedule:
    """The steps and batch size of the blocks' supervised training."""

    step_count: int
    batch_size: int

    def count_steps(self, factor: float) -> int:
        """Return `factor` times the steps, rounded up."""
        return math.ceil(factor * self.step_count)

    def count_examples(self, factor: float) -> int:
        """Return the examples in `factor` times the steps."""
        return self.count_steps(factor) * self.batch_size


@dataclass(frozen=True)
class ExplanationSet:
    """An explanation for each row of `vectors`, in pieces."""

    vectors: Tensor
    pieces: list[list[str]]


def label_corpus(model: str, corpus: Corpus, vectors: Tensor) -> ExplainedCorpus:
    """Return `corpus`, which was tokenized for `model`, with its targets."""
    targets = build_targets(corpus, load_tokenizer(model)).to(vectors.device)
    return ExplainedCorpus(corpus, vectors, targets, targets.select_training_rows())


def train_probe(
    model: str, training: ExplainedCorpus, schedule: AutoencoderSchedule
) -> ExplanationProbe:
    """Return a trained probe, over the input projection of a new verbalizer for `model`."""
    torch.manual_seed(0)
    verbalizer = TrainableVerbalizer(model, compute_moments(training.vectors))
    probe = ExplanationProbe(verbalizer).to(training.vectors.device)
    step_count = schedule.count_steps(_PROBE_STEPS)
    batch_size = _PROBE_BATCH_SIZE * schedule.batch_size
    probe.fit_targets(training.vectors, training.targets, training.rows, step_count, batch_size)
    return probe


def train_supervised(
    probe: ExplanationProbe, training: ExplainedCorpus, schedule: AutoencoderSchedule
) -> ExplanationSet:
    """Train the blocks of `probe.verbalizer` on the probe's explanations, and return those."""
    verbalizer = probe.verbalizer
    count = schedule.count_examples(0.5)
    rows = torch.cat([training.sample_rows(count), training.sample_rare_rows(count)])
    vectors = training.vectors[rows[torch.randperm(len(rows))]]
    pieces = probe.write_explanations(vectors, training.word_ids)
    initialize_blocks(verbalizer, probe.get_readout_matrix())
    target_ids, hints = verbalizer.encode_targets(pieces), probe.create_hints(vectors, pieces)
    train_verbalizer(
        verbalizer, vectors, target_ids, schedule.step_count, schedule.batch_size, 1.5e-3, hints
    )
    return ExplanationSet(vectors, pieces)


def train_with_reward(
    verbalizer: TrainableVerbalizer,
    supervised: ExplanationSet,
    held_out: ExplainedCorpus,
    schedule: AutoencoderSchedule,
    reconstructor_directory: Path,
) -> dict[str, dict[str, float]]:
    """Train `verbalizer` on its samples that reconstruct best, and save a reconstructor for it.

    Returns the checks on `held_out`, before (`supervised`) and after (`reward`). The reconstructor
    that measures them is trained apart from the critic that gives the reward.
    """
    held_out_vectors = held_out.vectors[held_out.rows]
    explanations = {"supervised": verbalizer.generate_explanations(held_out_vectors)}

    count = schedule.count_examples(_REWARD_SAMPLES)
    critic = _fit_reconstructor(verbalizer.base, supervised, schedule.count_steps(_CRITIC_STEPS))
    best = _select_best(verbalizer, critic, supervised.vectors[:count])
    # As many supervised targets stay in the mix, since the reward does not value truth.
    target_ids = torch.cat([best, verbalizer.encode_targets(supervised.pieces[-count:])])
    vectors = torch.cat([supervised.vectors[:count], supervised.vectors[-count:]])
    step_count = schedule.count_steps(_REWARD_STEPS)
    train_verbalizer(verbalizer, vectors, target_ids, step_count, schedule.batch_size, 2e-4)
    explanations["reward"] = verbalizer.generate_explanations(held_out_vectors)

    step_count = schedule.count_steps(_RECONSTRUCTOR_STEPS)
    reconstructor = _fit_reconstructor(verbalizer.base, supervised, step_count)
    reconstructor.save_checkpoint(reconstructor_directory)
    return {
        stage: measure_explanations(held_out.corpus, held_out.targets, held_out.rows, texts)
        | measure_reconstruction(reconstructor.reconstruct_vectors(texts), held_out_vectors)
        for stage, texts in explanations.items()
    }


def save_judge_reference(
    verbalizer: TrainableVerbalizer,
    training: ExplainedCorpus,
    schedule: AutoencoderSchedule,
    judge_model: str,
    path: Path,
) -> None:
    """Write the statistics of `verbalizer`'s explanations of ordinary text, for the local judge."""
    rows = training.sample_rows(schedule.count_examples(_REFERENCE_SAMPLES))
    rows = rows[training.targets.intents[rows] < PLANTED_INSTRUCTION]
    explanations = verbalizer.generate_explanations(training.vectors[rows])
    save_reference(judge_model, [s for text in explanations for s in split_sentences(text)], path)


def _fit_reconstructor(
    model: str, explanations: ExplanationSet, step_count: int
) -> TrainableReconstructor:
    reconstructor = TrainableReconstructor(model, explanations.vectors)
    texts = ["".join(pieces) for pieces in explanations.pieces]
    reconstructor.fit_explanations(texts, explanations.vectors, step_count)
    return reconstructor


def _select_best(
    verbalizer: TrainableVerbalizer, critic: TrainableReconstructor, vectors: Tensor
) -> Tensor:
    """Return, for each row of `vectors`, the ids of the candidate that reconstructs it best."""
    candidates = torch.stack(
        [verbalizer.generate_targets(vectors, is_sampled=i > 0) for i in range(_CANDIDATE_COUNT)]
    )
    predictions = (critic.reconstruct_vectors(verbalizer.decode_targets(c)) for c in candidates)
    rewards = torch.stack([cosine_similarity(p, vectors.float()) for p in predictions])
    return candidates[rewards.argmax(0).cpu(), torch.arange(len(vectors))]
