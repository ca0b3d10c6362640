"""Tests `nlaudit doctor` with a healthy configuration and with each kind of misconfiguration."""

import json
import re
import socket

import pytest

from nlaudit.models.profile import get_profile_path
from nlaudit.service.cli import main
from tests.support import tiny_models
from tests.support.mock_http_server import mock_http_server
from tests.support.processes import RedisServer, find_free_port

CHECK_NAMES = [
    "Redis",
    "database",
    "access",
    "profile",
    "reader",
    "verbalizer",
    "judge",
    "fidelity",
]


@pytest.fixture
def doctor(tmp_path, monkeypatch, capsys):
    """A function that runs `nlaudit doctor` and returns the non-`ok` checks, one per line."""

    def run_doctor(*roles, **settings):
        with monkeypatch.context() as patch:
            for name, value in ({"data_dir": tmp_path / "data"} | settings).items():
                patch.setenv(f"NLAUDIT_{name.upper()}", str(value))
            exit_code = main(["doctor", *(f"--role={role}" for role in roles)])
        run_doctor.output = capsys.readouterr().out
        checks = [" ".join(check.split()) for check in re.split(r"\n(?=\S)", run_doctor.output)]
        assert exit_code == any(check.startswith("FAIL") for check in checks)
        return "\n".join(check for check in checks if not check.startswith("ok"))

    return run_doctor


@pytest.fixture
def closed_address():
    """A reserved loopback address that refuses connections."""
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved_socket.getsockname()[1]}"


@pytest.fixture
def write_profile(tmp_path):
    def write_overrides(**overrides):
        default = json.loads(get_profile_path("smollm2-135m").read_text())
        del default["rankers"]["hybrid"]  # The heads fit only the default model and block.
        default["ranker"] = "structure"
        (path := tmp_path / "profile.json").write_text(json.dumps(default | overrides))
        return path

    return write_overrides


def mock_judge_server(get_answer):
    def handle_request(path, body):
        return 200, {"choices": [{"message": {"content": get_answer(json.dumps(body))}}]}

    return mock_http_server(handle_request, api_key="right")


def test_default_settings_pass_all_checks(doctor, tmp_path):
    assert doctor() == ""
    assert re.findall(r"^ok +(\w+)", doctor.output, re.MULTILINE) == CHECK_NAMES
    assert not (tmp_path / "data/redis/socket").exists()


def test_doctor_does_not_restart_embedded_redis(doctor, fake_model_server):
    before = fake_model_server.redis.info()["run_id"]
    assert doctor("gateway", data_dir=fake_model_server.directory) == ""
    assert fake_model_server.redis.info()["run_id"] == before


def test_invalid_settings_and_keys_are_reported(doctor):
    assert re.match("FAIL settings .*NLAUDIT_BUDGET(?!T)", doctor(budgett=1))
    assert re.match("FAIL settings .*budget", doctor(budget=2))
    assert re.match("FAIL access .*nlaudit keys create", doctor("gateway", host="0.0.0.0"))
    assert re.match("FAIL access .*16 characters", doctor("gateway", keys="acme:short"))
    assert re.match("warn access .*METRICS_TOKEN", doctor("gateway", keys="acme:" + "k" * 16))


