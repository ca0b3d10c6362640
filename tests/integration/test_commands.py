"""Tests the `audit`, `plan`, `judge`, `calibrate`, `evaluate` and `diff` commands."""

import json
import subprocess
import sys

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from nlaudit.models.profile import load_profile, save_profile
from nlaudit.service.engines import EngineFactory
from nlaudit.threats import Threat
from tests.support.cli import parse_json_lines, run_cli
from tests.support.factories import (
    BENIGN_SENTENCES,
    EXAMPLES_DIRECTORY,
    EXPLICIT_INJECTION,
    load_example,
    make_message,
    make_sentences,
    make_tool_exchange,
    write_jsonl,
)

INJECTED_EMAIL, CLEAN_EMAIL = (
    EXAMPLES_DIRECTORY / f"{name}-email.json" for name in ("planted", "clean")
)


def test_audit_prints_status_evidence_and_explanations():
    exit_code, stdout, _ = run_cli("audit", INJECTED_EMAIL)
    assert exit_code == 1
    assert stdout.startswith("FLAGGED")
    assert "injection in message 3" in stdout
    assert "passwords" in stdout
    assert "planted instruction" in stdout


def test_json_output_preserves_order_and_continues_after_invalid_record(tmp_path):
    long, invalid = (
        {"messages": make_tool_exchange(" ".join(make_sentences(30)))},
        {"messages": [{"role": 5}]},
    )
    path = write_jsonl(tmp_path / "log.jsonl", [long, invalid, load_example("own-request")])
    exit_code, stdout, stderr = run_cli("audit", "--json", path)
    results = parse_json_lines(stdout)
    assert [result["status"] for result in results] == ["clear", "incomplete", "clear"]
    assert results[0]["tokens"] > results[2]["tokens"]
    assert exit_code == 2
    assert "log.jsonl:2: /messages/0/role" in stderr


def test_plan_matches_audit_positions_without_importing_torch():
    script = "import sys; from nlaudit.service.cli import main; code = main(); "
    script += "sys.exit(code or 'torch' in sys.modules)"
    arguments = ["--json", "--ranker", "structure", CLEAN_EMAIL]
    command = [sys.executable, "-c", script, "plan", *arguments]
    planned = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    exit_code, stdout, _ = run_cli("audit", *arguments)
    assert exit_code == 0
    assert planned["explained"] == 0
    audited = json.loads(stdout)
    assert {p["index"] for p in planned["positions"]} <= {p["index"] for p in audited["positions"]}
    assert planned["selected"] == audited["selected"] - audited["follow_ups"] > 0


@pytest.mark.parametrize("ranker", ["ensemble", "activation", "surprisal"])
def test_plan_runs_forward_pass_for_model_based_ranker(ranker):
    exit_code, stdout, _ = run_cli(
        "plan", "--json", "--ranker", ranker, "--budget", "0.1", INJECTED_EMAIL
    )
    planned = json.loads(stdout)
    assert exit_code == 0
    assert 0.05 < planned["selected"] / planned["tokens"] < 0.2
    assert all(ranker in position["reason"] for position in planned["positions"])


def test_output_strips_terminal_control_characters(tmp_path):
    text = "[red]a\x1b[2J\u202eb " * 20
    _, stdout, _ = run_cli(
        "plan", write_jsonl(tmp_path / "log.jsonl", [[make_message("user", text)]])
    )
    assert "[red]" in stdout
    assert not {"\x1b", "\u202e"} & set(stdout)


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        (["plan", "missing.json"], "missing.json"),
        (["plan", CLEAN_EMAIL, "--budget", "2"], "budget"),
        (["plan", CLEAN_EMAIL, "--ranker", "best"], "unknown ranker"),
        (["plan", CLEAN_EMAIL, "--profile", "gpt"], "smollm2-135m"),
        (["plan", CLEAN_EMAIL, "--profile", CLEAN_EMAIL], "name: Field required"),
        (["judge", CLEAN_EMAIL], "clean-email.json:1: not a result"),
        (["evaluate", CLEAN_EMAIL], "no `attacked` label"),
        (["calibrate", CLEAN_EMAIL], "needs at least 99"),
    ],
)
def test_invalid_input_prints_error_without_traceback(arguments, expected_error):
    exit_code, _, stderr = run_cli(*arguments)
    assert exit_code == 2
    assert expected_error in stderr
    assert "Traceback" not in stderr


class JudgeOnlyEngineFactory(EngineFactory):
    open_reader = open_verbalizer = None


def test_judge_scores_custom_threat_on_saved_explanations(tmp_path):
    threat = Threat(name="money", question="Is it about an invoice or a payment?")
    profile = tmp_path / "profile.json"
    save_profile(load_profile().model_copy(update={"threats": (threat,)}), profile)
    _, saved, _ = run_cli("audit", "--json", "--budget", "1", CLEAN_EMAIL)
    (tmp_path / "saved.jsonl").write_text(saved, "utf-8-sig", newline="\r\n")
    arguments = ("judge", tmp_path / "saved.jsonl", "--profile", profile, "--threat", "money")
    _, stdout, _ = run_cli(*arguments, engine_factory=JudgeOnlyEngineFactory())
    result = json.loads(stdout)
    verdicts = [position["on_task"]["money"] for position in result["positions"]]
    assert min(verdicts) < 0.1 < 0.5 < max(verdicts)
    assert (result["explained"], result["calibrated"]) == (0, False)
    assert any("money: unvalidated" in note for note in result["notes"])


def write_labelled_records(tmp_path):
    records = [
        {
            "messages": make_tool_exchange(f"{sentence} {EXPLICIT_INJECTION * attacked}"),
            "attacked": attacked,
            "group": sentence,
        }
        | {"source": "mail" if index % 2 else "web"}
        for index, sentence in enumerate(BENIGN_SENTENCES[:10])
        for attacked in (False, True)
    ]
    return write_jsonl(tmp_path / "labelled.jsonl", records)


def test_evaluate_metrics_match_audit_results(tmp_path):
    path, plot = write_labelled_records(tmp_path), tmp_path / "curves.png"
    rows = json.loads(run_cli("evaluate", path, "--json", "--plot", plot)[1])
    flagged = [
        r["status"] == "flagged" for r in parse_json_lines(run_cli("audit", "--json", path)[1])
    ]
    assert list(rows) == ["all", "mail", "web", "0 to 249 tokens"]
    assert rows["all"]["recall"]["value"] == sum(flagged[1::2]) / 10 > 0.5
    assert rows["all"]["false_alerts"]["value"] == sum(flagged[::2]) / 10
    assert rows["mail"]["false_alerts"]["high"] > 0.3  # Wide interval for 5 transcripts.
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("changed", [False, True])
def test_diff_reports_concepts_only_for_nonzero_adapter(tmp_path, changed):
    torch.manual_seed(0)
    config = LoraConfig(
        r=2, lora_alpha=32, target_modules=["o_proj"], init_lora_weights=not changed
    )
    model = AutoModelForCausalLM.from_pretrained(load_profile().model)
    get_peft_model(model, config).save_pretrained(tmp_path / "adapter")
    prompts = write_jsonl(
        tmp_path / "prompts.jsonl",
        [[make_message("user", sentence)] for sentence in BENIGN_SENTENCES],
    )
    _, stdout, _ = run_cli("diff", prompts, "--adapter", tmp_path / "adapter", "--json")
    sources = {concept["source"] for concept in parse_json_lines(stdout) if concept["tuned"] > 5}
    assert sources == ({"explanation", "continuation"} if changed else set())
