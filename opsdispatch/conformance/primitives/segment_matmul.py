"""The cases of the ragged product."""

from opsdispatch.conformance.harness.case import Target
from opsdispatch.conformance.harness.memory import Arena
from opsdispatch.conformance.harness.outputs import check_outputs
from opsdispatch.conformance.oracles import products as oracle
from opsdispatch.conformance.primitives.ragged import (
    MIXED_SIZES,
    RaggedCase,
    leftover_rows,
    ragged_cases,
)
from opsdispatch.plugin import FLOAT_DTYPES, Run


class ProductCase(RaggedCase):
    def check(self, run: Run, target: Target) -> None:
        arena, random = Arena(target.torch_device, self.misaligned), self.generator()
        dtype, segments, k, n = target.dtype, len(self.sizes), self.k, self.n
        ptr, order = self.plan(arena, random)
        inputs = arena.input("inputs", self.data.draw(random, dtype, self.rows, k))
        if "transposed" in self.flags:
            other = arena.input("other", self.data.draw(random, dtype, segments, n, k)).mT
        else:
            other = arena.input("other", self.data.draw(random, dtype, segments, k, n))
        bias = None
        if "bias" in self.flags:
            bias = arena.input("bias", self.data.draw(random, dtype, segments, n))
        out = arena.output("out", (self.rows, n), dtype)
        truth = oracle.product(inputs, ptr, order, other, bias)
        leftover = leftover_rows(self, order)
        filling = self.problem(target).leftover
        truth.value[leftover] = filling

        def launch() -> None:
            run(out, inputs, ptr, order, other, bias)
            if not target.kernel.fills_leftover:
                out[leftover] = filling

        check_outputs(arena, launch, [("out", out, truth)], target.tf32)


_FUSED = ("order", "bias", "transposed")

DTYPES = FLOAT_DTYPES
FOLLOWS_TF32 = True
CASES = [
    # The core skips a call that has nothing to write.
    *(case for case in ragged_cases(ProductCase, _FUSED) if case.rows and case.n),
    ProductCase("zero_leftover", MIXED_SIZES, 64, 64, ("zero_leftover",), leftover=131),
    ProductCase("zero_leftover-fused", MIXED_SIZES, 19, 35, ("zero_leftover", *_FUSED), leftover=9),
]
