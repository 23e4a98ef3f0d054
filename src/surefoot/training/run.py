"""One run of train-drafter: write replies, then train on them, each for its share of the time."""

import gc
import hashlib
import logging
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from surefoot.backends.devices import resolve_device
from surefoot.bulk.prompt_file import MAX_FILE_BYTES, PromptFile
from surefoot.bulk.settings import model_digests
from surefoot.checkpoint.files import HubAccess, locate
from surefoot.config.options import EngineOptions
from surefoot.config.speculative import NO_DRAFTS
from surefoot.errors import ConfigError
from surefoot.frontend.inproc_client import InprocClient
from surefoot.models.loader import ModelSource
from surefoot.models.registry import open_checkpoint
from surefoot.tokenizer.tokenizer import Tokenizer
from surefoot.training.folder import (
    claimed,
    has_former_digest,
    record_run,
    refuse_foreign,
    refuse_other_run,
    replaceable_digests,
)
from surefoot.training.held_out import acceptance_length
from surefoot.training.progress import progress
from surefoot.training.prompts import MAX_PROMPT_TOKENS, read_prompts
from surefoot.training.publishing import drafter_files
from surefoot.training.recipe import Recipe
from surefoot.training.replies import MAX_STORED_BYTES, ReplyStore
from surefoot.training.storage import write_together
from surefoot.training.target import Target
from surefoot.training.trainer import Trainer, published_digests
from surefoot.training.writing import MAX_REPLY_TOKENS, REQUESTS_AT_ONCE, ReplyWriter

_log = logging.getLogger(__name__)

WRITING_SHARE = 0.38
SECONDS_PER_SHARD = 30
SECONDS_PER_SAVE = 120
_SHARD_BYTES = 256 << 20
_MEASUREMENTS = 4


@dataclass(frozen=True)
class Outcome:
    steps: int
    reply_tokens: int
    acceptance_length: float


