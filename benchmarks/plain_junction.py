"""The junction as a task of one's own, which gets no preset."""

from reticent.config.task_settings import JunctionSettings
from reticent.tasks.junction import Junction


def make_task() -> Junction:
    return Junction(JunctionSettings(reward_version=2))
