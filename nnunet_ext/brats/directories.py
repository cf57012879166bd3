"""What the directories around the cases say: test sets, cases without files, and patients."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from nnunet_ext.brats.archives import as_packed
from nnunet_ext.brats.names import (
    COHORT_NUMBER,
    MAX_VISITS,
    PATIENT_ID,
    folder_of,
    is_hidden,
    replace_numbers,
)

_TEST_WORD = re.compile(r"(test(ing)?|val(id(ation)?)?|h[oe]ld-?out)(set|data)?")
_TRAINING_WORD = re.compile(r"train(ing)?(set|data|val)?")


def _list_directories(path: Path, sources: Sequence[Path]) -> list[Path]:
    """The directories from the source of `path`, inclusive, down to its parent. An archive counts as one."""
    directory = Path(as_packed(folder_of(path)))
    roots = {root for source in sources for root in (source.absolute(), source.resolve())}
    chain = [*reversed(directory.parents), directory]
    return chain[next((index for index, each in enumerate(chain) if each in roots), len(chain)) :]


def find_test_cases(scan_paths: Mapping[str, Path], sources: Sequence[Path]) -> set[str]:
    """The cases whose innermost set name is that of a test or validation set, unless that is all of them."""
    chains = {case: _list_directories(path, sources) for case, path in scan_paths.items()}
    shared = set.intersection(*map(set, chains.values())) if chains else set()

    def is_test_case(case: str) -> bool:
        for name in [*(each.name for each in reversed(chains[case]) if each not in shared), case]:
            words = re.findall(r"h[oe]ld-?out|[a-z]+", re.sub(r"([a-z])([A-Z])", r"\1 \2", name).lower())
            if any(map(_TRAINING_WORD.fullmatch, words)):
                return False
            if any(map(_TEST_WORD.fullmatch, words)):
                return True
        return False

    test_cases = set(filter(is_test_case, chains))
    return test_cases if len(test_cases) < len(chains) else set()


def find_empty_case_directories(
    case_paths: Mapping[str, Path], listed_paths: Iterable[Path], sources: Sequence[Path]
) -> list[Path]:
    """Directories without any listed file that are named like a sibling case directory."""
    occupied = {
        each for path in listed_paths for pair in _map_unpacked_parents(path).items() for each in pair
    }
    case_names = {case.casefold() for case in case_paths}
    name_patterns: dict[Path, set[str]] = defaultdict(set)
    for case, path in case_paths.items():
        for directory in _list_directories(path, sources)[1:]:
            if directory.name.casefold() in case.casefold():
                parent = directory.parent
                on_disk = parent if parent.is_dir() else _map_unpacked_parents(path)[parent]
                name_patterns[on_disk].add(replace_numbers(directory.name))
    return sorted(
        sibling
        for parent, patterns in name_patterns.items()
        for sibling in parent.iterdir()
        if sibling.is_dir() and sibling not in occupied and not is_hidden(sibling.name)
        if sibling.name.casefold() not in case_names and replace_numbers(sibling.name) in patterns
    )


def _map_unpacked_parents(path: Path) -> dict[Path, Path]:
    """From each parent of `path` as users know it, perhaps within an archive, to its unpacked directory."""
    return dict(zip(Path(as_packed(path.absolute())).parents, path.absolute().parents, strict=False))


def find_patient_directories(case_paths: Mapping[str, Path], sources: Sequence[Path]) -> dict[str, Path]:
    """The directory of each case in a layout `PATIENT/VISIT`, where sibling patients differ in a number."""
    chains = {case: _list_directories(path, sources) for case, path in case_paths.items()}
    case_counts = Counter(directory for chain in chains.values() for directory in chain)
    pattern_counts = Counter((each.parent, replace_numbers(each.name)) for each in case_counts)

    def is_patient_directory(directory: Path) -> bool:
        return (
            1 < case_counts[directory] <= MAX_VISITS
            and pattern_counts[directory.parent, replace_numbers(directory.name)] > 1
            and not COHORT_NUMBER.search(directory.name)
        )

    return {
        case: directories[-1]
        for case, chain in chains.items()
        if not PATIENT_ID.match(case) and (directories := list(filter(is_patient_directory, chain[:-1])))
    }
