"""The process-group backend "teletensor". Ranks meet through the group's store, which sees only
their servers' addresses and their workers' public keys."""

import json
import secrets
from typing import Any

import torch.distributed as dist

from teletensor import _C, _exiting, remote
from teletensor._connect import connect
from teletensor.errors import PeerError


def register() -> None:
    if dist.is_available():
        dist.Backend.register_backend("teletensor", _create, extended_api=True, devices=["remote"])


def _create(options: Any, _backend_options: object) -> object:
    if not remote.is_available():
        connect()
    store, rank, size = options.store, options.group_rank, options.group_size
    ids = list(options.global_ranks_in_group) or list(range(size))
    # A group that is made again gets the same store, with the earlier entries still in it.
    attempt = store.add(f"attempts/{rank}", 1)
    keys = [f"entry/{attempt}/{other}" for other in range(size)]
    store.set(keys[rank], json.dumps([secrets.token_hex(16), _C.peer_entry()]))
    try:
        store.wait(keys, options.timeout)
    except RuntimeError as error:
        late = [str(ids[other]) for other, key in enumerate(keys) if not store.check([key])]
        raise PeerError(
            f"rank {', '.join(late)} did not join the process group within "
            f"{options.timeout.total_seconds():g} s; see that every rank makes the same groups"
        ) from error
    offers = [json.loads(store.get(key)) for key in keys]
    _exiting.come_first()
    group_key = bytes.fromhex(offers[0][0])
    entries = [entry for _, entry in offers]
    return _C.process_group(group_key, entries, ids, rank, options.timeout.total_seconds())
