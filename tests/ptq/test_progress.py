"""Progress bars."""

import io
import threading

from jaxquant._ptq import progress


def test_a_bar_shows_before_its_first_step_ends(monkeypatch):
    class Terminal(io.StringIO):
        def write(self, text):
            if "0/2" in text:
                shown.set()

    shown = threading.Event()
    monkeypatch.setattr(progress, "DELAY", 0.2)
    monkeypatch.setattr("sys.stderr", Terminal())
    assert [shown.wait(30) for _ in progress.with_progress("ab", "Working", "")] == [True, True]
