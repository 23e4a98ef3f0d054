"""The longest pause of a running stream, while another client sends something costly."""

import asyncio
import json
import time
from contextlib import closing
from http.client import HTTPConnection
from itertools import pairwise

from command_line import model_argument
from loopback import open_stream, serving

BYSTANDER = {"prompt": "Once", "max_tokens": 4000, "ignore_eos": True}
WIDE_SCHEMA = {"properties": {f"key{n}": {"type": "string", "pattern": f"^[a-z]{{{n % 50}}}$"} for n in range(3000)}}
WIDE_SCHEMA["required"] = list(WIDE_SCHEMA["properties"])
CROWD = {"prompt": ["a", "b"], "n": 128, "max_tokens": 2}
COSTLY = {
    "Nothing": {"prompt": "a", "max_tokens": 1},
    "A text of 15 MB": {"prompt": "word " * 3_000_000},
    "A text of 500 kB, which is tokenized and then refused": {"prompt": "word " * 100_000},
    "2 million ids": {"prompt": [1000] * 2_000_000},
    "200,000 lists": {"prompt": [[]] * 200_000},
    "2 million strings": {"prompt": ["ab"] * 2_000_000},
    "100,000 messages": {"messages": [{"role": "user", "content": "a"}] * 100_000},
    "The first grammar": {"prompt": "a", "max_tokens": 1, "structured_outputs": {"regex": "a"}},
    "A schema of 3,000 patterns": {"prompt": "a", "max_tokens": 8, "structured_outputs": {"json": WIDE_SCHEMA}},
    "256 choices": CROWD,
    "256 choices with 49,152 allowed ids": CROWD | {"allowed_token_ids": list(range(49152))},
    "256 choices with 64 long stop strings": CROWD | {"stop": ["a" * 1021 + f"x{n}" for n in range(64)]},
}


def post(port: int, route: str, content: bytes) -> int:
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", route, content)
        return connection.getresponse().status


async def measure(port: int, body: dict[str, object]) -> str:
    route, content = "/v1/chat/completions" if "messages" in body else "/v1/completions", json.dumps(body).encode()
    async with open_stream(port, BYSTANDER) as reader:
        await reader.readuntil(b"data: ")
        arrivals = [time.perf_counter()]
        costly = asyncio.create_task(asyncio.to_thread(post, port, route, content))
        while not costly.done():
            await reader.readuntil(b"data: ")
            arrivals.append(time.perf_counter())
    pause = max(later - earlier for earlier, later in pairwise(arrivals))
    return f"{costly.result()} | {arrivals[-1] - arrivals[0]:.2f} s | {1000 * pause:.0f} ms"


def main() -> None:
    with serving(model_argument(__doc__), "--spec-method=none") as server:
        print("| The other client sends | Status | Answered after | Longest pause |\n|---|---|---|---|")
        for name, body in COSTLY.items():
            print(f"| {name} | {asyncio.run(measure(server.port, body))} |")


if __name__ == "__main__":
    main()
