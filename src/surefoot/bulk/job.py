"""Answers a file of prompts in order, from where the last run stopped."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, Any

from surefoot.bulk.encoding import as_request
from surefoot.bulk.prompt_file import Prompt, PromptFile, blaming
from surefoot.bulk.reply_file import ReplyFile
from surefoot.errors import ConfigError
from surefoot.outputs import CompletionOutput, append_delta
from surefoot.sampling_params import SamplingParams

if TYPE_CHECKING:
    from surefoot.frontend.client import BlockingClient, Prepared
    from surefoot.frontend.output_processor import RequestState

# Of finished replies that wait for an earlier, longer one. Past this no prompt is started.
MAX_WAITING_BYTES = 64 << 20
MAX_FEATURE_BYTES = 256 << 20  # Of the features of those that have started. Likewise.


@dataclass
class _Running:
    index: int
    prompt: Prompt
    reply: CompletionOutput


@dataclass(frozen=True)
class Job:
    source: PromptFile
    raw: bool

    def count_prompts(self) -> int:
        """Finds every bad line that can be found without the model."""
        path, total = self.source.path, 0
        if not self.source.is_regular:
            raise ConfigError(f"{path} is not a regular file, and the prompts are read twice. Give a file.")
        for prompt in self.source:
            total += 1
            if prompt.sampling_fields:
                raise ConfigError(
                    f"{prompt.place}: The field {prompt.sampling_fields[0]} would have no effect, as a line gives "
                    "only the prompt and the flags give the rest. Remove or rename it."
                )
        if total == 0:
            raise ConfigError(f"{path} holds no prompts. Give a file with one on each line.")
        return total

    def check(self, engine: "BlockingClient", params: SamplingParams, start: int) -> Iterator[None]:
        """Refuses now a prompt that would stop the run hours later. Yields for each."""
        for _ in self._requests(engine, params, start):
            yield

    def answer(
        self, engine: "BlockingClient", params: SamplingParams, start: int, output: ReplyFile
    ) -> Iterator[dict[str, Any]]:
        """Yields the fields of each reply as it ends, which may be before those ahead of it are written."""
        running: dict[RequestState, _Running] = {}
        waiting: dict[int, bytes] = {}
        waiting_bytes, feature_bytes, written = 0, 0, start

        def has_room() -> bool:
            return waiting_bytes < MAX_WAITING_BYTES and feature_bytes < MAX_FEATURE_BYTES

        def started() -> Iterator["Prepared"]:
            nonlocal feature_bytes
            for index, prompt, prepared in self._requests(engine, params, start):
                (state,) = prepared.states
                running[state] = _Running(index, prompt, CompletionOutput(0))
                feature_bytes += state.feature_bytes
                yield prepared

        # Twice what can run, so that a place that frees is filled in the very next step.
        updates = engine.run(started(), 2 * engine.options.max_num_seqs * engine.options.data_parallel_size, has_room)
        with closing(updates):
            for update in updates:
                append_delta(running[update.state].reply, update.delta)
                if not update.final:
                    continue
                ended = running.pop(update.state)
                feature_bytes -= update.state.feature_bytes
                fields = _fields(update.state, ended.reply)
                waiting[ended.index] = output.line(ended.index, ended.prompt, fields)
                waiting_bytes += len(waiting[ended.index])
                while line := waiting.pop(written, None):
                    output.append(line)
                    waiting_bytes -= len(line)
                    written += 1
                yield fields
        output.finish()
        self.source.check_unchanged()

    def _requests(
        self, engine: "BlockingClient", params: SamplingParams, start: int
    ) -> Iterator[tuple[int, Prompt, "Prepared"]]:
        for index, prompt in islice(enumerate(self.source), start, None):
            # By position, so that a resumed run samples as an unbroken one, and a repeated prompt gets a new reply.
            own = params if params.seed is None else replace(params, seed=(params.seed + index) % 2**64)
            with blaming(prompt.place):
                prepared = engine.prepare([as_request(engine, prompt, self.raw, own)])
            yield index, prompt, prepared


def _fields(state: "RequestState", reply: CompletionOutput) -> dict[str, Any]:
    state.split_reasoning(reply)
    return {
        "text": reply.text,
        **({"reasoning": reply.reasoning} if reply.reasoning else {}),
        "finish_reason": reply.finish_reason,
        "prompt_tokens": len(state.request.prompt_token_ids),
        "completion_tokens": len(reply.token_ids),
    }
