"""Checks each released profile's Compose and Kubernetes recipe against the code."""

import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from nlaudit.models.gpu_memory import GpuOptions
from nlaudit.models.model_shape import load_model_shape
from nlaudit.models.profile import DEFAULT_PROFILE, list_built_in_profiles, load_profile
from nlaudit.models.reader.export import build_reader_arguments
from nlaudit.models.verbalizer.export import build_verbalizer_arguments
from nlaudit.service.store.keys import QueueKeys
from nlaudit.service.workers.reader import _MAX_SHORT_TOKEN_COUNT
from nlaudit.transcript import MAX_TOKENS
from tests.support.compose import DEPLOY_DIRECTORY, build_cluster, load_compose_services
from tests.support.compose import load_container_settings as load_container_settings
from tests.support.released_models import RELEASED_CONFIGS, write_released_config

VLLM_COMPOSE_FILES = ("docker-compose.yml", "docker-compose.vllm.yml")


def estimate_gpu_counts(profile_name, directory):
    """Return the tensor-parallel sizes that `nlaudit export` prints: reader, then verbalizer."""
    shape = load_model_shape(write_released_config(profile_name, directory))
    commands = (
        build_reader_arguments(load_profile(profile_name), shape, GpuOptions()),
        build_verbalizer_arguments(shape, GpuOptions()),
    )
    return [
        int(argument.partition("=")[2])
        for command in commands
        for argument in command
        if argument.startswith("--tensor-parallel-size=")
    ]


def get_pod(workload):
    return workload["spec"]["template"]["spec"]


def assert_triggers_match_streams(cluster, profile_name):
    queues = QueueKeys(profile_name)
    triggers = (
        t for scaled in cluster["ScaledObject"].values() for t in scaled["spec"]["triggers"]
    )
    assert {t["metadata"]["stream"] for t in triggers} == {*queues.audits, *queues.positions}


def test_every_released_profile_has_a_recipe():
    recipes = {path.parent.name for path in DEPLOY_DIRECTORY.glob("gpu/*/compose.env")}
    released = {name for name in list_built_in_profiles() if not name.startswith("smollm2")}
    assert recipes == released == set(RELEASED_CONFIGS)


@pytest.mark.parametrize("name", RELEASED_CONFIGS)
def test_compose_recipe_matches_profile(name, tmp_path, load_container_settings):
    lines = (DEPLOY_DIRECTORY / "gpu" / name / "compose.env").read_text().splitlines()
    variables = dict(line.split("=") for line in lines if not line.startswith("#"))
    services = load_compose_services(*VLLM_COMPOSE_FILES, **variables, HF_TOKEN="token")
    servers = [services[server] for server in ("vllm-reader", "verbalizer", "judge")]
    devices = [server["environment"]["CUDA_VISIBLE_DEVICES"].split(",") for server in servers]
    assert list(map(len, devices)) == [*estimate_gpu_counts(name, tmp_path), 1]
    assert len(set().union(*devices)) == sum(map(len, devices))
    assert load_profile(name).judge.model in services["judge"]["entrypoint"][2].split()
    assert services["export"]["environment"]["NLAUDIT_PROFILE"] == name
    roles = [services[role] for role in ("gateway", "reader", "explainer", "notifier")]
    for role in roles:
        settings = load_container_settings(role["environment"], "/run/secrets/nlaudit")
        assert settings.profile == name and settings.vllm_key == settings.judge_key != ""
        urls = (settings.reader_url, settings.verbalizer_url, settings.judge_url)
        assert [services[url.split("/")[2].removesuffix(":8000")] for url in urls] == servers
    for service in (*servers, *roles, services["export"]):
        assert service["environment"]["HF_TOKEN"] == "token"


