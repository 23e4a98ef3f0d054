from typing import Any

from surefoot.models.family import Family

FAMILIES: dict[str, Family[Any]] = {}
