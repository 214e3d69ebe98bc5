"""The one progress bar."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec


@contextmanager
def progress(title: str, total: float, shown: bool = True) -> Iterator[Callable[..., None]]:
    """A bar, in a terminal or a notebook. Yields the function that moves it on, and can retitle it."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    # In a notebook Rich draws with ipywidgets, and without them it warns at every refresh.
    if not (shown and (find_spec("ipywidgets") if console.is_jupyter else console.is_terminal)):
        yield lambda step=1, title=None: None
        return
    with Progress(console=console, refresh_per_second=2, transient=True) as bar:
        task = bar.add_task(title, total=total)
        yield lambda step=1, title=None: bar.update(task, advance=step, description=title)
