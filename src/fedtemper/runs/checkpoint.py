"""The server's state and every client's, as one file."""

from dataclasses import asdict
from pathlib import Path

import torch

from fedtemper.errors import UsageError
from fedtemper.federation.attack_schedule import AttackStepScheduler
from fedtemper.federation.rounds import ServerState
from fedtemper.tensors import Tensors, add_key_prefix, read_tensors, select_by_prefix, write_tensors


def save_checkpoint(path: Path, server: ServerState, clients: list[Tensors], channels_last: bool) -> None:
    """Write the server's state and every client's state to `path`."""
    tensors = add_key_prefix("broadcast", server.broadcast) | add_key_prefix("optimizer", server.opt_state)
    tensors |= add_key_prefix("aggregation", server.aggregation_state)
    for client_index, state in enumerate(clients):
        tensors |= add_key_prefix(f"clients/{client_index}", state)
    write_tensors(
        path,
        tensors,
        {
            "round": server.round,
            "guard": asdict(server.attack_scheduler),
            "clients": len(clients),
            "channels_last": channels_last,
        },
    )


def load_checkpoint(
    path: Path, device: torch.device, channels_last: bool
) -> tuple[ServerState, list[Tensors]]:
    """Return the server's state and the clients' states in `path`.

    `channels_last` must match the stored layout.
    """
    saved, metadata = read_tensors(path)
    if metadata.get("channels_last", channels_last) != channels_last:
        raise UsageError(
            f"{path} has its weights in another memory order than this run. Restore the run's own."
        )
    tensors = {name: tensor.to(device) for name, tensor in saved.items()}
    clients: list[Tensors] = [{} for _ in range(metadata["clients"])]
    for name, tensor in select_by_prefix("clients", tensors).items():
        client_index, _, key = name.partition("/")
        clients[int(client_index)][key] = tensor
    server = ServerState(
        metadata["round"],
        select_by_prefix("broadcast", tensors),
        select_by_prefix("optimizer", tensors),
        AttackStepScheduler(**metadata["guard"]),
        select_by_prefix("aggregation", tensors),
    )
    return server, clients
