from types import SimpleNamespace

import pytest

from damacy.engine import pace


@pytest.mark.parametrize(
    ("step", "next_is_ready", "pause"),
    [(1.0, True, 0.005), (0.016, True, 0.002), (0.004, True, None), (1.0, False, None)],
)
def test_stages_pause_only_after_a_long_step_that_they_kept_ahead_of(
    monkeypatch, step, next_is_ready, pause
):
    now, sleeps = [100.0], []
    clock = SimpleNamespace(monotonic=lambda: now[0], sleep=sleeps.append)
    monkeypatch.setattr(pace, "time", clock)
    stages = pace.Pace()
    stages.end_step(True)  # the first pop follows no step
    stages.pause_if_asked()
    stages.start_step()
    now[0] += step
    stages.end_step(next_is_ready)
    stages.pause_if_asked()
    now[0] += 0.01
    stages.pause_if_asked()
    assert sleeps == ([pytest.approx(pause)] if pause else [])
