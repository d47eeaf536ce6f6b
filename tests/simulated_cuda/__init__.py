"""Runs the CUDA branches on a CPU, with real numbers, and enforces CUDA's rules: `make test-simulated-cuda`.

Each storage is tagged as lying on the host or on the device, and `tensor.device` follows the tag. It raises on mixed
devices, on a wait inside a graph's capture, and on the replay of a graph that reads freed memory.

It is a rehearsal, and no run on a GPU. It cannot see races, streams, speed, NCCL, DeepSpeed, vLLM, waits inside
torch's C++ operators, or other libraries' CUDA kernels. It patches torch for the whole process.
"""
