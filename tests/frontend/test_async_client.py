import asyncio
from collections import Counter
from contextlib import ExitStack, closing
from itertools import chain

import pytest

from support.engines import states_for
from surefoot import EngineError, SamplingParams
from surefoot.config.options import EngineOptions
from surefoot.config.speculative import NO_DRAFTS
from surefoot.frontend.async_client import AsyncEngineClient


class Ends(Counter):
    def record(self, choice, output, now):
        self[output.finish_reason] += 1

    def count_end(self, choice, reason):
        self[reason] += 1


@pytest.fixture
def run(tiny):
    """Runs `scenario(client, ends)` on an event loop."""

    async def started(scenario):
        client.start(ends := Ends())
        await asyncio.wait_for(scenario(client, ends), 30)

    options = EngineOptions(model=str(tiny), enforce_eager=True, speculative_config=NO_DRAFTS)
    with closing(AsyncEngineClient.open(options)) as client:
        yield lambda scenario: asyncio.run(started(scenario))


def choices(client, n, max_tokens, logprobs=None):
    params = SamplingParams(n=n, max_tokens=max_tokens, ignore_eos=True, logprobs=logprobs)
    return client.prepare(states_for(client, [([5, 6], params)]))


@pytest.mark.parametrize(("logprobs", "at_once"), [(None, 4), (20, 1)])
def test_streams_that_are_behind_take_turns_and_leave_the_loop_to_others(run, logprobs, at_once):
    """The last batch of each has 8 tokens. Four of those fit a turn of the loop, unless they have logprobs."""
    streams, batches, turns = 12, [63, 32, 32, 8], [[]]

    async def read(number, queue):
        async for batch in queue.batches():
            turns[-1].append((number, sum(len(each.delta.token_ids) for each in batch)))

    async def scenario(client, ends):
        with ExitStack() as stack:
            requests = [choices(client, 1, sum(batches), logprobs) for _ in range(streams)]
            queues = [stack.enter_context(client.add(each, streamed=True)) for each in requests]
            while ends["length"] < streams:
                await asyncio.sleep(0.01)
            await asyncio.to_thread(client.core_statuses)  # The pool's thread has put the last updates.
            for _ in range(streams):
                await asyncio.sleep(0)
            reading = asyncio.gather(*(read(number, queue) for number, queue in enumerate(queues)))
            while not reading.done():
                turns.append([])
                await asyncio.sleep(0)
            await reading

    run(scenario)
    turns = list(filter(None, turns))
    assert list(chain(*turns)) == [(number, tokens) for tokens in batches for number in range(streams)]
    # All had been woken for their first batch before any was read.
    assert list(map(len, turns)) == [streams, *[1] * 2 * streams, *[at_once] * (streams // at_once)]


def test_closing_fails_what_is_open_and_what_comes_later(run):
    async def scenario(client, ends):
        with client.add(choices(client, 3, 2), streamed=True) as queue:
            updates = [(each.delta.index, each.final) async for batch in queue.batches() for each in batch]
        assert updates == [(index, final) for final in (False, True) for index in range(3)]
        with pytest.raises(EngineError, match="shut down"), client.add(choices(client, 2, None), False) as queue:
            client.close()
            await queue.whole()
        with pytest.raises(EngineError, match="shut down"), client.add(choices(client, 1, 2), streamed=False):
            pass
        assert (ends["length"], ends["error"], ends["abort"]) == (3, 2, 0)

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
