"""Runs requests through real engines, and remembers what the reference run gives for them."""

import random
import time
from contextlib import closing
from types import SimpleNamespace
from weakref import WeakKeyDictionary

import torch

from surefoot import SamplingParams
from surefoot.config.options import EngineOptions
from surefoot.config.speculative import NO_DRAFTS
from surefoot.engine.core import EngineCore
from surefoot.frontend.chat import Constraint
from surefoot.frontend.inproc_client import InprocClient
from surefoot.frontend.input_processor import RequestOptions
from surefoot.frontend.output_processor import WeightVersion
from surefoot.outputs import CompletionOutput, append_delta

MODES = ("NONE", "PIECEWISE", "FULL", "FULL_DECODE_ONLY", "FULL_AND_PIECEWISE")
# The paths that a run with both prefill and decode steps takes in each mode.
PATHS = {
    "NONE": {"eager"},
    "PIECEWISE": {"piecewise"},
    "FULL": {"full"},
    "FULL_DECODE_ONLY": {"full", "eager"},
    "FULL_AND_PIECEWISE": {"full", "piecewise"},
}
REFERENCE = {
    "enforce_eager": True,
    "async_scheduling": False,
    "enable_prefix_caching": False,
    "max_num_seqs": 1,
    "speculative_config": NO_DRAFTS,
}
# For a speculative_config, where a test counts on drafts: their number would otherwise depend on timing.
FIXED_DRAFTS = {"enable_adaptive_verification": False}
# For `bitmasks`, where a test counts drafts or preemptions: on a busy machine a late mask would change both.
LONG_MASK_WAITS = {"GRACE_SECONDS": 30, "PATIENCE_SECONDS": 60, "DRAFT_HELP_SECONDS": 30, "DRAFT_PATIENCE_SECONDS": 60}
WEIGHTS = WeightVersion("default", "fp_of_a_test")
CYCLE = " red green blue amber violet plum" * 8
SETTINGS = (
    {"temperature": 0},
    {"temperature": 0.9},
    {"temperature": 0, "frequency_penalty": 0.8},
    {"temperature": 1.0, "top_p": 0.8, "top_k": 30, "repetition_penalty": 1.3, "presence_penalty": 0.4},
    {"temperature": 0.7, "min_p": 0.1, "logit_bias": {7: 4.0, 9: -100}, "min_tokens": 3},
)

_reference_replies = {}
_input_processors = WeakKeyDictionary()  # By core, as each has its own sequence of seeds.
_states = WeakKeyDictionary()  # By the core's request.


def engine_for(model, mode=None, **flags):
    """Tests count steps, so no drafts or chunks by time unless asked. `speculative_config=None` is the default's."""
    flags.setdefault("prefill_step_seconds", 0)
    flags.setdefault("speculative_config", NO_DRAFTS)
    if mode is not None:
        flags["compilation_config"] = {"cudagraph_mode": mode}
    return closing(EngineCore(EngineOptions.from_keywords(model, flags)))


def params(index=0, **overrides):
    """One of the settings, seeded and with logprobs, so that every bit of the logits' sum is compared."""
    defaults = {"max_tokens": 14 + index % 7, "seed": index, "logprobs": 2, "ignore_eos": True}
    return SamplingParams(**defaults | SETTINGS[index % len(SETTINGS)] | overrides)


def random_ids(length, seed=0, vocab_size=320):
    generator = random.Random(seed * 1000 + length)
    return [generator.randrange(4, vocab_size) for _ in range(length)]


def crowd(count):
    return [(random_ids(3 + 11 * index % 37, index), params(index)) for index in range(count)]


def client_of(engine):
    client = InprocClient(engine)
    client.inputs = _input_processors.setdefault(engine, client.inputs)
    return client


