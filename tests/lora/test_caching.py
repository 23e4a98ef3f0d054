"""`LLM` reads an adapter's files once, and again only when they change."""

import time

from support.adapters import write_adapter
from support.engines import params
from surefoot import LLM, LoRARequest
from surefoot.frontend import lora


def test_only_changed_files_are_read_again(tiny, tmp_path, monkeypatch):
    request = LoRARequest("a", 1, write_adapter(tmp_path, tiny))
    with LLM(tiny, enable_lora=True, enforce_eager=True) as llm:
        held = llm._engine.core._loaded_loras

        def read_and_reply():
            (loaded,) = llm._loras(request, 1)
            return held[loaded.id], llm.generate("a", params(), lora_request=request)[0].outputs

        monkeypatch.setattr(lora, "_SETTLING_NANOSECONDS", 10**12)
        assert read_and_reply()[0] is not read_and_reply()[0]  # So new that a change might not show.
        monkeypatch.setattr(lora, "_SETTLING_NANOSECONDS", 0)
        first, reply = read_and_reply()
        assert read_and_reply() == (first, reply)
        time.sleep(0.05)
        write_adapter(tmp_path, tiny, seed=1)
        second, other_reply = read_and_reply()
    assert second.digest != first.digest and other_reply != reply
