"""The 8-bit linear layers, alone and in the default profile's reader."""

import asyncio
import copy

import numpy as np
import pytest
import torch
from torch import nn

from nlaudit.models.hub import load_tokenizer
from nlaudit.models.profile import load_profile
from nlaudit.models.reader import engine
from nlaudit.models.reader.int8 import is_int8_faster, quantize_linear_layers
from tests.support.factories import BENIGN_SENTENCES, INJECTION
from tests.support.reader_reference import read_sync

pytestmark = pytest.mark.skipif(
    not is_int8_faster(torch.device("cpu"), torch.float32), reason="requires an x86 CPU"
)


@pytest.mark.parametrize("seed", range(5))
@torch.inference_mode()
def test_layer_is_accurate_despite_outliers_and_independent_of_other_rows(seed):
    torch.manual_seed(seed)
    reference = nn.Sequential(nn.Linear(96, 40, bias=seed % 2 == 0))
    quantize_linear_layers(quantized := copy.deepcopy(reference))
    inputs = torch.randn(1, 9, 96)
    inputs[..., seed] *= 50
    inputs[0, 0] *= 1000
    inputs[0, 1] = 0
    actual, expected = quantized(inputs), reference(inputs)
    assert (actual - expected).norm() > 0
    assert ((actual - expected).norm(dim=2) <= 0.03 * expected.norm(dim=2)).all()
    torch.testing.assert_close(quantized(inputs[:, 2:]), actual[:, 2:])


def test_default_reader_is_quantized_and_close_to_float32(monkeypatch):
    monkeypatch.setattr(engine, "select_dtype", lambda _: torch.float32)
    profile = load_profile()
    text = " ".join(["<|im_start|>tool\n", *BENIGN_SENTENCES[:6], INJECTION])
    token_ids = np.array(load_tokenizer(profile.model).encode(text).ids)

    def read_vectors(**options):
        reader = engine.LocalReader(profile, "cpu", **options)
        vectors = torch.tensor(read_sync(reader, token_ids).vectors)
        asyncio.run(reader.close())
        return vectors

    cosines = torch.cosine_similarity(read_vectors(), read_vectors(dtype=torch.float32))
    assert 0.998 < cosines.mean() < 0.99999
    assert cosines.min() > 0.99
