"""Starts a network from the weights of a model that may have had other channels and labels."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Size, Tensor, nn

from nnunet_ext.checkpoint_files import read_checkpoint
from nnunet_ext.checkpoint_paths import FINAL, resolve_checkpoint
from nnunet_ext.errors import UserError
from nnunet_ext.files import Json
from nnunet_ext.settings.common import channels_in_order

OUTPUT_LAYERS = ".seg_layers."  # nnU-Net's name for them
MORE_CHANNELS = 101  # not 1: with as many channels as features, a block drops its projection


def read_pretrained(path: Path) -> tuple[Path, Json]:
    path = resolve_checkpoint(path)
    return path, read_checkpoint(path, f"-pretrained_weights takes a file such as {FINAL}.")


def load_pretrained(
    path: Path, network: nn.Module, dataset: Json, build: Callable[[int], nn.Module]
) -> list[str]:
    """Loads what fits, and returns lines that say so. `build` makes the network for a number of channels."""
    path, checkpoint = read_pretrained(path)
    theirs, ours = checkpoint["network_weights"], network.state_dict()
    their_dataset = checkpoint.get("init_args", {}).get("dataset_json", dataset | {"labels": {}})
    same_labels = list(their_dataset["labels"].items()) == list(dataset["labels"].items())
    names, their_names = channels_in_order(dataset), channels_in_order(their_dataset)
    sources = _sources(names, their_names)
    # The layers that read the image are those that grow with its channels.
    wider = ours if names == their_names else build(len(names) + MORE_CHANNELS).state_dict()

    fitting = {}
    for key, tensor in ours.items():
        if key not in theirs or (OUTPUT_LAYERS in f".{key}" and not same_labels):
            continue
        if wider.get(key, tensor).shape != tensor.shape:
            fitting[key] = _by_channel(theirs[key], wider[key].shape, tensor.shape, sources, len(their_names))
        else:
            fitting[key] = theirs[key]
    fitting = {key: found for key, found in fitting.items() if found.shape == ours[key].shape}

    loaded, total = (sum(tensor.numel() for tensor in each.values()) for each in (fitting, ours))
    fresh = list(dict.fromkeys(key.rpartition(".")[0] for key in ours if key not in fitting))
    if loaded < total / 2:
        raise UserError(
            f"only {loaded / total:.0%} of this network's weights are in {path}; {fresh[0]} is the first "
            "layer that differs. Train with the trainer and the architecture settings of that model."
        )
    network.load_state_dict(fitting, strict=False)
    origins = ("none" if source is None else their_names[source] for source in sources)
    return [
        f"Loaded {loaded:,} of {total:,} weights from {path}.",
        "Channels: "
        + ", ".join(f"{name} from {origin}" for name, origin in zip(names, origins, strict=True)),
        f"Labels: {'the same' if same_labels else 'other than those of the pretrained model'}",
        f"Layers that start anew: {', '.join(fresh) or 'none'}",
    ]


def _sources(names: list[str], theirs: list[str]) -> list[int | None]:
    """For each channel, theirs of the same name. With no name in common, the one in the same place."""
    if not set(names) & set(theirs):
        return [index if index < len(theirs) else None for index in range(len(names))]
    places = {name: [index for index, each in enumerate(theirs) if each == name] for name in names}
    return [places[name].pop(0) if places[name] else None for name in names]


def _by_channel(
    theirs: Tensor, wider: Size, shape: Size, sources: list[int | None], their_count: int
) -> Tensor:
    """A new channel gets zeros, so that at first the layer computes what it did.

    The axis that grew may hold each channel once for every voxel of a patch, with the channels innermost.
    """
    axis = next(axis for axis, size in enumerate(shape) if size != wider[axis])
    if theirs.ndim != len(shape) or theirs.shape[axis] * len(sources) != shape[axis] * their_count:
        return theirs.new_empty(0)
    channels = theirs.unflatten(axis, (-1, their_count)).unbind(axis + 1)
    picked = [torch.zeros_like(channels[0]) if source is None else channels[source] for source in sources]
    return torch.stack(picked, axis + 1).flatten(axis, axis + 1)
