"""What a core must have to take requests: the server's model, and the weights and LoRAs that have come since."""

import logging
from collections.abc import Iterable
from typing import NamedTuple

from surefoot.config.options import EngineOptions
from surefoot.engine import channel
from surefoot.engine.channel import UPDATE_WEIGHTS, CoreSetup, LoRAFactors, Ready
from surefoot.engine.messages import EngineInfo, Failure, WeightFiles
from surefoot.frontend.replicas.replica import Ending, Replica, State


class WeightUpdate(NamedTuple):
    files: WeightFiles
    fingerprint: str  # That they gave.


class ServedModel:
    """For a core that is starting, its methods give `Ready` once it has all, or the `Ending` that refuses it."""

    def __init__(self, options: EngineOptions) -> None:
        self.info: EngineInfo | None = None  # Once all have started.
        self.tokenizer_digest = ""
        self.update: WeightUpdate | None = None  # The latest.
        self._options = options
        self._loras: dict[int, LoRAFactors] = {}  # Their files may be gone by the time that a core starts again.
        self._updating: dict[int, tuple[Ready, WeightUpdate]] = {}  # The cores that are starting, and what each got.

    def setup(self) -> CoreSetup:
        options, keywords = self._options, self._options.as_keywords()
        if self.info:  # With less memory free, it would shorten the context that clients were told.
            keywords["max_model_len"] = self.info.max_model_len
        may_differ = self.info is not None or options.data_parallel_backend == "ray"
        return CoreSetup(options.model, keywords, logging.getLogger("surefoot").getEffectiveLevel(), may_differ, {})

    def difference(self, info: EngineInfo, ready: Ready) -> str | None:
        """Why that core would answer differently."""
        other = ready.info()
        if not self.update and other.fingerprint != info.fingerprint:  # After an update, it is given that first.
            what = f"the fingerprint {other.fingerprint}, and the server has {info.fingerprint}"
        elif ready.tokenizer_digest not in (None, self.tokenizer_digest):
            what = "another tokenizer than the server"
        elif (other.defaults, other.eos_token_ids) != (info.defaults, info.eos_token_ids):
            what = "other generation settings than the server"
        else:
            return None
        return f"It has {what}. Give all replicas the same files, release and kind of device, and restart the server."

    def on_loaded(self, replica: Replica, ready: Ready) -> Ready | Ending | None:
        replica.fingerprint = ready.info().fingerprint
        if self.info and (difference := self.difference(self.info, ready)):
            return Ending(difference, is_crash=False)
        return self._catch_up(replica, ready)

    def on_updated(self, replica: Replica, result: bytes | Failure) -> Ready | Ending | None:
        ready, update = self._updating.pop(replica.index)
        if not isinstance(result, Failure):
            replica.fingerprint = UPDATE_WEIGHTS.result.decode(result).fingerprint
        if update is self.update and replica.fingerprint != update.fingerprint:
            cause = result.message if isinstance(result, Failure) else "They have changed."
            return Ending(f"It cannot take the files of the last update. {cause} Update the weights again.", False)
        return self._catch_up(replica, ready)

    def change_lora(self, replicas: Iterable[Replica], lora_id: int, lora: LoRAFactors | None) -> None:
        if lora:
            self._loras[lora_id] = lora
        else:
            del self._loras[lora_id]
        for replica in replicas:
            if replica.state is State.READY:
                replica.send(channel.AddLoRA(lora_id, lora) if lora else channel.RemoveLoRA(lora_id))

    def _catch_up(self, replica: Replica, ready: Ready) -> Ready | None:
        if self.update and replica.fingerprint != self.update.fingerprint:
            self._updating[replica.index] = ready, self.update
            replica.send(channel.Call(0, UPDATE_WEIGHTS.name, UPDATE_WEIGHTS.argument.encode(self.update.files)))
            return None
        for lora_id, lora in self._loras.items():
            replica.send(channel.AddLoRA(lora_id, lora))
        return ready
