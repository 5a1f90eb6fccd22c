"""Wrong shapes, dtypes and devices."""

import pytest
import torch

from opsdispatch import Segments, grouped_matmul, segment_matmul, segment_sum, typed_matmul

X, W, PTR, TYPES = torch.ones(3, 2), torch.ones(3, 2, 1), [0, 1, 1, 3], [0, 2, 2]
PLAN = Segments.from_types
V, XS, WS = torch.ones(3), [X, X], [W[0], W[1]]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: segment_matmul([[1.0]], PTR, W), TypeError, "inputs must be a tensor, got list"),
        (lambda: segment_matmul(X[0], PTR, W), ValueError, r"inputs must be \[rows, K\], got \[2"),
        (lambda: segment_matmul(X.to_sparse(), PTR, W), TypeError, "inputs must be a dense"),
        (lambda: segment_matmul(X.int(), PTR, W.int()), TypeError, "inputs .* got torch.int32"),
        (lambda: segment_matmul(X, PTR, W.mT), ValueError, r"other must be \[segments, 2, N\]"),
        (lambda: segment_matmul(X, PTR, W.half()), TypeError, "other .*float32, got .*float16"),
        (lambda: segment_matmul(X, PTR, W.to("meta")), ValueError, "other .* cpu, got meta"),
        (lambda: segment_matmul(X, PTR, W, X), ValueError, r"bias must be \[3, 1\]"),
        (lambda: segment_matmul(X, [0, 3], W), ValueError, "ptr must have 4 entries, got 2"),
        (lambda: segment_matmul(X, [], W), ValueError, "ptr must start at 0, but is empty"),
        (lambda: segment_matmul(X, [0.0, 1, 1, 3], W), TypeError, "ptr must hold integers"),
        (lambda: segment_matmul(X, [PTR], W), ValueError, "ptr must have 1 dimension"),
        (lambda: segment_matmul(X, "0113", W), TypeError, "ptr must be a tensor or a list"),
        (lambda: segment_matmul(X, PLAN(TYPES, 3), W), ValueError, "only typed_matmul takes"),
        (lambda: segment_matmul(X, PTR, W, backend=1), TypeError, "backend must be a string"),
        (lambda: typed_matmul(X, None, W), TypeError, "type_vec must be a tensor or a list"),
        (lambda: typed_matmul(X, [0], W), ValueError, "type_vec must have 3 entries, got 1"),
        (lambda: typed_matmul(X, [True] * 3, W), TypeError, "type_vec must hold integers"),
        (lambda: typed_matmul(X, X[:, 0].long().to("meta"), W), ValueError, "type_vec .* meta"),
        (lambda: typed_matmul(X, PLAN(TYPES, 4), W), ValueError, "other has 3 matrices"),
        (lambda: typed_matmul(X, PLAN([0], 3), W), ValueError, "inputs has 3 rows"),
        (lambda: PLAN(TYPES, -1), ValueError, "num_types must be 0 or more, got -1"),
        (lambda: PLAN(TYPES, 3.0), TypeError, "num_types must be an integer, got float"),
        (lambda: Segments.from_sizes([2, -1]), ValueError, r"sizes\[1\] is -1"),
        (lambda: segment_sum([1.0], None), TypeError, "inputs must be a tensor, got list"),
        (lambda: segment_sum(V[0], None), ValueError, r"inputs must be \[rows, \*\], got a scalar"),
        (lambda: segment_sum(X.int(), PTR), TypeError, "inputs .* got torch.int32"),
        (lambda: segment_sum(X.to_sparse(), PTR), TypeError, "inputs must be a dense"),
        (lambda: segment_sum(X, []), ValueError, "ptr must start at 0, but is empty"),
        (lambda: segment_sum(X, V), TypeError, "ptr must hold integers"),
        (lambda: segment_sum(X, V.long().to("meta")), ValueError, "ptr .* cpu, got meta"),
        (lambda: segment_sum(X, PLAN(TYPES, 3)), ValueError, "only typed_matmul takes"),
        (lambda: segment_sum(X, PTR, V), TypeError, "index must hold integers"),
        (lambda: segment_sum(X, PTR, V.bool()), TypeError, "index must hold integers"),
        (lambda: segment_sum(X, PTR, [TYPES]), ValueError, "index must have 1 dimension"),
        (lambda: segment_sum(X, PTR, V.long().to("meta")), ValueError, "index .* cpu, got meta"),
        (lambda: segment_sum(X, PTR, None, [1.0] * 3), TypeError, "weight must be a tensor"),
        (lambda: segment_sum(X, PTR, None, X), ValueError, r"weight must be \[3\].*\[3, 2\]"),
        (lambda: segment_sum(X, None, [0], V), ValueError, r"weight must be \[1\].*got \[3\]"),
        (lambda: segment_sum(X, PTR, None, V.double()), TypeError, "weight .*32, got .*float64"),
        (lambda: segment_sum(X, PTR, None, V.to("meta")), ValueError, "weight .* cpu, got meta"),
        (lambda: segment_sum(X, PTR, backend=1), TypeError, "backend must be a string"),
        (lambda: grouped_matmul(X, WS), TypeError, "inputs must be a list, got Tensor"),
        (lambda: grouped_matmul(XS, None), TypeError, "others must be a list, got NoneType"),
        (lambda: grouped_matmul(XS, WS[:1]), ValueError, "others must have 2 entries, got 1"),
        (lambda: grouped_matmul(XS, WS, []), ValueError, "biases must have 2 entries, got 0"),
        (lambda: grouped_matmul([X, None], WS), TypeError, r"inputs\[1\] must be a tensor"),
        (lambda: grouped_matmul([X.to_sparse()], [X.T]), TypeError, r"inputs\[0\] must be a dense"),
        (lambda: grouped_matmul([X.int()], [X.T.int()]), TypeError, "inputs .* got torch.int32"),
        (lambda: grouped_matmul([X, V], WS), ValueError, r"inputs\[1\] must be \[rows, K\]"),
        (lambda: grouped_matmul([X, X.half()], WS), TypeError, r"inputs\[1\] .*32, got .*16"),
        (lambda: grouped_matmul(XS, [X.T, X]), ValueError, r"others\[1\] must be \[2, N\]"),
        (lambda: grouped_matmul(XS, [W, W], [V, None]), ValueError, r"others\[0\] must be \[2, N"),
        (lambda: grouped_matmul([X], [X.T.to("meta")]), ValueError, r"others\[0\] .*, got meta"),
        (lambda: grouped_matmul(XS, WS, [None, V]), ValueError, r"biases\[1\] must be \[1\]"),
        (lambda: grouped_matmul([X], [X.T], [V.half()]), TypeError, r"biases\[0\] .*, got .*16"),
    ],
)
def test_error_names_the_argument(call, error, message):
    with pytest.raises(error, match=message):
        call()
