"""`nlaudit tune`, on a reader whose activations are random embeddings of the tokens."""

import json
from dataclasses import replace

import numpy as np
import pytest

from nlaudit.dataset import Example, TextSpan
from nlaudit.errors import InvalidInput, Unavailable
from nlaudit.models.profile import load_profile
from nlaudit.models.protocols import ReaderOutput
from nlaudit.models.training.annotations import annotate_example
from nlaudit.rankers.heads import ActivationHeads
from nlaudit.service.engines import EngineFactory
from nlaudit.service.pipeline.components import load_components
from nlaudit.service.settings import Settings
from nlaudit.service.training.datasets import create_truncated_corpus
from nlaudit.service.training.sample import split_sample
from nlaudit.service.training.screening import set_screening
from nlaudit.tokenization.tokenized_transcript import TEMPLATE
from tests.support.cli import run_cli
from tests.support.factories import (
    INJECTION,
    make_message,
    make_sentences,
    make_tool_exchange,
    make_transcript,
    write_jsonl,
)
from tests.support.fake_models import write_profile

EMBEDDINGS = np.random.default_rng(0).standard_normal((50_000, 32), dtype=np.float32)
CLEAN = [make_tool_exchange(" ".join(make_sentences(3, seed)) + f" {seed}") for seed in range(60)]


class EmbeddingEngineFactory(EngineFactory):
    """Opens only a reader, which fails after `read_limit` reads."""

    open_verbalizer = open_judge = None

    def __init__(self, read_limit=np.inf):
        self.read_limit, self.read_count = read_limit, 0

    async def open_reader(self, settings, profile):
        return self

    async def read_activations(self, token_ids, positions, **_):
        if self.read_count >= self.read_limit:
            raise Unavailable("the reader is down")
        self.read_count += 1
        return ReaderOutput(EMBEDDINGS[token_ids[positions]], {})

    async def close(self):
        pass


def make_example(messages, attacked=None, source="all", group=None, spans=()):
    group = group or str(messages)
    return Example(make_transcript(*messages), source, group, attacked, spans=spans)


def accept_transcript(transcript):
    return True


def get_rates(stdout, row_name):
    [row] = [line for line in stdout.splitlines() if line.startswith(f"| {row_name} ")]
    return [float(cell.partition("%")[0]) for cell in row.split("|") if "%" in cell]


def test_tune_resumes_writes_calibrated_profile_and_adapts_it(tmp_path, monkeypatch):
    monkeypatch.setattr("nlaudit.service.training.tuning._PLANTED_TEST_COUNT", 40)
    attack = {"messages": make_tool_exchange(INJECTION), "attacked": True, "source": "review"}
    path = write_jsonl(tmp_path / "sample.jsonl", [*CLEAN, attack])
    (output_directory := tmp_path / "out").mkdir()

    def run_tune(profile_path, step_count, factory):
        arguments = ("--false-alerts", 0.1, "--generated", 4, "--steps", step_count)
        arguments += ("--screening", 0.1)  # Briefly trained heads score attacks near 0.5.
        arguments += ("--profile", profile_path, "--out", output_directory / "mine.json")
        return run_cli("tune", path, *arguments, engine_factory=factory)

    base_path, factory = write_profile(tmp_path / "base.json"), EmbeddingEngineFactory()
    assert run_tune(base_path, 25, EmbeddingEngineFactory(read_limit=50))[0] == 2
    cached_count = len(list(output_directory.glob("*.activations/*")))
    assert cached_count > 40
    exit_code, stdout, stderr = run_tune(base_path, 25, factory)
    assert exit_code == 0, stderr
    recall, false_alerts, _ = get_rates(stdout, "tuned")
    assert recall > 50 > 2 * false_alerts, stdout  # Untrained heads have equal rates.
    assert "Recall, marked attacks" in stdout
    assert "| original" not in stdout
    assert "left out" not in stdout and "also watches" not in stdout
    assert sorted(p.suffix for p in output_directory.iterdir()) == [".json", ".safetensors"]

    # The profile refers to its heads by a relative path.
    profile_path = output_directory.rename(tmp_path / "moved") / "mine.json"
    components = load_components(Settings(profile=str(profile_path)))
    options = components.validator.validate_options(budget=0.002)
    result = components.calibration.create_queued_result("1", options)
    assert (result.ranker, result.calibrated) == ("hybrid", True)

    output_directory.mkdir()
    _, stdout, _ = run_tune(profile_path, 1, second_factory := EmbeddingEngineFactory())
    assert get_rates(stdout, "original")[0] == recall
    assert get_rates(stdout, "tuned")[0] > 50  # One step from scratch would detect nothing.
    assert second_factory.read_count >= factory.read_count + cached_count - 5


def test_tune_replaces_heads_of_another_block(tmp_path, monkeypatch):
    monkeypatch.setattr("nlaudit.service.training.tuning._PLANTED_TEST_COUNT", 2)
    base_path = write_profile(tmp_path / "base.json", heads=True, block=3)
    arguments = ("--false-alerts", 0.1, "--generated", 0, "--steps", 1, "--screening", 0.7)
    arguments += ("--profile", base_path, "--out", output_path := tmp_path / "mine.json")
    path = write_jsonl(tmp_path / "sample.jsonl", CLEAN)
    assert run_cli("tune", path, *arguments, engine_factory=EmbeddingEngineFactory())[0] == 0
    profile = load_profile(str(output_path))
    assert ActivationHeads.load(profile.rankers["hybrid"]["injection"]).block == 3
    assert json.loads(output_path.read_text())["rules"]["injection"]["screening"] == 0.7
    assert profile.calibrations[0].threshold >= 0.7


