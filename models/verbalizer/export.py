"""Writes the files that vLLM needs to serve a verbalizer."""

import json
from pathlib import Path

from safetensors import safe_open

from nlaudit.models.gpu_memory import CacheDemand, GpuOptions, build_gpu_arguments
from nlaudit.models.hub import get_serve_arguments
from nlaudit.models.model_shape import ModelShape, load_model_shape
from nlaudit.models.verbalizer.config import load_verbalizer_config
from nlaudit.models.verbalizer.vllm_client import CHAT_TEMPLATE, compute_served_name
from nlaudit.models.verbalizer.vllm_pool import DEFAULT_SEQUENCE_COUNT

_MIN_SEQUENCE_COUNT = 128
# A released verbalizer's output of up to 200 tokens, and the part of its prompt that is not shared.
_TOKENS_PER_SEQUENCE = 256


def export_verbalizer(
    location: str, output_directory: Path, gpu_options: GpuOptions | None = None
) -> list[str]:
    """Export the verbalizer at `location`, and return the arguments for `vllm serve`.

    Writes the chat template to `output_directory`, which must exist. For a checkpoint from
    `nlaudit train`, also writes the merged model.
    """
    locations = [location]
    if not load_verbalizer_config(location).is_merged:
        from nlaudit.models.verbalizer import small_model  # Imports torch.

        small_model.export_small_model(location, output_directory)
        _write_weight_index(output_directory)
        location = str(output_directory)
        locations.append(location)  # A profile may name either the source or the merged model.
    template_path = output_directory / "verbatim.jinja"
    template_path.write_text(CHAT_TEMPLATE)
    shape = load_model_shape(location)
    return [
        *get_serve_arguments(location),
        "--served-model-name",
        *map(compute_served_name, locations),
        "--host=127.0.0.1",  # Only trusted clients may send embeddings.
        f"--chat-template={template_path}",
        *build_verbalizer_arguments(shape, gpu_options or GpuOptions()),
    ]


def build_verbalizer_arguments(shape: ModelShape, options: GpuOptions) -> list[str]:
    """Return the `vllm serve` arguments, other than paths, for a verbalizer of `shape`."""
    demand = CacheDemand(
        min_tokens=_MIN_SEQUENCE_COUNT * _TOKENS_PER_SEQUENCE,
        target_tokens=DEFAULT_SEQUENCE_COUNT * _TOKENS_PER_SEQUENCE,
    )
    return [
        "--enable-prompt-embeds",
        "--generation-config=vllm",
        "--chat-template-content-format=openai",
        "--max-model-len=512",
        "--block-size=32",  # The prompt is shorter than the CPU default of 128, so never cached.
        *build_gpu_arguments(shape, demand, options),
        *(["--language-model-only"] if shape.is_multimodal else []),
    ]


def _write_weight_index(directory: Path) -> None:
    """Without an index, vLLM loads every safetensors file, including the input projection."""
    with safe_open(directory / "model.safetensors", "numpy") as weights:
        weight_map = dict.fromkeys(weights.keys(), "model.safetensors")
    index = {"metadata": {}, "weight_map": weight_map}
    (directory / "model.safetensors.index.json").write_text(json.dumps(index))
