"""8-bit linear layers for x86 CPUs without bfloat16, where they take about half the time.

A few outlier channels of a layer's input would dominate its quantization range. So the
input and the weights are both rotated by a Hadamard matrix first, which leaves their product
unchanged. Each token has its own scale, so no request affects another in its batch.
"""

from typing import Any

import torch
from torch import Tensor, nn

_ROTATION_SIZE = 32
_INPUT_LIMIT, _INPUT_ZERO_POINT = 127, 128
_WEIGHT_LIMIT = 63  # AVX2 adds pairs of products in 16 bits, which 8-bit weights could overflow.
_MIN_SCALE = 1e-12


def is_int8_faster(device: torch.device, dtype: torch.dtype) -> bool:
    """Return True if a model that would run on `device` in `dtype` gains from quantization."""
    is_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return is_x86 and device.type == "cpu" and dtype == torch.float32


def quantize_linear_layers(model: nn.Module) -> None:
    """Replace the float32 linear layers of `model` in place. Calls to it must not overlap."""
    quantizer = _InputQuantizer()
    for module in list(model.modules()):
        for name, child in list(module.named_children()):
            if isinstance(child, nn.Linear) and child.in_features % _ROTATION_SIZE == 0:
                setattr(module, name, _Int8Linear(child, quantizer))


def _create_rotation() -> Tensor:
    rotation = torch.ones(1, 1)
    while len(rotation) < _ROTATION_SIZE:
        rotation = torch.kron(rotation, torch.tensor([[1.0, 1.0], [1.0, -1.0]]) * 0.5**0.5)
    return rotation


_ROTATION = _create_rotation()


def _rotate_and_scale(rows: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """Return `rows` rotated and scaled into [-limit, limit], and the factor that restores each."""
    rotated = (rows.reshape(-1, _ROTATION_SIZE) @ _ROTATION).view(-1, rows.shape[-1])
    largest = torch.maximum(rotated.amax(1, keepdim=True), -rotated.amin(1, keepdim=True))
    scales = (largest / limit).clamp_(min=_MIN_SCALE)
    return rotated.mul_(1 / scales), scales


class _InputQuantizer:
    """Caches its last result, since sibling layers are called with the same input."""

    def __init__(self) -> None:
        self._inputs: Tensor | None = None
        self._result: tuple[Tensor, Tensor]

    def quantize_inputs(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        if inputs is not self._inputs:
            scaled, scales = _rotate_and_scale(inputs, _INPUT_LIMIT)
            # The conversion truncates, so adding 0.5 makes it round.
            quantized = scaled.add_(_INPUT_ZERO_POINT + 0.5).to(torch.uint8)
            self._inputs, self._result = inputs, (quantized, scales)
        return self._result


class _Int8Linear(nn.Module):
    def __init__(self, layer: nn.Linear, quantizer: _InputQuantizer) -> None:
        super().__init__()
        scaled, scales = _rotate_and_scale(layer.weight.detach(), _WEIGHT_LIMIT)
        self._operators: Any = torch.ops.onednn
        self._weight = self._operators.qlinear_prepack(scaled.round().to(torch.int8), None)
        self._weight_scales = scales[:, 0]
        self._weight_zero_points = torch.zeros(len(scales), dtype=torch.int64)
        self._bias, self._quantizer = layer.bias, quantizer

    def forward(self, inputs: Tensor) -> Tensor:
        quantized, scales = self._quantizer.quantize_inputs(inputs)
        outputs: Tensor = self._operators.qlinear_pointwise(
            *(quantized, 1.0, _INPUT_ZERO_POINT),
            *(self._weight, self._weight_scales, self._weight_zero_points, None),
            *(1.0, 0, torch.float32, "none", [], ""),
        )
        outputs = outputs.mul_(scales).view(*inputs.shape[:-1], -1)
        return outputs if self._bias is None else outputs.add_(self._bias)
