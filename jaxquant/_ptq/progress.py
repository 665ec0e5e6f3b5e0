"""Progress bars, which appear only for work that takes a while."""

import threading
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm

DELAY = 2.0

T = TypeVar("T")


def with_progress(steps: Iterable[T], label: str, unit: str) -> Iterator[T]:
    with tqdm(steps, label, unit=unit, delay=DELAY, leave=False) as bar:
        # tqdm draws only after a step, and the first may take minutes.
        (timer := threading.Timer(DELAY, bar.update, [0])).daemon = True
        timer.start()
        try:
            for step in steps:
                yield step
                bar.update()
        finally:
            timer.cancel()
