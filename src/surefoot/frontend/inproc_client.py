"""The client that steps a core in the caller's own thread."""

import logging
from collections.abc import Sequence
from typing import Any, Self

from surefoot.config.options import EngineOptions
from surefoot.engine.core import EngineCore
from surefoot.engine.messages import CoreStatus, EngineCoreOutput, Stats, WeightFiles
from surefoot.errors import warn_once
from surefoot.frontend.client import BlockingClient, Prepared
from surefoot.frontend.output_processor import RequestState, WeightVersion
from surefoot.scheduler.request import Request

_log = logging.getLogger(__name__)


class InprocClient(BlockingClient):
    def __init__(self, core: EngineCore) -> None:
        super().__init__(core.options, core.info, core.tokenizer)
        self.core = core

    @classmethod
    def open(cls, options: EngineOptions, aux_layers: Sequence[int] = ()) -> Self:
        if options.has_replicas:
            warn_once(
                _log,
                "No effect: data_parallel_size, data_parallel_backend. Only serve, generate --input and AsyncLLM have "
                "replicas; this runs one engine in its own process.",
            )
        return cls(EngineCore(options, aux_layers))

    def stats(self) -> Stats:
        return self.core.stats()

    def graph_report(self) -> dict[str, Any]:
        return self.core.graph_report()

    def core_statuses(self) -> dict[int, CoreStatus]:
        return {0: self.core.status()}

    def update_weights(self, files: WeightFiles, label: str) -> None:
        identity = self.core.update_weights(files)
        assert identity
        self.weights = WeightVersion(label, identity.fingerprint)

    def reset_prefix_cache(self, preempt: bool) -> bool:
        if self.core.fatal_error:
            raise self.core.fatal_error
        return self.core.reset_prefix_cache(preempt)

    def close(self) -> None:
        self.core.close()

    def _prepare(self, states: Sequence[RequestState]) -> Prepared:
        choices = self.core.prepare([state.request for state in states])
        matcher = choices[0].matcher
        return Prepared(states, choices, matcher and matcher.group, matcher.group_bytes if matcher else 0)

    def _load_lora(self, lora_id: int, path: str, param: str) -> str:
        return self.core.load_lora(lora_id, path, param)

    def _unload_lora(self, lora_id: int) -> None:
        self.core.unload_lora(lora_id)

    def _has_work(self) -> bool:
        return self.core.has_work

    def _submit(self, requests: Sequence[Request]) -> None:
        for choice in requests:
            self.core.add(choice)

    def _next_outputs(self) -> list[EngineCoreOutput]:
        return self.core.step()

    def _drop_all(self) -> None:
        if not self.core.fatal_error:
            self.core.reset()
