"""Continues a batch of prompts, and then holds a chat of two turns, with no server."""

import argparse

from surefoot import LLM, SamplingParams

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
model = parser.parse_args().model

prompts = ["The capital of France is", "Water boils at", "def fibonacci(n):"]
params = SamplingParams(temperature=0, max_tokens=32)

with LLM(model) as llm:
    # The prompts run together, and the results come in their order.
    for result in llm.generate(prompts, params):
        print(f"{result.prompt!r} -> {result.outputs[0].text!r}")

    messages = []
    for question in ["What is the capital of Italy?", "Which river runs through Rome?"]:
        messages.append({"role": "user", "content": question})
        (result,) = llm.chat(messages, params)
        messages.append({"role": "assistant", "content": result.outputs[0].text})
        print(f"\nuser: {question}\nassistant: {result.outputs[0].text!r}")
        print(
            f"({result.num_cached_tokens} of {len(result.prompt_token_ids)} prompt tokens came from the prefix cache)"
        )
