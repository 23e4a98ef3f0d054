"""What the options change in a checkpoint's config.json and generation_config.json."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

# Two names of one field. If a file has both, `rope_scaling` wins and `rope_parameters` may still hold these.
_ROPE_SECTIONS = ("rope_parameters", "rope_scaling")
_ROPE_BASE = ("rope_theta", "partial_rotary_factor")


@dataclass(frozen=True)
class Overrides:
    config: Mapping[str, Any] = field(default_factory=dict)
    generation_source: str = "auto"  # The checkpoint's, vllm for none, or another folder or hub name.
    generation: Mapping[str, Any] = field(default_factory=dict)


def overridden(fields: Mapping[str, Any], overrides: Mapping[str, Any], merges: bool = False) -> dict[str, Any]:
    """As in vLLM, a value replaces the file's, but a nested config such as `text_config` is merged, to any depth."""
    result = dict(fields)
    for name, value in overrides.items():
        old, is_config = fields.get(name), name.endswith("_config") and name != "quantization_config"
        if name in _ROPE_SECTIONS and isinstance(value, dict | None):
            result |= _rope(fields, name, value, merges)
        elif isinstance(old, dict) and isinstance(value, dict) and (merges or is_config):
            result[name] = overridden(old, value, merges=True)
        else:
            result[name] = value
    for name in set(_ROPE_BASE) & overrides.keys():  # A section's own would win.
        for section in _ROPE_SECTIONS:
            if name in _section(result, section) and name not in _section(overrides, section):
                result[section] = result[section] | {name: overrides[name]}
    return result


def _rope(fields: Mapping[str, Any], name: str, value: dict[str, Any] | None, merges: bool) -> dict[str, Any]:
    """A new scaling takes effect under either name, and keeps the model's base frequency unless it gives one."""
    parameters, scaling = (_section(fields, each) for each in _ROPE_SECTIONS)
    kept = {key: item for key, item in (parameters | scaling).items() if key in _ROPE_BASE}
    if merges and value:
        types = ("type", "rope_type") if "type" in value or "rope_type" in value else ()
        kept |= {key: item for key, item in (scaling or parameters).items() if key not in types}
    if name == "rope_scaling" and value:
        return {"rope_scaling": kept | value}
    return {"rope_parameters": kept | (value or {}), "rope_scaling": None}


def _section(fields: Mapping[str, Any], name: str) -> dict[str, Any]:
    return section if isinstance(section := fields.get(name), dict) else {}
