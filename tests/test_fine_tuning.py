"""-pretrained_weights between datasets with other channels and labels."""

import pytest
import torch
from nnunetv2.run import run_training

from nnunet_ext.brats.schemes import SCHEMES
from nnunet_ext.checkpoint_paths import FINAL
from nnunet_ext.errors import UserError
from nnunet_ext.files import write_json
from nnunet_ext.networks.base import unwrap

from helpers import TINY, load, preprocessed, randomised, shorten, trainer_for
from in_process import Killed, after, die, fold_of, saved, train

both = pytest.mark.parametrize("method", TINY)


def pretrained(method, file, channels, **description):
    """Saves a model of a dataset like ours but for these entries, and returns its network."""
    ours = load(preprocessed("dataset.json"))
    names = {str(index): name for index, name in enumerate(channels.split())}
    write_json(preprocessed("dataset.json"), ours | description | {"channel_names": names})
    (trainer := trainer_for(method, fold="all")).initialize()
    network = randomised(unwrap(trainer.network)).eval()
    trainer.save_checkpoint(str(file))
    write_json(preprocessed("dataset.json"), ours)
    return network


def first_weights(method, file):
    with after("on_train_start", 0, die), pytest.raises(Killed):
        train(method, f"-pretrained_weights {file}")
    return saved(fold_of(method), "latest")["network_weights"]


@pytest.mark.parametrize(
    ("method", "setting", "channels", "order"),
    [
        ("HybridSwin", "swin_stems=2", "FLAIR T1w t1gd T2w", [3, 0, 1, 2]),
        ("HybridSwin", "swin_stems=1", "t2 t1 flair", [2, 0, 3]),
        ("Diffusion", "refine=true", "t1c t1n", [1, 0]),
    ],
)
def test_channels_go_by_name_so_the_network_starts_as_the_pretrained_one(
    workspace, method, setting, channels, order
):
    shorten(method, setting, *["widths=8,8,8,8,8"] * (method == "HybridSwin"))
    theirs = pretrained(method, workspace / "theirs.pth", channels)
    weights = first_weights(method, workspace / "theirs.pth")
    ours = trainer_for(method, resume=True).network.eval()
    image = torch.randn(1, 4, *[16] * ours.geometry.dims, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(ours.state_dict(), weights)
    with torch.no_grad():
        torch.testing.assert_close(ours(image), theirs(image[:, order]), rtol=1e-3, atol=1e-3)


@both
def test_other_labels_and_more_channels_train_on_and_the_log_says_what_was_loaded(workspace, method):
    shorten(method, "epochs=1")
    classes = SCHEMES["brats2023"].describe(label_based=True)
    theirs = pretrained(method, workspace / "theirs.pth", "T1 T1ce ADC T2 FLAIR", **classes).state_dict()
    weights = first_weights(method, workspace / "theirs.pth")
    changed = {key for key in theirs.keys() & weights if not torch.equal(theirs[key], weights[key])}
    assert {key for key in weights if "seg_layers" in key} <= changed
    assert len(changed) < len(weights) / 20
    log = next(fold_of(method).glob("training_log*")).read_text()
    assert "T1ce from T1ce, T2 from T2" in log
    assert "seg_layers.0" in log.partition("Layers that start anew: ")[2].partition("\n")[0]
    assert (train(method, "--c") / FINAL).exists()


def test_weights_of_another_network_or_no_file_are_refused_before_anything_moves(workspace):
    for method in TINY:
        shorten(method, "epochs=1")
    pretrained("HybridSwin", workspace / "theirs.pth", "T1 T1ce T2 FLAIR")
    fold = train("Diffusion")
    for file, message in [("theirs.pth", "only 0% of this network"), ("none.pth", "No such file")]:
        with pytest.raises(UserError, match=message):
            train("Diffusion", f"-pretrained_weights {workspace / file}")
    assert (fold / FINAL).exists()


def test_other_trainers_keep_the_stock_loader(workspace):
    shorten("Diffusion")
    (ours := trainer_for("Diffusion")).initialize()
    torch.save({"network_weights": torch.nn.Linear(3, 2).state_dict()}, workspace / "theirs.pth")
    with pytest.raises(AssertionError, match="does not seem to be compatible"):
        run_training.load_pretrained_weights(torch.nn.Linear(4, 2), str(workspace / "theirs.pth"))
    assert not ours.pretrained
