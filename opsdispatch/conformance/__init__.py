"""The cases that every kernel must pass.

To run them on the backend `mine`:

    for target in targets("mine"):
        for case in cases(target.op):
            print(run_case(target, case))
"""

from opsdispatch.conformance.harness.case import Case, Mismatch, Target
from opsdispatch.conformance.harness.runner import Result, Status, cases, run_case, targets

__all__ = ["Case", "Mismatch", "Result", "Status", "Target", "cases", "run_case", "targets"]
