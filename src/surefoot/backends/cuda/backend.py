"""Steps run on torch's default stream, which every thread shares. Captures and downloads each have another."""

import contextlib
import gc
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from surefoot.backends.cuda.device import TritonDevice
from surefoot.backends.cuda.launch import Launch
from surefoot.backends.cuda.transfers import SideDownload, Staging
from surefoot.backends.interface import Graph, refusal_in_capture

DEFAULT_UTILIZATION = 0.9
# For the graphs, the kernels' code and torch's small allocations, none of which can be measured beforehand.
_RESERVED_BYTES = 1 << 30


@dataclass
class _CudaGraph:
    graph: torch.cuda.CUDAGraph
    launches: list[Launch]  # A CUDA graph holds only addresses, so these keep its tensors alive.
    has_work: bool = False

    def __bool__(self) -> bool:
        return self.has_work


class CudaBackend(TritonDevice):
    records_torch_ops = True
    commits_lazily = False
    step_tokens = 2048

    def __init__(self) -> None:
        # Device 0 is every thread's default, and CUDA_VISIBLE_DEVICES says which GPU that is.
        super().__init__(torch.device("cuda", 0), self._issue)
        self.description = f"{torch.cuda.get_device_name(self.device)}, Triton {triton.__version__}"
        self.placement = None
        self.kernel_set: str | None = self.description
        self._staging = Staging()
        self._download_stream = torch.cuda.Stream()
        # Graphs that share a pool must be captured on one stream, and never run at the same time.
        self._capture_stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []  # Empty ones too: a pool dies with its last graph.
        self._capturing: _CudaGraph | None = None
        self._undo_capture = contextlib.ExitStack()

    def open_for_known_answers(self) -> None:
        return None

    def available_bytes(self, utilization: float | None) -> int:
        gc.collect()
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        return max(0, min(free, int(total * (utilization or DEFAULT_UTILIZATION))) - _RESERVED_BYTES)

    def upload(self, destination: Tensor, values: NDArray[Any]) -> None:
        self._refuse_in_capture("An upload")
        self._staging.upload(destination, values)

    def copy(self, destination: Tensor, source: Tensor) -> None:
        self._refuse_in_capture("A copy")
        destination.copy_(source)

    def download(self, sources: Sequence[Tensor]) -> SideDownload:
        self._refuse_in_capture("A download")
        return SideDownload(sources, self._download_stream)

    def run_eagerly(self, work: Callable[[], None]) -> None:
        self._refuse_in_capture("Eager work")
        work()

    def warm_up(self, work: Callable[[], None]) -> None:
        """Triton compiles and loads a kernel at its first launch, and libraries set each stream up at its first use."""
        self._capture_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._capture_stream):
            work()
        torch.cuda.synchronize()

    def begin_capture(self) -> None:
        self._refuse_in_capture("Another capture")
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        with contextlib.ExitStack() as undo:
            # A finaliser that frees a graph or unloads a kernel would spoil the capture.
            if gc.isenabled():
                gc.disable()
                undo.callback(gc.enable)
            undo.enter_context(torch.cuda.stream(self._capture_stream))
            # Not `torch.cuda.graph`, which would wait for the GPU and empty its caches for every piece.
            graph.capture_begin(pool=self._pool)
            self._undo_capture = undo.pop_all()
        self._capturing = _CudaGraph(graph, [])

    def end_capture(self) -> Graph:
        captured, self._capturing = self._capturing, None
        assert captured is not None
        with self._undo_capture, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            captured.graph.capture_end()
        # A piece may hold plain torch ops alone, and only torch's warning tells that from an empty one.
        captured.has_work = bool(captured.launches) or not any("empty" in str(each.message) for each in caught)
        return captured

    def replay(self, graph: Graph) -> None:
        cast(_CudaGraph, graph).graph.replay()

    def synchronize(self) -> None:
        self._refuse_in_capture("A wait for the device")
        torch.cuda.synchronize()

    def drain(self) -> None:
        # A fault on the GPU lasts for the whole process. The steps after it fail too, and the engine stops.
        with contextlib.suppress(RuntimeError):
            torch.cuda.synchronize()

    def adopt_host_thread(self) -> None:
        """The kernels need no core."""

    def busy_seconds(self) -> None:
        return None

    def close(self) -> None:
        self.drain()

    def _issue(self, launch: Launch) -> None:
        launch.run()
        if self._capturing is not None:
            self._capturing.launches.append(launch)

    def _refuse_in_capture(self, action: str) -> None:
        if self._capturing is not None:
            raise refusal_in_capture(action)
