"""A costly request waits only for others like it."""

import asyncio
import json
import threading

import pytest

from surefoot.server.preparing import Preparer


def body(**fields):
    return bytearray(json.dumps(fields).encode())


LONG = "a" * 300_000
SPEECH = body(messages=[{"role": "user", "content": [{"type": "input_audio", "input_audio": {"data": LONG}}]}])


@pytest.mark.parametrize(
    ("costly", "prompt"),
    [(body(prompt=LONG), "a"), (body(structured_outputs={"regex": "a"}), "a"), (SPEECH, f'"input_audio" {LONG}')],
    ids=["large", "grammar", "audio"],
)
def test_a_request_passes_costly_ones_of_another_kind(costly, prompt):
    async def run():
        preparer, released = Preparer(), threading.Event()
        stuck = [asyncio.create_task(preparer.prepare(costly, lambda _: released.wait(30))) for _ in range(40)]
        await asyncio.sleep(0)
        assert await preparer.prepare(body(prompt=prompt), dict) == {"prompt": prompt}
        assert not any(task.done() for task in stuck)
        released.set()
        assert all(await asyncio.gather(*stuck))

    asyncio.run(run())
