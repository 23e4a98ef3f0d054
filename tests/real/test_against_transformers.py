"""SmolLM2-135M against transformers in float32."""

import inspect
import textwrap

import pytest
import torch
from transformers import AutoModelForCausalLM

from support.tiny import SMOLLM
from surefoot import LLM, SamplingParams

QUESTIONS = [
    "What is the capital of Portugal?",
    "Give me three uses for a paper clip.",
    "Why do leaves change colour in autumn?",
    "Write a haiku about a slow train.",
    "Translate 'good morning, my friend' into French.",
    "What is 17 times 23?",
    "Write a SQL query that counts orders by customer.",
    "How do I boil an egg?",
    "Name a river on each continent.",
    "Explain recursion to a child.",
    "¿Cuál es el planeta más grande?",
    "东京有什么好玩的地方?",
    "Reply with three emoji 🎉 that describe a picnic.",
    "Fix the grammar: me and him goes to school yesterday.",
    "What does a compiler do?",
    "Is a tomato a fruit? Answer in one sentence.",
    "Suggest a name for a grey cat.",
    "Turn this into JSON: Ada, 36, London.",
    "a",
    "   Leading spaces,\ttabs\n\nand blank lines: what do you make of them?",
]
LONG_QUESTION = f"{inspect.getsource(textwrap)[:6000]}\n\nWhat does this code do?"
GREEDY = SamplingParams(temperature=0, max_tokens=24, logprobs=5)


def oracle(dtype):
    return AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=dtype)


def replies(questions, dtype):
    with LLM(SMOLLM, dtype=dtype) as llm:
        return llm.chat([[{"role": "user", "content": question}] for question in questions], GREEDY)


def logprobs_along(model, result):
    """One pass over prompt and reply. Where its argmax is the reply throughout, so is its own greedy generation."""
    reply = result.outputs[0].token_ids
    with torch.no_grad():
        logits = model(torch.tensor([result.prompt_token_ids + reply[:-1]]), logits_to_keep=len(reply)).logits
    return logits[0].float().log_softmax(1)


def reported(result):
    """The places and the values of all the logprobs in a reply."""
    entries = enumerate(result.outputs[0].logprobs)
    places, tokens, values = zip(*((i, t, p.logprob) for i, entry in entries for t, p in entry.items()), strict=True)
    return (list(places), list(tokens)), torch.tensor(values)


@pytest.fixture(scope="module")
def exact():
    return oracle(torch.float32)


def test_float32_gives_the_greedy_tokens_and_logprobs(exact):
    results = replies([*QUESTIONS, LONG_QUESTION], "float32")
    assert len(results) > 20 and len(results[-1].prompt_token_ids) >= 1500
    worst = 0
    for result in results:
        expected, (places, values) = logprobs_along(exact, result), reported(result)
        assert expected.argmax(1).tolist() == result.outputs[0].token_ids
        worst = max(worst, (values - expected[places]).abs().max())
    print(f"largest error {worst:.2e}")
    assert worst < 1e-3


def test_bfloat16_errs_no_more_than_transformers_does(exact):
    narrow, ours, theirs = oracle(torch.bfloat16), [], []
    for result in replies(QUESTIONS[::2], "bfloat16"):
        places, values = reported(result)
        expected = logprobs_along(exact, result)[places]
        ours.append((values - expected).abs())
        theirs.append((logprobs_along(narrow, result)[places] - expected).abs())
    ours, theirs = torch.cat(ours), torch.cat(theirs)
    print(
        f"mean error {ours.mean():.4f} against {theirs.mean():.4f}; largest {ours.max():.3f} against {theirs.max():.3f}"
    )
    assert ours.mean() <= theirs.mean()
    assert ours.max() <= theirs.max()
