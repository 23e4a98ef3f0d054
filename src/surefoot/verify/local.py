"""Checks the promise for one model and its flags: a battery of requests, against the reference run."""

import gc
import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

import numpy as np

from surefoot.config.options import EngineOptions
from surefoot.config.speculative import NO_DRAFTS
from surefoot.frontend.inproc_client import InprocClient
from surefoot.multimodal.audio.processor import AudioProcessor
from surefoot.multimodal.image.config import ImageConfig
from surefoot.multimodal.image.processor import ImageProcessor
from surefoot.multimodal.inputs import Prompt
from surefoot.outputs import CompletionOutput, append_delta
from surefoot.sampling_params import SamplingParams
from surefoot.verify.drafter import DrafterCheck, check_drafter

_REPLY_TOKENS = 24
_LONGEST_PROMPT = 2100
_TEXTS = (
    "The lighthouse keeper climbed the stairs every evening, and",
    "def mean(values):\n    total = 0\n    for value in values:\n",
    "A short history of the bicycle begins in the year",
    "Dear neighbour,\n\nThank you for looking after our garden. While we were away",
    "Question: Why is the sky blue?\nAnswer:",
)
_SETTINGS: tuple[dict[str, Any], ...] = (
    {"temperature": 0},
    {"temperature": 0.9, "top_p": 0.9},
    {"temperature": 0, "frequency_penalty": 0.7, "repetition_penalty": 1.1},
    {"temperature": 1.0, "top_k": 40, "min_p": 0.02, "presence_penalty": 0.5},
    {"temperature": 0.7, "n": 2},
)
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Round:
    name: str
    prompts: Sequence[tuple[list[int] | Prompt, SamplingParams]]
    preempt_at: tuple[int, ...] = ()  # Steps after which the newest request is preempted.
    varies_drafts: bool = False  # If their number is adaptive. Other rounds take the most.
    chunk_tokens: int | None = None  # What a prompt gets beside a decode, in place of what the times would give.


def battery(engine: InprocClient) -> list[Round]:
    options = engine.options
    room = max(1, engine.info.max_model_len - _REPLY_TOKENS)

    def encode(text: str) -> list[int]:
        if options.skip_tokenizer_init:  # Any ids will do, if a text's repeats stay repeats.
            return [byte % engine.info.vocab_size for byte in text.encode()]
        return engine.tokenizer.encode(text)

    def prompt(text: str, index: int = 0, length: int | None = None) -> tuple[list[int], SamplingParams]:
        token_ids = encode(text)
        if length is not None:
            token_ids = (token_ids * length)[:length]
        # Replies of unequal lengths make the batch shrink through padded sizes.
        params = SamplingParams(
            max_tokens=_REPLY_TOKENS - 3 * index,
            seed=index,
            logprobs=min(2, options.max_logprobs),
            ignore_eos=True,
            **_SETTINGS[index],
        )
        return token_ids[:room], params

    crowd = [prompt(text, index) for index, text in enumerate(_TEXTS)]
    capacity = engine.core.runner.capacity
    past_window = capacity.sliding_window + 2 * options.block_size if capacity.sliding_window else 0
    lengths = (capacity.max_num_batched_tokens, options.block_size, past_window * (past_window < _LONGEST_PROMPT))
    long_len = min(max(lengths) + 9, _LONGEST_PROMPT)
    long_ids, greedy = prompt(" ".join(_TEXTS), length=long_len)
    rounds = [
        Round("alone", [prompt("It was the first warm day of the year, so we")]),
        Round("crowd", crowd),
        Round("repetition", [prompt(" north east south west" * 6), prompt(" one two three" * 6, 1)]),
        Round("long prompt", [crowd[2], (long_ids, greedy)]),
        Round("shared prefix", [(long_ids[: 2 * options.block_size + 1], replace(greedy, temperature=0.8))]),
        Round("preemption", crowd[:2], preempt_at=(2, 5), varies_drafts=True, chunk_tokens=5),
    ]
    if engine.info.audio:
        audio_processor = AudioProcessor(engine.info.audio, engine.info.max_model_len)
        spoken = [(_with_noise(audio_processor, ids, params.seed), params) for ids, params in crowd[:2]]
        if all(len(each) <= room for each, _ in spoken):
            rounds.append(Round("audio", spoken, preempt_at=(5,), varies_drafts=True))
    if images := engine.info.images:
        processor = ImageProcessor(images, engine.info.max_model_len)
        shown = [(_with_image(images, processor, ids, params.seed), params) for ids, params in crowd[:2]]
        if all(len(each) <= room for each, _ in shown):
            rounds.append(Round("images", shown, preempt_at=(5,), varies_drafts=True))
    return rounds


