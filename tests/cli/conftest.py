import pytest

from support.tiny import write_tiny_llama
from surefoot import LLM
from surefoot.cli.app import build_parser


@pytest.fixture(scope="session")
def cli_model(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("cli"))


@pytest.fixture(scope="session")
def cli_llm(cli_model):
    with LLM(cli_model) as llm:
        yield llm


@pytest.fixture(scope="session")
def endless_model(tmp_path_factory):
    """It is greedy, and with no end of sequence its reply outlasts any test."""
    folder = write_tiny_llama(tmp_path_factory.mktemp("endless"), max_position_embeddings=131072, eos_token_id=None)
    (folder / "generation_config.json").write_text('{"temperature": 0, "max_new_tokens": 100000}')
    (folder / "tokenizer_config.json").write_text(
        '{"chat_template": "{% for m in messages %}{{ m.content }}{% endfor %}"}'
    )
    return folder


@pytest.fixture(scope="session")
def in_process():
    """Runs a command without the seconds that a new process needs to import torch. Errors are raised."""

    def run(*arguments):
        args = build_parser().parse_args(list(map(str, arguments)))
        return args.run(args)

    return run