class Run:
    """Making one checks the input and loads the target. Nothing is written before `go`."""

    def __init__(
        self,
        options: EngineOptions,
        recipe: Recipe,
        output: Path,
        *,
        prompts_file: Path | None = None,
        draft_vocab_size: int | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`options` say where the model is, and on what it runs."""
        if draft_vocab_size is not None and recipe.method != "dspark":
            raise ConfigError(
                f"--draft-vocab-size needs a drafter with a head of its own, and {recipe.method} uses the target's. "
                "Leave it out, or use --method dspark."
            )
        refuse_foreign(output)
        file = None if prompts_file is None else PromptFile(prompts_file, MAX_FILE_BYTES)
        model_files = locate(options.model, options.revision, HubAccess(options.download_dir, options.hf_token))
        source = ModelSource(open_checkpoint(model_files), "auto")
        context = min(source.config.max_positions, MAX_PROMPT_TOKENS + MAX_REPLY_TOKENS)
        self._prompts, self._private = None, False
        if file is not None:
            former = Tokenizer(model_files, trusted=True) if has_former_digest(output) else None
            self._prompts = read_prompts(file, Tokenizer(model_files), source.config.max_positions, former)
            self._private = file.is_private
        self.options = replace(
            options,
            speculative_config=NO_DRAFTS,
            max_model_len=context,
            max_num_seqs=REQUESTS_AT_ONCE,
            enable_prefix_caching=False,
            language_model_only=True,
        )
        self._target = Target(source, torch.device(resolve_device(options.device)))
        self._aux_layers = (*self._target.aux_layers, self._target.last_aux_layer)
        self._recipe = recipe
        self._output = output
        self._state_file = output / "training" / "state.safetensors"
        self._draft_vocab_size = draft_vocab_size
        self._clock = clock
        self._stopping = False

    def stop(self) -> None:
        """Has `go` save and return after the step under way. A signal handler may call this."""
        self._stopping = True

    def go(self, minutes: float) -> Outcome | None:
        """`minutes` includes those of earlier runs in this folder. Returns None if it was stopped."""
        target, prompts = self._target, self._prompts
        asked = {**asdict(self._recipe), "prompt_lines_digest": prompts and prompts.digest}
        formerly = {"model": target.name, "model_digest": target.digest}
        writing_seconds = 60 * minutes * WRITING_SHARE
        with claimed(self._output, self._private):
            refuse_other_run(self._output, asked | formerly | {"prompts_digest": prompts and prompts.former_digest})
            replaceable_digests(self._output, published_digests(self._state_file))
            store = ReplyStore(self._output / "training" / "replies")
            # Even if no reply is needed, as it takes the digests while it reads the model.
            with closing(InprocClient.open(self.options, aux_layers=self._aux_layers)) as engine:
                digests = {f"{name}_digest": value for name, value in model_digests(engine).items()}
                record_run(self._output, asked | digests, self._private)
                if _needs_replies(store, writing_seconds):
                    self._write(engine, store, writing_seconds)
            # Closing it frees neither the model's layers nor the KV cache, and training has no use for them.
            del engine
            gc.collect()
            if self._stopping:
                return None
            if store.full:
                _log.info("The replies have reached their limit of %d GiB.", MAX_STORED_BYTES >> 30)
            return self._train(store, 60 * minutes - min(store.seconds, writing_seconds))

    def _write(self, engine: InprocClient, store: ReplyStore, seconds: float) -> None:
        prompts = self._prompts.token_ids if self._prompts else None
        with progress("writing replies", seconds) as show:
            writer = ReplyWriter(engine, prompts, self._recipe.seed, {reply.number for reply in store.replies})
            began, saved_at = self._clock() - store.seconds, store.seconds
            # Replies under way when the time is up are finished, as half of their cost is already paid.
            while not self._stopping and ((wanted := _needs_replies(store, seconds)) or writer.busy):
                if wanted:
                    writer.top_up()
                for reply, hidden_states in writer.step():
                    store.add(reply, hidden_states.view(-1, len(self._aux_layers), self._target.config.hidden_size))
                    store.seconds = self._clock() - began
                    show(store.seconds, f"{len(store.replies):,} replies, {store.reply_tokens:,} tokens")
                if store.seconds - saved_at >= SECONDS_PER_SHARD or store.unsaved_bytes >= _SHARD_BYTES:
                    store.save()
                    saved_at = store.seconds
            if store.unsaved_bytes:
                store.save()

    def _train(self, store: ReplyStore, seconds: float) -> Outcome | None:
        trainer = Trainer(self._recipe, self._target, store, self._state_file)
        vocabulary = self._draft_vocabulary(store)

        def save() -> None:
            files = drafter_files(trainer.drafter, vocabulary)
            # The state comes first, and knows both the old files and the new, as a crash may leave either.
            old = replaceable_digests(self._output, published_digests(self._state_file))
            trainer.save(old + [hashlib.sha256(data).hexdigest() for data in files.values()])
            write_together(self._output, files)

        with progress(f"training on {self._target.device}", seconds) as show:
            began, held_out = self._clock() - trainer.seconds, ""
            saved_at = measured_at = trainer.seconds
            while trainer.seconds < seconds and not self._stopping:
                if trainer.seconds - saved_at >= SECONDS_PER_SAVE:
                    save()
                    saved_at = trainer.seconds
                if trainer.seconds - measured_at >= seconds / _MEASUREMENTS:
                    held_out = f", held-out acceptance {acceptance_length(trainer.drafter, store, vocabulary):.2f}"
                    measured_at = trainer.seconds
                loss = trainer.step(trainer.seconds / seconds)
                trainer.seconds = self._clock() - began
                show(trainer.seconds, f"step {trainer.steps:,}, loss {loss:.2f}{held_out}")
        save()
        if self._stopping:
            return None
        return Outcome(trainer.steps, store.reply_tokens, acceptance_length(trainer.drafter, store, vocabulary))

    def _draft_vocabulary(self, store: ReplyStore) -> Tensor:
        """The commonest tokens. Ties go to low ids, which tokenizers give to the pieces that they met most."""
        counts = store.token_counts(self._target.config.vocab_size)
        commonest = counts.argsort(descending=True, stable=True)[: self._draft_vocab_size]
        return commonest.sort().values.to(self._target.device)


def _needs_replies(store: ReplyStore, seconds: float) -> bool:
    return not (store.training and store.held_out) or (store.seconds < seconds and not store.full)
