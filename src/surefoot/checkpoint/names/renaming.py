"""From the names in a family's files to those of transformers' modules in memory, which adapters use too."""

import re


class Renaming:
    def __init__(self, *rules: tuple[str, str]) -> None:
        """Each is a pattern and its replacement, applied in order. A matrix and its scales must stay siblings."""
        self._rules = [(re.compile(pattern), replacement) for pattern, replacement in rules]

    def __call__(self, name: str) -> str:
        for pattern, replacement in self._rules:
            name = pattern.sub(replacement, name)
        return name


AS_STORED = Renaming()
