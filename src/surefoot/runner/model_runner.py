"""Queues one step on the device: admit, run the target, start the download, draft."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from surefoot.backends.interface import Backend
from surefoot.backends.request_table import RequestRows
from surefoot.graphs.graph_runner import GraphRunner
from surefoot.layers.lora import LoRABank
from surefoot.ops.needs import Scratch
from surefoot.runner.encoder import AudioRunner
from surefoot.runner.io import Drafter, PendingPromptLogprobs, PendingStep, SchedulerOutput, StateCopy
from surefoot.runner.prompt_logprobs import PromptLogprobsRunner


class ModelRunner:
    def __init__(
        self,
        target: GraphRunner,
        prompt_logprobs: PromptLogprobsRunner,
        drafter: Drafter | None,
        loras: LoRABank | None,
        aux_hidden_states: Scratch | None,
        encoders: Mapping[str, AudioRunner],
    ) -> None:
        """`aux_hidden_states` go to the host with each result. `encoders` go by the names of their graph runners."""
        self.backend = target.buffers.backend
        self.capacity = target.buffers.capacity
        self.requests = target.buffers.requests
        self.graph_runners = [target, drafter.graphs] if drafter else [target]
        self.draft_lookahead = drafter.lookahead if drafter else 0
        self._target = target
        self._prompt_logprobs = prompt_logprobs
        self._drafter = drafter
        self._loras = loras
        self._aux_hidden_states = aux_hidden_states
        self._encoders = encoders
        self._num_logprobs: dict[int, int] = {}  # By row, as is the next.
        self._num_prompt_logprobs: dict[int, int] = {}

    def execute_model(self, plan: SchedulerOutput, before_sampling: Callable[[], None] | None = None) -> PendingStep:
        """`before_sampling` is called once the forward pass is queued."""
        self._write_rows(plan)
        for encoding in plan.encoder_inputs:
            for encoder in self._encoders.values():
                encoder.launch(encoding)
        buffers = self._target.buffers
        key = self._target.run(plan.batch, before_sampling)
        prompt_logprobs = None
        if plan.prompt_logprobs:
            spans = [(span.length, self._num_prompt_logprobs[span.row]) for span in plan.prompt_logprobs]
            prompt_logprobs = PendingPromptLogprobs(self._prompt_logprobs.launch(plan.prompt_logprobs), spans)
        num_logprobs = [self._num_logprobs[row] for row in plan.batch.rows.tolist()]
        samples = buffers.samples[: buffers.logit_rows(key)]
        wanted = [buffers.outcomes[: len(plan.batch)], samples.token_ids]
        if max(num_logprobs) >= 0:
            wanted += [samples.logprobs, samples.logprob_ids]
        aux_hidden_states = None
        if self._aux_hidden_states:
            aux_hidden_states = self.backend.download(
                [buffers.layout.query_starts, buffers.scratch[self._aux_hidden_states][: key.tokens]]
            )
        # Before the drafter, so that no token waits for drafts.
        pending = PendingStep(self.backend.download(wanted), num_logprobs, aux_hidden_states, prompt_logprobs)
        if self._drafter and plan.drafts:
            self._drafter.propose(plan.batch, plan.drafts)
        self._copy_states(plan.saves)
        return pending

    def write_masks(self, row: int, masks: Sequence[NDArray[np.int32]]) -> None:
        """For `before_sampling` to call."""
        self.requests.write_masks(row, masks)

    def check_all(self) -> None:
        for graphs in self.graph_runners:
            graphs.check_all()

    def report(self) -> dict[str, Any]:
        report = {
            "kernels": self.backend.description,
            "device_busy_seconds": self.backend.busy_seconds(),
            "runners": {graphs.name: graphs.report().as_dict() for graphs in self.graph_runners},
        }
        if self._encoders:
            report["audio_encoders"] = {name: encoder.report() for name, encoder in self._encoders.items()}
        return report

    def drain(self) -> None:
        self.backend.drain()
        for encoder in self._encoders.values():
            encoder.forget()

    def _write_rows(self, plan: SchedulerOutput) -> None:
        for row, computed, drafter_computed, contents in plan.new_requests:
            self.requests.write(row, contents)
            self._num_logprobs[row] = contents.num_logprobs
            self._num_prompt_logprobs[row] = contents.num_prompt_logprobs
            self._target.buffers.set_computed(row, computed)
            if self._drafter:
                self._drafter.graphs.buffers.set_computed(row, drafter_computed)
        for grant in plan.new_blocks:
            self.requests.write_blocks(*grant)
        self._copy_states(plan.restores)
        for load in plan.lora_loads:
            assert self._loras is not None
            self._loras.load(*load)

    def _copy_states(self, copies: list[StateCopy]) -> None:
        for copy in copies:
            for graphs in self.graph_runners:
                graphs.buffers.copy_state(*copy)


class TailSpan(NamedTuple):
    row: int
    first: int
    most: int


class Tail(NamedTuple):
    tokens: list[int]
    drafts: list[int]


class PendingTails:
    """As they are once all that has been queued so far has run."""

    def __init__(self, backend: Backend, requests: RequestRows, spans: Sequence[TailSpan]) -> None:
        self._spans = spans
        tokens = [requests.table.tokens[row, first : first + most] for row, first, most in spans]
        self._download = backend.download([requests.scalars[: 1 + max(span.row for span in spans)], *tokens])

    def wait(self) -> list[Tail]:
        scalars, *windows = self._download.wait()
        tails = []
        for (row, first, _), window in zip(self._spans, windows, strict=True):
            length, drafts = RequestRows.lengths_in(scalars[row])
            tails.append(Tail(window[: length - first].tolist(), window[length - first :][:drafts].tolist()))
        return tails
