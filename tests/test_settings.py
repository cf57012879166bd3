import pytest

from nnunet_ext.brats.schemes import SCHEMES
from nnunet_ext.errors import UserError
from nnunet_ext.settings.common import Settings
from nnunet_ext.settings.diffusion import DiffusionSettings
from nnunet_ext.settings.hybrid_swin import HybridSwinSettings
from nnunet_ext.settings.plans import inherited, settings_of

from helpers import cli, load, preprocessed

REGIONS = SCHEMES["msd"].describe(label_based=False)


def named(*channels, labels=REGIONS):
    return {"channel_names": dict(zip("0123", channels, strict=True)), **labels}


@pytest.mark.parametrize(
    ("channels", "groups"),
    [
        (("T1", "T1ce", "T2", "Flair"), ((0, 1), (2, 3))),
        (("FLAIR", "T1w", "t1gd", "T2w"), ((1, 2), (3, 0))),
        (("T1C", "t1n", "t2f", "t2w"), ((1, 0), (3, 2))),
    ],
)
def test_sequences_are_paired_by_name(channels, groups):
    assert HybridSwinSettings().resolved(named(*channels), 3).channel_groups == groups
    assert DiffusionSettings().resolved(named(*channels), 2).et_channels == groups[0]


@pytest.mark.parametrize(
    ("kind", "setting"), [(HybridSwinSettings, "channel_groups"), (DiffusionSettings, "et_channels")]
)
def test_unknown_channel_names_point_to_the_setting(kind, setting):
    with pytest.raises(UserError, match=setting):
        kind().resolved(named(*["zscore"] * 4), 3)


def test_outputs_follow_the_label_names_or_the_setting():
    def outputs(labels, **settings):
        return (
            DiffusionSettings(**settings)
            .resolved(named("T1", "T1ce", "T2", "FLAIR", labels=labels), 2)
            .outputs
        )

    assert outputs(REGIONS) == ("WT", "TC", "ET")
    assert outputs(SCHEMES["msd"].describe(label_based=True)) == ("background", "oedema", "necrosis", "ET")
    opaque = {"labels": {"background": 0, "a": [1, 2, 3], "b": [2, 3], "c": 3}}
    with pytest.raises(UserError, match="outputs=WT,TC,ET"):
        outputs(opaque)
    assert outputs(opaque, outputs=("WT", "TC", "ET")) == ("WT", "TC", "ET")


def test_regions_that_would_paint_over_each_other_are_refused():
    backwards = {"labels": dict(reversed(REGIONS["labels"].items()))}
    with pytest.raises(UserError, match="largest to smallest"):
        HybridSwinSettings().resolved(named("T1", "T1ce", "T2", "FLAIR", labels=backwards), 3)


def test_settings_of_a_later_format_are_refused():
    with pytest.raises(UserError, match="Upgrade"):
        settings_of({"nnunet_ext": {"format": 2}}, HybridSwinSettings)


def test_a_variant_holds_the_whole_merged_section(workspace):
    changes = ["mscam=False", "learning_rate=1e-3", "patch_size=16,16,24", "minutes=null"]
    assert (
        cli(
            "configure", 1, "-p", "HybridSwinPlans", "--from", "3d_small", "--name", "mine", "--set", *changes
        )
        == 0
    )
    configurations = load(preprocessed("HybridSwinPlans.json"))["configurations"]
    section = configurations["3d_small"]["nnunet_ext"] | {
        "mscam": False,
        "learning_rate": 1e-3,
        "minutes": None,
    }
    assert configurations["mine"] == {
        "inherits_from": "3d_small",
        "patch_size": [16, 16, 24],
        "nnunet_ext": section,
    }
    assert "mscam" not in configurations["3d_small"]["nnunet_ext"]


def test_stock_plans_serve_both_trainers(workspace):
    assert (
        cli(
            "configure",
            "Dataset001_BraTS",
            "--from",
            "2d",
            "--set",
            "epochs=3",
            "window=5",
            "--set",
            "steps=4",
        )
        == 0
    )
    configuration = inherited(load(preprocessed("nnUNetPlans.json")), "2d")
    swin, diffusion = (settings_of(configuration, kind) for kind in (HybridSwinSettings, DiffusionSettings))
    assert (swin.epochs, swin.window, diffusion.epochs, diffusion.steps) == (3, 5, 3, 4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--from 3d_fullres --set epoch=3", "nearest is 'epochs'"),
        ("--from 3d_fullres --set epochs=0", "epochs=0"),
        ("--from 3d_fullres --set minutes=soon", "minutes='soon'"),
        ("--from 3d_fullres --set batch_size=two", "batch_size='two'"),
        ("--from 3d_fullres --set patch_size=30,30,30", "multiple of"),
        ("--from 3d_fullres --set swin_stems=0 cnn_stems=0", "no encoder"),
        ("--from 3d_fullres --set channel_groups=[[0],[9]]", "channel 9"),
        ("--from 2d --set mirror_axes=[2]", "2-D patch"),
        ("--from 2d --set steps=9", "noise_levels"),
        ("--from 3d_ful --set epochs=3", "no configuration '3d_ful'"),
        ("--from 2d --name 3d_fullres --set epochs=3", "exists already"),
        ("--from 2d --name a__b --set epochs=3", "the name"),
        ("-p Missing --from 2d --set epochs=3", "Missing.json does not exist"),
        ("-p HybridSwinPlans --from 2d --set et_samples=3", "no setting 'et_samples'"),
    ],
)
def test_a_bad_setting_is_named_and_changes_nothing(workspace, capsys, arguments, message):
    before = {path: path.read_bytes() for path in preprocessed().glob("*.json")}
    assert cli("configure", 1, *arguments.split()) == 1
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in preprocessed().glob("*.json")} == before


@pytest.mark.parametrize("order", [[3, 2, 1], [1, 2, 3], [2, 1]])
def test_values_that_would_paint_other_regions_are_refused(order):
    dataset = SCHEMES["brats2023"].describe(label_based=False) | {"regions_class_order": order}
    with pytest.raises(UserError, match="would not paint its regions"):
        Settings(method="any").resolved(dataset, 3)