def states_for(client, prompts, grammar_after_token=None, **options):
    """`prompts` hold text or ids, SamplingParams, and maybe an adapter's folder."""
    states = []
    for prompt, own_params, *lora_folder in prompts:
        token_ids = client.inputs.encode(prompt) if isinstance(prompt, str) else prompt
        lora = client.load_lora(*lora_folder, "adapter") if any(lora_folder) else None
        constraint = None
        if grammar_after_token is not None:
            constraint = Constraint("structured_outputs", own_params.structured_outputs, grammar_after_token)
        own_options = RequestOptions(lora=lora, **options)
        states += client.inputs.requests([token_ids], own_params, own_options, constraint=constraint)
    return states


def play(engine, prompts):
    """Through a client. Returns a reply for each choice."""
    client = client_of(engine)
    replies = {state: state.empty_replies() for state in states_for(client, prompts)}
    for update in client.run([client.prepare(replies)]):
        append_delta(replies[update.state][update.delta.index], update.delta)
    assert engine.stats().used_blocks == 0
    return [reply for choices in replies.values() for reply in choices]


def make_requests(engine, prompts, **options):
    """The core's own, one for each choice, for a test that drives it."""
    client = client_of(engine)
    states = {state.request.id: state for state in states_for(client, prompts, **options)}
    requests = client.prepare(states.values()).requests
    _states.update({request: states[request.id] for request in requests})
    return requests


def step(engine):
    """The updates of one step, each with the request that it is for."""
    requests, updates = {(request.id, request.index): request for request in _states}, []
    for output in engine.step():
        update = _states[request := requests[output.id, output.index]].receive(output, WEIGHTS)
        updates.append(SimpleNamespace(request=request, final=update.final, **update._asdict()))
    return updates


def stream_updates(engine, requests):
    for request in requests:
        engine.add(request)
    while engine.has_work:
        for update in step(engine):
            if update.error:
                raise update.error
            yield update


def run_to_the_end(engine, requests):
    """Unlike `play`, it goes on after an error. Returns the replies, and the errors by their request's index."""
    replies, errors = {request: CompletionOutput(request.index) for request in requests}, {}
    for request in requests:
        engine.add(request)
    while engine.has_work:
        for update in step(engine):
            append_delta(replies[update.request], update.delta)
            if update.error:
                errors[requests.index(update.request)] = str(update.error)
    return list(replies.values()), errors


def reference(model, prompts, **flags):
    """`flags` are those that the promise holds fixed, such as the dtype and the attention backend."""
    keys = [repr((str(model), flags, prompt)) for prompt in prompts]
    missing = {key: prompt for key, prompt in zip(keys, prompts, strict=True) if key not in _reference_replies}
    if missing:
        with engine_for(model, **REFERENCE, **flags) as engine:
            _reference_replies.update({key: play(engine, [prompt]) for key, prompt in missing.items()})
            assert paths_taken(engine) == {"eager"}
            assert engine.stats().counters.overlapped_steps == engine.stats().counters.batched_steps == 0
    return [reply for key in keys for reply in _reference_replies[key]]


def runner_report(engine, runner="target"):
    return engine.graph_report()["runners"][runner]


def paths_taken(engine, runner="target"):
    return {path for path, count in runner_report(engine, runner)["steps"].items() if count}


def hold_device_for_two_steps(engine):
    """A tiny model's step is often over before the next is queued. This makes sure of one overlap at depth 2."""
    if (backend := engine.runner.backend).device.type == "cuda":
        # Not once before the steps: the first of them may take seconds to compile its kernels.
        def download(sources, real=backend.download):
            if engine.options.async_scheduling and not engine.stats().counters.overlapped_steps:
                torch.cuda._sleep(2 * 10**8)
            return real(sources)

        backend.download = download
        return
    wanted = engine.stats().counters.steps + engine.graph_report()["async_depth"]
    deadline = time.monotonic() + 10

    def wait():
        while engine.stats().counters.steps < wanted and time.monotonic() < deadline:
            time.sleep(0.001)

    engine.runner.backend.run_eagerly(wait)
