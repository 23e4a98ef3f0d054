"""JSON schemas for the OpenAPI description."""

from typing import Any

from pydantic import TypeAdapter, WithJsonSchema
from pydantic.json_schema import GenerateJsonSchema

from surefoot.sampling_params import Default


class _Generator(GenerateJsonSchema):
    def encode_default(self, dft: Any) -> Any:
        return int(dft) if isinstance(dft, Default) else super().encode_default(dft)


def inline_schema(form: Any) -> dict[str, Any]:
    """With no references, so it can stand anywhere in a document."""
    schema = TypeAdapter(form).json_schema(schema_generator=_Generator)
    definitions = schema.pop("$defs", {})

    def inlined(node: Any) -> Any:
        if isinstance(node, list):
            return [inlined(item) for item in node]
        if not isinstance(node, dict):
            return node
        target = definitions[node["$ref"].rpartition("/")[2]] if "$ref" in node else {}
        return {key: inlined(value) for key, value in (target | node).items() if key != "$ref"}

    return dict(inlined(schema))


def described_as(form: Any) -> WithJsonSchema:
    """For a field that is checked by hand, which gives a clearer message than a union's many failures."""
    return WithJsonSchema(inline_schema(form))
