"""The command line of the benchmarks that take only a model."""

import argparse


def model_argument(description: str | None, default: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> str:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("model", nargs="?", default=default, help="Default: %(default)s.")
    return parser.parse_args().model
