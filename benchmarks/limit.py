"""The least floating-point work that a job needs.

Two operations for each weight of each matrix, at each position that needs it, and attention over the pairs that may
attend. Shared prefixes count once, and the head and the last layer only where a score is read.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import logprobe as lp
from logprobe.engine.protocol import backend_of


@dataclass(frozen=True)
class Costs:
    """In operations."""

    layers: int
    layer: int  # one block's matrices, for a position
    keys_and_values: int  # their share of it
    queries: int
    head: int  # for a position
    pair: int  # one layer's attention, for a query and a key

    @classmethod
    def of(cls, model: lp.Model) -> "Costs":
        module = backend_of(model).module  # `model.module` would convert the weights
        config = module.config
        layers, width = config.num_hidden_layers, config.hidden_size
        shared = getattr(config, "num_key_value_heads", config.num_attention_heads) / config.num_attention_heads
        matrices = {name: 2 * each.numel() for name, each in module.named_parameters() if each.ndim == 2}
        blocks = sum(size for name, size in matrices.items() if any(part.isdigit() for part in name.split(".")))
        head = 2 * module.get_output_embeddings().weight.numel() + (2 * width**2 if model.kind == "masked" else 0)
        return cls(layers, blocks // layers, int(4 * width**2 * shared), 2 * width**2, head, 4 * width)

    def row(self, fed: int, read: int, pairs: int, pairs_read: int) -> int:
        body = (self.layers - 1) * (fed * self.layer + pairs * self.pair) + fed * self.keys_and_values
        return body + read * (self.layer - self.keys_and_values + self.head) + pairs_read * self.pair


def of_sentences(model: lp.Model, texts: Sequence[str]) -> int:
    rows = model.tokenizer(list(texts), add_special_tokens=False).input_ids
    prefixes = {tuple(row[:n]) for row in rows for n in range(len(row))}
    pairs = sum(len(prefix) + 1 for prefix in prefixes)
    return Costs.of(model).row(len(prefixes), len(prefixes), pairs, pairs)


def of_windows(model: lp.Model, n_tokens: int, window: int, stride: int) -> int:
    """Without a start token."""
    costs, total, begin, done = Costs.of(model), 0, 0, 1
    while done < n_tokens:
        end = min(begin + window, n_tokens)
        fed, unread = end - begin - 1, done - begin - 1
        pairs = fed * (fed + 1) // 2
        total += costs.row(fed, fed - unread, pairs, pairs - unread * (unread + 1) // 2)
        begin, done = begin + stride, end
    return total


def of_masked(model: lp.Model, texts: Sequence[str]) -> int:
    """With word-l2r. Equal copies count once, and so do the first layer's projections of a token at a position."""
    costs, copies = Costs.of(model), set()
    for encoding in model.tokenizer(list(texts)).encodings:
        ids, words = encoding.ids, encoding.word_ids
        for i in (i for i, word in enumerate(words) if word is not None):
            copies.add((i, tuple(-1 if j >= i and words[j] == words[i] else token for j, token in enumerate(ids))))
    repeated = sum(len(row) for _, row in copies) - len({place for _, row in copies for place in enumerate(row)})
    total = sum(costs.row(len(row), 1, len(row) ** 2, len(row)) for _, row in copies)
    return total - repeated * (costs.keys_and_values + costs.queries)