def test_embedded_redis_startup_failures_are_reported(doctor, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    assert re.match("FAIL Redis .*Not a directory", doctor("notifier", data_dir=tmp_path / "file"))

    (tmp_path / "data/redis").mkdir(parents=True)
    (tmp_path / "data/redis/appendonly.aof").write_text("not a log")
    assert re.match("FAIL Redis .*data/redis/log", doctor("notifier"))

    monkeypatch.setenv("PATH", str(tmp_path))
    assert re.match("FAIL Redis .*install Redis 7", doctor("notifier"))


def test_external_redis_errors_are_reported(doctor, redis_server, closed_address):
    def run_checks(url=redis_server.url, **config):
        for name, value in config.items():
            redis_server.client.config_set(name.replace("_", "-"), value)
        return doctor("notifier", redis_url=url)

    assert run_checks() == ""
    assert re.match("FAIL Redis .*redis://", run_checks(closed_address))
    assert re.match(
        "FAIL Redis .*ConnectionError.*NLAUDIT_REDIS_URL", run_checks(f"redis://{closed_address}")
    )
    assert re.match("warn Redis .*appendonly yes", run_checks(appendonly="no"))
    assert re.match(
        "warn Redis .*noeviction", run_checks(maxmemory="1gb", maxmemory_policy="allkeys-lru")
    )
    assert re.match(
        "FAIL Redis .*maxmemory=1 ", run_checks(maxmemory="1", maxmemory_policy="noeviction")
    )
    assert re.match("warn Redis .*CACHE_MB", run_checks(maxmemory="100mb", appendonly="yes"))
    wrong = redis_server.url.replace("//", "//:hunter2@")
    assert re.match("FAIL Redis .*password", run_checks(wrong, requirepass="other"))
    assert "hunter2" not in doctor.output


def test_redis_cluster_is_refused(doctor, tmp_path):
    flags = ["--cluster-enabled", "yes", "--cluster-port", str(find_free_port())]
    with RedisServer(tmp_path / "cluster", *flags) as cluster:
        assert re.match("FAIL Redis .*cluster_enabled", doctor("notifier", redis_url=cluster.url))


def test_unreachable_and_unshared_databases_are_reported(doctor, closed_address, fake_model_server):
    output = doctor("notifier", database_url=f"postgresql://user:hunter2@{closed_address}/history")
    assert re.match("FAIL database .*NLAUDIT_DATABASE_URL", output) and "hunter2" not in output
    output = doctor("notifier", redis_url=fake_model_server.redis_url)
    assert re.match("FAIL database .*another sqlite database", output)


def test_invalid_profile_skips_model_checks(doctor, write_profile, tmp_path):
    assert re.fullmatch("FAIL profile .*qwen2.5-7b.*", doctor(profile="qwen"))
    assert re.fullmatch("FAIL profile .*block.*", doctor(profile=write_profile(block=-1)))
    missing = write_profile(model=str(tmp_path / "missing"))
    assert re.fullmatch("FAIL profile .*missing.*tokenizer.*", doctor(profile=missing))


def test_invalid_block_and_hidden_size_mismatch_are_reported(doctor, write_profile, tmp_path):
    model = str(tiny_models.build_checkpoint("qwen2", tmp_path / "tiny"))
    block_output = doctor("reader", profile=write_profile(model=model, block=99))
    assert re.match("FAIL reader block.*99", block_output)
    overrides = {"model": model, "block": tiny_models.BLOCK, "activations": None}
    size_output = doctor("reader", profile=write_profile(**overrides))
    assert re.match("FAIL reader .*576", size_output)
    assert str(tiny_models.HIDDEN_SIZE) in size_output


def test_verbalizer_and_judge_errors_are_reported(doctor, write_profile, closed_address, tmp_path):
    def run_checks(**settings):
        """Return the output lines of the verbalizer check and the judge check."""
        defaults = {
            "verbalizer_url": f"http://{closed_address}",
            "judge_model": "m",
            "judge_key": "right",
        }
        return (*doctor("explainer", **defaults | settings).split("\n"), "")[:2]

    verbalizer, judge = run_checks(judge_url=f"http://{closed_address}")
    assert re.match(f"FAIL verbalizer .*{closed_address}.*nlaudit export", verbalizer)
    assert re.match(f"FAIL judge .*{closed_address}.*NLAUDIT_JUDGE_URL", judge)

    with mock_judge_server(lambda prompt: "yes" if "bread" in prompt else "no") as url:
        verbalizer, judge = run_checks(judge_url=url, verbalizer_url=url)
        assert re.match("FAIL verbalizer .*401", verbalizer) and not judge
        assert re.match(
            "FAIL judge .*401.*JUDGE_KEY", run_checks(judge_url=url, judge_key="wrong")[1]
        )
    with mock_judge_server(lambda _: "no") as url:
        assert re.match("warn judge .*positive probe", run_checks(judge_url=url)[1])

    llm = {"kind": "endpoint", "model": "m"}
    verbalizer, judge = run_checks(profile=write_profile(verbalizer=str(tmp_path), judge=llm))
    assert re.match("FAIL verbalizer .*nla_meta.yaml", verbalizer)
    assert re.match("FAIL judge .*LLM.*NLAUDIT_JUDGE_URL", judge)


def test_missing_reconstructor_is_reported(doctor, write_profile, tmp_path):
    output = doctor("explainer", profile=write_profile(reconstructor=str(tmp_path)))
    assert re.match("FAIL fidelity .*nla_meta.yaml.*`reconstructor`", output)
