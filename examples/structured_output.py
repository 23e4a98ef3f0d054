"""Constrains replies to a JSON schema, a list of choices and a regular expression."""

import argparse

from surefoot import LLM, SamplingParams, StructuredOutputsParams

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
model = parser.parse_args().model

schema = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 30},
        "born": {"type": "integer", "minimum": 1000, "maximum": 2100},
    },
    "required": ["name", "born"],
    "additionalProperties": False,
}
# The model does not see a constraint, so each question describes its format too.
questions = {
    "Give Mozart's name and year of birth in JSON.": StructuredOutputsParams(json=schema),
    "Is 'I loved this film' positive or negative?": StructuredOutputsParams(choice=["positive", "negative"]),
    "In which year did the Second World War end? Give only the year.": StructuredOutputsParams(regex=r"[12][0-9]{3}"),
}

conversations = [[{"role": "user", "content": question}] for question in questions]
params = [SamplingParams(temperature=0, max_tokens=400, structured_outputs=each) for each in questions.values()]
with LLM(model) as llm:
    for question, result in zip(questions, llm.chat(conversations, params), strict=True):
        (reply,) = result.outputs
        # A reply that max_tokens cuts short has the finish_reason "length", and may not fit its constraint.
        print(f"{question}\n  {reply.finish_reason}: {reply.text!r}")
