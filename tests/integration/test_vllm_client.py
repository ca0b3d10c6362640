"""Tests the vLLM client against mock servers that reproduce observed server failures."""

import asyncio
import base64
import io
import subprocess
import sys
import threading
import zlib
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace

import numpy as np
import pytest
import torch

from nlaudit.errors import SetupError, Unavailable
from nlaudit.models import replica_pool
from nlaudit.models.profile import load_profile
from nlaudit.models.verbalizer.config import load_verbalizer_config
from nlaudit.models.verbalizer.vllm_client import compute_served_name
from nlaudit.models.verbalizer.vllm_pool import VllmVerbalizer
from nlaudit.service.engines import EngineFactory
from nlaudit.service.settings import Settings
from tests.support.checkpoints import sample_activations
from tests.support.mock_http_server import mock_http_server, open_and_close

pytestmark = pytest.mark.anyio
HUB_LOCATION = f"owner/av@{'1' * 40}"  # A pinned Hub id resolves without a request.
PACKAGED_LOCATION = load_profile().verbalizer


@pytest.fixture(scope="module")
def config():
    return load_verbalizer_config(load_profile().verbalizer)


def describe_vector(vector):
    return f"Vector {zlib.crc32(vector.tobytes())}."


class MockVllmServer:
    """Responds with each vector's checksum, unless `failure_mode` is set."""

    rejected_text, rejection_status = None, 400
    model_cards = ({"id": "base"}, {"id": "adapter", "parent": "base"})

    def __init__(self, config, failure_mode):
        self.prompt_ids, self.failure_mode, self.received_vectors = (
            config.prompt_ids,
            failure_mode,
            [],
        )

    def __call__(self, path, body):
        if self.failure_mode == "disconnect":
            return None
        if isinstance(self.failure_mode, int):
            return self.failure_mode, {"error": {"message": "no"}}
        if path == "/v1/models":
            return 200, {"data": self.model_cards}
        assert body["model"] == self.model_cards[0]["id"]
        assert (body["temperature"], body["repetition_penalty"]) == (0, 1)
        conversations = body["messages"] if path.endswith("/batch") else [body["messages"]]
        files = [
            io.BytesIO(base64.b64decode(messages[0]["content"][1]["data"]))
            for messages in conversations
        ]
        vectors = [torch.load(file, weights_only=True).numpy()[0] for file in files]
        if any(describe_vector(vector) == self.rejected_text for vector in vectors):
            return self.rejection_status, {"error": {"message": "no"}}
        self.received_vectors += vectors
        if self.failure_mode == "first_vector_only":
            vectors = vectors[:1] * len(vectors)
        ids = self.prompt_ids + [198] * (self.failure_mode == "extra_newline")
        choices = [self.build_choice(index, vector) for index, vector in enumerate(vectors)]
        usage = {"prompt_tokens": len(ids) * len(conversations)}
        return 200, {"choices": choices[::-1], "usage": usage, "prompt_token_ids": ids}

    def build_choice(self, index, vector):
        text = {"constant_output": "A fluent paragraph.", "nan_cache": "!!!"}.get(self.failure_mode)
        return {
            "index": index,
            "message": {"content": text or describe_vector(vector)},
            "finish_reason": "stop",
            "token_ids": [0, 0, 0] if self.failure_mode == "nan_cache" else [7, 2],
        }


@pytest.fixture
def start_servers(config, monkeypatch):
    monkeypatch.setattr(replica_pool, "_HEALTH_CHECK_INTERVAL_S", 0.01)
    with ExitStack() as stack:

        def start_servers(*failure_modes):
            servers = [MockVllmServer(config, failure_mode) for failure_mode in failure_modes]
            return servers, [stack.enter_context(mock_http_server(server)) for server in servers]

        yield start_servers


