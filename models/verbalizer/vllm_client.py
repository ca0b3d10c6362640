"""Client for one vLLM server. Sends the prompt as text and only the vector as an embedding."""

import base64
import io
import re
import struct
import zipfile
from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel

from nlaudit.arrays import FloatArray
from nlaudit.errors import SetupError, Unavailable
from nlaudit.models.hub import resolve_revision, split_revision
from nlaudit.models.profile import compute_checkpoint_id
from nlaudit.models.protocols import Explanation
from nlaudit.models.verbalizer.config import CLOSING_TAG, VerbalizerConfig
from nlaudit.models.verbalizer.startup_probe import check_probe_explanations, create_probe_vectors
from nlaudit.models.vllm_replica import ModelCard, VllmReplica

# The client renders the prompt, so the server's template only concatenates the parts. With a
# model's own template, vLLM inserts newlines around the embedding.
CHAT_TEMPLATE = (
    "{% for message in messages %}{% for part in message.content %}{{ part.text }}"
    "{% endfor %}{% endfor %}"
)
_SERVED_NAME_PREFIX = "nlaudit-verbalizer:"
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")


def compute_served_name(location: str) -> str:
    """Return the `--served-model-name` that identifies the checkpoint at `location`."""
    return _SERVED_NAME_PREFIX + compute_checkpoint_id(location)


class _Message(BaseModel):
    content: str | None


class _Choice(BaseModel):
    index: int
    message: _Message
    finish_reason: str
    token_ids: list[int]


class _Usage(BaseModel):
    prompt_tokens: int


class _Completion(BaseModel):
    choices: list[_Choice]
    usage: _Usage
    prompt_token_ids: list[int] | None = None


class VllmClient(VllmReplica):
    """Generates explanations on the server at `url`."""

    serve_hint = "start it with the command that `nlaudit export DIR` prints"

    def __init__(self, config: VerbalizerConfig, url: str, api_key: str) -> None:
        super().__init__(url, api_key)
        self._config = config
        self._model_name = ""
        self._expected_name = compute_served_name(config.location)

    async def run_probe(self) -> None:
        """Verify the checkpoint, the prompt's tokens, and that the server uses the embedding."""
        config = self._config
        # The base model is listed first. Other entries are adapters, which crash on embeddings.
        cards = await self.list_models()
        self._check_checkpoint([card for card in cards if not card.parent])
        self._model_name = cards[0].id
        probe_vectors = create_probe_vectors(config.hidden_size)
        embeddings = list(config.prepare_embeddings(probe_vectors).values())
        body = self._build_body(self._build_messages(embeddings[0])) | {"max_tokens": 1}
        completion = await self.send_request("chat/completions", body, _Completion)
        actual, expected = completion.prompt_token_ids or [], config.prompt_ids
        index = config.marker_index
        if [*actual[:index], expected[index], *actual[index + 1 :]] != expected:
            raise SetupError(
                f"vLLM at {self.origin} returned different prompt_token_ids ({len(actual)} "
                f"tokens, expected {len(expected)}): {self.serve_hint}"
            )
        # Use one batch, because some servers apply its first embedding to every sequence.
        check_probe_explanations(await self.generate_batch(embeddings), self.origin)

    async def generate_batch(self, embeddings: Sequence[FloatArray]) -> list[Explanation | None]:
        """Return one explanation per embedding from `VerbalizerConfig.prepare_embeddings`."""
        body = self._build_body([self._build_messages(embedding) for embedding in embeddings])
        completion = await self.send_request("chat/completions/batch", body, _Completion)
        choices = sorted(completion.choices, key=lambda choice: choice.index)
        prompt_tokens = completion.usage.prompt_tokens
        expected_tokens = len(embeddings) * len(self._config.prompt_ids)
        if len(choices) != len(embeddings) or prompt_tokens != expected_tokens:
            raise SetupError(
                f"vLLM at {self.origin} returned {len(choices)} choices and {prompt_tokens=}, "
                f"expected {len(embeddings)} and {expected_tokens}: {self.serve_hint}"
            )
        return [self._parse_choice(choice) for choice in choices]

    def _check_checkpoint(self, cards: list[ModelCard]) -> None:
        """Raise `SetupError` if `cards` identify another checkpoint than the profile's.

        Without a name from `compute_served_name`, only two Hub ids can be compared.
        """
        location, expected = self._config.location, self._expected_name
        names = {card.id for card in cards if card.id.startswith(_SERVED_NAME_PREFIX)}
        if not names and resolve_revision(location):
            expected = split_revision(location)[0]
            if any(_HUB_ID.fullmatch(card.root or card.id) for card in cards):
                names = {name for card in cards for name in (card.id, card.root) if name}
        if names and expected.lower() not in map(str.lower, names):
            raise SetupError(
                f"vLLM at {self.origin} serves {sorted(names)}, but the profile's verbalizer is "
                f"{expected}: {self.serve_hint}"
            )

    def _build_body(self, messages: list[Any]) -> dict[str, Any]:
        return {
            "model": self._model_name,
            "max_tokens": self._config.max_tokens,
            "temperature": 0,
            # Overrides the checkpoint's default: a penalty with embeddings crashes the engine.
            "repetition_penalty": 1.0,
            "stop": [CLOSING_TAG] if self._config.uses_tags else [],
            "include_stop_str_in_output": True,
            "return_token_ids": True,
            "messages": messages,
        }

    def _build_messages(self, embedding: FloatArray) -> list[dict[str, Any]]:
        prefix, suffix = ({"type": "text", "text": text} for text in self._config.prompt_parts)
        embedding_part = {"type": "prompt_embeds", "data": encode_tensor(embedding[None])}
        return [{"role": "user", "content": [prefix, embedding_part, suffix]}]

    def _parse_choice(self, choice: _Choice) -> Explanation | None:
        if (finish_reason := choice.finish_reason) not in ("stop", "length"):
            raise Unavailable(f"vLLM at {self.origin} aborted a request ({finish_reason=})")
        # A NaN from another client corrupts the server's KV cache, and every token id is then 0.
        # For Qwen that decodes to "!", which a judge would score as off task.
        if not any(choice.token_ids[-2:]):
            return None
        return self._config.parse_output(choice.message.content or "", finish_reason == "length")


def encode_tensor(matrix: FloatArray) -> str:
    """Return a 2-D array as base64 in `torch.save` format, the only one that vLLM accepts.

    The archive is built directly, so that remote explainers need not import torch.
    """
    row_count, column_count = matrix.shape

    def pack_int(value: int) -> bytes:
        return b"J" + struct.pack("<i", value)

    def pack_string(value: bytes) -> bytes:
        return b"X" + struct.pack("<I", len(value)) + value

    # A pickle of _rebuild_tensor_v2(storage, offset, shape, strides, requires_grad, hooks).
    storage = (*map(pack_string, (b"storage", b"0", b"cpu")), pack_int(matrix.size))
    geometry = tuple(map(pack_int, (0, row_count, column_count, column_count, 1)))
    pickle = (
        b"\x80\x02ctorch._utils\n_rebuild_tensor_v2\n("
        + b"(%bctorch\nFloatStorage\n%b%b%btQ" % storage
        + b"%b(%b%bt(%b%bt" % geometry
        + b"\x89ccollections\nOrderedDict\n)RtR."
    )
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("tensor/data.pkl", pickle)
        archive.writestr("tensor/data/0", matrix.astype("<f4").tobytes())
        archive.writestr("tensor/byteorder", "little")
        archive.writestr("tensor/version", "3\n")
    return base64.b64encode(buffer.getvalue()).decode()
