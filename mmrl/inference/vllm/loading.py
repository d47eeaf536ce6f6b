"""Teaches vLLM to start without weights, to refuse an update that lacks some, and to keep a low temperature."""

# vLLM's classes have no types here.
# mypy: disable-error-code="misc"

import logging
from typing import Any

import torch
import vllm.sampling_params
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader


class _EmptyLoader(DummyModelLoader):
    """vLLM's own "dummy" also scrambles buffers that no update restores, such as the pixels' normalisation."""

    @torch.no_grad()
    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        for weight in model.parameters():
            weight.zero_()


def _refuse_missing_weights(record: logging.LogRecord) -> bool:
    if "not loaded" in str(record.msg):
        raise ValueError(f"vLLM: {record.getMessage()}")
    return True


register_model_loader("mmrl")(_EmptyLoader)
# vLLM would raise a temperature below 0.01 to that, for fear of overflow. Ours are at least 0.001, which is safe in
# the fp32 that it samples in.
vllm.sampling_params._MAX_TEMP = 0.0
_RELOAD = "vllm.model_executor.model_loader.reload"
logging.getLogger(f"{_RELOAD}.inplace").addFilter(_refuse_missing_weights)
# These come at every step: for layers that have only buffers, and for the CPU's threads.
logging.getLogger(f"{_RELOAD}.layerwise").addFilter(lambda record: "Failed to load weights" not in str(record.msg))
logging.getLogger("vllm.v1.worker.cpu_worker").addFilter(lambda record: "set_num_threads" not in str(record.msg))
