"""Several watchers of one run."""

import threading
import time

from rankwise.live.watcher import Watcher
from rankwise.records.plan import WatchSettings
from tests.step_logs import Fault, Run, write


def test_a_launchs_command_and_metrics_work_while_a_follower_holds_the_lease(tmp_path):
    folder, sent, never = tmp_path / "run", tmp_path / "sent", threading.Event()
    (folder / "steps").mkdir(parents=True)
    of_launch = WatchSettings(
        str(folder), on_alert=f"cat >> {sent}", prometheus=str(tmp_path / "metrics"), is_of_a_launch=True
    )
    all_settings = (WatchSettings(str(folder), profile_budget=0, is_of_a_launch=False), of_launch, of_launch)
    watchers = [Watcher(settings, print).updates(never, has_parent=lambda: True) for settings in all_settings]
    for watcher in watchers:
        next(watcher)
    write(Run(faults=(Fault("loader", 0.025, range(200, 400), [2]),)), folder, time.time() - 47, ended=False)
    told = [len(next(watcher).changed) for watcher in watchers]
    for watcher in watchers:
        watcher.close()
    assert told == [1, 1, 0]
    assert len(sent.read_text().splitlines()) == 1
    assert any((tmp_path / "metrics").glob("*.prom"))
