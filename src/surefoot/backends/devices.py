"""The choices of `--device`. Only the one that is chosen is imported."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from surefoot.errors import ConfigError

if TYPE_CHECKING:
    from surefoot.backends.interface import Backend

DEVICES = ("auto", "cpu", "cuda")


def resolve_device(name: str) -> str:
    """`auto` is the GPU if torch sees one, and then it is an error for anything else to be missing."""
    import torch

    if name == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda" and not torch.cuda.is_available():
        built_for_gpu = torch.version.cuda or torch.version.hip
        cause = "torch finds no GPU" if built_for_gpu else f"torch {torch.__version__} is built for the CPU only"
        remedy = "Check the driver and CUDA_VISIBLE_DEVICES" if built_for_gpu else "Install a CUDA or ROCm build of it"
        raise ConfigError(f"The device is cuda, but {cause}. {remedy}, or use the device cpu.")
    return name


def open_backend(name: str) -> "Backend":
    if resolve_device(name) == "cuda":
        if find_spec("triton") is None:
            raise ConfigError("The GPU's kernels need Triton, which is missing. Install triton, or use the device cpu.")
        from surefoot.backends.cuda.backend import CudaBackend

        return CudaBackend()
    if find_spec("surefoot.backends.cpu._native") is None:
        raise ConfigError("The CPU's kernels have not been built. Install the package with pip, or run make.")
    from surefoot.backends.cpu.backend import CpuBackend

    return CpuBackend()