async def returns_expected_texts(verbalizer, config, count=32):
    vectors = sample_activations(config, count)
    actual = await verbalizer.generate_explanations(vectors)
    return [explanation.text for explanation in actual] == list(
        map(describe_vector, config.prepare_embeddings(vectors).values())
    )


async def test_requests_are_balanced_and_results_ordered(config, start_servers):
    servers, urls = start_servers(None, None)
    async with open_and_close(
        VllmVerbalizer.connect(config, [urls[0], f"{urls[1]}/v1/"])
    ) as verbalizer:
        probe_count = len(servers[0].received_vectors)
        assert await returns_expected_texts(verbalizer, config)
    assert [len(server.received_vectors) - probe_count for server in servers] == [16, 16]


async def test_invalid_vectors_are_not_sent(config, start_servers):
    (server,), urls = start_servers(None)
    vectors = sample_activations(config, 4)
    vectors[0, 5], vectors[1], vectors[3, 0] = np.nan, 0, -np.inf
    async with open_and_close(VllmVerbalizer.connect(config, urls)) as verbalizer:
        server.received_vectors.clear()
        actual = await verbalizer.generate_explanations(vectors)
    (sent,) = server.received_vectors
    assert [explanation and explanation.text for explanation in actual] == [
        None,
        None,
        describe_vector(sent),
        None,
    ]


@pytest.mark.parametrize(
    ("failure_mode", "error", "message"),
    [
        ("constant_output", SetupError, "ignores its input vector"),
        ("first_vector_only", SetupError, "ignores its input vector"),
        ("extra_newline", SetupError, "prompt_token_ids.*nlaudit export"),
        ("nan_cache", SetupError, "generated no text"),
        (400, SetupError, "HTTP 400.*nlaudit export"),
        (200, SetupError, "vLLM API"),
        (503, Unavailable, "HTTP 503"),
        ("disconnect", Unavailable, "unreachable"),
    ],
)
async def test_startup_check_rejects_faulty_server(
    config, start_servers, failure_mode, error, message
):
    _, urls = start_servers(failure_mode)
    with pytest.raises(error, match=message):
        await VllmVerbalizer.connect(config, urls)


@pytest.mark.parametrize(
    ("location", "name", "root", "is_accepted"),
    [
        (HUB_LOCATION, f"nlaudit-verbalizer:{HUB_LOCATION}", "owner/av", True),
        (HUB_LOCATION, f"nlaudit-verbalizer:owner/av@{'2' * 40}", "owner/av", False),
        (HUB_LOCATION, "owner/av", "owner/av", True),  # The command that 0.1.0 printed.
        (HUB_LOCATION, "alias", "Owner/AV", True),
        (HUB_LOCATION, "/models/av", "/models/av", True),
        (HUB_LOCATION, "owner/av", "owner/av-quantized", True),
        (HUB_LOCATION, "owner/other", "owner/other", False),
        (HUB_LOCATION, "alias", "owner/other", False),
        (PACKAGED_LOCATION, compute_served_name(PACKAGED_LOCATION), "/export", True),
        (PACKAGED_LOCATION, f"nlaudit-verbalizer:{'0' * 64}", "/export", False),
        (PACKAGED_LOCATION, "/export", "/export", True),
    ],
)
async def test_startup_check_compares_checkpoints(
    config, start_servers, location, name, root, is_accepted
):
    (server,), urls = start_servers(None)
    server.model_cards = [{"id": name, "root": root}]
    error = pytest.raises(SetupError, match=r"the profile's verbalizer is .*nlaudit export")
    with nullcontext() if is_accepted else error:
        await (await VllmVerbalizer.connect(replace(config, location=location), urls)).close()
    assert bool(server.received_vectors) == is_accepted


