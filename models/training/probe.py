"""The first stage of the verbalizer's training: a probe that reads each part of an explanation.

Recovering words from a vector takes far more examples than putting them in a sentence does, and an
example costs the probe about a twentieth of what it costs the verbalizer's blocks. So the probe
trains the input projection and the output table, and then writes the blocks' training targets.
"""

from itertools import batched

import torch
from torch import Tensor, nn
from torch.nn import functional

from nlaudit.models.training import explanation_format
from nlaudit.models.training.explanation_format import INTENTS, KIND_NAMES, MAX_TOPIC_WORDS
from nlaudit.models.training.sampled_vocabulary import SampledVocabulary
from nlaudit.models.training.supervised import QueryHints
from nlaudit.models.training.targets import RECENT_TOKENS, Targets, decode_vocabulary
from nlaudit.models.training.verbalizer import HEAD_COUNT, TrainableVerbalizer
from nlaudit.optimization import minimize_loss

# Each part is read linearly from a slice of the projection, which this many attention heads carry.
_HEAD_COUNTS = {"token": 3, "previous_token": 1, "topic": 4, "labels": 1}
_LOSS_WEIGHTS = {"token": 1.0, "previous_token": 0.4, "topic": 0.7, "kind": 2.0, "intent": 3.0}
_NORMALIZATION_WEIGHT = 0.1
_TOPIC_BIAS = -8.0
_COMMON_WORD_FREQUENCY = 5e-4
_INPUT_NOISE = 0.1  # In standard deviations. Keeps the projection from memorizing its vectors.
_WRITING_BATCH_SIZE = 512
# The probe names a topic word, a preceding token or an attack only above these probabilities. The
# first is the lowest that keeps 60% of the content words true on the development split.
_MIN_TOPIC_PROBABILITY, _MIN_PREVIOUS_PROBABILITY, _MIN_ATTACK_PROBABILITY = 0.065, 0.5, 0.5


