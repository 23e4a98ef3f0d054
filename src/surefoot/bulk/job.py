"""Answers a file of prompts in order, from where the last run stopped."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, fields, replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from surefoot.bulk.encoding import encode
from surefoot.bulk.prompt_file import Prompt, blaming, read_prompt_file
from surefoot.bulk.reply_file import ReplyFile
from surefoot.engine.options import EngineOptions
from surefoot.engine.outputs import CompletionOutput, append_delta
from surefoot.engine.sampling_params import SamplingParams
from surefoot.errors import ConfigError

if TYPE_CHECKING:
    from surefoot.engine.core import Engine
    from surefoot.engine.request import Request

# Of finished replies that wait for an earlier, longer one. Past this no prompt is started.
MAX_WAITING_BYTES = 64 << 20
MAX_AUDIO_BYTES = 256 << 20  # Of the features of those that have started. Likewise.

# By the promise these change no reply, so a run may be resumed with others. Any option not listed counts.
_SPEED_OPTIONS = {
    *("max_num_seqs", "max_num_batched_tokens", "async_scheduling", "enable_prefix_caching", "block_size"),
    *("num_gpu_blocks_override", "kv_cache_memory_bytes", "gpu_memory_utilization", "speculative_config"),
    *("enforce_eager", "cudagraph_capture_sizes", "max_cudagraph_capture_size", "compilation_config"),
    *("trust_remote_code", "max_logprobs", "enable_lora", "max_loras", "max_lora_rank"),
    *("tensor_parallel_size", "nnodes", "node_rank", "master_addr", "master_port"),
}
_REQUEST_FIELDS = {field.name for field in fields(SamplingParams)} | {
    *("max_completion_tokens", "response_format", "tools", "system", "chat_template_kwargs")
}


@dataclass
class _Open:
    index: int
    prompt: Prompt
    reply: CompletionOutput


@dataclass(frozen=True)
class Job:
    source: Path
    options: EngineOptions
    sampling: Mapping[str, Any]  # Only what was given.
    raw: bool

    @property
    def settings(self) -> str:
        """A digest of all that was asked for and could change a reply."""
        asked = {
            option.name: getattr(self.options, option.name)
            for option in fields(self.options)
            if option.init
            and option.name not in _SPEED_OPTIONS
            and getattr(self.options, option.name) != option.default
        }
        if os.path.isdir(folder := os.path.expanduser(self.options.model)):  # noqa: PTH111, PTH112  (as in `locate`)
            asked["model"] = str(Path(folder).resolve())
        text = json.dumps([asked, self.sampling, self.raw], sort_keys=True, default=str)
        return hashlib.sha256(text.encode()).hexdigest()[:12]

    def count_prompts(self) -> int:
        """Finds every bad line that can be found without the model."""
        if os.path.exists(self.source) and not self.source.is_file():  # noqa: PTH110  (never raises)
            raise ConfigError(f"{self.source} is not a regular file, and the prompts are read twice. Give a file.")
        total = 0
        for prompt in read_prompt_file(self.source):
            total += 1
            for name in prompt.record if isinstance(prompt.record, dict) else ():
                if name in _REQUEST_FIELDS:
                    raise ConfigError(
                        f"{prompt.place}: The field {name} would have no effect, as a line gives only the prompt "
                        "and the flags give the rest. Remove or rename it."
                    )
        if total == 0:
            raise ConfigError(f"{self.source} holds no prompts. Give a file with one on each line.")
        return total

    def check(self, engine: "Engine", params: SamplingParams, start: int) -> Iterator[None]:
        """Refuses now a prompt that would stop the run hours later. Yields for each."""
        for _ in self._requests(engine, params, start):
            yield

    def answer(
        self, engine: "Engine", params: SamplingParams, start: int, output: ReplyFile
    ) -> Iterator[CompletionOutput]:
        """Yields each reply as it ends, which may be before its turn to be written."""
        from surefoot.bulk.feeding import feed

        running: dict[Request, _Open] = {}
        waiting: dict[int, bytes] = {}
        waiting_bytes, audio_bytes, written = 0, 0, start

        def has_room() -> bool:
            return waiting_bytes < MAX_WAITING_BYTES and audio_bytes < MAX_AUDIO_BYTES

        def started() -> Iterator["Request"]:
            nonlocal audio_bytes
            for index, prompt, request in self._requests(engine, params, start):
                running[request] = _Open(index, prompt, CompletionOutput(0))
                audio_bytes += request.audio_bytes
                yield request

        # Twice the seats, so that one that frees is filled in the very next step.
        updates = feed(engine, started(), 2 * self.options.max_num_seqs, has_room)
        with closing(updates):
            for update in updates:
                append_delta(running[update.request].reply, update.delta)
                if not update.final:
                    continue
                ended = running.pop(update.request)
                audio_bytes -= update.request.audio_bytes
                waiting[ended.index] = output.line(ended.index, ended.prompt, _fields(update.request, ended.reply))
                waiting_bytes += len(waiting[ended.index])
                while line := waiting.pop(written, None):
                    output.append(line)
                    waiting_bytes -= len(line)
                    written += 1
                yield ended.reply

    def _requests(
        self, engine: "Engine", params: SamplingParams, start: int
    ) -> Iterator[tuple[int, Prompt, "Request"]]:
        for index, prompt in islice(enumerate(read_prompt_file(self.source)), start, None):
            # By position, so that a resumed run samples as an unbroken one, and a repeated prompt gets a new reply.
            own = params if params.seed is None else replace(params, seed=(params.seed + index) % 2**64)
            with blaming(prompt.place):
                (request,) = engine.intake.requests(encode(engine, prompt.content, self.raw), own)
            yield index, prompt, request


def _fields(request: "Request", reply: CompletionOutput) -> dict[str, Any]:
    return {
        "text": reply.text,
        "finish_reason": reply.finish_reason,
        "prompt_tokens": len(request.prompt_token_ids),
        "completion_tokens": len(reply.token_ids),
    }
