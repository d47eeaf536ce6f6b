"""LLaVA's conversations, which VLM-R1 also uses."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mmrl import Row, Sample, UserError
from mmrl_recipes._records import convert_files, task_and_answer

_ROLES = {"human": "user", "user": "user", "gpt": "assistant", "assistant": "assistant", "system": "system"}
# VLM-R1 names each row's reward in `accu_reward_method`. These names tell a task, or a kind of answer.
_TASKS = dict.fromkeys(["map", "od_ap", "od_ap50", "odLength", "weighted_sum"], "detection")
_KINDS = {"mcq": "choice", "yes_no": "yes_no", "math": "math"}


def conversations(path: Path, media: Path | None = None, task: str | None = None) -> Iterator[Sample | UserError]:
    """Yields a row for each conversation. The last reply is the label, and the turns before it are the prompt."""

    def convert(row: Row) -> dict[str, Any]:
        *turns, reply = row.require("conversations")
        if not turns or _ROLES[reply["from"]] != "assistant":
            raise UserError("the conversation should end with the assistant's reply, which becomes the label")
        messages = [{"role": _ROLES[turn["from"]], "content": turn["value"]} for turn in turns]
        fields: dict[str, Any] = {
            "id": row.get("id"),
            "images": row.get("image") or row.get("images"),
            "videos": row.get("video") or row.get("videos"),
        }
        if len(messages) > 1:
            fields["messages"] = messages
        else:
            fields["question"] = messages[0]["content"]
        method = str(row.get("accu_reward_method"))
        fields |= task_and_answer(reply["value"], task or _TASKS.get(method), has_video=bool(fields["videos"]))
        if method in _KINDS and "qa" in fields["task"]:
            fields["verifier"] = {"kind": _KINDS[method]}
        return fields

    return convert_files(path, media, convert)
