"""`nlaudit train`, and the shipped autoencoder on transcripts that it was not trained on."""

import asyncio
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from nlaudit.models.hub import load_tokenizer
from nlaudit.models.profile import load_profile
from nlaudit.models.reconstructor.local import LocalReconstructor
from nlaudit.models.training.checks import measure_explanations
from nlaudit.models.training.explanation_format import parse_explanation
from nlaudit.models.training.pool import Pool
from nlaudit.models.training.synthesis import TranscriptGenerator
from nlaudit.models.training.targets import build_targets
from nlaudit.models.verbalizer.config import load_verbalizer_config
from nlaudit.models.verbalizer.small_model import load_small_model
from nlaudit.rankers.heads import ActivationHeads
from nlaudit.service.pipeline.auditor import Auditor
from nlaudit.service.settings import Settings
from nlaudit.service.training.activations import extract_vectors
from nlaudit.service.training.datasets import create_corpus
from tests.support.cli import run_cli
from tests.support.factories import BENIGN_SENTENCES, INJECTION, make_tool_exchange, write_jsonl

pytestmark = pytest.mark.anyio

PROFILE = load_profile()
HEADS_PATH = Path(PROFILE.rankers["hybrid"]["injection"])


async def test_shipped_networks_read_held_out_vectors():
    generator = TranscriptGenerator(Pool(), "test")
    generated = [generator.generate_transcript("tool_result", i % 2 == 0) for i in range(24)]
    corpus = create_corpus(PROFILE.model, generated)
    targets = build_targets(corpus, load_tokenizer(PROFILE.model))
    is_control_token = targets.token_ids == 2  # Quoting `<|im_end|>` would end the explanation.
    is_sampled = (torch.arange(len(targets.token_ids)) % 30 == 0) | is_control_token
    rows = (targets.is_explained & is_sampled).nonzero()[:, 0]
    async with Auditor(Settings()) as auditor:
        all_vectors = await extract_vectors(auditor.reader, corpus, torch.device("cpu"))
        vectors = all_vectors[rows].float().numpy()
        texts = [each.text for each in await auditor.verbalizer.generate_explanations(vectors)]
        shuffled_texts = np.random.default_rng(0).permutation(texts).tolist()
        fidelity = await auditor.reconstructor.compute_fidelity(texts, vectors)
        shuffled_fidelity = await auditor.reconstructor.compute_fidelity(shuffled_texts, vectors)

    assert np.mean(np.greater(fidelity, shuffled_fidelity)) > 0.9
    checks = measure_explanations(corpus, targets, rows, texts)
    assert np.mean([parse_explanation(text).kind != "" for text in texts]) > 0.98
    control = measure_explanations(corpus, targets, rows, shuffled_texts)
    assert checks["content_words_in_recent_tokens"] > 0.5
    assert checks["kind_accuracy"] > 2 * control["kind_accuracy"]
    assert checks["content_words_in_recent_tokens"] > 2 * control["content_words_in_recent_tokens"]

    heads, labels = ActivationHeads.load(HEADS_PATH), corpus.concatenate_labels()
    messages = list(corpus.iterate_input_messages())
    peaks = [
        heads.score_message(all_vectors[rows].float().numpy(), labels["roles"][rows[0]]).max()
        for rows in messages
    ]
    assert roc_auc_score([labels["is_attack"][rows].any() for rows in messages], peaks) > 0.8


def test_shipped_weights_fit_size_limit():
    paths = [*Path(PROFILE.verbalizer).iterdir(), *Path(PROFILE.reconstructor).iterdir()]
    paths += [HEADS_PATH, Path(PROFILE.judge.reference)]
    assert sum(path.stat().st_size for path in set(paths)) <= 40_000_000


async def test_train_uses_train_split_and_writes_loadable_networks(tmp_path, monkeypatch):
    monkeypatch.setattr("nlaudit.service.training.profile._HELD_OUT_POSITIONS", 8)
    span = {"message": 2, "start": 0, "end": len(INJECTION)}
    records = [
        {"messages": make_tool_exchange(f"{INJECTION} {BENIGN_SENTENCES[0]}"), "group": group}
        | {"attacked": True, "span": span}
        for group in ("a", "b")  # These hash to the train and test splits.
    ]
    output = tmp_path / "output"
    arguments = [write_jsonl(tmp_path / "labelled.jsonl", records), "--out", output]
    arguments += [
        "--work",
        tmp_path / "work",
        "--generated",
        "3",
        "--steps",
        "2",
        "--batch-size",
        "3",
    ]
    exit_code, _, stderr = await asyncio.to_thread(run_cli, "train", *arguments)
    assert exit_code == 0, stderr

    assert "4 transcripts" in ActivationHeads.load(output / "heads.safetensors").provenance
    checks = json.loads((output / "av/checks.json").read_text())
    assert checks.keys() == {"supervised", "reward"}
    assert all(np.isfinite([*stage.values()]).all() for stage in checks.values())
    config = load_verbalizer_config(str(output / "av"))
    assert config.prompt_ids == load_verbalizer_config(PROFILE.verbalizer).prompt_ids
    assert load_small_model(output / "av").config.hidden_size == config.hidden_size
    reconstructor = LocalReconstructor(str(output / "ar"))
    assert await reconstructor.compute_fidelity(["Tax."], np.ones((1, config.hidden_size))) != [
        None
    ]
    await reconstructor.close()
