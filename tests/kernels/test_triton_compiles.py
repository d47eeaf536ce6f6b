"""Compiles the kernels for real cards. That needs a process without the interpreter, so this file is also a script."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest


def compile_all():
    import triton
    from triton.backends.compiler import GPUTarget

    from mmrl_kernels.triton_softmax import BLOCK, WARPS, gradient_kernel, statistics_kernel

    inputs = {"logits": "*fp32", "ids": "*i64", "early": "*i8", "bans": "*i8"}
    outputs = [
        (statistics_kernel, {"found": "*fp32"}),
        (gradient_kernel, {"scalars": "*fp32", "d_logits": "*bf16"}),
        (gradient_kernel, {"scalars": "*fp32", "d_logits": "*fp32"}),
    ]
    for capability, card in [(80, "sm_80"), (90, "sm_90a")]:
        for vocabulary in 151_936, 32_003:
            for kernel, own in outputs:
                constants = {"VOCABULARY": vocabulary, "BLOCK": BLOCK}
                signature = inputs | own | {"inverse_temperature": "fp32"} | dict.fromkeys(constants, "constexpr")
                aligned = {(number,): [["tt.divisibility", 16]] for number in range(len(inputs | own))}
                source = triton.compiler.ASTSource(kernel, signature, constexprs=constants, attrs=aligned)
                built = triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": WARPS})
                Path("kernel.ptx").write_text(built.asm["ptx"])
                command = [triton.knobs.nvidia.ptxas.path, "-v", "--gpu-name", card, "kernel.ptx"]
                yield subprocess.run(command, capture_output=True, text=True, check=True).stderr


def test_kernels_compile_for_a100_and_h100_without_spills(tmp_path):
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    result = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    spills = [re.findall(r"(\d+) bytes spill", report) for report in json.loads(result.stdout)]
    assert spills == [["0", "0"]] * 12


if __name__ == "__main__":
    print(json.dumps(list(compile_all())))
