"""A sweep's progress: a live display in a terminal, and a periodic line in a log file."""

import time
from datetime import timedelta

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from mehpan_ray.tuning.schedule import Schedule
from mehpan_ray.tuning.space import MAX_TRIAL_COUNT

LOG_INTERVAL_SECONDS = 30


class ProgressDisplay(Live):
    def __init__(self, schedule: Schedule, console: Console) -> None:
        super().__init__(console=console, auto_refresh=False, transient=True)
        self.schedule = schedule
        self.start_time = self.log_time = time.monotonic()

    def show_progress(self, remaining_seconds: float | None) -> None:
        schedule = self.schedule
        table = Table.grid(padding=(0, 2))
        finished_job_count = job_count = 0
        for model in schedule.space.models:
            searches = [schedule.searches[model, part] for part in schedule.splits.searches]
            finished_trial_count = sum(len(search.results) for search in searches)
            trial_count = sum(search.trial_count for search in searches)
            if trial_count >= MAX_TRIAL_COUNT:  # a time budget will end the search
                trial_count = sum(len(search.asked_keys) for search in searches)
            fit_parts = [part for search in searches for part in schedule.list_fit_parts(model, search.part)]
            finished_fit_count = sum(bool(schedule.get_fit_result(model, part)) for part in fit_parts)
            fit_count = len(fit_parts)
            table.add_row(
                model,
                ProgressBar(trial_count + fit_count, finished_trial_count + finished_fit_count, width=16),
                f"trials {finished_trial_count}/{trial_count}" if trial_count else "",
                f"fits {finished_fit_count}/{fit_count}",
                self._format_model_status(model),
            )
            finished_job_count += finished_trial_count + finished_fit_count
            job_count += trial_count + fit_count
        now = time.monotonic()
        remaining = "unknown time" if remaining_seconds is None else f"about {format_duration(remaining_seconds)}"
        status = (
            f"{finished_job_count} of {job_count} done, {len(schedule.running_jobs)} running; "
            f"{format_duration(now - self.start_time)} elapsed, {remaining} left"
        )
        if self.console.is_terminal or self.console.is_jupyter:
            self.update(Group(table, status), refresh=True)
        elif now - self.log_time >= LOG_INTERVAL_SECONDS:
            self.log_time = now
            self.console.print(status)

    def _format_model_status(self, model: str) -> str:
        if model in self.schedule.abort_causes:
            return "aborted"
        best_result = self.schedule.get_final_search(model).best_result
        return f"best loss {best_result.score:.4f}" if best_result else ""


def format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds))).removeprefix("0:")