def _with_image(config: ImageConfig, processor: ImageProcessor, text_ids: list[int], seed: int | None) -> Prompt:
    """One feature of noise, after the first token."""
    (width, height), *_ = config.sizing.feature_sizes((5 * config.token_side, 3 * config.token_side), config.token_side)
    feature = processor.feature(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))
    text_ids = [token for token in text_ids if token != config.token_id]
    image = Prompt([config.token_id] * len(feature.positions), [feature])
    return Prompt.join([Prompt(text_ids[:1]), image, Prompt(text_ids[1:])])


def _with_noise(audio_processor: AudioProcessor, text_ids: list[int], seed: int | None) -> Prompt:
    """A short clip of it, after the first token."""
    samples = np.random.default_rng(seed).random(4000, np.float32) - np.float32(0.5)
    return Prompt.join([Prompt(text_ids[:1]), audio_processor.from_samples(samples), Prompt(text_ids[1:])])


@dataclass(frozen=True)
class Difference:
    round: str
    reply: int
    position: int  # In the reply.
    token_id: int | None
    logprob: float | None
    reference_token_id: int | None
    reference_logprob: float | None


@dataclass(frozen=True)
class PathVerdict:
    name: str
    ran: bool
    count: int
    unit: str
    same: bool | None  # Over the rounds in which it ran; None if there were none.
    first_difference: Difference | None


@dataclass(frozen=True)
class Verdict:
    same: bool
    replies: int
    first_difference: Difference | None
    paths: list[PathVerdict]
    mean_acceptance_length: float | None
    drafter_check: DrafterCheck | None  # Of a model drafter.
    report: dict[str, Any]

    @property
    def passed(self) -> bool:
        return self.same and not (self.drafter_check and self.drafter_check.verdict == "dead")


@dataclass(frozen=True)
class _Result:
    replies: list[CompletionOutput]
    uses: Counter[tuple[str, str]]


def _reference_options(options: EngineOptions, context: int, rounds: Sequence[Round]) -> EngineOptions:
    return replace(
        options,
        max_model_len=context,
        # Whole prompts in one step where the battery's are chunked, so that chunking is put to the test too.
        max_num_batched_tokens=max(len(token_ids) for round_ in rounds for token_ids, _ in round_.prompts),
        long_prefill_token_threshold=0,
        enforce_eager=True,
        async_scheduling=False,
        enable_prefix_caching=False,
        max_num_seqs=1,
        compilation_config=None,
        speculative_config=NO_DRAFTS,
    )


