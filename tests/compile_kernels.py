"""Compile every Triton kernel that the wrappers can launch, with no GPU: `python tests/compile_kernels.py 90`.

Prints each kernel's register count and the instructions per state update in its inner loop, and fails on a spill.
"""

import itertools
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

sys.path.insert(0, str(Path(__file__).parent.parent))
import scan

CUOBJDUMP = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "cuobjdump"
POINTER_TYPES = {torch.float32: "*fp32", torch.bfloat16: "*bf16", torch.float16: "*fp16"}
spilled_bytes = {}


def compile_kernel(kernel, program_count, *arguments, num_warps=1):
    signature, constants, alignment_attributes = {}, {}, {}
    for index, (parameter, value) in enumerate(zip(kernel.params, arguments, strict=True)):
        if parameter.is_constexpr or value is None:
            signature[parameter.name] = "constexpr"
            constants[parameter.name] = value
        elif torch.is_tensor(value):
            signature[parameter.name] = POINTER_TYPES[value.dtype]
            alignment_attributes[index,] = [["tt.divisibility", 16]]
        else:
            signature[parameter.name] = "i32"
    name = f"{kernel.__name__} {arguments[0].dtype} {constants}"
    if name in spilled_bytes:
        return
    target = GPUTarget("cuda", int(sys.argv[1]), 32)
    options = {"num_warps": num_warps, "enable_fp_fusion": True}
    compiled = triton.compile(ASTSource(kernel, signature, constants, alignment_attributes), target, options)
    assert not re.search(r"\b(atom|red)\.", compiled.asm["ptx"]), f"{name} uses atomics"
    with tempfile.NamedTemporaryFile() as cubin:
        Path(cubin.name).write_bytes(compiled.asm["cubin"])
        listing = subprocess.check_output([CUOBJDUMP, "-res-usage", "-sass", cubin.name], text=True)
    register_count, spilled_bytes[name] = map(int, re.search(r"REG:(\d+) STACK:(\d+)", listing).groups())
    report = f"{name}: {register_count} registers, {spilled_bytes[name]} bytes spilled"
    if "N" in signature:
        report += f", {count_inner_loop_instructions(listing) / scan.CHUNK.value:.1f} instructions per update"
    print(report)


def count_inner_loop_instructions(listing):
    """The length of the shortest loop that computes a whole chunk's exponentials and loads B or C."""
    instructions = [(int(address, 16), text) for address, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", listing)]
    jumps = [
        (int(match[1], 16), end) for end, text in instructions if (match := re.search(r"BRA.*0x([0-9a-f]+)", text))
    ]
    loops = [[text for address, text in instructions if start <= address <= end] for start, end in jumps]
    loops = [loop for loop in loops if "".join(loop).count("MUFU.EX2") >= scan.CHUNK.value]
    return min(len(loop) for loop in loops if ".128" in "".join(loop))


scan.launch_kernel = compile_kernel
for dtype in POINTER_TYPES:
    x = torch.empty(1, 2048, 512, dtype=dtype)
    BC = torch.empty(1, 128, 16, 2, 16)
    weights = torch.empty(18, 512)
    for z, zoh in itertools.product((x, None), (False, True)):  # one long sequence, so the summary kernels run too
        scan.scan_forward(x, x, z, BC, weights, x, weights, zoh)
        scan.scan_backward(x, x, z, BC, weights, weights, x, x, x, x, zoh)
    scan.conv_forward(x, weights[:5], x)
    scan.conv_backward(x, weights[:5], x, x)
    for vocab_size in 256, 50304, 100288:
        scan.softmax_(torch.empty(1, vocab_size, dtype=dtype))
sys.exit(any(spilled_bytes.values()))
