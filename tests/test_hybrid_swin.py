import itertools

import pytest
import torch

from nnunet_ext import hardware
from nnunet_ext.networks import layers
from nnunet_ext.networks.base import Geometry
from nnunet_ext.networks.hybrid_swin import HybridSwin
from nnunet_ext.networks.recomputing import set_recomputing
from nnunet_ext.settings.hybrid_swin import ABLATIONS, HybridSwinArchitecture

from helpers import CPU, randomised, relative_error
from plain_hybrid_swin import hybrid_swin

GROUPS = ((2, 0), (1, 3))
ANISOTROPIC = Geometry(((1, 2, 2), (2, 2, 2), (2, 2, 1)), ((1, 3, 3), (3, 3, 3), (3, 3, 3), (3, 3, 3)))
CASES = {
    "3d": (Geometry.isotropic(3, 3), (16, 24, 16)),
    "2d": (Geometry.isotropic(2, 4), (48, 64)),
    "anisotropic": (ANISOTROPIC, (8, 24, 12)),
}


def small(geometry, **changes):
    torch.manual_seed(0)
    design = {"widths": (4, 8, 8, 16, 16), "head_size": 4, "window": 3, "channel_groups": GROUPS} | changes
    network = randomised(HybridSwin(4, 3, geometry, HybridSwinArchitecture(**design)))
    network.supervise_deeply(True)
    return network


def errors_against_reference(network, run, size):
    """The relative errors of the logits, and of all parameters' gradients together."""
    image = torch.randn(2, 4, *size)
    exact = {name: p.detach().cpu().double().requires_grad_() for name, p in network.named_parameters()}
    wanted = torch.cat(
        [y.flatten() for y in hybrid_swin(image.double(), exact, network.geometry.strides, GROUPS, 3)]
    )
    got = torch.cat([y.flatten() for y in run(image)]).cpu().double()
    ours, theirs = (
        torch.cat([g.flatten().cpu() for g in torch.autograd.grad(y.square().mean(), list(parameters))])
        for y, parameters in ((got, network.parameters()), (wanted, exact.values()))
    )
    return relative_error(got, wanted), relative_error(ours, theirs)


@pytest.mark.parametrize("case", CASES)
def test_equals_the_plain_reference(case, monkeypatch):
    monkeypatch.setattr(layers, "_WINOGRAD_MIN_VOXELS", {2: 0, 3: 0})
    geometry, size = CASES[case]
    network = small(geometry)
    logits, gradients = errors_against_reference(network, network, size)
    assert logits < 1e-4
    assert gradients < 2e-3  # a few ReLUs switch with the rounding
    assert max(errors_against_reference(network.double(), lambda x: network(x.double()), size)) < 1e-9


def test_bf16_stays_close_to_the_reference():
    network = small(Geometry.isotropic(3, 2))
    logits, gradients = errors_against_reference(
        network, hardware.autocast(torch.bfloat16, CPU)(network), (16, 16, 16)
    )
    assert logits < 0.03
    assert gradients < 0.2


@pytest.mark.parametrize("recomputing", [False, True])
def test_compiles_to_one_graph_that_equals_the_reference(recomputing):
    network = small(Geometry.isotropic(3, 2))
    set_recomputing(network, recomputing)
    compiled = torch.compile(network, fullgraph=True, backend="aot_eager")
    assert max(errors_against_reference(network, compiled, (8, 12, 8))) < 2e-3


def test_the_default_is_paper_sized():
    with torch.device("meta"):
        network = HybridSwin(4, 3, Geometry.isotropic(3, 4), HybridSwinArchitecture(channel_groups=GROUPS))
    assert sum(p.numel() for p in network.parameters()) == 31_710_174
    embeddings = [stem.stages[0].project for stem in network.swin_stems]
    assert [e.weight.shape for e in embeddings] == [(48, 2 * 2**3)] * 2


@pytest.mark.parametrize(
    ("swin", "cnn"), [pair for pair in itertools.product(range(3), repeat=2) if any(pair)]
)
def test_ablations_compose_and_leave_no_parameter_without_a_gradient(swin, cnn):
    for mscam, tdsm, skips in itertools.product((True, False), repeat=3):
        network = small(
            Geometry.isotropic(2, 3), swin_stems=swin, cnn_stems=cnn, mscam=mscam, tdsm=tdsm, skips=skips
        )
        outputs = network(torch.randn(2, 4, 16, 24))
        assert [y.shape[2:] for y in outputs] == [(16, 24), (8, 12), (4, 6)]
        sum(y.mean() for y in outputs).backward()
        assert [name for name, p in network.named_parameters() if p.grad is None] == []


def test_the_eight_ablations_are_eight_other_networks():
    networks = [small(Geometry.isotropic(2, 4), **changes) for changes in ({}, *ABLATIONS.values())]
    assert len({sum(p.numel() for p in network.parameters()) for network in networks}) == 9


@pytest.mark.parametrize("size", [(16, 16, 16), (16, 48, 32)])
def test_takes_any_size_that_its_strides_divide(size):
    network = small(Geometry.isotropic(3, 4), window=7).eval()
    network.supervise_deeply(False)
    with torch.inference_mode():
        assert network(torch.randn(1, 4, *size)).shape == (1, 3, *size)
    network(torch.randn(1, 4, *size)).sum().backward()  # with the window layouts cached in inference mode
    with pytest.raises(ValueError, match=r"multiple of \(16, 16, 16\)"):
        network(torch.randn(1, 4, 16, 16, 24))
