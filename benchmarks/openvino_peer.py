"""Puts OpenVINO GenAI, which is a library, behind the two routes that `peers.py` calls.

usage: python benchmarks/openvino_peer.py FILE.gguf PORT

Run it in an environment that has openvino-genai. A reply is sent as one event, so streaming costs this peer nothing.
"""

import asyncio
import json
import os
import sys
from concurrent.futures import Future
from itertools import count
from queue import SimpleQueue
from threading import Thread

import openvino_genai as genai


class Engine:
    def __init__(self, file):
        scheduler = genai.SchedulerConfig()
        scheduler.cache_size = 2  # GB.
        scheduler.max_num_batched_tokens = 512
        scheduler.enable_prefix_caching = True
        settings = {"INFERENCE_NUM_THREADS": len(os.sched_getaffinity(0)), "KV_CACHE_PRECISION": "f16"}
        self._pipeline = genai.ContinuousBatchingPipeline(file, scheduler, "CPU", settings)
        self._tokenizer = self._pipeline.get_tokenizer()
        self._waiting = SimpleQueue()
        Thread(target=self._run, daemon=True).start()

    async def event(self, request):
        text = self._tokenizer.apply_chat_template(request["messages"], add_generation_prompt=True)
        prompt = self._tokenizer.encode(text, add_special_tokens=False).input_ids
        config = genai.GenerationConfig(max_new_tokens=request["max_tokens"], logprobs=int("logprobs" in request))
        config.set_eos_token_id(self._tokenizer.get_eos_token_id())
        self._waiting.put((prompt, config, done := Future()))
        output = await asyncio.wrap_future(done)
        choice = {"delta": {"content": self._tokenizer.decode(output.generated_ids)}}
        if config.logprobs:
            choice["logprobs"] = {"content": [{"logprob": each} for each in output.generated_log_probs]}
        usage = {"prompt_tokens": prompt.shape[1], "completion_tokens": len(output.generated_ids)}
        return {"choices": [choice], "usage": usage}

    def _run(self):
        handles, ids = {}, count()
        while True:
            for _ in range(self._waiting.qsize() if handles else max(1, self._waiting.qsize())):
                prompt, config, done = self._waiting.get()
                handles[done] = self._pipeline.add_request(next(ids), prompt, config)
            self._pipeline.step()
            for done in list(handles):
                if handles[done].get_status() != genai.GenerationStatus.RUNNING:
                    done.set_result(handles.pop(done).read_all()[0])


async def main(file, port):
    engine = Engine(file)

    async def answer(reader, writer):
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        if head.startswith(b"post"):
            length = int(head.split(b"content-length:")[1].split()[0])
            body = f"data: {json.dumps(await engine.event(json.loads(await reader.readexactly(length))))}\n\n"
        else:
            body = json.dumps({"data": [{"id": "openvino"}]})
        writer.write(f"HTTP/1.0 200 OK\r\n\r\n{body}".encode())
        writer.close()

    await (await asyncio.start_server(answer, "127.0.0.1", int(port))).serve_forever()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
