"""The small verbalizer in its trainable form."""

from collections.abc import Sequence
from functools import cache
from itertools import batched, chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import AutoConfig, LlamaConfig, LlamaModel

from nlaudit.models.base_embeddings import compute_whitening, load_base_embeddings
from nlaudit.models.hub import get_pretrained_arguments, load_tokenizer
from nlaudit.models.verbalizer import input_projection, small_model
from nlaudit.optimization import enable_mixed_precision

MAX_TOKENS = 40
HEAD_COUNT = 9
_PROMPT, _INJECTION_CHAR = "<|im_start|>{injection_char}:", "<empty_output>"
_INJECTION_SCALE = 12.0
_LAYER_COUNT, _MLP_WIDTH, _PROJECTION_WIDTH = 2, 256, 1024
_GENERATION_BATCH_SIZE = 64
_SAMPLING_OPTIONS: dict[str, Any] = {"do_sample": True, "top_k": 4}
_OUTPUT_RANK = 256
_CHAT_TEMPLATE = (
    "{% for message in messages %}{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}{{ part.text }}{% endfor %}{% endif %}{% endfor %}"
)
_INHERITED_CONFIG = ("vocab_size", "hidden_size", "bos_token_id", "eos_token_id", "pad_token_id")


class TrainableVerbalizer(nn.Module):
    """A verbalizer for the SmolLM2 model `base`. `moments` standardize its input vectors."""

    def __init__(self, base: str, moments: dict[str, Tensor]) -> None:
        super().__init__()
        base_config = AutoConfig.from_pretrained(**get_pretrained_arguments(base))
        self.base, self.tokenizer = base, load_tokenizer(base)
        self.config: dict[str, Any] = {
            name: getattr(base_config, name) for name in _INHERITED_CONFIG
        }
        self.config |= {"num_hidden_layers": _LAYER_COUNT, "tie_word_embeddings": False}
        self.config |= {"num_attention_heads": HEAD_COUNT, "intermediate_size": _MLP_WIDTH}
        self._prompt_ids = self.tokenizer.encode(_PROMPT.format(injection_char=_INJECTION_CHAR)).ids
        config = LlamaConfig(**self.config)
        self.model: Any = LlamaModel(config)
        del self.model.embed_tokens

        table, width = load_base_embeddings(base), config.hidden_size
        whitening = compute_whitening(table)
        self.base_embeddings = nn.Buffer(table, persistent=False)
        self.whitening = nn.Buffer(whitening, persistent=False)
        self.whitened_embeddings = nn.Buffer(table @ whitening, persistent=False)
        self.input_map = nn.Parameter(3 * torch.eye(width))
        self.output_map = nn.Parameter(nn.init.orthogonal_(torch.empty(width, _OUTPUT_RANK)))
        self.output_projection = nn.Parameter(self.output_map.detach().clone())
        shapes = dict.fromkeys(("gate", "up"), (width, _PROJECTION_WIDTH))
        shapes |= {"down": (_PROJECTION_WIDTH, width), "skip": (width, width)}
        weights = {name: torch.randn(size) * size[0] ** -0.5 for name, size in shapes.items()}
        self.projection = nn.ParameterDict(weights | {"gate_bias": torch.zeros(_PROJECTION_WIDTH)})
        self.projection.update(
            {n: nn.Parameter(v, requires_grad=False) for n, v in moments.items()}
        )

    def encode_targets(self, targets: Sequence[Sequence[str]]) -> Tensor:
        """Return (targets, MAX_TOKENS) ids that end in EOS, padded with -1.

        A target is a sequence of pieces, which are tokenized separately.
        """
        target_ids, eos_id = np.full((len(targets), MAX_TOKENS), -1), self.config["eos_token_id"]
        encode_piece = cache(lambda piece: self.tokenizer.encode(piece).ids)
        for row, pieces in zip(target_ids, targets, strict=True):
            ids = [*islice(chain.from_iterable(map(encode_piece, pieces)), MAX_TOKENS - 1), eos_id]
            row[: len(ids)] = ids
        return torch.from_numpy(target_ids)

    def embed_vectors(self, vectors: Tensor) -> Tensor:
        """Return the unit-length projection of each row of `vectors`."""
        projected = input_projection.project_vectors(dict(self.projection), vectors.float())
        return nn.functional.normalize(projected.float(), dim=1)

    def compute_queries(self, vectors: Tensor, target_ids: Tensor) -> Tensor:
        """Return the output layer's input for each token of `target_ids` that is not padding."""
        target_ids = target_ids[:, : int((target_ids >= 0).any(0).sum())]
        distinct_ids, inverse = target_ids[:, :-1].unique(return_inverse=True)
        target_embeddings = (self.whitened_embeddings[distinct_ids] @ self.input_map)[inverse]
        inputs = torch.cat([self._embed_prompt(vectors), target_embeddings], 1)
        hidden = self.model(inputs_embeds=inputs, use_cache=False).last_hidden_state
        queries: Tensor = (
            hidden[:, -target_ids.shape[1] :][target_ids >= 0] @ self.output_projection
        )
        return queries

    def compute_keys(self, token_ids: Tensor) -> Tensor:
        """Return the output layer's row for each of `token_ids`. A logit is query @ key."""
        return self.whitened_embeddings[token_ids] @ self.output_map

    def generate_explanations(self, vectors: Tensor) -> list[str]:
        """Return the greedy explanation of each row of `vectors`."""
        return self.decode_targets(self.generate_targets(vectors))

    def decode_targets(self, target_ids: Tensor) -> list[str]:
        """Return the text of each row of `target_ids`."""
        return self.tokenizer.decode_batch([row[row >= 0].tolist() for row in target_ids])

    @torch.no_grad()
    def generate_targets(self, vectors: Tensor, *, is_sampled: bool = False) -> Tensor:
        """Return an explanation of each row of `vectors`, in the form of `encode_targets`."""
        model: Any = small_model.assemble_model(
            self.config, self._get_weights(), self.base_embeddings
        )
        options = {"max_new_tokens": MAX_TOKENS} | (_SAMPLING_OPTIONS if is_sampled else {})
        target_ids = torch.full((len(vectors), MAX_TOKENS), -1)
        for rows in batched(range(len(vectors)), _GENERATION_BATCH_SIZE, strict=False):
            with enable_mixed_precision(vectors.device):
                inputs = self._embed_prompt(vectors[rows[0] : rows[-1] + 1])
                mask = inputs.new_ones(inputs.shape[:2], dtype=torch.long)
                ids = model.generate(inputs_embeds=inputs, attention_mask=mask, **options).cpu()
            is_end = (ids == self.config["eos_token_id"]).long()
            target_ids[list(rows), : ids.shape[1]] = ids.where(is_end.cumsum(1) == is_end, -1)
        return target_ids

    def save_checkpoint(self, directory: Path, block: int) -> None:
        """Write the weights and `nla_meta.yaml`. `block` is the block of `base` that it reads."""
        directory.mkdir(parents=True, exist_ok=True)
        for file_name, weights in (
            (small_model.FILE_NAME, self._get_weights()),
            (input_projection.FILE_NAME, dict(self.projection)),
        ):
            halved = {name: value.detach().half().contiguous() for name, value in weights.items()}
            save_file(halved, directory / file_name)
        left_id, marker_id, right_id = self._prompt_ids
        width = self.config["hidden_size"]
        meta = {
            "kind": "nla_model",
            "role": "av",
            "d_model": width,
            "extraction": {"injection_scale": _INJECTION_SCALE, "mse_scale": width**0.5},
            "tokens": {
                "injection_char": _INJECTION_CHAR,
                "injection_token_id": marker_id,
                "injection_left_neighbor_id": left_id,
                "injection_right_neighbor_id": right_id,
            },
            "prompt_templates": {"av": _PROMPT},
            "nlaudit": {
                "base": self.base,
                "block": block,
                "config": self.config,
                "chat_template": _CHAT_TEMPLATE,
                "max_tokens": MAX_TOKENS,
            },
        }
        (directory / "nla_meta.yaml").write_text(yaml.safe_dump(meta, sort_keys=False))

    def _embed_prompt(self, vectors: Tensor) -> Tensor:
        marker = _INJECTION_SCALE * self.embed_vectors(vectors)
        left, _, right = self.whitened_embeddings[self._prompt_ids] @ self.input_map
        return torch.stack([left.expand_as(marker), marker, right.expand_as(marker)], 1)

    def _get_weights(self) -> dict[str, Tensor]:
        blocks: dict[str, Tensor] = self.model.state_dict(prefix="model.")
        return blocks | {
            "input_map": self.whitening @ self.input_map.detach(),
            "output_map": self.whitening @ self.output_map.detach(),
            "output_projection": self.output_projection.detach(),
        }
