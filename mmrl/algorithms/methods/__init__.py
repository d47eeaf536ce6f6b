"""One file for each optional method. The training loop knows them only through the hooks of `Method`."""

from mmrl.algorithms.method import Method
from mmrl.algorithms.methods.cold_start import ColdStart
from mmrl.algorithms.methods.difficulty_weights import DifficultyWeights
from mmrl.algorithms.methods.dynamic_sampling import DynamicSampling
from mmrl.algorithms.methods.length_shaping import LengthShaping
from mmrl.algorithms.methods.mask_truncated import MaskTruncated
from mmrl.algorithms.methods.replay import Replay
from mmrl.algorithms.methods.target_injection import TargetInjection
from mmrl.algorithms.methods.temporal import TemporalContrast
from mmrl.algorithms.methods.voting import MajorityVote
from mmrl.config.schema import Config

# Each hook is called in this order. Replay comes last, so that it stores the final advantages and loss masks.
METHODS: list[type[Method]] = [
    ColdStart,
    MajorityVote,
    TemporalContrast,
    TargetInjection,
    DynamicSampling,
    LengthShaping,
    DifficultyWeights,
    MaskTruncated,
    Replay,
]


def methods_of(config: Config) -> list[Method]:
    """Returns the methods that a stage's config turns on."""
    methods = [method_class(config) for method_class in METHODS]
    return [method for method in methods if method.is_on()]
