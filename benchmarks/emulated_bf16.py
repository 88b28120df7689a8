"""Run `fit` with bfloat16 rounding on a CPU without native support. It measures quality, not speed.

python benchmarks/emulated_bf16.py FIT_OPTIONS...

Each product takes bfloat16 inputs, sums in float32 and rounds its result, as the hardware does. torch's own
emulation of that is too slow to train with. All other operations are torch's own under autocast.
"""

import sys
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from voxlens.commands import main

aten = torch.ops.aten
PRODUCT_OPERATIONS = {aten.mm, aten.addmm, aten.bmm, aten.convolution, aten.convolution_backward}


def is_bf16(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype == torch.bfloat16


class EmulatedBfloat16(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = dict(kwargs or {})
        if op.overloadpacket not in PRODUCT_OPERATIONS or not is_bf16(args[0]):
            return op(*args, **options)
        out = options.pop("out", None)
        result = op.overloadpacket(*(value.float() if is_bf16(value) else value for value in args), **options)
        if isinstance(result, tuple):
            return tuple(None if value is None else value.bfloat16() for value in result)
        return result.bfloat16() if out is None else out.copy_(result)


if __name__ == "__main__":
    sys.argv[1:1] = ["fit", "--trainer.precision=bf16-mixed"]
    with EmulatedBfloat16():
        sys.exit(main.main())
