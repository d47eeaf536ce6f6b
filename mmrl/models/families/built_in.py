"""Lists the families that mmrl ships. They need no entry point, so they also work from a plain source tree."""

from mmrl.models.families.gemma3 import Gemma3
from mmrl.models.families.gemma4 import Gemma4
from mmrl.models.families.gemma4_unified import Gemma4Unified
from mmrl.models.families.internvl import InternVL
from mmrl.models.families.qwen2_5_vl import Qwen25VL
from mmrl.models.families.qwen2_vl import Qwen2VL
from mmrl.models.families.qwen3_5 import Qwen35, Qwen35Moe
from mmrl.models.families.qwen3_vl import Qwen3VL, Qwen3VLMoe
from mmrl.models.families.smolvlm import SmolVLM, SmolVLM2
from mmrl.models.sharing_family import SharingFamily

BUILT_IN: list[type[SharingFamily]] = [
    Gemma3,
    Gemma4,
    Gemma4Unified,
    InternVL,
    Qwen2VL,
    Qwen25VL,
    Qwen3VL,
    Qwen3VLMoe,
    Qwen35,
    Qwen35Moe,
    SmolVLM,
    SmolVLM2,
]
