"""Follows a running job: raises its alerts, asks for its profiles, and keeps its snapshot and its metrics current.

`rankwise watch DIR` runs it in its own process. A launch starts it as `python -m rankwise.live.watcher`.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from rankwise.analysis.results import Alert
from rankwise.core.errors import RankwiseError
from rankwise.core.files import atomic
from rankwise.core.text import printable
from rankwise.live import metrics
from rankwise.live.alerts import Found
from rankwise.live.follower import Follower
from rankwise.live.notify import Notifier
from rankwise.live.profiling import Profiling
from rankwise.live.snapshot import Snapshot, read_alerts, read_snapshot, save_alerts, save_snapshot, take_snapshot
from rankwise.live.view import alert_news
from rankwise.records.plan import WatchSettings
from rankwise.records.watch_folder import Lease, is_first_to_tell

POLL_S = 0.5
_MOST_BUSY_SHARE = 0.5  # of a core. For a very large job, it looks less often
_SNAPSHOT_S, _METRICS_S = 2.0, 5.0
# An alert waits for its profile for this long, or this many steps, and is then raised from the records alone.
_HOLD_S, _HOLD_STEPS = 30.0, 20
_RESTART_S = 60.0  # how long a job that has failed or fallen silent is given to start again
_LAST_RECORDS_S, _LAST_ANALYSIS_S = 3.0, 120.0


class Update(NamedTuple):
    snapshot: Snapshot | None
    changed: list[Alert]  # that were raised or closed since the last


class Watcher:
    def __init__(self, settings: WatchSettings, complain: Callable[[str], None]) -> None:
        self._settings, self._folder, self._complain = settings, Path(settings.folder), complain
        self._lease = Lease(self._folder, is_follower=not settings.is_of_a_launch)
        self._notifier = Notifier(settings.on_alert, complain) if settings.on_alert else None
        self._follower: Follower | None = None
        self._profiling: Profiling | None = None
        self._snapshot: Snapshot | None = None
        self._raised = read_alerts(self._folder)
        self._told = {alert.id: alert.status for alert in self._raised}
        self._held_since: dict[str, float] = {}
        self._saved: list[Alert] | None = None
        self._snapshot_due = self._metrics_due = 0.0
        self._has_complained = False
        self._is_leading = False
        self._turns = 0

    def updates(
        self, job_is_over: threading.Event | None = None, has_parent: Callable[[], bool] = bool
    ) -> Iterator[Update]:
        """Until the job is over. While `has_parent` is true, a launch will say when that is."""
        job_is_over = job_is_over or threading.Event()
        try:
            while not job_is_over.is_set():
                began = time.monotonic()
                yield self._turn()
                if not has_parent() and self._has_job_ended():
                    break
                job_is_over.wait(max(POLL_S, (time.monotonic() - began) * (1 / _MOST_BUSY_SHARE - 1)))
            yield self._finish()
        finally:
            if self._profiling and self._is_leading:
                self._profiling.stop()
            self._lease.release()
            if self._notifier:
                self._notifier.close()

    def _turn(self) -> Update:
        self._is_leading = self._lease.hold()
        if not self._is_leading and self._turns == 0:  # it is known to be ours only at the second look
            time.sleep(0.1)
            self._is_leading = self._lease.hold()
        self._turns += 1
        if self._is_leading or not self._lease.is_taken:
            self._work()
        else:  # another watcher does the work
            self._follower = self._profiling = None
            self._raised = read_alerts(self._folder)
            self._snapshot = read_snapshot(self._folder) or self._snapshot
        return self._update()

    def _work(self) -> None:
        """Without the lease, as in a folder that it cannot write to, it only reads."""
        if self._follower is None or self._profiling is None:
            self._follower = Follower(self._folder, self._settings.stall_timeout_s)
            self._profiling = Profiling(self._follower, self._settings.profile_budget)
            self._raised = read_alerts(self._folder) or self._raised
        follower = self._follower
        follower.catch_up(keep_alive=self._lease.hold if self._is_leading else bool)
        found = follower.found(self._raised)
        if self._is_leading:
            self._profiling.advance(found)
            found = follower.found(self._raised)
        self._publish(follower, [item for item in found if not self._is_held_back(item)])

    def _is_held_back(self, found: Found) -> bool:
        assert self._follower and self._profiling
        if not (found.wants_profile and self._is_leading and self._profiling.activity) or found.alert.id in self._told:
            return False
        waited_s = time.monotonic() - self._held_since.setdefault(found.alert.id, time.monotonic())
        recent = self._follower.story.recent
        return waited_s < max(_HOLD_S, _HOLD_STEPS * recent[-1].length_s if recent else 0)

    def _publish(self, follower: Follower, found: list[Found]) -> None:
        assert self._profiling
        alerts = [item.alert for item in found]
        has_news = _outline(alerts) != _outline(self._raised)
        self._raised = alerts
        if not (has_news or follower.is_finished or time.monotonic() >= self._snapshot_due):
            return
        self._snapshot_due = time.monotonic() + _SNAPSHOT_S
        self._snapshot = take_snapshot(follower, found, "" if follower.is_finished else self._profiling.activity)
        if not self._is_leading:
            return
        try:
            # Only news rewrites the file while the job runs, so that following it shows each alert few times.
            if self._saved is None or _outline(alerts) != _outline(self._saved) or follower.is_finished:
                save_alerts(self._folder, alerts)
                self._saved = alerts
            save_snapshot(self._folder, self._snapshot)
        except RankwiseError as error:
            self._complain_once(error)

    def _complain_once(self, error: RankwiseError) -> None:
        if not self._has_complained:
            self._has_complained = True
            self._complain(f"{error} The job and the watcher go on.")

    def _update(self) -> Update:
        changed = [alert for alert in self._raised if self._told.get(alert.id) != alert.status]
        ours = [alert for alert in changed if self._is_ours_to_tell(alert)]
        if self._notifier:
            for alert in ours:
                if alert.id not in self._told:
                    self._notifier.send(alert)
        self._told |= {alert.id: alert.status for alert in changed}
        self._write_metrics()
        return Update(self._snapshot, ours)

    def _is_ours_to_tell(self, alert: Alert) -> bool:
        """Each host of a launch has the same command, which must run once, even if a follower holds the lease."""
        if not self._settings.is_of_a_launch:
            return True
        try:
            return is_first_to_tell(self._folder, f"{alert.id} {alert.status if alert.id in self._told else 'new'}")
        except OSError:
            return self._is_leading

    def _write_metrics(self) -> None:
        snapshot, place = self._snapshot, self._settings.prometheus
        if not (snapshot and place and (snapshot.is_final or time.monotonic() >= self._metrics_due)):
            return
        self._metrics_due = time.monotonic() + _METRICS_S
        try:
            if self._is_leading or not self._settings.is_of_a_launch or self._lease.is_a_followers:
                with atomic(Path(place, metrics.file_name(self._folder.name))) as file:
                    file.write(metrics.exposition(snapshot, self._folder.name).encode(errors="replace"))
        except RankwiseError as error:
            self._complain_once(error)

    def _has_job_ended(self) -> bool:
        if self._follower is None:
            return bool(self._snapshot and self._snapshot.is_final)
        beats = self._follower.heartbeats
        return self._follower.state == "ended" or bool(beats and beats.quiet_s > _RESTART_S)

    def _finish(self) -> Update:
        if self._follower is None and self._settings.is_of_a_launch:
            deadline = time.monotonic() + 2 * _LAST_RECORDS_S  # the holder may be about to finish, or to leave
            while time.monotonic() < deadline and self._follower is None and not self._has_job_ended():
                time.sleep(POLL_S / 2)
                self._turn()
        follower, profiling = self._follower, self._profiling
        if follower is None or profiling is None:
            return self._update()
        deadline = time.monotonic() + _LAST_RECORDS_S
        while follower.heartbeats and follower.state == "running" and time.monotonic() < deadline:
            time.sleep(POLL_S / 5)
            follower.catch_up()
        beats = follower.heartbeats
        if follower.state == "running" and beats and beats.quiet_s < _LAST_RECORDS_S - 1:
            return self._update()  # only this host's part is over, and another watcher takes over
        follower.finish()
        deadline = time.monotonic() + _LAST_ANALYSIS_S
        while self._is_leading and follower.undiagnosed() and time.monotonic() < deadline:
            profiling.analyse()
            self._lease.hold()
            time.sleep(POLL_S / 5)
        self._publish(follower, follower.found(self._raised))
        return self._update()


def _outline(alerts: list[Alert]) -> list[tuple[object, ...]]:
    """What makes a change of an alert news. Its figures move with every step."""
    return [(alert.id, alert.status, alert.kind, alert.ranks, alert.cause, alert.profile) for alert in alerts]


def main() -> None:
    """The launch writes a line to its standard input when the job is over. If the launch dies, the input just ends."""

    def say(message: str) -> None:
        with suppress(OSError):
            print(f"rankwise: {printable(message)}", file=sys.stderr, flush=True)

    def listen() -> None:
        if os.read(0, 1):
            job_is_over.set()

    job_is_over = threading.Event()
    listener = threading.Thread(target=listen, daemon=True)
    listener.start()
    try:
        for update in Watcher(WatchSettings.from_text(sys.argv[1]), say).updates(job_is_over, listener.is_alive):
            for alert in update.changed:
                say(alert_news(alert))
    except Exception as error:
        say(f"The watcher has stopped ({error!r}). The job goes on, and rankwise watch on its folder takes over.")


if __name__ == "__main__":
    main()
