"""verl's Parquet files, and V-Triune's, which add a verifier and its weights to each row."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mmrl import Row, Sample, UserError
from mmrl_recipes._boxes import numbers, tidy
from mmrl_recipes._headers import stored_shape
from mmrl_recipes._records import convert_files, task_and_answer


def verl(
    path: Path, media: Path | None = None, task: str | None = None, bare_question: bool = False
) -> Iterator[Sample | UserError]:
    """`bare_question` takes `extra_info.question` in place of a prompt written for another trainer's format."""

    def convert(row: Row) -> dict[str, Any]:
        reward, info = row.require("reward_model"), row.get("extra_info") or {}
        fields: dict[str, Any] = {"id": info.get("id", info.get("index")), "source": row.get("data_source")}
        fields |= {"images": row.get("images"), "videos": row.get("videos")}
        fields |= {"question": info["question"]} if bare_question else {"messages": row.require("prompt")}
        named = task or ("detection" if reward.get("verifier") == "detection" else None)
        fields |= task_and_answer(reward["ground_truth"], named, bool(row.get("videos")))
        weights = {f"{part}_weight": reward.get(f"{part}_ratio") for part in ("accuracy", "format")}
        fields["verifier"] = {name: weight for name, weight in weights.items() if weight is not None}
        if reward.get("style") == "model" and not task and isinstance(fields["answer"], str):
            # A sentence meant for a judge: its yes or no can be verified, and otherwise its words can be compared.
            verdict = re.match(r"(yes|no)[,.]", fields["answer"], re.IGNORECASE)
            fields |= {"answer": verdict[1]} if verdict else {"task": "video_qa"}
            fields["verifier"] |= {} if verdict else {"kind": "free_form"}
        elif fields["task"] in ("vqa", "video_qa"):
            fields["verifier"]["tolerance"] = 0  # verl's verifiers compare numbers exactly
        if (reward.get("verifier_parm") or {}).get("det_verifier_normalized") and fields["task"] in (
            "detection",
            "grounding",
        ):
            fields["answer"] = _in_pixels(
                fields["answer"], Sample.from_row(fields, media or (path if path.is_dir() else path.parent))
            )
        return fields

    return convert_files(path, media, convert)


def _in_pixels(answer: Any, sample: Sample) -> Any:
    """V-Triune stores these boxes from 0 to 1000."""
    size, orientation = stored_shape(sample.images[0])
    sides = 2 * (size[::-1] if orientation > 4 else size)

    def scaled(box: Any) -> list[float]:
        return tidy(value * side / 1000 for value, side in zip(numbers(box, 4), sides, strict=True))

    return scaled(answer) if sample.task == "grounding" else [each | {"box": scaled(each["box"])} for each in answer]
