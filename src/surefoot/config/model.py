"""The values of the options that a target and its drafter each have."""

QUANTIZATIONS = ("none", "int8", "int4", "fp8")  # fp8 only states what the checkpoint is.
ATTENTION_BACKENDS = ("native", "torch")
