"""Under ZeRO, ranks must run equally many micro-batches, and a trained tower equally often in each."""

from collections import Counter
from collections.abc import Sequence

from PIL import Image

from mmrl.core.sample import IMAGE_MARKER, Message
from mmrl.distributed.cluster import Cluster
from mmrl.inference.sampling import Sampled
from mmrl.learner.packing import Distinct, Piece
from mmrl.models.policy import Policy


def padded(batches: Sequence[list[Piece]], policy: Policy, cluster: Cluster) -> list[list[Piece]]:
    by_rank = cluster.all_gather([sum(bool(piece.prompt.media_key) for piece in batch) for batch in batches])
    filler, result = _filler(policy), []
    for number in range(max(1, *map(len, by_rank))):
        media = [own[number] if number < len(own) else 0 for own in by_rank]
        batch = batches[number] if number < len(batches) else []
        missing = max(1, *media) - media[cluster.rank] if policy.family.limits.train_vision else not batch
        result.append([*batch, *[filler] * missing])
    return result


def _filler(policy: Policy) -> Piece:
    """A small image and one token, of which there are no copies, so that it weighs nothing."""
    prompt = policy.family.encode([Message("user", IMAGE_MARKER)], [Image.new("RGB", (64, 64))], [])
    sampled = Sampled((int(policy.bans.argmin()),), (0.0,), (True,), False)
    return Piece(prompt, [Distinct(sampled, Counter({0.0: 0}))], last=True, is_filler=True)
