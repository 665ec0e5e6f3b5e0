"""Progress bars, which appear only for work that takes a while."""

from functools import partial

from tqdm import tqdm

with_progress = partial(tqdm, delay=2, leave=False)
