"""Tiny models that take images. Their tokenizers have the special tokens of the releases, behind the usual 320."""

import json
from functools import partial

import torch
from tokenizers import Tokenizer

from support.families import dense, gemma, pre_norm
from support.families.building import BASE, Tiny, noisy_model, save

IDEFICS3, SMOLVLM = "Idefics3ForConditionalGeneration", "SmolVLMForConditionalGeneration"
QWEN3_5, QWEN3_VL, GEMMA3 = "Qwen3_5ForConditionalGeneration", dense.QWEN3_VL, gemma.GEMMA3_VISION
KINDS = (IDEFICS3, QWEN3_5, QWEN3_VL, GEMMA3)
IMAGE_ID, BEGIN_ID, END_ID, VOCAB_SIZE = 320, 321, 322, 352

_TOWER = {"hidden_size": 48, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
_QWEN_TOWER = {"depth": 3, "hidden_size": 48, "intermediate_size": 40, "num_heads": 2, "out_hidden_size": 64}
_QWEN_TOWER |= {"num_position_embeddings": 25, "patch_size": 3}
_QWEN = {"image_token_id": IMAGE_ID, "vision_start_token_id": BEGIN_ID, "vision_end_token_id": END_ID}
_QWEN_PREPROCESSOR = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 3, "merge_size": 2}
_QWEN_PREPROCESSOR |= {"size": {"shortest_edge": 4 * 36, "longest_edge": 40 * 36}, "image_std": [0.5, 0.4, 0.3]}
_QWEN_TOKENS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"]
_TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]


def _template(image, roles=("user", "tool")):
    """It reads the parts of a message only in those roles."""
    return (
        "{{ bos_token }}{% for message in messages %}<|turn|>{{ message.role }}\n"
        f"{{% if message.content is string or message.role not in {list(roles)} %}}{{{{ message.content }}}}"
        "{% else %}{% for part in message.content %}"
        f"{{{{ {image!r} if part.type == 'image' else part.text }}}}"
        "{% endfor %}{% endif %}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
    )


def _settings(architecture, text):
    """The config, the preprocessor's, the special tokens and the chat template."""
    if architecture in (IDEFICS3, SMOLVLM):  # A row of pixels is left over.
        config = {"vision_config": _TOWER | {"image_size": 19, "patch_size": 3}, "image_token_id": IMAGE_ID}
        preprocessor = {"image_processor_type": "Idefics3ImageProcessor", "max_image_size": {"longest_edge": 19}}
        tokens = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *_TILES]
        config |= {"text_config": BASE | {"model_type": "llama"} | text, "pad_token_id": 3}
        return config, preprocessor | {"size": {"longest_edge": 38}}, tokens, _template("<image>")
    if architecture == GEMMA3:  # An image has more tokens than a block, and than the sliding window.
        tower = _TOWER | {"image_size": 20, "patch_size": 2, "vision_use_head": False}
        config = {"vision_config": tower, "mm_tokens_per_image": 25}
        config |= {"image_token_index": IMAGE_ID, "boi_token_index": BEGIN_ID, "eoi_token_index": END_ID}
        preprocessor = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 20, "width": 20}}
        tokens = ["<image_soft_token>", "<start_of_image>", "<end_of_image>"]
        config["text_config"] = gemma.FIELDS[GEMMA3] | text
        return config, preprocessor, tokens, _template(tokens[1], ["user"])
    fields = (pre_norm if architecture in pre_norm.FIELDS else dense).FIELDS[architecture]
    tower = _QWEN_TOWER | ({} if architecture in pre_norm.FIELDS else {"deepstack_visual_indexes": [0, 2]})
    config = _QWEN | {"vision_config": tower, "text_config": BASE | fields | text}
    return config, _QWEN_PREPROCESSOR, _QWEN_TOKENS, _template("<|vision_start|><|image_pad|><|vision_end|>")


def write_vision(architecture, folder, dtype=torch.float32, stacked=False, vision=None, **text):
    config, preprocessor, tokens, template = _settings(architecture, {"vocab_size": VOCAB_SIZE} | text)
    config["vision_config"] = config["vision_config"] | (vision or {})
    model = noisy_model(architecture, config | {"tie_word_embeddings": config["text_config"]["tie_word_embeddings"]})
    for name, tensor in model.state_dict().items():  # Their noise was scaled for one side of their kernel.
        if "patch_embed" in name and tensor.dim() > 1:
            tensor /= tensor[0, ..., 0].numel() ** 0.5
    save(model, folder, dtype, stacked)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(tokens)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    (folder / "chat_template.jinja").write_text(template)
    return folder


TINY = {architecture: Tiny(partial(write_vision, architecture)) for architecture in (IDEFICS3, SMOLVLM)}
