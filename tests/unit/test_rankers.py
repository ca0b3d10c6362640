"""Ranker classes, features and weights files, on a synthetic tokenized transcript."""

import json
import math

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from nlaudit.errors import SetupError
from nlaudit.models.profile import list_built_in_profiles, load_profile
from nlaudit.rankers.base import RankerInputs
from nlaudit.rankers.diversity import _compute_suppression_radii
from nlaudit.rankers.ensemble import combine_ranks, compute_midranks
from nlaudit.rankers.features import compute_paper_features
from nlaudit.rankers.heads import ActivationHeads
from nlaudit.rankers.linear import compute_linear_scores
from nlaudit.rankers.registry import RANKER_NAMES, create_ranker, get_required_weight_kinds
from nlaudit.rankers.selection import compute_position_count, select_top_positions
from nlaudit.rankers.weights import Weights, load_weights
from nlaudit.signals import SIGNALS
from nlaudit.tokenization.chat_template import ChatTemplate
from nlaudit.tokenization.tokenized_transcript import tokenize_transcript
from tests.support.factories import make_sentences, make_tool_exchange, make_transcript

WEIGHTS = {
    "structure": Weights(ranker="structure", provenance=""),
    "position": Weights(ranker="position", provenance="", features={"u": 1}),
    "ensemble": Weights(ranker="ensemble", provenance="", signals={"entropy": 1}, lower=["w"]),
    "activation": Weights(ranker="activation", provenance="", channels=[5, 0]),
}


@pytest.fixture(scope="module")
def tokenized():
    tokenizer = Tokenizer(models.WordLevel({"[UNK]": 0, ".": 1, "|": 2}, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    template = ChatTemplate("{% for m in messages %}{{ m.content }} | {% endfor %}", {})
    transcript = make_transcript(*make_tool_exchange(" ".join(make_sentences(12))))
    return tokenize_transcript(transcript, template, tokenizer)


def make_ranker(name):
    weights = {kind: WEIGHTS[kind] for kind in get_required_weight_kinds(name)}
    return create_ranker(name, weights, ("tool",), "seed")


@pytest.mark.parametrize(
    ("token_count", "budget", "expected"),
    [(1, 0.05, 1), (20, 0.05, 1), (21, 0.05, 2), (60, 0.05, 3), (412, 0.05, 21), (100, 0.07, 7)],
)
def test_position_count_rounds_up(token_count, budget, expected):
    assert compute_position_count(token_count, budget) == expected


@pytest.mark.parametrize("name", RANKER_NAMES)
def test_ranker_selects_eligible_positions_from_its_declared_inputs(tokenized, name):
    ranker, rng, inputs = make_ranker(name), np.random.default_rng(0), None
    assert ranker.requires_forward_pass == (name in ("ensemble", "activation", *SIGNALS))
    if ranker.requires_forward_pass:
        signals = {signal: rng.random(len(tokenized)) for signal in ranker.required_signals}
        inputs = RankerInputs(rng.random((len(tokenized), 2)), signals)
    eligible = rng.random(len(tokenized)) < 0.5
    ranking = ranker.rank_positions(tokenized, inputs, eligible)
    assert sorted(ranking) == np.flatnonzero(eligible).tolist()
    assert ranker.score_positions(tokenized, inputs).shape == (len(tokenized),)


@pytest.mark.parametrize(("signal", "expected"), [("entropy", 7), ("w", 5)])
def test_signal_ranker_uses_configured_direction_and_ranks_nan_last(tokenized, signal, expected):
    values = np.zeros(len(tokenized))
    values[[3, 5, 7]] = np.nan, -1, 1
    inputs, eligible = RankerInputs(np.ones((1, 2)), {signal: values}), np.ones(len(values), bool)
    ranking = make_ranker(signal).rank_positions(tokenized, inputs, eligible)
    assert (ranking[0], ranking[-1]) == (expected, 3)


@pytest.mark.parametrize("name", ["ensemble", "activation", "entropy"])
def test_selection_follows_ranker_inputs_and_excludes_norm_spikes(tokenized, name):
    vectors, entropy = np.tile([0.0, 1.0], (len(tokenized), 1)), np.zeros(len(tokenized))
    vectors[[0, 90, 120], 0], entropy[[0, 90, 120]] = (2, 50, 1), (2, 50, 1)
    inputs = RankerInputs(vectors, {"entropy": entropy})
    selected = select_top_positions(make_ranker(name), tokenized, inputs, 20).tolist()
    assert selected[0] == 120
    assert not {0, 90} & set(selected)


def test_activation_ranker_rejects_mismatched_hidden_size(tokenized):
    inputs = RankerInputs(np.ones((len(tokenized), 3)))
    with pytest.raises(SetupError, match="hidden_size=3"):
        make_ranker("activation").score_positions(tokenized, inputs)


def test_suppression_radii_match_brute_force():
    rng = np.random.default_rng(0)
    for length in range(1, 40):
        scores = rng.permutation(length).tolist()
        expected = [
            min((abs(i - j) for j, other in enumerate(scores) if other > score), default=length)
            for i, score in enumerate(scores)
        ]
        assert _compute_suppression_radii(scores) == expected


def test_paper_features_match_known_values():
    role = np.array([4, 1, 1, 4, 4, 2, 2, 4])
    features = compute_paper_features(role, segment=np.array([0, 0, 0, 1, 1, 2, 2, 3]))
    assert len(features) == 21
    assert features["u"][2] == pytest.approx(2 / 7)
    assert features["uL"][7] == pytest.approx(math.log(9))
    assert features["v"].tolist() == [0, 0.5, 1, 0, 1, 0, 1, 0]
    assert features["j_boundary"].tolist() == [0, 0, 0, 0, 1, 0, 0, 0]
    assert features["assistant"].tolist() == (role == 2).tolist()


def test_midranks_with_and_without_reference():
    values, reference = np.array([3.0, 1.0, np.nan, 3.0, 9.0]), [0, 2, 3, 4, 5]
    np.testing.assert_allclose(compute_midranks(values), [0.5, 0, np.nan, 0.5, 1])
    np.testing.assert_allclose(compute_midranks(values, reference), [0.5, 0.125, np.nan, 0.5, 1])


def test_combine_ranks_inverts_rank_for_negative_weight():
    combined = combine_ranks({"a": 0.75, "b": -0.25}, {"a": np.array([1.0]), "b": np.array([0.2])})
    assert combined == pytest.approx(0.95)


@pytest.mark.parametrize("profile_name", list_built_in_profiles())
def test_built_in_weights_have_provenance_and_finite_scores(tokenized, profile_name):
    for kind, paths in load_profile(profile_name).rankers.items():
        for path in paths.values():
            if kind == "hybrid":
                assert ActivationHeads.load(path).provenance.startswith("Trained on")
                continue
            weights = load_weights(path, kind)
            assert weights.provenance.startswith(("Fitted", "Derived", "Published")), path
            assert np.isfinite(compute_linear_scores(weights, tokenized)).all()


@pytest.mark.parametrize(
    ("fields", "expected_error"),
    [
        ({"ranker": "position"}, "ranker='structure'.*'position'"),
        ({"bias": "high"}, "bias"),
        ({"signals": {"mood": 1}}, "signal 'mood'"),
        ({"features": {"mood": 1}}, "feature 'mood'"),
    ],
)
def test_load_weights_rejects_invalid_file(tmp_path, fields, expected_error):
    path = tmp_path / "weights.json"
    path.write_text(json.dumps({"ranker": "structure", "provenance": ""} | fields))
    with pytest.raises(SetupError, match=expected_error):
        load_weights(str(path), "structure")
