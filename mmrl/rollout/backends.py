"""Picks the sampler."""

from mmrl.config.schema import Config
from mmrl.distributed.cluster import Cluster
from mmrl.errors import UserError, is_installed
from mmrl.inference.native.sampler import NativeSampler
from mmrl.inference.sampling import Sampler
from mmrl.models.family import Family
from mmrl.models.policy import Policy
from mmrl.reporting.console import notice
from mmrl.rollout.colocated import ColocatedRollout
from mmrl.rollout.generic import GenericRollout
from mmrl.rollout.remote import RemoteRollout


def pick_backend(config: Config, family: Family, on_a_gpu: bool) -> str:
    if config.rollout.backend != "auto":
        return config.rollout.backend
    if not on_a_gpu or not is_installed("vllm"):
        return "builtin"
    try:
        family.check_for_vllm()
    except UserError as error:
        notice(f"Using the built-in rollout, because {error}")
        return "builtin"
    return "vllm"


def make_sampler(backend: str, policy: Policy, config: Config, cluster: Cluster) -> Sampler:
    if backend != "builtin":
        return (ColocatedRollout if backend == "vllm" else RemoteRollout)(policy, config, cluster)
    if policy.shares_prompts:
        return NativeSampler(policy, config.rollout.batch_size, config.train.micro_batch_tokens)
    return GenericRollout(policy)
