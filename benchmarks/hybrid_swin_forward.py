"""Times the paper-sized hybrid Swin's forward pass beside MONAI's SwinUNETR at its fastest."""

import argparse
import itertools

import torch
from monai.networks.nets import SwinUNETR

from nnunet_ext import hardware
from nnunet_ext.networks.base import Geometry
from nnunet_ext.networks.hybrid_swin import HybridSwin
from nnunet_ext.settings.hybrid_swin import HybridSwinArchitecture

from measure import isolated, machine, seconds

# SwinUNETR's settings that bear on speed: fused attention, and the memory format.
PEER_SETTINGS = list(itertools.product((True, False), (torch.contiguous_format, torch.channels_last_3d)))


def best_time(
    peer: tuple[bool, torch.memory_format] | None, size: int, repeats: int, device: torch.device
) -> float:
    torch.backends.cudnn.benchmark = True
    image = torch.randn(1, 4, size, size, size, device=device)
    network: torch.nn.Module
    if peer is None:
        paper = HybridSwinArchitecture(channel_groups=((0, 1), (2, 3)))
        network = HybridSwin(4, 3, Geometry.isotropic(dims=3, steps=4), paper)
    else:
        fused, layout = peer
        network = SwinUNETR(4, 3, feature_size=48, use_flash_attention=fused).to(memory_format=layout)
        image = image.to(memory_format=layout)
    network.to(device).eval()
    with torch.inference_mode(), hardware.autocast(hardware.compute_dtype("auto", device), device):
        return min(seconds(lambda: network(image)) for _ in range(1 + repeats))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[96, 128], help="multiples of 32")
    parser.add_argument("--repeats", type=int, default=3, help="after the first pass; the fastest counts")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--fused-only", action="store_true", help="skip SwinUNETR's other three settings")
    args = parser.parse_args()
    peers = PEER_SETTINGS[:1] if args.fused_only else PEER_SETTINGS
    print(machine(args.device))
    for size in args.sizes:
        times = {}
        for peer in (None, *peers):
            times[peer], peak = isolated(best_time, peer, size, args.repeats, args.device)
            name = f"SwinUNETR, fused={peer[0]}, {peer[1]}" if peer else "hybrid Swin"
            print(f"{size}^3  {name:<50}{times[peer]:8.3f} s {peak:6.2f} GB", flush=True)
        ratio = min(times[peer] for peer in peers) / times[None]
        print(f"{size}^3  ratio to the fastest SwinUNETR: {ratio:.2f}")


if __name__ == "__main__":
    main()
