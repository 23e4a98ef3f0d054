"""A costly request waits only for others like it."""

import asyncio
import json
import threading

import pytest

from surefoot.server.preparing import Preparer


def body(**fields):
    return bytearray(json.dumps(fields).encode())


@pytest.mark.parametrize(
    "costly", [body(prompt="a" * 300_000), body(structured_outputs={"regex": "a"})], ids=["large", "grammar"]
)
def test_a_plain_request_passes_costly_ones(costly):
    async def run():
        preparer, released = Preparer(), threading.Event()
        stuck = [asyncio.create_task(preparer.prepare(costly, lambda _: released.wait(30))) for _ in range(40)]
        await asyncio.sleep(0)
        assert await preparer.prepare(body(prompt="a"), dict) == {"prompt": "a"}
        assert not any(task.done() for task in stuck)
        released.set()
        assert all(await asyncio.gather(*stuck))

    asyncio.run(run())
