"""The four MRI sequences, and the names that they go by."""

import re
from collections.abc import Mapping, Sequence

from nnunet_ext.errors import UserError

T1, T1CE, T2, FLAIR = SEQUENCES = ("T1", "T1ce", "T2", "FLAIR")

GAP = r"[-_. ]?"
SPELLINGS = {
    T1: rf"t1(?:{GAP}(?:n|w|pre|native|weighted))?",
    T1CE: rf"t1w?{GAP}(?:ce|\+?c\+?|gd|gado?|km|post(?:{GAP}contrast)?|contrast)|ce?t1w?|ce(?:-[a-z]+)?_t1w",
    T2: rf"t2(?:{GAP}(?:w|weighted))?",
    FLAIR: rf"(?:t2w?{GAP})?fla(?:ir)?|t2{GAP}f",
}


def sequence_named(name: str) -> str | None:
    """The sequence that a channel name stands for: "t1gd" gives "T1ce"."""
    return next((s for s, pattern in SPELLINGS.items() if re.fullmatch(pattern, name.strip(), re.I)), None)


def channels_of(sequences: Sequence[str], channel_names: Mapping[str, str], setting: str) -> tuple[int, ...]:
    """Where `sequences` lie among a dataset.json's channels. `setting` is the way out if names fail."""
    channels = []
    for sequence in sequences:
        found = [int(index) for index, name in channel_names.items() if sequence_named(name) == sequence]
        if len(found) != 1:
            raise UserError(
                f"the channel names {list(channel_names.values())} hold {sequence} {len(found)} times, not "
                f"once. Give the channel numbers with `nnunet-ext configure --set {setting}`."
            )
        channels += found
    return tuple(channels)
