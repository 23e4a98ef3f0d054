"""Installs Surefoot in an empty environment outside the checkout, serves a real model from it, and runs `verify`.

A wheel is installed and run with nothing else on the PATH, so with no compiler. Any other source, such as a git URL,
keeps the PATH while it is built.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import tomllib
import urllib.request
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PYPROJECT = Path(__file__).parents[1] / "pyproject.toml"


def lowest_versions():
    project = tomllib.loads(PYPROJECT.read_text())["project"]
    extras = [each for name, listed in project["optional-dependencies"].items() if name != "dev" for each in listed]
    return "\n".join(each.split(",")[0].replace(">=", "==") for each in project["dependencies"] + extras)


def served_reply(**where):
    command = ["surefoot", "serve", MODEL, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **where) as server:
        try:
            for line in server.stderr:
                print(line, end="", file=sys.stderr)
                if address := re.search(r"Serving .*(http://\S+)$", line):
                    break
            else:
                sys.exit("The server ended before it served.")
            question = {"role": "user", "content": "What is the capital of France?"}
            body = json.dumps({"model": MODEL, "messages": [question], "temperature": 0}).encode()
            request = urllib.request.Request(
                f"{address[1]}/v1/chat/completions", body, {"Content-Type": "application/json"}
            )
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as reply:
                return json.load(reply)["choices"][0]["message"]["content"]
        finally:
            server.terminate()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="As pip takes it.")
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--constraint", type=Path, help="A file of pip's constraints.")
    parser.add_argument("--lowest", action="store_true", help="Take the lowest versions that pyproject.toml allows.")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([args.python, "-m", "venv", folder], check=True)
        bare = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {"PATH": f"{folder}/bin"}
        constraints = Path(folder, "constraints.txt")
        given = args.constraint.read_text() if args.constraint else ""
        constraints.write_text(lowest_versions() if args.lowest else given)
        install = [f"{folder}/bin/pip", "install", "--quiet", "--constraint", constraints, args.source]
        subprocess.run(install, check=True, env=bare if ".whl" in args.source else None)
        print(reply := served_reply(cwd=folder, env=bare))
        if "Paris" not in reply:
            sys.exit("The reply is wrong.")
        subprocess.run(["surefoot", "verify", MODEL], check=True, cwd=folder, env=bare)


if __name__ == "__main__":
    main()
