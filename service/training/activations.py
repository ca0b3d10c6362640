"""Reads activations for training, and keeps them on disk so that an interrupted run resumes."""

from collections.abc import Collection
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from nlaudit.arrays import IntArray
from nlaudit.hashing import compute_digest
from nlaudit.models.protocols import Reader, ReaderOutput
from nlaudit.models.training.corpus import Corpus
from nlaudit.progress import show_progress
from nlaudit.service.evaluation.batch import map_concurrently


class DiskCachedReader:
    """Implements `Reader` over `reader`. `fingerprint` identifies its model and block."""

    def __init__(self, reader: Reader, fingerprint: str, directory: Path) -> None:
        self._reader, self._fingerprint, self._directory = reader, fingerprint, directory
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)  # Activations reveal the text.

    async def read_activations(
        self,
        token_ids: IntArray,
        positions: IntArray,
        *,
        scope: str = "",
        signals: Collection[str] = (),
        anchors: IntArray | None = None,
    ) -> ReaderOutput:
        """Return the vectors at `positions`, rounded to bfloat16. Signals are not computed."""
        digest = compute_digest(self._fingerprint, token_ids.tobytes().hex())
        if not (path := self._directory / f"{digest}.pt").exists():
            output = await self._reader.read_activations(token_ids, np.arange(len(token_ids)))
            torch.save(torch.tensor(output.vectors).bfloat16(), path.with_suffix(".partial"))
            path.with_suffix(".partial").rename(path)
        return ReaderOutput(torch.load(path).float().numpy()[positions], {})

    async def evict_scope(self, scope: str) -> None:
        """Forward to the underlying reader. The files belong to no scope."""
        await self._reader.evict_scope(scope)

    async def close(self) -> None:
        """Close the underlying reader."""
        await self._reader.close()


async def extract_vectors(reader: Reader, corpus: Corpus, device: torch.device) -> Tensor:
    """Return the activation of every row of `corpus` on `device`, in bfloat16."""
    outputs = map_concurrently(
        zip(corpus.transcripts, corpus.shared_counts, strict=True),
        lambda pair: reader.read_activations(pair[0].ids, np.arange(pair[1], len(pair[0]))),
    )
    vectors = []
    with show_progress("Reading", len(corpus.transcripts)) as advance_progress:
        async for _, output in outputs:
            vectors.append(torch.tensor(output.vectors).bfloat16())
            advance_progress()
    return torch.cat(vectors).to(device)