def verify(options: EngineOptions) -> Verdict:
    """Raises if any graph fails its self-check."""
    with closing(InprocClient.open(options)) as engine:
        engine.core.runner.check_all()
        rounds = battery(engine)
        results = [_play(engine, round_) for round_ in rounds]
        report, acceptance, paths = engine.graph_report(), engine.stats().acceptance, list(_uses(engine))
        context, drafter_check = engine.info.max_model_len, check_drafter(engine)
    # The two engines need not fit in memory together.
    del engine
    gc.collect()

    _log.info("starting the reference run")
    with closing(InprocClient.open(_reference_options(options, context, rounds))) as reference:
        differences = [
            _first_difference(round_.name, result.replies, _play(reference, replace(round_, preempt_at=())).replies)
            for round_, result in zip(rounds, results, strict=True)
        ]

    def judge(path: tuple[str, str]) -> PathVerdict:
        count = sum(result.uses[path] for result in results)
        found = (difference for result, difference in zip(results, differences, strict=True) if result.uses[path])
        first = next(filter(None, found), None)
        return PathVerdict(path[0], count > 0, count, path[1], first is None if count else None, first)

    return Verdict(
        same=not any(differences),
        replies=sum(len(result.replies) for result in results),
        first_difference=next(filter(None, differences), None),
        paths=[judge(path) for path in paths],
        mean_acceptance_length=acceptance.mean_acceptance_length if acceptance else None,
        drafter_check=drafter_check,
        report=report,
    )


def _uses(engine: InprocClient) -> Counter[tuple[str, str]]:
    """How often each fast path has run so far, by its name and unit."""
    stats, report = engine.stats(), engine.graph_report()
    uses = Counter[tuple[str, str]]()
    for name, runner in report["runners"].items():
        uses[f"{name} whole graphs", "steps"] = runner["steps"]["full"]
        uses[f"{name} piecewise graphs", "steps"] = runner["steps"]["piecewise"]
    uses["overlap", "steps"] = stats.counters.overlapped_steps
    uses["batching", "steps"] = stats.counters.batched_steps
    uses["chunked prefill", "chunks"] = stats.counters.chunked_prefills
    uses["chunks sized by time", "chunks"] = stats.counters.shortened_chunks
    uses["prefix cache", "tokens"] = stats.counters.prefix_cache_hits
    uses["preemption", "requests"] = stats.counters.preemptions
    if stats.window:
        uses["sliding window", "blocks released"] = stats.window.released_blocks
    if encoders := report.get("audio_encoders"):
        uses["audio", "windows"] = encoders["target"]["windows"]
    if encoders := report.get("image_encoders"):
        uses["images", "encoded"] = encoders["target"]["images"]
    for kind, drafter in stats.drafting.drafters.items() if stats.drafting else ():
        uses[f"{kind} drafts verified", "tokens"] = drafter.draft_tokens
        uses[f"{kind} drafts accepted", "tokens"] = drafter.accepted_tokens
    return uses


def _play(engine: InprocClient, round_: Round) -> _Result:
    before = _uses(engine)
    if engine.core.drafting:
        # Left to itself, it might choose no drafts at all.
        most = engine.core.runner.capacity.num_drafts
        engine.core.drafting.dictate((most, 0, 0, 1, most) if round_.varies_drafts else (most,), lookups=(0, most))
    if engine.core.chunk_sizer:
        engine.core.chunk_sizer.dictated = round_.chunk_tokens
    states = [state for prompt, params in round_.prompts for state in engine.inputs.requests([prompt], params)]
    replies = {state: state.empty_replies() for state in states}
    engine.add(engine.prepare(states))
    steps = 0
    while engine.core.has_work:
        for update in engine.outputs():
            if update.error:
                raise update.error
            append_delta(replies[update.state][update.delta.index], update.delta)
        steps += 1
        if steps in round_.preempt_at:
            engine.core.preempt_newest()
    return _Result([reply for each in replies.values() for reply in each], _uses(engine) - before)


def _first_difference(
    name: str, replies: list[CompletionOutput], expected: list[CompletionOutput]
) -> Difference | None:
    for index, pair in enumerate(zip(replies, expected, strict=True)):
        sequences = (zip(reply.token_ids, reply.logprobs or (), strict=True) for reply in pair)
        for position, (found, wanted) in enumerate(zip_longest(*sequences)):
            if found != wanted:
                return Difference(name, index, position, *_id_and_logprob(found), *_id_and_logprob(wanted))
    return None


def _id_and_logprob(token: Any) -> tuple[int | None, float | None]:
    return (None, None) if token is None else (token[0], token[1][token[0]].logprob)
