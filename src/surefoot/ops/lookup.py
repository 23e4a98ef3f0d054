"""Drafts with no model: what followed a request's last tokens before, in its own text or in earlier replies.

It is all in integers, as every rank must make the same drafts.
"""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from surefoot.ops.input_batch import NO_REQUEST, NO_TOKEN, InputBatch, RequestTable

CERTAIN = 1024  # The unit of chances, and of expected numbers of tokens.
NO_OWNER = 0
OWN_MATCHES = 32  # The best one of each class of positions, modulo this.
WAYS = 16
KEY_LENS = (2, 5)  # The short key finds more, and the long one finds what the short one's bucket has lost.


@dataclass(frozen=True)
class ReplyCache:
    """Finished replies. An entry of the index may be stale or another key's, so a match is checked against the text."""

    reply_tokens: Tensor  # [size]: NO_TOKEN lies before and after each reply
    reply_owners: Tensor  # [size]: only requests of the same owner draft from a token
    reply_index: Tensor  # [buckets, WAYS]: the positions that follow a key, each in the way of its remainder


class LookupOrder(NamedTuple):
    """What the host chooses for each step. The op gets it as a tensor."""

    most_drafts: int
    least_chance: int = 0  # Of being accepted, that a draft must have.
    model_drafts: int = 0  # The most that a model drafter may make afterwards.
    spare_at: int = 0  # The expected number of accepted drafts from which it makes none.


NO_LOOKUP = LookupOrder(0)


class LookupOps(Protocol):
    def lookup(
        self,
        requests: RequestTable,
        step: InputBatch,
        cache: ReplyCache,
        order: Tensor,
        shortest: int,
        longest: int,
        spec_factor: int,
    ) -> None:
        """Drafts for each request that has just sampled. Its matches vote on each draft, and the losers drop out.

        A match counts from `shortest` tokens and up to `longest`. Each token of the longest earns `spec_factor` drafts,
        in units of CERTAIN.
        """
        most, least_chance, model_drafts, spare_at = order.tolist()
        for entry, row in enumerate(step.request_rows.tolist()):
            if row == NO_REQUEST or step.logit_starts[entry] == step.logit_starts[entry + 1]:
                continue
            length, max_len = int(requests.num_tokens[row]), int(requests.max_len[row])
            history, room = requests.tokens[row, :length].tolist(), min(most, max_len - 1 - length)
            matches = []
            if room > 0:
                cached = _cached_matches(history, cache, int(requests.reply_owner[row]), longest)
                matches = [each for each in _own_matches(history, longest) + cached if each.length >= shortest]
            earned = max((each.length for each in matches), default=0) * spec_factor // CERTAIN
            chance, expected = CERTAIN, 0
            for drafted in range(min(room, earned)):
                token, odds, total = _vote(matches, drafted)
                if token == NO_TOKEN or (chance := chance * odds // total) < least_chance:
                    break
                matches = [each for each in matches if each.text[each.end + drafted] == token]
                history.append(token)  # A match may run into the drafts, which continues a short cycle.
                requests.tokens[row, length + drafted] = token
                expected += chance
            requests.num_looked_up[row] = len(history) - length
            requests.draft_max_len[row] = min(max_len, length + (0 if expected >= spare_at else 1 + model_drafts))

    def cache_reply(self, cache: ReplyCache, tokens: Tensor, owner: int, start: int) -> None:
        """Writes NO_TOKEN, the tokens and NO_TOKEN again from `start` on."""
        text, span = tokens.tolist(), slice(start + 1, start + 1 + len(tokens))
        cache.reply_tokens[start] = cache.reply_tokens[span.stop] = NO_TOKEN
        cache.reply_tokens[span], cache.reply_owners[span] = tokens, owner
        for end in range(len(text)):
            for key_len in (each for each in KEY_LENS if each <= end):
                position = span.start + end
                cache.reply_index[_bucket(cache, owner, text[end - key_len : end]), position % WAYS] = position


@dataclass
class _Match:
    text: list[int]
    end: int
    length: int
    is_own: bool

    @classmethod
    def at(cls, text: list[int], end: int, history: list[int], longest: int) -> "_Match":
        limit = min(longest, end, len(history))
        length = next((back for back in range(limit) if text[end - 1 - back] != history[-1 - back]), limit)
        return cls(text, end, length, text is history)


def _own_matches(history: list[int], longest: int) -> list[_Match]:
    matches = [_Match.at(history, end, history, longest) for end in range(1, len(history))]
    matches.sort(key=lambda each: (each.length, each.end))
    return list({each.end % OWN_MATCHES: each for each in matches}.values())


def _cached_matches(history: list[int], cache: ReplyCache, owner: int, longest: int) -> list[_Match]:
    if owner == NO_OWNER:
        return []
    text = cache.reply_tokens.tolist()
    buckets = (cache.reply_index[_bucket(cache, owner, history[-size:])] for size in KEY_LENS if size <= len(history))
    ends = (end for bucket in buckets for end in bucket.tolist() if cache.reply_owners[end] == owner)
    return [_Match.at(text, end, history, longest) for end in ends]


def _vote(matches: list[_Match], drafted: int) -> tuple[int, int, int]:
    """The next token, the lowest of equals, and its chance as a fraction.

    The weights were fitted to SmolLM2-1.7B's replies: a lone match of 1, 4 and 24 tokens is right about 17%, 67% and
    95% of the time, and one in another reply less often.
    """
    votes, lengths = Counter[int](), Counter[int]()
    for each in matches:
        if (token := each.text[each.end + drafted]) != NO_TOKEN:
            votes[token] += (each.length + drafted) ** 2 * (1 + each.is_own)
            lengths[token] = max(lengths[token], each.length + drafted)
    token = min(votes, key=lambda each: (-votes[each], each), default=NO_TOKEN)
    return token, votes[token], votes.total() + 2 * lengths[token] + 8


def _bucket(cache: ReplyCache, owner: int, key: list[int]) -> int:
    value = owner
    for token in key:
        value = (value * 1_000_003 + token) % 0x7FFFFFFF
    return value % len(cache.reply_index)
