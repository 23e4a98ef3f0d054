"""The tensor names of Voxtral's releases."""

from surefoot.checkpoint.weights import WeightsMapper

# The released files nest the decoder, and transformers' memory nests the rest.
NAMES = WeightsMapper((r"^language_model\.|^model\.(?=audio_tower\.|multi_modal_projector\.)", ""))
