"""One sampled request gives the same token ids and logprobs, bit for bit, alone, in a batch and with a drafter."""

import argparse
import hashlib
import sys

from surefoot import LLM, SamplingParams

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
model = parser.parse_args().model

prompt = "The cat sat on the mat. The dog sat on the rug. The cat"
others = [f"{number} times {number} is" for number in range(15)]
params = SamplingParams(temperature=0.8, seed=1, max_tokens=48, ignore_eos=True, logprobs=0)
replies = {}

with LLM(model, speculative_config={"method": "none"}) as llm:
    replies["alone"] = llm.generate(prompt, params)[0].outputs[0]
    replies["in a batch of 16"] = llm.generate([*others, prompt], params)[-1].outputs[0]

# By default the engine drafts only while that saves time. Here it drafts in every step.
ngram = {"method": "ngram", "num_speculative_tokens": 4, "enable_adaptive_verification": False}
with LLM(model, speculative_config=ngram) as llm:
    replies["with a drafter"] = llm.generate(prompt, params)[0].outputs[0]
    steps_with_drafts = sum(llm.graph_report()["drafting"]["steps_by_drafts"][1:])

print(repr(replies["alone"].text))
digests = set()
for name, reply in replies.items():
    bits = [(token, entry[token].logprob.hex()) for token, entry in zip(reply.token_ids, reply.logprobs, strict=True)]
    digest = hashlib.sha256(repr(bits).encode()).hexdigest()
    digests.add(digest)
    print(f"{name:16}  logprob {reply.cumulative_logprob!r}  SHA-256 of ids and logprobs {digest[:16]}")
print(f"The drafter ran in {steps_with_drafts} steps.")

if len(digests) > 1:
    sys.exit("The replies differ.")
print("The replies are the same, bit for bit.")