@pytest.mark.parametrize("failure_mode", ["disconnect", 400, 401, 500, "extra_newline"])
async def test_failover_to_healthy_replica(config, start_servers, failure_mode):
    servers, urls = start_servers(None, None)
    async with open_and_close(VllmVerbalizer.connect(config, urls)) as verbalizer:
        servers[0].failure_mode = failure_mode
        assert await returns_expected_texts(verbalizer, config)
        servers[1].failure_mode = "disconnect"
        with pytest.raises(Unavailable):
            await returns_expected_texts(verbalizer, config)


@pytest.mark.parametrize("status", [400, 413, 500])
async def test_rejected_vector_fails_alone_and_replicas_stay_healthy(
    config, start_servers, status, caplog
):
    servers, urls = start_servers(None, None)
    vectors = sample_activations(config, 40)[32:]
    expected = [describe_vector(vector) for vector in config.prepare_embeddings(vectors).values()]
    for server in servers:
        server.rejected_text, server.rejection_status = expected[3], status
    expected[3] = None
    async with open_and_close(VllmVerbalizer.connect(config, urls)) as verbalizer:
        actual = await verbalizer.generate_explanations(vectors)
        assert await returns_expected_texts(verbalizer, config)
    assert [explanation and explanation.text for explanation in actual] == expected
    (record,) = caplog.records
    assert f"HTTP {status} for one vector" in record.message


async def test_api_key_is_sent(config):
    with mock_http_server(MockVllmServer(config, None), api_key="k") as url:
        with pytest.raises(SetupError, match=r"HTTP 401.*NLAUDIT_VLLM_KEY"):
            await VllmVerbalizer.connect(config, [url])
        settings = Settings(verbalizer_url=url, vllm_key="k")
        async with open_and_close(
            EngineFactory().open_verbalizer(settings, load_profile())
        ) as verbalizer:
            assert await returns_expected_texts(verbalizer, config)


async def test_one_replica_receives_1024_sequences_at_once(config):
    server, barrier = MockVllmServer(config, None), threading.Barrier(1024 // 8, timeout=60)

    def handle_request(path, body):
        if path.endswith("/batch") and len(body["messages"]) == 8:
            barrier.wait()
        return server(path, body)

    with mock_http_server(handle_request) as url:
        settings = Settings(verbalizer_url=url)
        async with open_and_close(
            EngineFactory().open_verbalizer(settings, load_profile())
        ) as verbalizer:
            assert await returns_expected_texts(verbalizer, config, count=1024)


async def test_recovered_replica_must_pass_health_check(config, start_servers):
    (recovering, other), urls = start_servers("disconnect", None)
    async with (
        open_and_close(VllmVerbalizer.connect(config, urls)) as verbalizer,
        asyncio.timeout(30),
    ):
        recovering.failure_mode = "constant_output"
        while len(recovering.received_vectors) < 10:
            assert await returns_expected_texts(verbalizer, config)
        recovering.failure_mode, other.failure_mode = None, "disconnect"
        while True:
            with suppress(Unavailable):
                assert await returns_expected_texts(verbalizer, config)
                break
            await asyncio.sleep(0.01)


async def test_nan_cache_output_returns_none(config, start_servers):
    (server,), urls = start_servers(None)
    async with open_and_close(VllmVerbalizer.connect(config, urls)) as verbalizer:
        server.failure_mode = "nan_cache"
        assert await verbalizer.generate_explanations(sample_activations(config, 2)) == [None, None]


async def test_url_without_scheme_is_rejected(config):
    with pytest.raises(SetupError, match="http://HOST:PORT"):
        await VllmVerbalizer.connect(config, ["localhost:8000"])


def test_remote_engines_do_not_import_torch(start_servers):
    _, (url,) = start_servers(None)
    script = f"""
import asyncio, sys
import nlaudit.models.judge.endpoint
from nlaudit.models.profile import load_profile
from nlaudit.service.engines import EngineFactory
from nlaudit.service.settings import Settings
settings = Settings(verbalizer_url="{url}, {url}")
asyncio.run(EngineFactory().open_verbalizer(settings, load_profile()))
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
