import asyncio
from collections import Counter
from contextlib import closing

import pytest

from support.engines import states_for
from surefoot import EngineError, SamplingParams
from surefoot.config.options import EngineOptions
from surefoot.frontend.async_client import AsyncEngineClient


class Ends(Counter):
    def record(self, choice, output, now):
        self[output.finish_reason] += 1

    def count_ends(self, reason, count):
        self[reason] += count


@pytest.fixture
def run(tiny):
    """Runs `scenario(client, ends)` on an event loop."""

    async def started(scenario):
        client.start(ends := Ends())
        await asyncio.wait_for(scenario(client, ends), 30)

    with closing(AsyncEngineClient.open(EngineOptions(model=str(tiny), enforce_eager=True))) as client:
        yield lambda scenario: asyncio.run(started(scenario))


def choices(client, n, max_tokens):
    return client.prepare(states_for(client, [([5, 6], SamplingParams(n=n, max_tokens=max_tokens, ignore_eos=True))]))


def test_a_step_wakes_the_loop_once(run, monkeypatch):
    async def scenario(client, ends):
        wakes, take = [], client._take
        monkeypatch.setattr(client, "_take", lambda due: (wakes.append(due), take(due)))
        with client.add(choices(client, 3, 2), streamed=True) as queue:
            updates = [(each.delta.index, each.final) async for batch in queue.batches() for each in batch]
            await asyncio.to_thread(client.close)
        assert updates == [(index, final) for final in (False, True) for index in range(3)]
        assert (len(wakes), ends["length"], ends["error"], ends["abort"]) == (2, 3, 0, 0)

    run(scenario)


def test_a_step_that_raises_fails_every_request(run, monkeypatch):
    async def scenario(client, ends):
        monkeypatch.setattr(client.core, "_settle_oldest", lambda: 1 / 0)
        with pytest.raises(EngineError) as raised, client.add(choices(client, 2, 2), streamed=False) as queue:
            await queue.whole()
        assert (str(raised.value), ends["error"]) == (str(client.error), 2)
        with pytest.raises(EngineError, match="ZeroDivisionError"), client.add(choices(client, 1, 2), streamed=False):
            pass

    run(scenario)


def test_a_listener_that_raises_leaves_none_waiting(run):
    async def scenario(client, ends):
        ends.record = lambda choice, output, now: output.finish_reason and 1 / 0
        short, long = choices(client, 1, 2), choices(client, 1, None)
        with client.add(short, streamed=False) as first, client.add(long, streamed=False) as second:
            for queue in (first, second):
                with pytest.raises(EngineError, match="ZeroDivisionError"):
                    await queue.whole()

    run(scenario)
