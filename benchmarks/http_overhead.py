"""The throughput of 32 streams over HTTP, as a share of that of the `LLM` class. The client shares the cores."""

import asyncio
import statistics
import sys
import time

from command_line import model_argument
from loopback import open_stream, read_tokens, serving

from surefoot import LLM, SamplingParams
from surefoot.config.speculative import NO_DRAFTS

REQUESTS = 32
SAMPLING = {"temperature": 0, "max_tokens": 64, "ignore_eos": True}
ROUNDS = 9
PROMPTS = [f"Story number {number} begins like this:" for number in range(REQUESTS)]


async def over_http(port: int) -> list[list[int]]:
    async def ask(prompt: str) -> list[int]:
        async with open_stream(port, {"prompt": prompt, **SAMPLING}) as reader:
            return await read_tokens(reader)

    return await asyncio.gather(*map(ask, PROMPTS))


def main() -> None:
    model = model_argument(__doc__)
    tokens = REQUESTS * SAMPLING["max_tokens"]
    rounds = []
    with serving(model, "--spec-method=none") as server, LLM(model, speculative_config=NO_DRAFTS) as llm:
        # The two take turns, so that a slow spell of the machine falls on both alike.
        for _ in range(ROUNDS):
            began = time.perf_counter()
            results = llm.generate(PROMPTS, SamplingParams(**SAMPLING))
            between = time.perf_counter()
            streamed = asyncio.run(over_http(server.port))
            rounds.append((tokens / (between - began), tokens / (time.perf_counter() - between)))
            if streamed != [result.outputs[0].token_ids for result in results]:
                sys.exit("The replies differ.")
    direct, served = map(statistics.median, zip(*rounds, strict=True))
    shares = sorted(http / local for local, http in rounds)
    print("| LLM, tokens/s | HTTP, tokens/s | Share | Range of the rounds |\n|---|---|---|---|")
    print(f"| {direct:.0f} | {served:.0f} | {statistics.median(shares):.1%} | {shares[0]:.1%} to {shares[-1]:.1%} |")


if __name__ == "__main__":
    main()
