"""Streams a chat reply from a server. Run `pip install openai`, and start `surefoot serve MODEL` first."""

import argparse
import os

from openai import OpenAI

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
args = parser.parse_args()

# The client insists on a key. A server without --api-key or VLLM_API_KEY ignores it.
with OpenAI(base_url=args.url, api_key=os.environ.get("VLLM_API_KEY") or "unused") as client:
    stream = client.chat.completions.create(
        model=args.model,
        messages=[{"role": "user", "content": "Why is the sky blue?"}],
        temperature=0,
        max_completion_tokens=64,
        stream=True,
        stream_options={"include_usage": True},
    )
    for chunk in stream:
        if chunk.choices:
            print(chunk.choices[0].delta.content or "", end="", flush=True)
        else:  # The last chunk has the usage and no choices.
            print(f"\n({chunk.usage.prompt_tokens} tokens in, {chunk.usage.completion_tokens} out)")
