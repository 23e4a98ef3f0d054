"""Routing and failover, with no process: the test plays the cores."""

import random

import pytest

from surefoot import SamplingParams
from surefoot.engine.messages import Choice, EngineCoreOutput, EngineCoreRequest
from surefoot.frontend.replicas.failover import Dispatcher, OpenRequest
from surefoot.frontend.replicas.routing import SPARE_CHOICES, Load, prefix_hashes


def request(number, prompt, choices=1, salt="", lora_id=None):
    message = EngineCoreRequest(
        **{"id": number, "prompt_token_ids": list(prompt), "mm_features": (), "params": SamplingParams()},
        **{"choices": [Choice(index, index) for index in range(choices)], "max_tokens": 20, "min_tokens": 0},
        **{"grammar": None, "grammar_after_token": None, "lora_id": lora_id, "priority": 0, "cache_salt": salt},
    )
    return OpenRequest(message, prefix_hashes(message, 16))


def dispatcher_of(engines, idle_blocks=1000):
    dispatcher = Dispatcher()
    for engine in range(engines):
        dispatcher.add_core(Load(engine, 16, idle_blocks))
    return dispatcher


def place(dispatcher, new, ends=False):
    dispatcher.add(new)
    assert list(dispatcher.dispatch()) == [new]
    dispatcher.receive(new.engine, [EngineCoreOutput(new.request.id, 0, [1], finish_reason="stop" if ends else None)])
    return new.engine


def test_a_long_prefix_holds_requests_until_its_replica_is_much_busier():
    dispatcher = dispatcher_of(2)
    engines = [place(dispatcher, request(number, [*range(4000), number])) for number in range(2 * SPARE_CHOICES)]
    assert engines == [0] * SPARE_CHOICES + [1] * SPARE_CHOICES


def test_a_shared_template_does_not():
    dispatcher = dispatcher_of(3)
    engines = [place(dispatcher, request(number, [*range(32), *[number] * 500])) for number in range(6)]
    assert sorted(engines) == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize(("other", "engine"), [({}, 0), ({"salt": "b"}, 1), ({"lora_id": 1}, 1)])
def test_a_prefix_is_that_of_one_salt_and_one_adapter(other, engine):
    dispatcher = dispatcher_of(2)
    place(dispatcher, request(0, range(100)), ends=True)
    assert place(dispatcher, request(1, range(100), **other)) == engine


@pytest.mark.parametrize(("has_ended", "engine"), [(True, 1), (False, 0)])
def test_an_emptied_cache_holds_only_the_prefixes_of_open_requests(has_ended, engine):
    dispatcher = dispatcher_of(2)
    place(dispatcher, request(0, range(1000)), ends=has_ended)
    dispatcher.forget_prefixes(0)
    assert place(dispatcher, request(1, range(1000))) == engine


def test_what_the_cache_has_no_room_for_is_forgotten_from_its_end():
    load, first, second = Load(0, 16, 6), request(0, range(64)), request(1, range(1, 65))
    load.note_prompt(first.hashes)
    load.note_prompt(second.hashes)
    assert (load.held_tokens(first.hashes), load.held_tokens(second.hashes)) == (32, 64)


@pytest.mark.parametrize("seed", range(40))
def test_under_random_losses_only_poison_fails_and_no_token_is_lost_or_doubled(seed):
    """A choice's tokens are 0 to 19. A core crashes up to two steps before it would send a poison's fatal token.

    Of several poisons each strikes with its prompt. One that struck late could be taken for the suspect on trial.
    """
    chance, engines = random.Random(seed), 1 + seed % 3
    dispatcher, cores, down = dispatcher_of(engines), {engine: {} for engine in range(engines)}, []
    fatal = {number: chance.randrange(20) * (seed % 4 == 1) for number in chance.sample(range(40), seed % 4)}
    arrivals = [request(number, [number] * 20, chance.choice((1, 1, 3))) for number in range(40)]
    said = {(each.request.id, index): [] for each in arrivals for index in each.replies}
    failed, crashes, step = set(), 0, 0

    def lose(engine, is_crash):
        del cores[engine]
        down.append(engine)
        if culprit := dispatcher.lose_core(engine, is_crash, had_calls=False)[1]:
            failed.add(culprit.request.id)

    while any(len(tokens) < 20 and number not in failed for (number, _), tokens in said.items()):
        assert (step := step + 1) < 5000
        if arrivals and chance.random() < 0.5:
            dispatcher.add(arrivals.pop(0))
        if down and chance.random() < 0.2:
            dispatcher.add_core(Load(engine := down.pop(0), 16, 100))
            cores[engine] = {}
        for each in dispatcher.dispatch():
            for choice in each.message().request.choices:
                assert list(choice.output_token_ids) == said[each.request.id, choice.index]
                cores[each.engine][each.request.id, choice.index] = len(choice.output_token_ids)
        for engine, running in list(cores.items()):
            if any(number in fatal and length + 2 >= fatal[number] for (number, _), length in running.items()):
                crashes += 1
                lose(engine, is_crash=True)
            elif chance.random() < 0.02:
                lose(engine, is_crash=False)
            else:
                outputs = [EngineCoreOutput(*key, [n], "", "length" if n == 19 else None) for key, n in running.items()]
                cores[engine] = {key: length + 1 for key, length in running.items() if length < 19}
                for output in dispatcher.receive(engine, outputs):
                    said[output.id, output.index] += output.new_token_ids
    assert failed == set(fatal)
    assert all(tokens == list(range(20)) for (number, _), tokens in said.items() if number not in fatal)
    assert crashes == 2 * len(fatal) or len(fatal) > 1  # One that is found clears the others, poison included.