@pytest.mark.parametrize("name", RELEASED_CONFIGS)
def test_kubernetes_recipe_matches_profile(name, tmp_path, load_container_settings):
    cluster = build_cluster(DEPLOY_DIRECTORY / "gpu" / name)
    [config_map] = cluster["ConfigMap"].values()
    settings = load_container_settings(config_map["data"], "/etc/nlaudit")
    assert settings.profile == name and settings.vllm_key == settings.judge_key != ""
    names = ("vllm-reader", "vllm-verbalizer", "vllm-judge")
    urls = (settings.reader_url, settings.verbalizer_url, settings.judge_url)
    assert all(
        f"{n}:8000" in url and n in cluster["Service"] for n, url in zip(names, urls, strict=True)
    )

    servers = [get_pod(cluster["StatefulSet"][server]) for server in names]
    limits = [pod["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] for pod in servers]
    assert limits == [*estimate_gpu_counts(name, tmp_path), 1]
    assert load_profile(name).judge.model in servers[2]["containers"][0]["command"]
    for pod in (*servers, *map(get_pod, cluster["Deployment"].values())):
        assert {"name": "models", "persistentVolumeClaim": {"claimName": "models"}} in pod[
            "volumes"
        ]
        for container in (*pod["containers"], *pod.get("initContainers", ())):
            assert {"secretRef": {"name": "huggingface", "optional": True}} in container["envFrom"]
            assert container["image"] != "nlaudit"  # The base's image name and tag were applied.

    assert_triggers_match_streams(cluster, name)

    # The arithmetic of docs/sizing.md: concurrent full contexts, or the largest transcript alone.
    context, job_count = load_profile(name).context, settings.reader_jobs
    row_count = max(
        3 * (math.ceil(job_count / 2) * context + job_count * _MAX_SHORT_TOKEN_COUNT),
        2 * MAX_TOKENS,
    )
    row_bytes = 4 * load_model_shape(write_released_config(name, tmp_path)).hidden_size
    limit = get_pod(cluster["Deployment"]["reader"])["containers"][0]["resources"]["limits"]
    assert int(limit["memory"].removesuffix("Gi")) >= 4 + row_count * row_bytes / 2**30


def test_kubernetes_recipe_serves_tuned_profile(tmp_path):
    cache_directory = "/home/nlaudit/.cache"
    recipe = shutil.copytree(DEPLOY_DIRECTORY, tmp_path / "deploy") / "gpu/qwen2.5-7b"
    path, setting = recipe / "kustomization.yaml", f"NLAUDIT_PROFILE={cache_directory}/mine.json"
    path.write_text(path.read_text().replace("NLAUDIT_PROFILE=qwen2.5-7b", setting))
    cluster = build_cluster(recipe)
    [config_map] = cluster["ConfigMap"].values()
    assert config_map["data"]["NLAUDIT_PROFILE"] == f"{cache_directory}/mine.json"
    assert_triggers_match_streams(cluster, "qwen2.5-7b")
    containers = [get_pod(workload)["containers"][0] for workload in cluster["Deployment"].values()]
    for server in ("vllm-reader", "vllm-verbalizer"):
        containers += get_pod(cluster["StatefulSet"][server])["initContainers"]
    for container in containers:
        assert {"name": "models", "mountPath": cache_directory} in container["volumeMounts"]


@pytest.mark.parametrize("overlay", ["docker-compose.gpu.yml", "docker-compose.vllm.yml"])
def test_compose_recipe_serves_tuned_profile(overlay, tmp_path):
    variables = {"NLAUDIT_PROFILE": "/profiles/mine.json", "PROFILE_DIRECTORY": str(tmp_path)}
    services = load_compose_services("docker-compose.yml", overlay, **variables)
    for name in ("gateway", "reader", "explainer", "notifier", "export"):
        assert services[name]["environment"]["NLAUDIT_PROFILE"] == "/profiles/mine.json"
        sources = {volume["target"]: volume["source"] for volume in services[name]["volumes"]}
        assert sources["/profiles"] == str(tmp_path)


def test_single_gpu_recipe_fits_on_one_card(tmp_path, load_container_settings):
    services = load_compose_services("docker-compose.yml", "docker-compose.gpu.yml")
    settings = load_container_settings(services["reader"]["environment"], "/run/secrets/nlaudit")
    assert (settings.profile, settings.device, settings.reader_url) == ("qwen2.5-7b", "cuda", "")
    shape = load_model_shape(write_released_config(settings.profile, tmp_path))
    card_bytes, overhead_bytes = 79 << 30, 4 << 30
    server_bytes = [
        float(services[server]["command"][-1].removeprefix("--gpu-memory-utilization="))
        * card_bytes
        for server in ("verbalizer", "judge")
    ]
    assert (
        min(server_bytes) > shape.weight_bytes + overhead_bytes + 32_768 * shape.kv_bytes_per_token
    )
    reader_bytes = shape.weight_bytes + overhead_bytes + (settings.reader_cache_mb << 20)
    assert sum(server_bytes) + reader_bytes < card_bytes


@pytest.fixture
def run_container_command(tmp_path):
    """Runs a container's command with the default profile and a `vllm` that prints its inputs."""
    for directory in ("export", "bin"):
        (tmp_path / directory).mkdir()
    (tmp_path / "api_key").write_text("key")
    (tmp_path / "bin/vllm").write_text(
        '#!/bin/sh\nprintf "%s\\n" "$VLLM_API_KEY" "$PYTHONPATH" "$@"'
    )
    (tmp_path / "bin/vllm").chmod(0o755)
    path = f"{tmp_path}/bin:{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "NLAUDIT_PROFILE": DEFAULT_PROFILE}

    def run_command(command):
        command = [
            part.replace("/export/", f"{tmp_path}/export/")
            .replace("/run/secrets/vllm", str(tmp_path))
            .replace("$$", "$")
            for part in command
        ]
        return subprocess.check_output(command, env=environment, text=True).splitlines()

    return run_command


def assert_starts_reader(python_path, *arguments):
    assert (Path(python_path) / "nlaudit_connector.py").is_file()
    assert (arguments[0], arguments[-1]) == ("serve", "--host=0.0.0.0")
    assert any('{"method":"extract_hidden_states"' in argument for argument in arguments)


def test_compose_commands_start_the_exported_servers(run_container_command):
    commands = {
        name: [*service["entrypoint"], *service["command"]]
        for name, service in load_compose_services(*VLLM_COMPOSE_FILES).items()
        if name in ("export", "vllm-reader", "verbalizer", "judge")
    }
    run_container_command(commands.pop("export"))
    outputs = {name: run_container_command(command) for name, command in commands.items()}
    assert_starts_reader(*outputs["vllm-reader"][1:])
    assert "--enable-prompt-embeds" in outputs["verbalizer"]
    for api_key, *arguments in outputs.values():
        assert api_key == "key" and "--gpu-memory-utilization=0.9" in arguments


def test_kubernetes_commands_start_the_exported_reader_after_a_restart(run_container_command):
    pod = get_pod(build_cluster(DEPLOY_DIRECTORY / "gpu/qwen2.5-7b")["StatefulSet"]["vllm-reader"])
    for container in (*pod["initContainers"] * 2, *pod["containers"]):
        output = run_container_command([*container["command"], *container["args"]])
    assert_starts_reader(*output[1:])
