"""Writes the chat messages for a sample."""

import re
from dataclasses import replace
from random import Random

from mmrl.core.errors import UserError
from mmrl.core.group import Context
from mmrl.core.sample import IMAGE_MARKER, VIDEO_MARKER, Message, Sample
from mmrl.core.task import Task
from mmrl.data.source import check_markers

THINKING_INSTRUCTION = "Reason inside <think> </think>, then give only the final answer inside <answer> </answer>."
_LEADING_MEDIA = re.compile(rf"(?:(?:{IMAGE_MARKER}|{VIDEO_MARKER})\s*)*")


def compose(task: Task, sample: Sample, context: Context, rng: Random) -> list[Message]:
    """The task's prompt, then its instructions, with exactly one marker for each image and video."""
    options = context.options
    worded = sample
    if options.prompts:
        wording = rng.choice(options.prompts) if context.training else options.prompts[0]
        question = _LEADING_MEDIA.sub("", sample.question, count=1)
        worded = replace(
            sample, question=sample.question.removesuffix(question) + wording.replace("{question}", question)
        )
    prompt = task.prompt(worded, context)
    messages = [Message("user", prompt)] if isinstance(prompt, str) else list(prompt)
    if not messages or messages[-1].role != "user":
        raise UserError("the last of `messages` must be the user's; the expected reply goes in `answer`")
    asks = sample.question or sample.messages or sample.system or options.instruction
    if not asks and (type(task).prompt is Task.prompt or not messages[-1].content):
        others = f"; its other fields are {', '.join(sample.extra)}" if sample.extra else ""
        raise UserError(f"the row has no `question` or `messages`{others}")
    instruction = task.instruction(sample, context) if options.instruction is None else options.instruction
    lines = messages[-1].content, instruction, THINKING_INSTRUCTION if options.thinking else ""
    messages[-1] = Message("user", "\n".join(filter(None, lines)))
    if sample.system and messages[0].role != "system":
        messages.insert(0, Message("system", sample.system))
    return _with_markers(messages, sample)


def _with_markers(messages: list[Message], sample: Sample) -> list[Message]:
    first = next(number for number, message in enumerate(messages) if message.role == "user")
    for marker, media in [(VIDEO_MARKER, sample.videos), (IMAGE_MARKER, sample.images)]:
        markers = sum(message.content.count(marker) for message in messages)
        check_markers(markers, marker, len(media))
        if not markers:
            messages[first] = Message("user", marker * len(media) + messages[first].content)
    return messages
