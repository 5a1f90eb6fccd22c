"""The cases of the ragged outer product."""

import math

from opsdispatch.conformance import oracle
from opsdispatch.conformance.case import Target
from opsdispatch.conformance.judge import require_close, require_equal
from opsdispatch.conformance.memory import Arena
from opsdispatch.conformance.ragged import RaggedCase, leftover_rows, ragged_cases
from opsdispatch.plugin import FLOAT_DTYPES, Run


class OuterCase(RaggedCase):
    def check(self, run: Run, target: Target) -> None:
        arena, random = Arena(target.torch_device, self.misaligned), self.generator()
        dtype, segments = target.dtype, len(self.sizes)
        ptr, order = self.plan(arena, random)
        operands = [self.values(random, dtype, self.rows, width) for width in (self.k, self.n)]
        for operand in operands:
            operand[leftover_rows(self, None if order is None else order.cpu())] = math.nan
        inputs, grads = arena.input("inputs", operands[0]), arena.input("grads", operands[1])
        out = arena.output("out", (segments, self.k, self.n), dtype)
        outputs = [("out", out, oracle.outer(inputs, grads, ptr, order))]
        sums = None
        if "bias" in self.flags:
            sums = arena.output("sums", (segments, self.n), dtype)
            outputs.append(("sums", sums, oracle.sums(grads, ptr, order)))

        def launch() -> None:
            run(out, sums, inputs, grads, ptr, order)

        arena.call(launch, nan_poison=True)
        for name, output, truth in outputs:
            require_close(name, output, truth, target.tf32)
        firsts = [output.clone() for _, output, _ in outputs]
        arena.call(launch)
        for (name, output, _), first in zip(outputs, firsts, strict=True):
            require_equal(name, output, first, " on a second run")


DTYPES = FLOAT_DTYPES
CASES = [
    case
    for case in ragged_cases(OuterCase, ("order", "bias"))
    # The core skips a call that has nothing to write.
    if case.sizes and case.n and (case.k or "bias" in case.flags)
]
