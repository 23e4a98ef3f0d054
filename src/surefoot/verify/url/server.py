"""The server under test: which fields it takes, and its replies and counters in one form, whoever made it."""

import json
import math
import secrets
import shlex
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from surefoot.frontend.api_client import APIClient, ServerError

Body = dict[str, Any]

REFUSALS = (400, 413, 422, 501)  # Of one request, by a server that works.
MOST_TOKENS = 8192  # Of one reply, and its chunks too.
MOST_CHARACTERS = 65_536
_COMPLETIONS, _CHAT = "/v1/completions", "/v1/chat/completions"
_COUNTERS = {
    "vllm:spec_decode_num_drafts_total": "drafts",
    "vllm:spec_decode_num_accepted_tokens_total": "accepted",
    "vllm:generation_tokens_total": "generated",
    "vllm:prefix_cache_queries_total": "queries",
    "vllm:prefix_cache_hits_total": "hits",
    "llamacpp:spec_decode_num_drafts_total": "drafts",
    "llamacpp:spec_decode_num_accepted_tokens_total": "accepted",
    "llamacpp:tokens_predicted_total": "generated",
    "surefoot:drafter_acceptance_alarm": "alarm",
}


class UnsupportedError(Exception):
    """The server lacks what a check needs. The message is the reason."""


class Token(NamedTuple):
    id: int | None
    text: str | None
    logprob: float | None


@dataclass
class Reply:
    body: Body
    text: str = ""
    tokens: list[Token] = field(default_factory=list)  # Empty if the server gives neither logprobs nor ids.
    prompt_token_ids: list[int] | None = None
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    arrivals: list[float] = field(default_factory=list)  # Of the chunks that had text or tokens.
    finished: bool = False
    from_llama_cpp: bool = False

    def add(self, chunk: Any) -> None:
        """A whole answer is one chunk."""
        if usage := chunk.get("usage"):
            self.prompt_tokens = _integer(usage.get("prompt_tokens"))
            self.output_tokens = _integer(usage.get("completion_tokens"))
            self.cached_tokens = _integer((usage.get("prompt_tokens_details") or {}).get("cached_tokens"))
        if timings := chunk.get("timings"):
            self.from_llama_cpp = True
            self.cached_tokens = self.cached_tokens or _integer(timings.get("cache_n"))
        for choice in (chunk.get("choices") or ())[:1]:
            message = choice.get("message") or choice.get("delta") or {}
            reasoning = message.get("reasoning") or message.get("reasoning_content") or ""
            text, tokens = reasoning + (message.get("content") or choice.get("text") or ""), list(_tokens(choice))
            self.text += text
            self.tokens += tokens
            self.finished |= bool(choice.get("finish_reason"))
            if text or tokens:
                self.arrivals.append(time.perf_counter())
            if prompt_token_ids := choice.get("prompt_token_ids"):
                self.prompt_token_ids = [int(token_id) for token_id in prompt_token_ids[:MOST_TOKENS]]


def _tokens(choice: Any) -> Iterator[Token]:
    logprobs = choice.get("logprobs") or {}
    if entries := logprobs.get("content"):  # The form of chats, which llama.cpp gives completions too.
        listed = [(entry.get("id"), entry["token"], entry["logprob"]) for entry in entries]
    else:
        columns = zip(logprobs.get("tokens") or (), logprobs.get("token_logprobs") or (), strict=False)
        listed = [(None, text, logprob) for text, logprob in columns]
    token_ids = choice.get("token_ids") or ()
    if listed and len(token_ids) != len(listed):  # An echo has the prompt's logprobs, and not its ids.
        token_ids = ()
    for token_id, entry in zip_longest(token_ids, listed):
        own_id, text, logprob = entry or (None, None, None)
        yield Token(
            _integer(own_id if token_id is None else token_id),
            None if text is None else str(text),
            float(logprob) if logprob is not None and math.isfinite(logprob) else None,
        )


def _integer(value: Any) -> int | None:
    return None if value is None else int(value)


