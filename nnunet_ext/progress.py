"""Progress bars, which appear only on a terminal."""

from collections.abc import Iterable

from rich.console import Console
from rich.progress import track


def progress[Item](
    items: Iterable[Item], description: str, total: int | None = None, *, show: bool = True
) -> Iterable[Item]:
    console = Console(stderr=True)
    if not (show and console.is_terminal):
        return items
    return track(items, description, total, console=console, transient=True)
