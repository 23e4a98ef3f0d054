"""The sampler: constraints, penalties, top-k, top-p, min-p and Gumbel-max. Here it sorts, which the kernels avoid."""

import math
from dataclasses import dataclass
from itertools import groupby
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from surefoot.ops.input_batch import NO_TOKEN, RequestTable


@dataclass(frozen=True)
class Samples:
    """Column 0 has the sampled token's logprob and rank, and the rest the likeliest tokens' logprobs and ids."""

    token_ids: Tensor  # [logit rows]
    logprobs: Tensor  # [logit rows, 1 + alternatives], float32; no columns if none are ever reported
    logprob_ids: Tensor  # The same shape

    def __getitem__(self, rows: slice) -> "Samples":
        return Samples(self.token_ids[rows], self.logprobs[rows], self.logprob_ids[rows])


class SamplerOps(Protocol):
    def sample(
        self,
        logits: Tensor,
        requests: RequestTable,
        logit_requests: Tensor,
        logit_positions: Tensor,
        samples: Samples,
        live: Tensor,
    ) -> None:
        """At a position inside the prompt it takes the token that is there, and so scores it."""
        for index in range(int(live)):
            row, position, raw = int(logit_requests[index]), int(logit_positions[index]), logits[index].float()
            given = bool(position < requests.prompt_len[row])
            scores = (
                raw
                if given
                else _penalized(_constrained(raw.clone(), requests, row, position), requests, row, position)
            )
            if not (raw.isfinite().all() and scores.max().isfinite()):
                samples.token_ids[index] = NO_TOKEN
                continue
            token = int(requests.tokens[row, position]) if given else _choose(scores, requests, row, position)
            samples.token_ids[index] = token
            count = int(requests.num_logprobs[row])
            if count >= 0 and samples.logprobs.shape[1]:
                order = raw.argsort(descending=True, stable=True)
                samples.logprobs[index, : 1 + count] = raw.log_softmax(0)[[token, *order[:count].tolist()]]
                samples.logprob_ids[index, 0] = 1 + order.tolist().index(token)
                samples.logprob_ids[index, 1 : 1 + count] = order[:count]


def gumbel_noise(seed: int, position: int, vocab_size: int) -> Tensor:
    """The same on every device: SplitMix64, keyed by seed and position and counted by token id."""
    key = _draw(_draw(np.array([seed], np.uint64), np.array([0])), np.array([position]))
    uniform = ((_draw(key, np.arange(vocab_size)) >> np.uint64(32)) + 0.5) / 2**32
    return torch.from_numpy(-np.log(-np.log1p(-uniform)))


def _draw(key: NDArray[np.uint64], counters: NDArray[np.int64]) -> NDArray[np.uint64]:
    state: NDArray[np.uint64] = key + (counters.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        state = (state ^ state >> np.uint64(shift)) * np.uint64(factor)
    return state


def _constrained(scores: Tensor, requests: RequestTable, row: int, position: int) -> Tensor:
    if requests.masked[row]:
        ids = torch.arange(len(scores))
        first_word = (position - int(requests.num_tokens[row])) * math.ceil(len(scores) / 32)
        scores[requests.masks[row, first_word + ids // 32] >> ids % 32 & 1 == 0] = -math.inf
    biases = slice(int(requests.num_biases[row]))
    scores[requests.bias_ids[row, biases]] += requests.bias_values[row, biases]
    if position < requests.min_len[row]:
        scores[requests.stop_ids[row, : requests.num_stops[row]]] = -math.inf
    backwards = requests.tokens[row, requests.prompt_len[row] : position].tolist()[::-1]
    for is_end, word in groupby(requests.bad_words[row, : requests.bad_words_len[row]].tolist(), NO_TOKEN.__eq__):
        last, *before = word
        if not is_end and backwards[: len(before)] == before:
            scores[last] = -math.inf
    return scores


def _penalized(scores: Tensor, requests: RequestTable, row: int, position: int) -> Tensor:
    history = requests.tokens[row, :position]
    seen, repetition = torch.unique(history), requests.repetition_penalty[row]
    scores[seen] = torch.where(scores[seen] > 0, scores[seen] / repetition, scores[seen] * repetition)
    counts = history[requests.prompt_len[row] :].bincount(minlength=len(scores))
    return scores - requests.frequency_penalty[row] * counts - requests.presence_penalty[row] * (counts > 0)


def _choose(scores: Tensor, requests: RequestTable, row: int, position: int) -> int:
    if requests.temperature[row] == 0:
        return int(scores.argmax())
    ranked, order = scores.double().sort(descending=True, stable=True)
    weights = ((ranked - ranked[0]) / requests.temperature[row]).exp()
    if requests.top_k[row] > 0:
        weights[requests.top_k[row] :] = 0
    weights[weights < requests.min_p[row]] = 0
    if requests.top_p[row] < 1:
        weights[1:][weights.cumsum(0)[:-1] >= requests.top_p[row] * weights.sum()] = 0
    seed = (int(requests.seed_high[row]) << 32 | int(requests.seed_low[row]) & 0xFFFFFFFF) % 2**64
    log_weights = torch.empty_like(weights).index_copy(0, order, weights.log())
    return int((log_weights + gumbel_noise(seed, position, len(scores))).argmax())
