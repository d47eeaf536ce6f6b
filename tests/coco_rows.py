"""Rows on real photos for the runs of random models, with a reward that differs between a group's completions."""

import json
import os
import zlib
from pathlib import Path

import mmrl
from helpers import converted, noise, write_rows

# A folder with annotations/instances_train2017.json and train2017/.
COCO = Path(os.environ["COCO"]).absolute() if os.environ.get("COCO") else None


@mmrl.register_reward("checksum")
def checksum(completion, sample, context):
    return zlib.crc32(completion.text.encode()) % 5 / 4


def detection_data(count):
    """Writes training rows and one held-out row, and returns the overrides that use them. Without COCO, it draws."""
    if COCO:
        annotations = COCO / "annotations/instances_train2017.json"
        rows, _ = converted("coco", f"annotations={annotations}", f"images={COCO / 'train2017'}")
    else:
        rows = []
        for seed in range(count + 1):
            noise(200, 150, seed).save(f"{seed}.png")
            rows.append(
                {"task": "detection", "images": [f"{seed}.png"], "answer": [{"label": "cup", "box": [8, 9, 90, 70]}]}
            )
    files = write_rows("train.jsonl", rows[:count]), write_rows("val.jsonl", rows[count : count + 1])
    rewards = json.dumps([{"name": "checksum"}])
    return f"data.train={files[0]}", f"data.eval={files[1]}", f"tasks.detection.rewards={rewards}"
