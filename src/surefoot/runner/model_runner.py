"""Queues one step on the device: admit, run the target, start the download, draft."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, cast

import numpy as np
from torch import Tensor

from surefoot.backends.interface import Backend
from surefoot.backends.request_table import RequestRows, RowDrafts
from surefoot.graphs.buffers import StepBuffers
from surefoot.graphs.graph_runner import GraphRunner
from surefoot.graphs.key import GraphKey
from surefoot.layers.lora import LoRABank
from surefoot.ops.lookup import ReplyCache
from surefoot.ops.needs import Scratch
from surefoot.runner.encoder import EncoderRunner
from surefoot.runner.io import (
    Drafter,
    Hooks,
    PendingPromptLogprobs,
    PendingStep,
    Phase,
    RowWrites,
    SchedulerOutput,
    StateCopy,
)
from surefoot.runner.prompt_logprobs import PromptLogprobsRunner


class ModelRunner:
    def __init__(
        self,
        target: GraphRunner,
        prompt_logprobs: PromptLogprobsRunner,
        drafter: Drafter | None,
        loras: LoRABank | None,
        aux_hidden_states: Scratch | None,
        encoders: Mapping[str, Mapping[str, EncoderRunner]],
    ) -> None:
        """`aux_hidden_states` go to the host with each result. `encoders` go by modality, then by graph runner."""
        self.backend = target.buffers.backend
        self.capacity = target.buffers.capacity
        self.requests = target.buffers.requests
        self.graph_runners = [target, drafter.graphs] if drafter else [target]
        self.draft_lookahead = drafter.lookahead if drafter else 0
        self.looks_up = target.buffers.extra is not None
        self._target = target
        self._prompt_logprobs = prompt_logprobs
        self._drafter = drafter
        self._loras = loras
        self._aux_hidden_states = aux_hidden_states
        self._encoders = encoders
        self._results = lru_cache(maxsize=16)(partial(_results_in, target.buffers))  # Slicing tensors is slow.
        self._num_logprobs: dict[int, int] = {}  # By row, as is the next.
        self._num_prompt_logprobs: dict[int, int] = {}
        if isinstance(replies := target.buffers.extra, ReplyCache):
            # Replies scatter over the index, so each of the first would wait for hundreds of its pages to be committed.
            self.backend.upload(replies.reply_index, np.zeros(replies.reply_index.shape, np.int32))

    def execute_model(self, scheduler_output: SchedulerOutput, hooks: Hooks | None = None) -> PendingStep:
        """Each hook is called once all the work before its phase is queued."""
        calls = {phase: partial(self._write_from, hook) for phase, hook in hooks.items()} if hooks else {}
        self._write_rows(scheduler_output)
        for feature in scheduler_output.encoder_inputs:
            for encoder in self._encoders[feature.modality].values():
                encoder.launch(feature)
        if not len(scheduler_output.batch):  # The download only tells when the rest has run.
            return PendingStep(self.backend.download(self._results(1, 1, False)), [], None, None)
        if Phase.FORWARD in calls:
            calls[Phase.FORWARD]()
        key = self._target.run(scheduler_output.batch, calls.get(Phase.SAMPLING))
        # Before the drafter, so that no token waits for drafts.
        pending = self._download(scheduler_output, key)
        if self._drafter and scheduler_output.drafts:
            if Phase.DRAFTING in calls:
                calls[Phase.DRAFTING]()
            self._drafter.propose(scheduler_output.batch, scheduler_output.drafts, calls.get(Phase.DRAFT_SAMPLING))
        self._copy_states(scheduler_output.saves)
        return pending

    def check_all(self) -> None:
        for graphs in self.graph_runners:
            graphs.check_all()

    def report(self) -> dict[str, Any]:
        report = {
            "kernels": self.backend.description,
            "device_busy_seconds": self.backend.busy_seconds(),
            "runners": {graphs.name: graphs.report().as_dict() for graphs in self.graph_runners},
        }
        for modality, encoders in self._encoders.items():
            report[f"{modality}_encoders"] = {name: encoder.report() for name, encoder in encoders.items()}
        return report

    def drain(self) -> None:
        self.backend.drain()

    def _write_from(self, hook: Callable[[], RowWrites]) -> None:
        writes = hook()
        for masks in writes.masks:
            self.requests.write_masks(masks)
        for drafts in writes.drafts:
            self.requests.write_drafts(drafts)

    def _write_rows(self, scheduler_output: SchedulerOutput) -> None:
        # First, as a new request may take the row.
        for row, positions, owner, start in scheduler_output.finished_replies:
            tokens = self.requests.table.tokens[row, positions.start : positions.stop]
            self.backend.ops.cache_reply(cast(ReplyCache, self._target.buffers.extra), tokens, owner, start)
        for row, computed, drafter_computed, contents in scheduler_output.new_requests:
            self.requests.write(row, contents)
            self._num_logprobs[row] = contents.num_logprobs
            self._num_prompt_logprobs[row] = contents.num_prompt_logprobs
            self._target.buffers.set_computed(row, computed)
            if self._drafter:
                self._drafter.graphs.buffers.set_computed(row, drafter_computed)
        for new_blocks in scheduler_output.new_blocks:
            self.requests.write_blocks(*new_blocks)
        self._copy_states(scheduler_output.restores)
        for load in scheduler_output.lora_loads:
            assert self._loras is not None
            self._loras.load(*load)

    def _download(self, scheduler_output: SchedulerOutput, key: GraphKey) -> PendingStep:
        buffers, batch = self._target.buffers, scheduler_output.batch
        prompt_logprobs = aux_hidden_states = None
        if spans := scheduler_output.prompt_logprobs:
            shapes = [(span.length, self._num_prompt_logprobs[span.row]) for span in spans]
            prompt_logprobs = PendingPromptLogprobs(self._prompt_logprobs.launch(spans), shapes)
        if self._aux_hidden_states:
            aux_hidden_states = self.backend.download(
                [buffers.input_batch.query_starts, buffers.scratch[self._aux_hidden_states][: key.tokens]]
            )
        num_logprobs = [self._num_logprobs[row] for row in batch.rows.tolist()]
        wanted = self._results(len(batch), buffers.logit_rows(key), max(num_logprobs) >= 0)
        return PendingStep(self.backend.download(wanted), num_logprobs, aux_hidden_states, prompt_logprobs)

    def _copy_states(self, copies: list[StateCopy]) -> None:
        for copy in copies:
            for graphs in self.graph_runners:
                graphs.buffers.copy_state(*copy)


def _results_in(buffers: StepBuffers, requests: int, logit_rows: int, with_logprobs: bool) -> list[Tensor]:
    samples = buffers.samples[:logit_rows]
    return [buffers.outcomes[:requests], samples.token_ids, *(samples.logprobs, samples.logprob_ids) * with_logprobs]


class TailSpan(NamedTuple):
    row: int
    first: int
    most: int


class Tail(NamedTuple):
    tokens: list[int]
    drafts: RowDrafts


class PendingTails:
    """The newest tokens and drafts of some rows, for their grammars.

    They are as they will be once all that has been queued so far has run.
    """

    def __init__(self, backend: Backend, requests: RequestRows, spans: Sequence[TailSpan]) -> None:
        self._spans = spans
        tokens = [requests.table.tokens[row, first : first + most] for row, first, most in spans]
        self._download = backend.download([requests.scalars[: 1 + max(span.row for span in spans)], *tokens])

    def wait(self) -> dict[int, Tail]:
        """By row."""
        scalars, *windows = self._download.wait()
        tails = {}
        for (row, first, _), window in zip(self._spans, windows, strict=True):
            drafts = RequestRows.drafts_in(row, scalars[row], first, window)
            tails[row] = Tail(window[: drafts.num_tokens - first].tolist(), drafts)
        return tails
