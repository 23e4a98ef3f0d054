import asyncio
from contextlib import aclosing

import pytest

from support.adapters import write_adapter
from support.engines import REFERENCE, params, random_ids
from support.serving import is_running
from support.tiny import write_tiny_llama
from support.updates import tensors_of, trained
from surefoot import LLM, AsyncEngineArgs, AsyncLLM, EngineError, LoRARequest, RequestError, RequestOutputKind

ENDLESS = params(max_tokens=30000, output_kind=RequestOutputKind.DELTA)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("async"), max_position_embeddings=32768)


@pytest.fixture(scope="module")
def reference(model):
    with LLM(model, enable_lora=True, **REFERENCE) as llm:
        yield llm


@pytest.fixture(scope="module")
def engine(model):
    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(model=model, enable_lora=True, max_num_batched_tokens=64))
    (core,) = engine._engine.pool.statuses()
    asyncio.run(engine.check_health())
    yield engine
    engine.shutdown()
    assert not is_running(core.pid)
    for call in (all_of(engine, [5], params()), engine.check_health()):
        with pytest.raises(EngineError, match="shut down"):
            asyncio.run(call)


async def all_of(engine, prompt, own, request_id="id", **more):
    return [output async for output in engine.generate(prompt, own, request_id, **more)]


@pytest.mark.parametrize("kind", RequestOutputKind)
def test_each_kind_of_output(engine, reference, kind):
    own = params(1, n=2, max_tokens=90, prompt_logprobs=1, output_kind=kind)
    (wanted,), outputs = reference.generate("Once upon", own), asyncio.run(all_of(engine, "Once upon", own))
    assert [output.finished for output in outputs] == [False] * (len(outputs) - 1) + [True]
    assert (len(outputs) == 1) == (kind is RequestOutputKind.FINAL_ONLY)
    assert {(output.request_id, output.prompt, output.seed) for output in outputs} == {("id", "Once upon", 1)}
    if kind is RequestOutputKind.DELTA:
        for reply in wanted.outputs:
            parts = [part for output in outputs for part in output.outputs if part.index == reply.index]
            assert "".join(part.text for part in parts) == reply.text
            assert [each for part in parts for each in part.logprobs] == reply.logprobs
    else:
        assert outputs[-1] == wanted
        assert len(outputs) == 1 or len(outputs[0].outputs[0].token_ids) < 90


def test_abort_and_leaving(engine):
    async def run():
        async with aclosing(engine.generate([5], ENDLESS, "left")) as left:
            await anext(left)
        outputs = []
        async for output in engine.generate([5], ENDLESS, "a"):
            outputs.append(output)
            await engine.abort("a")
        early = asyncio.create_task(all_of(engine, [5], ENDLESS, "b"))
        await asyncio.sleep(0)
        await engine.abort(["b"])
        ends = [own[-1].outputs[0].finish_reason for own in (outputs, await early)]
        await engine.wait_for_requests_to_drain(5)
        return ends

    assert asyncio.run(run()) == ["abort", "abort"]


def test_a_pause_and_an_update(engine, model, tmp_path):
    async def run():
        await engine.pause_generation(mode="keep")
        waiting = asyncio.create_task(all_of(engine, random_ids(20), params(1)))
        await engine.update_weights(tensors_of(newer), "new")
        assert (await engine.is_paused(), await engine.get_weight_version(), waiting.done()) == (True, "new", False)
        await engine.resume_generation()
        result = (await waiting)[-1]
        await engine.collective_rpc("reload_weights")
        return result

    with LLM(newer := trained(model, tmp_path), **REFERENCE) as fresh:
        assert [asyncio.run(run())] == fresh.generate(random_ids(20), params(1))


def test_adapters_and_refusals(engine, reference, model, tmp_path):
    lora = LoRARequest("a", 7, write_adapter(tmp_path, model))

    async def run():
        await engine.add_lora(lora)
        assert await engine.list_loras() == {7}
        with pytest.raises(RequestError, match="empty"):
            await all_of(engine, [], params())
        with pytest.raises(RequestError, match="keep"):
            await engine.pause_generation(mode="later")
        return (await all_of(engine, [5, 6], params(), lora_request=lora))[-1], await engine.remove_lora(7)

    assert asyncio.run(run()) == (reference.generate([5, 6], params(), lora_request=lora)[0], True)
