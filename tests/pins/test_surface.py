"""The names that users' programs rely on, against stored ones: flags, routes, fields, metrics and the keys of JSON.

A name may be added. To remove or change one takes an upgrade step in CHANGELOG.md. To write them anew:

    PYTHONPATH=tests python tests/pins/test_surface.py > tests/pins/surface.json
"""

import dataclasses
import inspect
import json
import re
import tempfile
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

import surefoot
from support.serving import run_surefoot, serving
from support.tiny import write_tiny_llama

pytestmark = pytest.mark.cpu_backend

SMALL = ("--max-num-seqs", 4, "--max-num-batched-tokens", 32)
DRAFTS = ("--speculative-config", '{"quantization": "int8", "num_speculative_tokens": 2}')
COMMANDS = ("generate", "chat", "serve", "verify", "bench", "train-drafter")


def key_paths(value, prefix=""):
    if isinstance(value, list):
        return {path for item in value for path in key_paths(item, prefix)}
    if isinstance(value, dict):
        return {path for key, item in value.items() for path in {prefix + key, *key_paths(item, f"{prefix}{key}.")}}
    return set()


def output_of(*arguments):
    done = run_surefoot(*arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


def flags(_model):
    """Each with the default that its help states, unless it is a switch."""
    for command in COMMANDS:
        for entry in re.split(r"\n  (?=-)", output_of(command, "--help"))[1:]:
            head = re.split(r"  |\n", entry)[0]
            names = re.findall(r"(?<![\w-])--?[a-z][\w-]*", head)
            yield from (f"{command} {name}" for name in names)
            default = re.search(r"\[default: (\[\]|[^];]+)", " ".join(entry.split()))
            if default and not any(name.startswith("--no-") for name in names):
                yield f"{command} {max(names, key=len)}={default[1]}"


def python(_model):
    for name in surefoot.__all__:
        yield name
        if dataclasses.is_dataclass(found := getattr(surefoot, name)):
            yield from (f"{name}.{field.name}" for field in dataclasses.fields(found))
    for name, method in vars(surefoot.LLM).items():
        if not name.startswith("_"):
            yield from (f"LLM.{name}({each})" for each in inspect.signature(method).parameters)


def fields_in(schema, components, prefix, depth=0):
    if isinstance(schema, list):
        for item in schema:
            yield from fields_in(item, components, prefix, depth)
    elif isinstance(schema, dict) and depth < 6:
        if "$ref" in schema:
            schema = components[schema["$ref"].rpartition("/")[2]]
        for name, inner in schema.get("properties", {}).items():
            yield f"{prefix}{name}"
            yield from fields_in(inner, components, f"{prefix}{name}.", depth + 1)
        for key in ("items", "anyOf", "oneOf", "allOf", "additionalProperties"):
            yield from fields_in(schema.get(key), components, prefix, depth)


def server(model):
    with serving(model, *SMALL, *DRAFTS) as served:
        served.ask(prompt="a b a b a b")
        description, graphs, metrics = (served.http.get(path) for path in ("/openapi.json", "/graphs", "/metrics"))
    components = description.json()["components"]["schemas"]
    for path, operations in description.json()["paths"].items():
        for method, operation in operations.items():
            yield f"{method} {path} is {operation['operationId']}"
            for side, part in (("takes", operation.get("requestBody", {})), ("gives", operation["responses"]["200"])):
                schemas = [each["schema"] for each in part.get("content", {}).values()]
                yield from fields_in(schemas, components, f"{path} {side} ")
    yield from key_paths(graphs.json(), "/graphs has ")
    for family in text_string_to_metric_families(metrics.text):
        yield from (f"{sample.name} {family.type} {sorted(sample.labels)}" for sample in family.samples)


def outputs(model):
    (prompts := model / "prompts.txt").write_text("One\nTwo\n")
    yield from key_paths(json.loads(output_of("verify", model, *SMALL, *DRAFTS, "--json")), "verify ")
    bench = ("--prompts", prompts, "--output-len", 4, "--json", "--profile")
    yield from key_paths(json.loads(output_of("bench", model, *SMALL, *bench)), "bench ")
    output_of("generate", model, *SMALL, "--input", prompts, "--output", model / "replies.jsonl", "--max-tokens", 2)
    line = json.loads((model / "replies.jsonl").read_text().splitlines()[0])
    yield from key_paths(line, "generate ")
    yield f"generate stores its flags as {line['settings'].partition('.')[0]}"


PARTS = {part.__name__: part for part in (flags, python, server, outputs)}


@pytest.mark.parametrize("part", PARTS)
def test_no_name_is_lost(part, tmp_path):
    pinned = json.loads(Path(__file__).with_name("surface.json").read_text())[part]
    assert set(pinned) - set(PARTS[part](write_tiny_llama(tmp_path))) == set()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        found = {name: sorted(set(part(write_tiny_llama(Path(root, name))))) for name, part in PARTS.items()}
    print(json.dumps(found, indent=1))
