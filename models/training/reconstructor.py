"""The small reconstructor in its trainable form."""

from collections.abc import Sequence
from itertools import batched
from pathlib import Path

import torch
import yaml
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.functional import normalize

from nlaudit.models.base_embeddings import compute_whitening, load_base_embeddings
from nlaudit.models.hub import load_tokenizer
from nlaudit.models.reconstructor.small_model import (
    FILE_NAME,
    NEIGHBOR_OFFSETS,
    reconstruct_vectors,
)
from nlaudit.optimization import compute_moments, minimize_loss

_KEY_WIDTH, _WINDOW_WIDTH, _POOL_COUNT, _VALUE_WIDTH, _HIDDEN_WIDTH = 32, 64, 8, 192, 1024
_BATCH_SIZE, _LEARNING_RATE = 256, 2e-3


class TrainableReconstructor:
    """A randomly initialized reconstructor for activations of `base` that resemble `vectors`."""

    def __init__(self, base: str, vectors: Tensor) -> None:
        self._base, self._tokenizer = base, load_tokenizer(base)
        table, width = load_base_embeddings(base).to(vectors.device), vectors.shape[1]
        self._whitening = compute_whitening(table) * width**0.5
        self._table = table @ self._whitening
        shapes = {
            "key_map": (width, _KEY_WIDTH),
            "window": (len(NEIGHBOR_OFFSETS) * _KEY_WIDTH, _WINDOW_WIDTH),
            "pools": (_WINDOW_WIDTH, _POOL_COUNT),
            "value_map": (width, _VALUE_WIDTH),
            "hidden": (_POOL_COUNT * _VALUE_WIDTH, _HIDDEN_WIDTH),
            "output": (_HIDDEN_WIDTH, width),
        }
        self._weights = {
            name: (torch.randn(size, device=vectors.device) * size[0] ** -0.5).requires_grad_()
            for name, size in shapes.items()
        }
        self._weights |= compute_moments(normalize(vectors.float(), dim=1))

    def fit_explanations(
        self, explanations: Sequence[str], vectors: Tensor, step_count: int
    ) -> float:
        """Learn the direction of each row of `vectors` from `explanations`, and return the loss."""
        std = self._weights["std"]

        def compute_loss() -> Tensor:
            batch = torch.randint(len(explanations), (_BATCH_SIZE,))
            errors = self._predict([explanations[index] for index in batch.tolist()])
            errors = errors - normalize(vectors[batch].float(), dim=1)
            # Between plain and per-channel error, so that a few large channels do not decide it.
            loss: Tensor = (errors.square() / std).mean() / std.mean()
            return loss

        parameters, description = self._weights.values(), "Training the reconstructor"
        return minimize_loss(parameters, compute_loss, step_count, _LEARNING_RATE, description)

    @torch.no_grad()
    def reconstruct_vectors(self, explanations: Sequence[str]) -> Tensor:
        """Return the prediction for each of `explanations`."""
        return torch.cat([*map(self._predict, batched(explanations, _BATCH_SIZE, strict=False))])

    def save_checkpoint(self, directory: Path) -> None:
        """Write the weights and `nla_meta.yaml` to `directory`."""
        directory.mkdir(parents=True, exist_ok=True)
        weights = self._weights | {
            name: self._whitening @ self._weights[name] for name in ("key_map", "value_map")
        }
        save_file(
            {name: value.detach().half() for name, value in weights.items()}, directory / FILE_NAME
        )
        meta = {
            "kind": "nla_model",
            "role": "ar",
            "d_model": len(self._whitening),
            "prompt_templates": {"ar": "{explanation}"},
            "nlaudit": {"base": self._base},
        }
        (directory / "nla_meta.yaml").write_text(yaml.safe_dump(meta, sort_keys=False))

    def _predict(self, explanations: Sequence[str]) -> Tensor:
        return reconstruct_vectors(self._weights, self._table, self._tokenizer, explanations)
