"""Rank 0: it starts the ranks beside it, and waits for those of other nodes."""

import logging
from dataclasses import replace

import torch

from surefoot.config.options import EngineOptions
from surefoot.distributed.group import RankGroup
from surefoot.distributed.rendezvous import Place, listen
from surefoot.distributed.shm import make_descriptors
from surefoot.engine.ranks.processes import Followers, secret_for
from surefoot.errors import ConfigError

_DYING_SECONDS = 0.5

_log = logging.getLogger(__name__)


class Leader(RankGroup):
    def __init__(self, options: EngineOptions, device: torch.device) -> None:
        if options.node_rank:
            raise ConfigError(
                "Only node 0 takes requests. On the other nodes, run `surefoot serve` with their node_rank."
            )
        size, alone, secret = options.tensor_parallel_size, options.nnodes == 1, secret_for(options)
        address, port = ("127.0.0.1", 0) if alone else (options.master_addr, options.master_port)
        with listen(address, port) as listener:
            mailboxes = make_descriptors(size) if alone and device.type == "cpu" else ()
            place = Place(address, listener.getsockname()[1], 0, size, options.local_ranks, secret, mailboxes)
            self._followers = Followers(options, replace(place, rank=1))
            if not alone:
                _log.info("waiting at %s:%d for the other nodes", address, port)
            try:
                super().__init__(place, listener, device, lambda _: self._followers.end())
            except BaseException:
                self._followers.end()
                raise

    def close(self) -> None:
        super().close()
        self._followers.end()

    def _check_meeting(self) -> None:
        super()._check_meeting()
        self._followers.check()

    def _cause_of_loss(self) -> str:
        killed = self._followers.killed(_DYING_SECONDS)
        return f"a rank has died: {killed}." if killed else super()._cause_of_loss()
