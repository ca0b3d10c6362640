import asyncio
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from tokenizers import Tokenizer, decoders, models
from transformers import AutoModelForCausalLM

from nlaudit.errors import SetupError, Unavailable
from nlaudit.models.profile import load_profile
from nlaudit.models.protocols import Explanation
from nlaudit.models.verbalizer import model_runner
from nlaudit.models.verbalizer.config import load_verbalizer_config
from nlaudit.models.verbalizer.local import LocalVerbalizer
from nlaudit.models.verbalizer.small_model import load_small_model
from nlaudit.service.engines import EngineFactory
from nlaudit.service.settings import Settings
from tests.support import checkpoints, tiny_models

pytestmark = pytest.mark.anyio

VECTORS = np.random.default_rng(0).standard_normal((14, tiny_models.HIDDEN_SIZE), dtype=np.float32)


@pytest.fixture(scope="module")
def directories(tmp_path_factory):
    return {
        f: checkpoints.build_verbalizer(f, tmp_path_factory.mktemp(f)) for f in tiny_models.FAMILIES
    }


@pytest.fixture(scope="module")
def config(directories):
    return load_verbalizer_config(str(directories["qwen2"]))


def generate_reference(directory, vectors, max_tokens):
    scaled = vectors * checkpoints.SCALE / np.linalg.norm(vectors, axis=1, keepdims=True)
    model = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
    if model.config.model_type == "gemma3":  # The wrapper cannot generate from embeddings.
        model = checkpoints.extract_text_model(model)
    return checkpoints.generate_reference_ids(
        model, *checkpoints.tokenize_prompt(directory), scaled, max_tokens
    )


def copy_with_metadata(directory, destination, edit):
    shutil.copytree(directory, destination, dirs_exist_ok=True)
    metadata = yaml.safe_load((destination / "nla_meta.yaml").read_text())
    edit(metadata)
    (destination / "nla_meta.yaml").write_text(yaml.safe_dump(metadata))
    return str(destination)


@pytest.mark.parametrize("family", tiny_models.FAMILIES)
async def test_continuous_batching_matches_transformers(directories, family, monkeypatch):
    monkeypatch.setattr(model_runner, "_compute_slot_count", lambda *_: 5)
    config = replace(
        load_verbalizer_config(str(directories[family])), max_tokens=12, uses_tags=False
    )
    output_ids = generate_reference(directories[family], VECTORS, 12)
    assert min(map(len, output_ids)) < max(map(len, output_ids)) == 12
    texts = [config.tokenizer.decode(token_ids).strip() for token_ids in output_ids]

    verbalizer = LocalVerbalizer(config, "auto", torch.float32)
    parts = await asyncio.gather(*map(verbalizer.generate_explanations, np.split(VECTORS, [1, 8])))
    await verbalizer.close()

    assert [explanation for part in parts for explanation in part] == [
        Explanation(text, len(token_ids) == 12) if text else None
        for text, token_ids in zip(texts, output_ids, strict=True)
    ]


async def test_small_verbalizer_matches_transformers():
    config = load_verbalizer_config(load_profile().verbalizer)
    vectors = checkpoints.sample_activations(config, 8)
    prompt = config.prompt_ids, config.marker_index, config.prepare_embeddings(vectors).values()
    output_ids = checkpoints.generate_reference_ids(
        load_small_model(config.location), *prompt, config.max_tokens
    )

    verbalizer = LocalVerbalizer(config, "auto", torch.float32)
    vectors = np.insert(vectors, [0, 3, 3], [[np.nan], [0], [np.inf]], axis=0)
    actual = await verbalizer.generate_explanations(vectors)
    assert await verbalizer.generate_explanations(vectors[:0]) == []
    await verbalizer.close()

    assert [index for index, explanation in enumerate(actual) if explanation is None] == [0, 4, 5]
    texts = [config.tokenizer.decode(token_ids).strip() for token_ids in output_ids]
    assert [explanation.text for explanation in actual if explanation] == texts
    with pytest.raises(Unavailable):
        await verbalizer.generate_explanations(vectors)


