"""A model that says only what a request's biases make it say."""

from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from support.markup import write_tokenizer
from support.tiny import write_tiny_llama


def write_blank_model(folder):
    """It has every family's markers as special tokens, and all its logits are 0."""
    write_tiny_llama(folder, vocab_size=512, bos_token_id=256, eos_token_id=256)
    tensors = load_file(weights := folder / "model.safetensors")
    save_file(tensors | {"model.norm.weight": 0 * tensors["model.norm.weight"]}, weights)
    tokenizer = Tokenizer.from_file(file := f"{write_tokenizer(folder, special=True)}/tokenizer.json")
    tokenizer.add_tokens(["assistant", "final", "response"])
    tokenizer.save(file)
    return folder
