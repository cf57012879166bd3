"""Finds checkpoints. As in nnU-Net, a name stands for the `.safetensors` file and the `.pth` file alike."""

from pathlib import Path

from nnunet_ext.plugin.versions import CHECKPOINT_SUFFIX, CHECKPOINT_SUFFIXES

FINAL, LATEST = f"checkpoint_final{CHECKPOINT_SUFFIX}", f"checkpoint_latest{CHECKPOINT_SUFFIX}"


def resolve_checkpoint(path: Path) -> Path:
    """`path` if it exists, else the same checkpoint in the other format if that exists, else `path`."""
    return next(filter(Path.is_file, [path, *list_other_formats(path)]), path)


def list_other_formats(path: Path) -> list[Path]:
    if path.suffix not in CHECKPOINT_SUFFIXES:
        return []
    return [path.with_suffix(suffix) for suffix in CHECKPOINT_SUFFIXES if suffix != path.suffix]


def list_checkpoints(fold_directory: Path) -> list[Path]:
    return sorted(path for path in fold_directory.glob("checkpoint_*") if path.suffix in CHECKPOINT_SUFFIXES)
