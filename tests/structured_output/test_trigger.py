"""A grammar begins after its trigger's text, however the model spells it."""

import threading
from types import SimpleNamespace

import numpy as np

from surefoot.structured_output.matcher import GrammarMatcher, Trigger

SPELLINGS = [b"</think>", b"</", b"think", b">", b">\n", b"yes", b"<eos>"]
ALL, BUT_RUNNING_ON, YES, EOS = 0b111111, 0b101111, 0b100000, 0b1000000


def test_a_trigger_in_pieces():
    grammar = SimpleNamespace(first_mask=np.array([YES], np.int32), eos_token_ids=frozenset(), lock=threading.Lock())
    matcher = GrammarMatcher(grammar, np.array([ALL | EOS], np.int32), Trigger(0, SPELLINGS, {6}))

    def masks(*drafts):
        return [int(mask[0]) for mask in matcher.masks(0, [5], drafts)]

    assert masks(0) == [ALL, YES]
    assert masks(1, 2, 3) == [ALL, ALL, BUT_RUNNING_ON, YES]
    assert masks(2, 3, 4) == [ALL] * 4
