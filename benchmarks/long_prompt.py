"""A long prompt beside a stream: the stream's waits between tokens, and the prompt's speed against its speed alone."""

import itertools
import random
import statistics
import sys
import time
from contextlib import closing

from surefoot import SamplingParams
from surefoot.cli.args import add_engine_arguments, add_vllm_arguments, engine_options
from surefoot.cli.parser import CommandParser
from surefoot.frontend.client import InprocClient

SHORT = 30


def add(engine: InprocClient, length: int, max_tokens: int) -> int:
    params = SamplingParams(temperature=0.8, max_tokens=max_tokens, ignore_eos=True)
    (state,) = engine.inputs.requests([random.choices(range(100, engine.info.vocab_size), k=length)], params)
    engine.add(engine.prepare([state]))
    return state.request.id


def until_token_of(engine: InprocClient, wanted: int) -> list[float]:
    """The times of the steps that gave anyone a token, from now on."""
    times = [time.perf_counter()]
    while True:
        if ids := [update.state.request.id for update in engine.outputs()]:
            times.append(time.perf_counter())
        if wanted in ids:
            return times


def main() -> None:
    parser = CommandParser(description=__doc__)
    add_engine_arguments(parser)
    parser.add_argument("--prompt-tokens", type=int, default=4000)
    add_vllm_arguments(parser)
    args = parser.parse_args(sys.argv[1:])
    with closing(InprocClient.open(engine_options(args))) as engine:
        # This comes first, so that the engine has never timed a long prompt.
        stream = add(engine, SHORT, args.prompt_tokens)
        until_token_of(engine, stream)
        beside = until_token_of(engine, add(engine, args.prompt_tokens, 1))
        waits = [later - earlier for earlier, later in itertools.pairwise(beside)]
        print(f"the stream's {len(waits)} waits: median {statistics.median(waits):.3f} s, longest {max(waits):.3f} s")
        engine.core.abort([stream])
        while engine.core.has_work:
            engine.outputs()
        alone = until_token_of(engine, add(engine, args.prompt_tokens, 1))
        speed, speed_alone = (args.prompt_tokens / (times[-1] - times[0]) for times in (beside, alone))
        print(f"the prompt: {speed:.1f} tokens/s beside it and {speed_alone:.1f} alone, or {speed / speed_alone:.0%}")
        add(engine, args.prompt_tokens, 1)
        engine.outputs()
        began, *_, ended = until_token_of(engine, add(engine, SHORT, 1))
        print(f"a short prompt behind a long one: its token comes {ended - began:.3f} s after the running step")


if __name__ == "__main__":
    main()
