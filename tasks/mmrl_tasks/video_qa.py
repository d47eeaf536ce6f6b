"""Answer a question about a video."""

from typing import Literal

from mmrl_tasks.vqa import AnswerOptions, Vqa


class VideoQa(Vqa):
    class Options(AnswerOptions):
        kind: Literal["choice", "yes_no", "number", "math", "text", "class", "regression", "free_form"] | None = None
