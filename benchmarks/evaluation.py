"""Times an evaluation with the sampler's batch kept full, and with 32 rows at a time: python benchmarks/evaluation.py

SmolVLM-256M describes generated scenes, which gives answers of very unequal lengths, and then counts their shapes.
"""

import tempfile
import time
from unittest.mock import patch

import mmrl
from mmrl.inference.native.decoders import SharingDecoder

ROWS = 192
WORKS = {
    "descriptions": ["rollout.max_new_tokens=192", "tasks.counting.instruction='Say what else you see.'"],
    "counts": ["rollout.max_new_tokens=4"],
}


def measure(overrides, most_batches):
    """Returns the seconds, and the number of decoding passes."""
    shared = "model.max_pixels=65536", f"data.eval.0.recipe.count={ROWS}"
    with tempfile.TemporaryDirectory() as folder:
        trainer = mmrl.Trainer(mmrl.load_config("counting", [*shared, *overrides, f"output={folder}"]))
        with (
            patch("mmrl.rollout.ahead._MOST_BATCHES", most_batches),
            patch.object(SharingDecoder, "decode", autospec=True, side_effect=SharingDecoder.decode) as decode,
        ):
            start = time.perf_counter()
            trainer.evaluate()
            return time.perf_counter() - start, decode.call_count


if __name__ == "__main__":
    for work, overrides in WORKS.items():
        for name, most_batches in {"32 rows at a time": 1, "kept full": ROWS}.items():
            seconds, passes = measure(overrides, most_batches)
            print(f"{work}, {name}: {seconds:.1f} s, {passes} passes", flush=True)