class Server:
    def __init__(self, client: APIClient, model: str | None) -> None:
        """Sends a few requests of one token. Only a plain one has to succeed."""
        self._client = client
        self.model, self.context = client.model(model)
        self.route = _COMPLETIONS
        self.fields: Body = {}
        try:
            plain = self.ask(self.body("Hello", 1))
        except ServerError as error:
            if error.status not in (400, 404, 405, 501):
                raise
            self.route = _CHAT
            try:
                plain = self.ask(self.body("Hello", 1))
            except ServerError as second:
                raise (error if second.status in (404, 405) else second) from None
        logprobs = {"logprobs": True, "top_logprobs": 1} if self.is_chat else {"logprobs": 1}
        # A checkpoint's default penalty would make the logprobs of some servers differ from those of a rescoring.
        wishes: list[Body] = [logprobs, {"return_token_ids": True}, {"ignore_eos": True}, {"repetition_penalty": 1}]
        for fields in wishes:
            self.fields |= fields if self._takes(fields) else {}
        self._salts = self._takes({"cache_salt": secrets.token_hex(8)})
        self._cache_switch = plain.from_llama_cpp and self._takes({"cache_prompt": False})

    @property
    def is_chat(self) -> bool:
        return self.route == _CHAT

    def body(self, prompt: str | list[int], max_tokens: int, **fields: Any) -> Body:
        given = {"messages": [{"role": "user", "content": prompt}]} if self.is_chat else {"prompt": prompt}
        return {"model": self.model, **given, "max_tokens": max_tokens, "temperature": 0, **self.fields, **fields}

    def cold(self, body: Body) -> Body:
        """The same request, kept from the prefix cache as far as the server allows."""
        salt = {"cache_salt": secrets.token_hex(8)} if self._salts else {}
        return body | salt | ({"cache_prompt": False} if self._cache_switch else {})

    def warm(self, body: Body, earlier: Body) -> Body:
        """The same request, free to use what the earlier one has cached."""
        return body | {name: earlier[name] for name in ("cache_salt",) if name in earlier}

    def ask(self, body: Body, on_chunk: Callable[[], None] = lambda: None) -> Reply:
        reply, count = Reply(body), 0
        if body.get("stream"):
            with self._client.events(self.route, body) as chunks:
                for count, chunk in enumerate(chunks, 1):
                    reply.add(chunk)
                    self._check_size(reply, count)
                    on_chunk()
            if count == 0:
                raise UnsupportedError("The server does not stream.")
            if not reply.finished:
                raise ServerError(f"{self._client.url} broke off before the end of a reply. Check the server.")
        else:
            with self._client.json(self.route, body) as answer:
                if not answer["choices"][0].keys() & {"text", "message"}:
                    raise KeyError("text")  # The client blames the server.
                reply.add(answer)
            self._check_size(reply, 1)
        return reply

    def counters(self) -> Counter[str]:
        """Those of `_COUNTERS` that the server has, summed over their labels."""
        totals = Counter[str]()
        try:
            with self._client.text("/metrics") as text:
                lines = "\n".join(line for line in text.split("\n") if line.startswith(tuple(_COUNTERS)))
                for sample in (each for family in text_string_to_metric_families(lines) for each in family.samples):
                    if sample.name in _COUNTERS:
                        totals[_COUNTERS[sample.name]] += int(sample.value)
        except ServerError as error:
            if error.status is None:
                raise
            remedy = " Give its first key." if error.status in (401, 403) else ""
            raise UnsupportedError(f"The server answered /metrics with status {error.status}.{remedy}") from None
        return totals

    def command(self, body: Body) -> str:
        """For a shell, in printable ASCII but for the URL. Its salt is one that this run has not warmed."""
        if "cache_salt" in body:
            body = body | {"cache_salt": body["cache_salt"][::-1]}
        data = shlex.quote(json.dumps(body))
        return f"curl -sS {self._curl(self.route)} -H 'Content-Type: application/json' -d {data}"

    def counters_command(self) -> str:
        return f"curl -sS {self._curl('/metrics')} | grep -E '^[a-z]+:(spec_decode|drafter)'"

    def _curl(self, route: str) -> str:
        key = ' -H "Authorization: Bearer $VLLM_API_KEY"' if self._client.has_key else ""
        return shlex.quote(self._client.address(route)) + key

    def _takes(self, fields: Body) -> bool:
        try:
            self.ask(self.body("Hello", 1, **fields))
        except ServerError as error:
            if error.status not in REFUSALS:
                raise
            return False
        return True

    def _check_size(self, reply: Reply, chunks: int) -> None:
        characters = max(len(reply.text), sum(len(token.text or "") for token in reply.tokens))
        if max(chunks, len(reply.tokens)) > MOST_TOKENS or characters > MOST_CHARACTERS:
            raise ServerError(
                f"{self._client.url} sent a reply of over {MOST_TOKENS:,} tokens or chunks, or {MOST_CHARACTERS:,} "
                "characters. The server must honour max_tokens."
            )
