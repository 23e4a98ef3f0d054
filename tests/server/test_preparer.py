"""A costly request waits only for others like it."""

import asyncio
import json
import threading

import pytest

from surefoot.server.limits import Preparer


def body(**fields):
    return bytearray(json.dumps(fields).encode())


LONG = "a" * 300_000
SPEECH = body(messages=[{"role": "user", "content": [{"type": "input_audio", "input_audio": {"data": LONG}}]}])


@pytest.mark.parametrize(
    ("costly", "prompt"),
    [
        (body(prompt=LONG), "a"),
        (body(structured_outputs={"regex": "a"}), "a"),
        (body(sampling_params={"structured_outputs": {"regex": "a"}}), "a"),
        (SPEECH, f'"input_audio" {LONG}'),
    ],
    ids=["large", "grammar", "grammar with token ids", "audio"],
)
def test_a_request_passes_costly_ones_of_another_kind(costly, prompt):
    async def run():
        preparer, released = Preparer(), threading.Event()
        stuck = [asyncio.create_task(preparer.prepare(None, costly, lambda _: released.wait(30))) for _ in range(40)]
        await asyncio.sleep(0)
        assert await preparer.prepare(None, body(prompt=prompt), dict) == {"prompt": prompt}
        assert not any(task.done() for task in stuck)
        released.set()
        assert all(await asyncio.gather(*stuck))

    asyncio.run(run())


def test_a_key_passes_the_backlog_of_another():
    async def run():
        preparer, order = Preparer(), []
        keys = [0] * 10 + [1]
        await asyncio.gather(*(preparer.prepare(key, body(prompt=LONG, key=key), order.append) for key in keys))
        assert [given["key"] for given in order].index(1) == 1

    asyncio.run(run())