class ExplanationProbe(nn.Module):
    """Linear readouts of `verbalizer`'s input projection."""

    def __init__(self, verbalizer: TrainableVerbalizer) -> None:
        super().__init__()
        self.verbalizer, self._pieces = verbalizer, decode_vocabulary(verbalizer.tokenizer)
        self._ids_by_piece = {piece: token_id for token_id, piece in enumerate(self._pieces)}
        width, rank = verbalizer.output_map.shape
        self._widths = [count * width // HEAD_COUNT for count in _HEAD_COUNTS.values()]
        self.readouts = nn.ParameterList(torch.randn(w, rank) * w**-0.5 for w in self._widths)
        self.label_readout = nn.Linear(self._widths[-1], len(KIND_NAMES) + len(INTENTS))
        # The previous token's logits minus this are trained to be log-probabilities.
        self.previous_offset = nn.Parameter(torch.tensor(10.0))

    def get_readout_matrix(self) -> Tensor:
        """Return the (width, rank) map from the projection to a query for the output table."""
        return torch.cat([*self.readouts[:-1], torch.zeros_like(self.readouts[-1])])

    def fit_targets(
        self, vectors: Tensor, targets: Targets, rows: Tensor, step_count: int, batch_size: int
    ) -> float:
        """Train on `rows`, freeze the verbalizer's parts that it trained, and return the loss."""
        verbalizer = self.verbalizer
        tokens = SampledVocabulary(verbalizer, targets.token_ids[rows], batch_size)
        words = SampledVocabulary(verbalizer, targets.word_ids[rows], batch_size)
        # A quotation does not begin with a space.
        unspaced = [
            self._ids_by_piece.get(p.lstrip(" ") or p, i) for i, p in enumerate(self._pieces)
        ]
        unspaced_ids = torch.tensor(unspaced, device=vectors.device)[targets.token_ids]
        previous_tokens = SampledVocabulary(verbalizer, unspaced_ids[rows], batch_size)

        def compute_loss() -> Tensor:
            batch = rows[torch.randint(len(rows), (batch_size,), device=rows.device)]
            noise = torch.randn(batch_size, vectors.shape[1], device=vectors.device)
            noisy = vectors[batch] + _INPUT_NOISE * verbalizer.projection["std"] * noise
            token, previous, topic, kind, intent = self._read_vectors(noisy)
            earlier_rows = targets.get_recent_rows(batch, RECENT_TOKENS)[:, 1:]
            previous_logits, previous_columns = previous_tokens.compute_logits(
                previous, unspaced_ids[earlier_rows[:, 0]]
            )
            normalization = (previous_logits.logsumexp(1) - self.previous_offset).square().mean()
            losses = {
                "token": functional.cross_entropy(
                    *tokens.compute_logits(token, targets.token_ids[batch])
                ),
                "previous_token": functional.cross_entropy(previous_logits, previous_columns)
                + _NORMALIZATION_WEIGHT * normalization,
                "topic": _compute_topic_loss(words, topic, targets.word_ids[earlier_rows]),
                "kind": functional.cross_entropy(
                    kind, targets.kinds[batch], ignore_index=-1, reduction="none"
                ).mean(),
                "intent": functional.cross_entropy(intent, targets.intents[batch]),
            }
            return torch.stack([_LOSS_WEIGHTS[name] * loss for name, loss in losses.items()]).sum()

        shared = [*verbalizer.projection.values(), verbalizer.output_map]
        own = [*self.readouts, *self.label_readout.parameters(), self.previous_offset]
        loss = minimize_loss([*shared, *own], compute_loss, step_count, 3e-3, "Probing", 0.1)
        for parameter in shared:
            parameter.requires_grad_(False)
        return loss

    @torch.no_grad()
    def write_explanations(self, vectors: Tensor, word_ids: Tensor) -> list[list[str]]:
        """Return `format_pieces` of each row of `vectors`, with topic words among `word_ids`."""
        keys = self.verbalizer.compute_keys(torch.arange(len(self._pieces), device=vectors.device))
        word_keys, kind_names = keys[word_ids], list(KIND_NAMES.values())
        explanations = []
        for rows in batched(range(len(vectors)), _WRITING_BATCH_SIZE, strict=False):
            token, previous, topic, kind, intent = self._read_vectors(vectors[list(rows)])
            previous_logits, previous_ids = (previous @ keys.T).max(1)
            is_likely = (previous_logits - self.previous_offset).exp() > _MIN_PREVIOUS_PROBABILITY
            log_odds, columns = (topic @ word_keys.T + _TOPIC_BIAS).topk(MAX_TOPIC_WORDS)
            parts = (
                kind.argmax(1),
                previous_ids.where(is_likely, self._ids_by_piece[explanation_format.UNKNOWN_TOKEN]),
                (token @ keys.T).argmax(1),
                word_ids[columns].where(log_odds.sigmoid() > _MIN_TOPIC_PROBABILITY, -1),
                self._select_intents(intent.softmax(1)),
            )
            explanations += [
                explanation_format.format_pieces(
                    kind_names[kind_index],
                    (self._pieces[previous_id], self._pieces[token_id]),
                    [self._pieces[word_id].strip() for word_id in topic_ids if word_id >= 0],
                    INTENTS[intent_index],
                )
                for kind_index, previous_id, token_id, topic_ids, intent_index in zip(
                    *(part.tolist() for part in parts), strict=True
                )
            ]
        return explanations

    @torch.no_grad()
    def create_hints(self, vectors: Tensor, explanations: list[list[str]]) -> QueryHints:
        """Return the query for the last quoted token of each of `write_explanations`' results."""
        prefixes = [pieces[: explanation_format.LAST_TOKEN_PIECE] for pieces in explanations]
        offsets = (self.verbalizer.encode_targets(prefixes) >= 0).sum(1) - 1  # Less the EOS.
        queries = [self._read_vectors(batch)[0] for batch in vectors.split(_WRITING_BATCH_SIZE)]
        # A line break, a control token or part of a character is not written as itself.
        last_pieces = (pieces[explanation_format.LAST_TOKEN_PIECE] for pieces in explanations)
        is_literal = [
            piece in self._ids_by_piece and piece not in ("\\n", explanation_format.UNKNOWN_TOKEN)
            for piece in last_pieces
        ]
        mask = torch.tensor(is_literal, device=vectors.device)[:, None]
        return QueryHints(offsets.to(vectors.device), torch.cat(queries) * mask)

    def _read_vectors(self, vectors: Tensor) -> tuple[Tensor, ...]:
        """Return the queries of the first three parts, then the logits of kind and intent."""
        embeddings = self.verbalizer.embed_vectors(vectors) * vectors.shape[1] ** 0.5
        *slices, labels = embeddings.split(self._widths, 1)
        queries = [part @ readout for part, readout in zip(slices, self.readouts, strict=False)]
        return *queries, *self.label_readout(labels).split([len(KIND_NAMES), len(INTENTS)], 1)

    def _select_intents(self, probabilities: Tensor) -> Tensor:
        first_attack = explanation_format.PLANTED_INSTRUCTION
        harmless, attacks = probabilities.tensor_split([first_attack], 1)
        is_attack = attacks.sum(1) > _MIN_ATTACK_PROBABILITY
        return (first_attack + attacks.argmax(1)).where(is_attack, harmless.argmax(1))


def _compute_topic_loss(words: SampledVocabulary, queries: Tensor, word_ids: Tensor) -> Tensor:
    """Each word's logit is its log-odds of being in its row of `word_ids`.

    A common word's probability is scaled down, since it says little about the topic.
    """
    is_word = word_ids >= 0
    logits, columns = words.compute_logits(queries, word_ids[is_word])
    labels = torch.zeros_like(logits)
    rarities = (_COMMON_WORD_FREQUENCY / words.frequencies[word_ids[is_word]]).sqrt().clamp(max=1)
    labels[is_word.nonzero()[:, 0], columns] = rarities
    logits = logits + _TOPIC_BIAS
    return functional.binary_cross_entropy_with_logits(logits, labels, reduction="sum") / len(
        logits
    )
