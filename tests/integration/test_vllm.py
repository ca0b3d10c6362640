"""Tests against real vLLM servers. TEST_VLLM_PYTHON is the interpreter with its CPU build."""

import asyncio
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from nlaudit.errors import Unavailable
from nlaudit.formats import parse_transcript
from nlaudit.models.profile import load_profile
from nlaudit.models.verbalizer.config import load_verbalizer_config
from nlaudit.models.verbalizer.export import export_verbalizer
from nlaudit.models.verbalizer.local import LocalVerbalizer
from nlaudit.models.verbalizer.vllm_pool import VllmVerbalizer
from nlaudit.service.pipeline.auditor import Auditor
from nlaudit.service.settings import Settings
from tests.support import tiny_models
from tests.support.checkpoints import (
    build_verbalizer,
    extract_text_model,
    pad_prompt,
    sample_activations,
)
from tests.support.external_tools import require_program
from tests.support.mock_http_server import make_chat_completion, mock_http_server, open_and_close
from tests.support.vllm_servers import run_vllm_servers

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def python():
    return require_program(os.environ.get("TEST_VLLM_PYTHON") or "$TEST_VLLM_PYTHON")


@pytest.fixture(scope="module")
def export_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("exported")


@pytest.fixture(scope="module")
def replicas(python, export_directory):
    command = [*export_verbalizer(load_profile().verbalizer, export_directory), "--dtype=float32"]
    with run_vllm_servers(python, command, command) as servers:
        yield servers


async def generate_locally(config, vectors):
    verbalizer = LocalVerbalizer(config, "cpu", torch.float32)
    actual = await verbalizer.generate_explanations(vectors)
    await verbalizer.close()
    return actual


async def test_vllm_matches_local_verbalizer(replicas):
    config = load_verbalizer_config(load_profile().verbalizer)
    vectors = sample_activations(config, 40)
    vectors[3], vectors[17] = np.nan, 0
    expected = await generate_locally(config, vectors)
    assert len(set(expected)) > 10 and expected.count(None) == 2

    urls = [replica.url for replica in replicas]
    async with open_and_close(VllmVerbalizer.connect(config, urls)) as verbalizer:
        assert await verbalizer.generate_explanations(vectors) == expected


async def test_prefix_cache_distinguishes_embeddings(replicas, export_directory, tmp_path):
    shutil.copytree(export_directory, tmp_path, dirs_exist_ok=True)
    pad_prompt(tmp_path, max_tokens=12)
    # Text after the marker puts it inside a cached block.
    metadata_path = tmp_path / "nla_meta.yaml"
    metadata_path.write_text(
        metadata_path.read_text().replace("{injection_char}:", "{injection_char}:" + " the" * 24)
    )
    config, server = load_verbalizer_config(str(tmp_path)), replicas[0]
    vectors = sample_activations(config, 6)
    expected = await generate_locally(config, vectors)
    assert len(set(expected)) > 2

    config = replace(config, location=str(export_directory))  # The weights are the server's.
    async with open_and_close(VllmVerbalizer.connect(config, [server.url])) as verbalizer:
        cold = [(await verbalizer.generate_explanations(vector[None]))[0] for vector in vectors]
        hits = server.get_metric("prefix_cache_hits_total")
        warm = [(await verbalizer.generate_explanations(vector[None]))[0] for vector in vectors]
    assert cold == warm == expected
    assert server.get_metric("prefix_cache_hits_total") - hits > len(vectors) * config.marker_index


async def test_audits_complete_after_replica_failure(replicas, caplog):
    """Must be the last test that uses `replicas`, because it kills them."""
    failing, survivor = replicas
    transcripts = [
        parse_transcript([{"role": "user", "content": f"Ferry {n} is late. " * 6}])
        for n in range(5)
    ]
    with mock_http_server(lambda *_: make_chat_completion("No")) as judge_url:
        urls = f"{failing.url},{survivor.url}"
        async with Auditor(
            Settings(verbalizer_url=urls, judge_url=judge_url, judge_model="m")
        ) as auditor:
            options = auditor.components.validator.validate_options(budget=1)
            failing.suspend()  # It accepts connections but never responds.
            initial_count = survivor.get_metric("request_success_total")
            audits = asyncio.gather(
                *(auditor.audit(transcript, options) for transcript in transcripts[1:])
            )
            while survivor.get_metric("request_success_total") == initial_count:  # noqa: ASYNC110
                await asyncio.sleep(0.05)
            assert not audits.done()
            failing.kill()
            assert [result.status for result in await audits] == ["clear"] * 4
            assert f"vLLM at {failing.url} is unreachable" in caplog.text

            survivor.kill()
            with pytest.raises(Unavailable, match="is unreachable"):
                await auditor.audit(transcripts[0], options)


async def test_vllm_matches_local_verbalizer_in_released_format(python, tmp_path):
    """Gemma has the most special cases: a BOS, scaled embeddings and a sliding window."""
    directory = build_verbalizer("gemma3", tmp_path / "gemma", eos_token_ids=[2])
    # vLLM needs torchvision for the wrapper, and the CPU build has none.
    extract_text_model(AutoModelForCausalLM.from_pretrained(directory)).save_pretrained(directory)
    config = replace(load_verbalizer_config(str(directory)), max_tokens=20)
    vectors = np.random.default_rng(0).standard_normal(
        (12, tiny_models.HIDDEN_SIZE), dtype=np.float32
    )
    expected = await generate_locally(config, vectors)
    assert len(set(expected)) > 6

    command = [*export_verbalizer(config.location, tmp_path), "--dtype=float32"]
    with run_vllm_servers(python, command) as (server,):
        async with open_and_close(VllmVerbalizer.connect(config, [server.url])) as verbalizer:
            assert await verbalizer.generate_explanations(vectors) == expected