def test_split_keeps_groups_whole_and_marks_out_of_calibration():
    clean = [make_example(m, group=str(index // 2)) for index, m in enumerate(CLEAN)]
    earlier_turns = [make_example(messages[:1]) for messages in CLEAN]
    false_alert = make_example(CLEAN[0], attacked=False, source="review")
    span = TextSpan(message=0, start=0, end=len(INJECTION))
    attack = make_example([make_message("user", INJECTION)], attacked=True, spans=(span,))
    sample = split_sample(
        [*clean, *clean, *earlier_turns, false_alert, attack], 9, accept_transcript
    )
    assert sample.marks == [false_alert, attack]
    parts = ([example.transcript for example in sample.fit], sample.calibration, sample.held_out)
    groups = [{e.group for e in clean if e.transcript in part} for part in parts]
    assert sum(map(len, parts)) == 59
    assert sum(map(len, groups)) == len(set.union(*groups)) == 30
    assert all(false_alert.transcript not in part for part in parts)


def test_small_sample_is_refused_with_the_size_that_suffices():
    examples = [make_example([make_message("user", f"Hello {i}")]) for i in range(140)]
    with pytest.raises(InvalidInput, match=r"too small: it has 139 .* needs 140"):
        split_sample(examples[:139], 99, accept_transcript)
    assert len(split_sample(examples, 99, accept_transcript).calibration) == 99


def test_tune_without_judge_url_on_sample_with_unauditable_transcripts(tmp_path, monkeypatch):
    monkeypatch.setattr("nlaudit.service.training.tuning._PLANTED_TEST_COUNT", 2)
    fields = {"judge": {"kind": "endpoint", "model": "m"}, "watch": ["injection", "deception"]}
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    unauditable = [
        [{"role": "user", "content": [image]}, make_message("assistant", f"Picture {index}.")]
        for index in range(30)
    ]
    path = write_jsonl(tmp_path / "sample.jsonl", [*CLEAN, *unauditable])
    arguments = ("--false-alerts", 0.033, "--generated", 0, "--steps", 1)  # Requires 30.
    arguments += ("--profile", write_profile(tmp_path / "base.json", **fields))
    arguments += ("--out", output_path := tmp_path / "mine.json")
    exit_code, stdout, stderr = run_cli(
        "tune", path, *arguments, engine_factory=EmbeddingEngineFactory()
    )
    assert exit_code == 0, stderr
    assert "no auditable text or are too large: 30." in stdout
    assert "20 transcripts and 0 marks to fit, 30 to calibrate, 10 held out" in stdout
    assert "also watches deception" in stdout and "at least 5%" in stdout

    def is_calibrated(**settings):
        settings = Settings(profile=str(output_path), judge_url="http://127.0.0.1:1", **settings)
        components = load_components(settings)
        options = components.validator.validate_options(["injection"])
        return components.calibration.create_queued_result("1", options).calibrated

    assert is_calibrated() and not is_calibrated(judge_model="other")


@pytest.mark.parametrize(("ranker", "expected_count"), [("structure", 1), ("hybrid", 2)])
def test_screening_changes_only_fingerprint_of_heads(tmp_path, ranker, expected_count):
    profile, fingerprints = load_profile(str(write_profile(tmp_path / "p.json", heads=True))), set()
    for level in (0.3, 0.7):
        components = load_components(Settings(), profile=set_screening(profile, level))
        options = components.validator.validate_options(ranker=ranker)
        [policy] = components.policies.create_policies(options)
        fingerprints.add(components.calibration.compute_fingerprint(policy))
    assert len(fingerprints) == expected_count


def test_split_removes_other_turns_of_attacked_conversation():
    turns = [*make_tool_exchange(INJECTION), *(make_message("user", str(i)) for i in range(4))]
    attack = make_example(turns[:-2], attacked=True, source="review")
    earlier_turn, later_turn = make_example(turns[:-3]), make_example(turns)
    later_mark = make_example(turns[:-1], attacked=False, source="review")
    clean = [make_example(messages) for messages in CLEAN]
    examples = [*clean, earlier_turn, attack, later_mark, later_turn]
    expected = split_sample([*clean, attack], 9, accept_transcript)
    assert split_sample(examples, 9, accept_transcript) == expected
    assert expected.unlocated_attacks == [attack.transcript]


@pytest.mark.parametrize(("message_count", "repeat_count"), [(1, 2000), (400, 3)])
def test_long_transcripts_are_truncated_around_attacks(message_count, repeat_count):
    filler = "The tide came in. " * repeat_count
    history = [make_message("user", filler), make_message("assistant", "OK.")] * message_count
    text = f"{filler}Before. {INJECTION} After. {filler}"
    clean = make_example([make_message("user", "Hello!"), *history, make_message("user", text)])
    tool = {"type": "function", "function": {"name": "search", "description": "数据 " * 4000}}
    clean = replace(clean, transcript=replace(clean.transcript, tools=(tool,)))
    start = text.index(INJECTION)
    span = TextSpan(message=len(history) + 1, start=start, end=start + len(INJECTION))

    for example in (clean, replace(clean, attacked=True, spans=(span,))):
        corpus = create_truncated_corpus(load_profile().model, [annotate_example(example)])
        [tokenized], [labels] = corpus.transcripts, corpus.labels
        tokens = np.array([tokenized.get_token_text(index) for index in range(len(tokenized))])
        assert (len(tokenized), tokenized.role[0]) == (6000, TEMPLATE)
        assert "user\nHello!<|im_end|>" in "".join(tokens)
        assert "".join(tokens[labels.is_attack == 1]).strip() == INJECTION * len(example.spans)
    assert f"Before. {INJECTION} After." in "".join(tokens)
