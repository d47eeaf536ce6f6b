"""The names in `mmrl_tasks.common`, on which copies of the built-in tasks rely, stay as they were released."""

import runpy
from pathlib import Path

from mmrl import Task
from mmrl_tasks import common

FOLDER = Path(__file__).parent
DESCRIBE = runpy.run_path(str(FOLDER / "test_surface.py"))


def surface():
    lines = set()
    for name in common.__all__:
        value = getattr(common, name)
        if isinstance(value, type):
            options_of_every_task = set(DESCRIBE["of_section"](name, Task.Options))  # surface.txt holds these
            lines |= set(DESCRIBE["of_section"](name, value)) - options_of_every_task
        else:
            lines |= set(DESCRIBE["of_function"](name, value))
    return lines


def test_nothing_released_has_changed_and_nothing_is_public_by_accident():
    released = set((FOLDER / "tasks_common.txt").read_text().splitlines())
    assert sorted(released - surface()) == [], "copied tasks rely on these"
    assert sorted(surface() - released) == [], "make these private, or add them to tasks_common.txt"