async def test_generation_stops_at_multi_token_closing_tag(directories, config, monkeypatch):
    output_ids = generate_reference(directories["qwen2"], VECTORS, 8)
    index = next(index for index, token_ids in enumerate(output_ids) if len(set(token_ids)) == 8)
    pieces = ["<explanation>", " sail", "ing ", "</expl", "anation>", "a", "b", "c"]
    tokenizer = Tokenizer(models.WordLevel(dict(zip(pieces, output_ids[index], strict=True))))
    tokenizer.decoder = decoders.Fuse()
    verbalizer = LocalVerbalizer(replace(config, tokenizer=tokenizer), "auto", torch.float32)
    tokens, sample_greedy = [], model_runner.DecodeRunner.sample_greedy
    monkeypatch.setattr(
        model_runner.DecodeRunner, "sample_greedy", lambda *a: tokens.append(1) or sample_greedy(*a)
    )

    assert await verbalizer.generate_explanations(VECTORS[[index]]) == [
        Explanation("sailing", cut_off=False)
    ]
    assert len(tokens) == 5
    await verbalizer.close()


async def test_startup_probe_rejects_input_independent_output(directories, tmp_path):
    location = copy_with_metadata(
        directories["qwen2"], tmp_path, lambda m: m["extraction"].update(injection_scale=1e-9)
    )
    with pytest.raises(SetupError, match="ignores its input vector"):
        await EngineFactory().open_verbalizer(
            Settings(), tiny_models.create_profile(directories["qwen2"], verbalizer=location)
        )


async def test_verbalizer_of_another_block_or_hidden_size_is_refused(directories, tmp_path):
    profile = load_profile()
    location = copy_with_metadata(
        profile.verbalizer, tmp_path, lambda m: m["nlaudit"].update(block=profile.block + 1)
    )
    for verbalizer, mismatch in (
        (location, f"block={profile.block}, .* block={profile.block + 1}"),
        (str(directories["qwen2"]), "hidden_size=576, .* d_model=32"),
    ):
        with pytest.raises(SetupError, match=f'{mismatch}.*"extends": "smollm2-135m"'):
            await EngineFactory().open_verbalizer(
                Settings(), profile.model_copy(update={"verbalizer": verbalizer})
            )


@pytest.mark.parametrize("family", tiny_models.FAMILIES)
def test_prompt_matches_transformers(directories, family):
    config = load_verbalizer_config(str(directories[family]))
    assert (config.prompt_ids, config.marker_index) == checkpoints.tokenize_prompt(
        directories[family]
    )


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            lambda metadata: metadata["tokens"].update(injection_token_id=15),
            "injection_token_id=15 occurs 0",
        ),
        (lambda metadata: metadata["tokens"].update(injection_left_neighbor_id=7), "neighbor ids"),
        (lambda metadata: metadata.update(role="critic"), "role"),
        (lambda metadata: metadata["extraction"].update(injection_scale=None), "injection_scale"),
        (lambda metadata: metadata.pop("prompt_templates"), "prompt_templates"),
    ],
)
def test_invalid_metadata_is_rejected(directories, tmp_path, edit, message):
    with pytest.raises(SetupError, match=message):
        load_verbalizer_config(copy_with_metadata(directories["qwen2"], tmp_path, edit))


def test_hidden_size_mismatch_is_rejected(config):
    with pytest.raises(SetupError, match=f"d_model={tiny_models.HIDDEN_SIZE} .* hidden_size=576"):
        config.prepare_embeddings(np.ones((1, 576)))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(vectors=arrays(np.float32, (3, tiny_models.HIDDEN_SIZE), elements=st.floats(width=32)))
def test_prepare_embeddings_rescales_only_valid_rows(config, vectors):
    embeddings = config.prepare_embeddings(vectors)
    assert list(embeddings) == [
        i for i, v in enumerate(vectors) if np.isfinite(v).all() and v.any()
    ]
    for vector in embeddings.values():
        assert vector.dtype == np.float32
        assert np.linalg.norm(vector) == pytest.approx(checkpoints.SCALE, rel=1e-5)


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("<explanation>\nTax law.\n</explanation> more", Explanation("Tax law.", False)),
        ("<explanation>\nTax la", Explanation("Tax la", True)),
        ("Tax law.</explanation>", Explanation("Tax law.", False)),
        ("<explanation> </explanation>", None),
        ("", None),
    ],
)
def test_parse_output(config, output, expected):
    assert config.parse_output(output, reached_max_tokens=False) == expected


def test_released_verbalizer_generates_as_many_tokens_as_reference_code(config):
    assert config.max_tokens == 200
