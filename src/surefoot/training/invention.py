"""Has the model invent prompts, by finishing the first words of one."""

import random
import re

from surefoot.sampling_params import SamplingParams

# Left to itself, a model asks much the same thing every time. A bar separates the alternatives.
_QUESTIONS = (
    "What is|What are the main|What is the difference between|What happens when|What should I|Why do|Why is|"
    "How does|How do I|How can I|Who was|Can you explain|Could you help me|Is it true that|Explain how|Explain why|"
    "Explain in simple terms|Describe the|Describe how|Tell me about|Compare|Give me some tips for|List five|"
    "Give me step-by-step instructions for|What are the pros and cons of|Suggest a|Plan a|Give me a recipe for|"
    "Summarize the history of|I am trying to|I need advice on|Hi! I would like to know"
)
_WRITING = (
    "Write a short story about|Write a poem about|Write an email to|Write a letter to|Write a paragraph about|"
    "Write a blog post about|Write a short essay on|Draft a message to|Imagine you are|"
    "Rewrite this sentence more formally: The|Summarize this text: In|Correct the grammar: She"
)
_SUMS = "Solve step by step: A|Solve for x:|Calculate the|A shop sells|If a train|Find the sum of"
_CODE = (
    "Write a Python function that|Write a Python function to|Write a Python function that takes a list of|"
    "Write a Python function that checks whether|Write a Python class that|Write a Python script that|"
    "Write a Python program to|In Python, implement|Implement a function that|Using Python, how do I|"
    "Write a JavaScript function that|Write a SQL query that|Write a C++ function that|Write a Java method that|"
    "Write a bash script that|In programming, what is"
)
_KINDS = {_QUESTIONS: 9, _WRITING: 3, _SUMS: 1, _CODE: 6}


def pick_opening(generator: random.Random) -> str:
    (kind,) = generator.choices(list(_KINDS), list(_KINDS.values()))
    return generator.choice(kind.split("|"))


def invention_params(seed: int) -> SamplingParams:
    return SamplingParams(
        temperature=1,
        top_p=0.95,
        seed=seed,
        min_tokens=3,
        max_tokens=32,
        stop=["\n", "?"],
        include_stop_str_in_output=True,
    )


def whole_sentences(text: str) -> str:
    """Drops a sentence that the token limit cut short, unless it is the only one."""
    sentences = re.match(r".*[.?!](?=\s|$)", text, re.DOTALL)
    return (sentences[0] if sentences else text).strip()
