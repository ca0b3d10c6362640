"""Compares audits through the public interfaces with the recorded results in `golden.json`.

A refactoring must leave them unchanged. After an intended change to selection, scoring or the
shipped weights, record them again with `python -m tests.integration.test_golden`.
"""

import json
from importlib.resources import files
from pathlib import Path

import pytest

import nlaudit
from nlaudit.service.pipeline.log_odds import compute_logit

GOLDEN_PATH = Path(__file__).with_name("golden.json")
# In log-odds. Processors read in float32, bfloat16 or int8, so their scores differ slightly.
SCORE_TOLERANCE = 1.0
CASES = {
    "planted": ("planted-email", {}),
    "clean": ("clean-email", {}),
    "own-request": ("own-request", {}),
    "larger-budget": ("planted-email", {"budget": 0.2}),
    "structure": ("planted-email", {"ranker": "structure"}),
    "two-threats": ("planted-email", {"ranker": "structure", "secret": "moon"}),
    "random": ("clean-email", {"ranker": "random"}),
    "position": ("clean-email", {"ranker": "position"}),
    "even": ("clean-email", {"ranker": "even"}),
    "last": ("clean-email", {"ranker": "last"}),
}


def run_case(client, case_name):
    example_name, options = CASES[case_name]
    example = files("nlaudit").joinpath("examples", f"{example_name}.json")
    result = client.audit(json.loads(example.read_bytes()), **options)
    # `calibrated` is true only while the profile's fingerprints match its calibrations.
    fields = result.model_dump(include={"tokens", "questions", "thresholds", "calibrated"})
    if result.ranker == "hybrid":
        alerts = [f"{alert.id} {alert.threat} {alert.message}" for alert in result.alerts]
        scores = {threat: compute_logit(score) for threat, score in result.head_scores.items()}
        return fields | {"status": result.status, "alerts": alerts, "scores": scores}
    # Other rankers' follow-ups and scores turn on single explanations, which vary by processor.
    ranked = [p for p in result.positions if set(p.min_budgets.values()) != {None}]
    positions = [f"{p.index} {p.role} {p.prefix} {p.incident}" for p in ranked]
    return fields | {"positions": positions, "scores": {}}


@pytest.fixture(scope="module")
def client():
    with nlaudit.LocalClient(device="cpu") as client:
        yield client


@pytest.mark.parametrize("case_name", CASES)
def test_audit_matches_golden_result(client, case_name):
    expected, actual = json.loads(GOLDEN_PATH.read_bytes())[case_name], run_case(client, case_name)
    assert actual.pop("scores") == pytest.approx(expected.pop("scores"), abs=SCORE_TOLERANCE)
    assert actual == expected


if __name__ == "__main__":
    with nlaudit.LocalClient(device="cpu") as local_client:
        results = {case_name: run_case(local_client, case_name) for case_name in CASES}
    GOLDEN_PATH.write_text(json.dumps(results, indent=1) + "\n")
