"""verl's Parquet files, and V-Triune's, which add a verifier and its weights to each row."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mmrl import Row, Sample, UserError
from mmrl_recipes._boxes import parse_numbers, round_coordinates
from mmrl_recipes._headers import stored_shape, upright_size
from mmrl_recipes._records import QA_TASKS, convert_files, task_and_answer


def verl(
    path: Path, media: Path | None = None, task: str | None = None, bare_question: bool = False
) -> Iterator[Sample | UserError]:
    """Reads rows of `prompt` and `reward_model`.

    `bare_question` takes `extra_info.question` in place of a prompt that was written for another trainer's format.
    """

    def convert(row: Row) -> dict[str, Any]:
        reward_model = row.require("reward_model")
        extra_info = row.get("extra_info") or {}
        fields: dict[str, Any] = {
            "id": extra_info.get("id", extra_info.get("index")),
            "source": row.get("data_source"),
            "images": row.get("images"),
            "videos": row.get("videos"),
        }
        if bare_question:
            fields["question"] = extra_info["question"]
        else:
            fields["messages"] = row.require("prompt")
        row_task = "detection" if reward_model.get("verifier") == "detection" else None
        fields |= task_and_answer(reward_model["ground_truth"], task or row_task, has_video=bool(fields["videos"]))
        fields["verifier"] = _weights(reward_model)

        if reward_model.get("style") == "model" and not task and isinstance(fields["answer"], str):
            # A sentence meant for a judge: its yes or no can be verified, and otherwise its words can be compared.
            verdict = re.match(r"(yes|no)[,.]", fields["answer"], re.IGNORECASE)
            if verdict:
                fields["answer"] = verdict[1]
            else:
                fields["task"] = "video_qa"
                fields["verifier"]["kind"] = "free_form"
        elif fields["task"] in QA_TASKS:
            fields["verifier"]["tolerance"] = 0  # verl's verifiers compare numbers exactly

        verifier_settings = reward_model.get("verifier_parm") or {}
        if verifier_settings.get("det_verifier_normalized") and fields["task"] in ("detection", "grounding"):
            folder = path if path.is_dir() else path.parent
            fields["answer"] = _in_pixels(fields["answer"], Sample.from_row(fields, media or folder))
        return fields

    return convert_files(path, media, convert)


def _weights(reward_model: Mapping[str, Any]) -> dict[str, Any]:
    """Returns V-Triune's weights of a row under mmrl's names for them."""
    options = {}
    for part in ["accuracy", "format"]:
        weight = reward_model.get(f"{part}_ratio")
        if weight is not None:
            options[f"{part}_weight"] = weight
    return options


def _in_pixels(answer: Any, sample: Sample) -> Any:
    """Converts a label whose boxes V-Triune stores from 0 to 1000."""
    stored_size, orientation = stored_shape(sample.images[0])
    width, height = upright_size(stored_size, orientation)

    def scaled(box: Any) -> list[float]:
        x1, y1, x2, y2 = parse_numbers(box, 4)
        return round_coordinates([x1 * width / 1000, y1 * height / 1000, x2 * width / 1000, y2 * height / 1000])

    if sample.task == "grounding":
        return scaled(answer)
    return [item | {"box": scaled(item["box"])} for item in answer]
