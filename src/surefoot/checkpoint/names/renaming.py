"""From the names in a family's files to those of transformers' modules in memory, which adapters use too."""

import re
from functools import lru_cache


class Renaming:
    def __init__(self, *rules: tuple[str, str]) -> None:
        """Each is a pattern and its replacement, applied in order. A matrix and its scales must stay siblings."""
        self._rules = [(re.compile(pattern), replacement) for pattern, replacement in rules]
        self._remembered = lru_cache(4096)(self._apply)

    def __call__(self, name: str) -> str:
        """Nearly all tensors are experts', so one expert's result serves the others. No rule may tell them apart."""
        block, _, inside = name.partition(".experts.")
        expert, _, rest = inside.partition(".")
        if not (rest and expert.isdigit()):
            return self._apply(name)
        return self._remembered(f"{block}.experts.0.{rest}").replace(".experts.0.", f".experts.{expert}.", 1)

    def _apply(self, name: str) -> str:
        for pattern, replacement in self._rules:
            name = pattern.sub(replacement, name)
        return name


AS_STORED = Renaming()
