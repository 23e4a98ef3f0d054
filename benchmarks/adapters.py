"""Eight requests over four adapters of rank 16 on every projection, against the same requests on the base."""

import json
import statistics
import tempfile
import time
from pathlib import Path

import torch
from command_line import model_argument
from safetensors.torch import save_file

from surefoot import LLM, LoRARequest, SamplingParams
from surefoot.checkpoint.checkpoint import Checkpoint
from surefoot.config.speculative import NO_DRAFTS

RANK, ADAPTERS, REQUESTS, ROUNDS = 16, 4, 8, 5
PARAMS = SamplingParams(temperature=0, max_tokens=128, ignore_eos=True)


def write_adapter(folder: Path, model: str) -> Path:
    tensors = {}
    for name, (_, shape, _) in Checkpoint.open(model).headers.items():
        if name.endswith("_proj.weight"):
            module = f"base_model.model.{name.removesuffix('.weight')}"
            tensors[f"{module}.lora_A.weight"] = 0.01 * torch.randn(RANK, shape[1])
            tensors[f"{module}.lora_B.weight"] = 0.01 * torch.randn(shape[0], RANK)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": "all-linear"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def speed(llm: LLM, adapters: list[LoRARequest] | None) -> float:
    """Less the time of a call that makes one token, which reads the adapters' files."""
    prompts, seconds = [f"Story {index}: once upon a time" for index in range(REQUESTS)], []
    for params in (SamplingParams(max_tokens=1), PARAMS):
        began = time.perf_counter()
        llm.generate(prompts, params, lora_request=adapters)
        seconds.append(time.perf_counter() - began)
    return REQUESTS * (PARAMS.max_tokens - 1) / (seconds[1] - seconds[0])


def main() -> None:
    model = model_argument(__doc__)
    with (
        tempfile.TemporaryDirectory() as folder,
        LLM(model, enable_lora=True, max_loras=ADAPTERS, speculative_config=NO_DRAFTS) as llm,
    ):
        each = [LoRARequest(str(n), n, write_adapter(Path(folder, str(n)), model)) for n in range(ADAPTERS)]
        rounds = [(speed(llm, None), speed(llm, each * (REQUESTS // ADAPTERS))) for _ in range(ROUNDS)]
    base, adapted = map(statistics.median, zip(*rounds, strict=True))
    print(f"base: {base:.1f} tokens/s; {ADAPTERS} adapters: {adapted:.1f} tokens/s, or {adapted / base:.0%}")


if __name__ == "__main__":
    main()
