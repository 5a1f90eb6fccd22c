"""All that a backend's author imports.

A plugin is a module with a function `opsdispatch_backends`, marked with `hookimpl`, that returns
its `Backend`s. It is found through the entry point group `opsdispatch`.

The core allocates the outputs, which come first, and a kernel fills every element of them. All
tensors are on `Problem.device`, and are contiguous unless said otherwise. Offsets and orders are
int64 and have been checked. Any size may be 0, but a call with nothing to write is skipped.

`segment_matmul(out, inputs, ptr, order, other, bias)`
    For each segment `s` and position `p` from `ptr[s]` up to `ptr[s + 1]`, with `r = order[p]`
    (`p` if `order` is None): `out[r] = inputs[r] @ other[s] + bias[s]`. With the flag `transposed`
    it is `other.mT` that is contiguous. `bias` may be None.

`segment_outer(out, sums, inputs, grads, ptr, order)`
    With `r` the rows of segment `s`: `out[s] = inputs[r].T @ grads[r]` and, unless `sums` is None,
    `sums[s] = grads[r].sum(0)`. An empty segment gets zeros. The bits are the same on every run.

After bad input `ptr[-1]` is less than the row count. The positions past it are *leftover*: they are
in no segment, and the core fills their rows of the output (see `Kernel.fills_leftover`).

`grouped_matmul(outs, inputs, others, biases)` and `grouped_outer(outs, sums, inputs, grads)`
    The same for lists of matrices, with no plan. `Problem.k` and `n` are the largest of any group.
    A backend that leaves these out has its ragged kernels run once for each group.

`segment_sum(out, inputs, ptr, index, weight, spoiled)`
    `out[s]` is the sum of `weight[j] * inputs[index[j]]` over the positions `j` of segment `s`; no
    `index` means `j`, and no `weight` 1. The columns are cut into `Problem.heads` equal parts, and
    `weight` is `[positions, heads]` in `sum_dtype`. The bits are the same on every run. `spoiled`
    is None or a bool for each segment, which marks that row of the output as leftover.

`typed_sum(outs, addends, terms, ptr, index, type_ptr)`
    That sum for all edge types of a layer, between rows of nodes and rows of the *pairs* of
    `group_pairs`. `outs[g]` is `addends[g]` plus a sum for each term in the list `terms[g]`, which
    may be empty. An addend may be None, or the output's own memory. A term is `(inputs, weight,
    type, first, entries)`, and adds `weight[j] * inputs[index[j] - column]` to row `i`, over the
    positions `j` of a segment of `ptr`. That is segment `first + i`, with `type_ptr[type]` for
    `column`. With the flag `to_pairs` it is segment `type_ptr[type] + i`, or none from
    `type_ptr[type + 1]` on, with `first` for `column`. `weight` is None or `[positions, 1]` in
    `sum_dtype`. A term has at most `entries` positions, and with the flag `unit` at most one for a
    row. Widths differ between outputs: `Problem.n` is the largest, `k` divides them all, and there
    is no row count. An output may be rounded once for every 300 terms and outputs of the call.
    The bits are the same on every run. A backend that leaves this out has its
    `segment_sum` run once for each term.

`gathered_dot(out, left, left_index, right, right_index)`
    `out[j, h]`, in `sum_dtype`, is the dot product of part `h` of `left[left_index[j]]` and of
    `right[right_index[j]]` (`right[j]` if `right_index` is None).

`typed_attention(outs, terms, ptr, index, order, type_ptr, seed, scale, slope, dropout)`
    Attention for all edge types of a layer. `terms[g]` is `(query, key, value, vector, bias, edge,
    type, first_source, first_edge, entries)`. Row `i` of `outs[g]` attends over the positions `j`
    of segment `type_ptr[type] + i` of `ptr`, or none from `type_ptr[type + 1]` on; a term has at
    most `entries` positions. For each of the H heads, a position has row `i` of `query` as `q`, row
    `index[j] - first_source` of `key` and `value` as `k` and `v`, and row `order[j] - first_edge`
    of `bias` and `edge` as `b` and `e`. Those two are given with the flags of their names, and are
    otherwise 0; without both, `order` may be None. With the flag `keyless`, `key` is None and `k`
    is `v`. One more flag names the score, where `leaky(x)` is `x if x > 0 else slope * x`:
        `dot`       `scale * <q, k + e> + b`, and `e` is added to `v` too
        `additive`  `leaky(q + k + b)`, with C = 1; never `keyless`, and with no `edge`
        `gatv2`     `<vector, leaky(q + k + e)> + b`; always `keyless`; `vector` is None otherwise
    The row is the sum of `softmax(scores)[j] * v`. With no positions, or all scores `-inf`, the
    softmax is zeros. A NaN or an infinity spreads only to the rows that use it. `Problem` has C as
    `k`, D as `n` and H as `heads`, none of which is 0. Its `segments` counts the terms, and it has
    no row count. `query`, `key` and `edge` are `[rows, H * C]`, `value` and the output
    `[rows, H * D]`, `vector` is `[1, H, C]`, and `bias` is `[rows, H]` in `sum_dtype`, as all
    scores and sums are. With the flag `shared`, all heads read the same `value` of `[rows, D]`, and
    the output is `[H, rows, D]`. That goes with `additive`, or with a `keyless` `dot` whose `query`
    is `[H, rows, D]` too, and has no `edge`. With the flag `dropout`, `seed` holds one int64, and
    `0 < dropout <= 1`. A weight is multiplied by `1 / (1 - dropout)` if the top 32 bits of
    SplitMix64's output number `j * H + h` from that seed are at least `floor(dropout * 2**32)`, and
    otherwise by 0. The bits are the same on every run. For a backend that leaves this out, the core
    composes it of the two primitives above.

`typed_attention_gradients(grads, d_outs, terms, ptr, index, order, type_ptr, back_ptr, back_index,
back_order, seed, scale, slope, dropout)`
    Its first derivatives, with the same `Problem`. `grads[g]` is `(d_query, d_key, d_value,
    d_vector, d_bias, d_edge)`, each like its tensor and None if that is. `d_value`, `d_bias` and
    `d_edge` may be None anyhow. Segment `first_source + s` of `back_ptr` lists the positions that
    read the term's source `s`: entry `t` is position `back_order[t]`, of segment `back_index[t]` of
    `ptr`. A row of finite operands whose `bias` is all `-inf` adds zeros to every gradient. No two
    positions read the same row of `bias` or `edge`, and one that none reads keeps what its gradient
    held.

`scan(out, x, ptr)`
    Both are `[batches, length, width]`, in floats or int64, and `ptr` cuts each batch's length. The
    flags name one of `SCAN_OPS`, and may add `exclusive` and `reverse`. On a device other than the
    host, `ptr[-1]` may fall short of the length: then all of `out` is leftover.

`linear_scan(out, a, b, ptr, initial)`
    Likewise `out[t] = a[t] * out[t - 1] + b[t]`, where `a` is `[batches, length, heads]`. `initial`
    is `[segments, batches, width]`, or None: then a segment's first `a` has no effect, even as NaN.

`gated_delta_scan(out, final, q, k, v, g, beta, ptr, initial, scale)`
    `q` and `k` are `[T, H, K]`, and `v` and `out` are `[T, Hv, V]`: value head `h` reads key head
    `h // (Hv / H)`. In `sum_dtype`, `g` and `beta` are `[T, Hv]`, and `initial` and `final` are
    `[segments, Hv, K, V]`. `Problem` has K as `k`, V as `n` and Hv as `heads`. No size is 0. A
    state `S` starts as `initial` (zeros for None) and ends in `final`, and each token does
        `S *= exp(g);  u = beta * (v - S.T @ k);  S += outer(k, u);  out = scale * S.T @ q`
    with `u = v` if `beta` is None. `g` may be hugely negative or `-inf`, and the small ones after
    it still count. The state is carried in `sum_dtype`, but a product's operands may be rounded to
    the dtype of `v`. A NaN or an infinity may spread through its own sequence, and no further.
    The bits are the same on every run. As in `scan`, `ptr[-1]` may fall short of T on a device
    other than the host: then all of `out` and `final` is leftover.

`gated_delta_gradients(d_q, d_k, d_v, d_g, d_beta, d_initial, *operands, d_out, d_final, scale)`
    That scan's first derivatives. `operands` are its seven arguments from `q` to `initial`. Each
    gradient is like its tensor, and None if that is, except that `d_q` and `d_k` are `[T, Hv, K]`:
    the core sums each group of heads. `d_final` may be None, which means zeros. The `Problem` and
    the leftover outputs are as for the scan. It is optional, and the reference has none: unless the
    backend that ran the scan takes it, the core builds the derivatives on `chunk_states`.

`chunk_states(states, updates, final, reads, writes, values, decay, extra, ptr, initial)`
    The sequential part of that scan's derivatives. `ptr` cuts N chunks into sequences, and always
    ends at N. For each head, `S` starts and ends as above, and each chunk `c` in turn (from the
    last, with the flag `reverse`) does
        `states[c] = S;  updates[c] = u = values[c] + reads[c] @ S`
        `S = decay[c] * S + writes[c].T @ u + extra[c]`
    `reads` and `writes` are `[N, heads, C, K]`, `values` and `updates` are `[N, heads, C, V]`, and
    `states` and `extra` (which may be None) are `[N, heads, K, V]`, all in float64, float32 or
    bfloat16. `decay` is `[N, heads]` in `sum_dtype`. One of the flags `chunk16`, `chunk32` and
    `chunk64` gives C. No size is 0. Rounding and bits are as above.

Three primitives build plans from unchecked input, and describe what is wrong with it in `fault`:

`check_ptr(out, ptr, rows, fault, site)`
    Copies `ptr` to `out` if it starts at 0, never falls and ends at `rows` (anywhere if `rows` is
    negative). If not, fills `out` with zeros and reports the first bad entry.

`check_index(out, spoiled, index, ptr, rows, fault, site)`
    Copies `index` to `out`, with 0 for each entry that is not a row, and reports the first such.
    `spoiled[s]` is whether segment `s` has one; all are spoiled if `ptr[-1]` is not `len(index)`.

`group_by_key(ptr, order, keys, fault, site)`
    A stable sort of the positions of `keys` into `len(ptr) - 1` segments. Those whose key is out of
    range come last, as leftover, and the first of them is reported.

Three more build a graph's plan, and are called even if there are no edges. Offsets and counts are
int64, and all other vectors of integers have `Problem.dtype`, which is int32 where that is enough.
`Problem.rows` counts the edges.

`check_edges(sources, targets, types, changed, edge_indices, edge_type, spans, count, fault, site)`
    Copies the edges of a list of int64 `[2, E]` tensors, of any strides, one after another. `spans`
    has four numbers for each: the first of its sources and their number, and likewise its targets.
    An end is copied as the first node plus its value. An edge's type is its entry in `edge_type`,
    which is below `count`, or without that the place of its tensor in the list; `types` may be
    None. A value that is out of range is copied as -1, and one such is reported unless `fault` is
    None: at the position `3 * (len(edge_indices) * column + place) + field`, where the field is 0
    for a source, 1 for a target and 2 for a type. `changed[0]` is set to 0. With the flag `compare`
    nothing is copied or reported, and `changed[0]` is only set to 1, if a copy would differ.

`coo_to_csr(ptr, order, owner, index, sorted_values, spoiled, rows, columns, values, limit)`
    A stable sort of the entries by `rows`, into `len(ptr) - 1` segments. Position `j` gets its
    entry's place in `order`, its row in `owner`, its column in `index` and its float32 or float64
    (flag `double`) value in `sorted_values`. An entry is left out if its row or column is negative,
    or its place is not below `limit[0]`. Those come last in `order`, in their own order, with zeros
    in the other three. `spoiled[r]` is whether row `r` lost an entry to a negative column. All of
    `columns` and `index`, `values` and `sorted_values`, `spoiled` and `limit` may be None.

`group_pairs(type_ptr, pair_ptr, pair_target, unit_ptr, order, edge_pair, edge_source,
inverse_degree, counts, types, targets, sources, target_count)`
    A stable sort of the edges by type and then by target, whose distinct values are the *pairs*.
    The number of types times `target_count` fits in `Problem.dtype`. `type_ptr` cuts the pairs by
    type, and `pair_ptr` the sorted edges by pair. A sorted edge has its place in `order`, its pair,
    its source, and one over its pair's number of edges (float32, or float64 with the flag
    `double`). Edges with a negative value are left out as above. `counts` gets the numbers of pairs
    and of edges kept. There may be room for more pairs: those have no edges and target 0.
    `unit_ptr[p]` is the lesser of `p` and the number of pairs.

`convert(out, values, addend)`
    `out = values + addend`, or `values` if `addend` is None, rounded to `Problem.dtype` directly or
    through float32. A flag such as `from_float16` gives the dtype of both operands. They may be
    empty, and the `Problem` has no sizes. It spares a program a call into torch.

`grouped_add(outs, terms, scales)`
    `outs[g]` is the number `scales[g]` times the sum of the list `terms[g]`, which is not empty.
    Their shapes are alike within a group, and flags and rounding are as for `convert`.
    `Problem.segments` counts the terms. It adds up, casts or copies many small weights at once.

`grouped_transpose(outs, inputs, shapes)`
    With `shapes[g] = (A, B, C)`, the elements of `inputs[g]` as `[A, B, C]` go to `outs[g]` as
    `[B, A, C]`. `Problem.segments` counts the groups, and there are no other sizes.

`pad_batch(outs, inputs, repeats, graphs, tally)`
    `outs[g]` gets as many rows of `inputs[g]` as fit. Its further rows are zeros or, if `repeats`
    and there are any, those rows over and over. Each such pair has a dtype of its own, which may be
    any. `graphs[t]` is `(padded, masked, edge_index, first_mark, sources, targets, spare_sources,
    spare_targets)`. Its three tensors are int64 with two rows, and `edge_index` has any strides and
    no more columns than the others. They get its edges whose ends are in range. Any other column
    `j` is -1 in `masked`, and in `padded` it joins `sources + j % spare_sources` to `targets + j %
    spare_targets`. `tally` is int32 and comes as zeros, or is None without graphs. `tally[2 * t]`
    is set to 1 if an end is out of range. For each distinct target of the good edges, `tally[2 * t
    + 1]` goes up by 1 and `tally[first_mark + target]` is set to 1. `Problem.segments` is the
    length of the longer list, and there are no other sizes.

No request binds these last ten, and a backend that lacks one is served by another.

A kernel gets these flags only if it lists them in `Kernel.extensions`:

`index32`, for `segment_sum`, `typed_sum`, `gathered_dot` and both primitives of attention
    The indices and orders are int32. For any other kernel the core widens them.

`spare`, for `segment_matmul` and `segment_sum`
    The output has room for more rows than are used, and the rest may be left unwritten: leftover
    rows of the product, and the sums of segments that start at `ptr[-1]`.
"""

import enum
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import pluggy
import torch

from opsdispatch._compat.tensors import allocator
from opsdispatch.disk_cache import DiskCache, cache_dir

__all__ = [
    "API_VERSION",
    "FLOAT_DTYPES",
    "PRIMITIVES",
    "SCAN_OPS",
    "Backend",
    "Device",
    "DiskCache",
    "Fault",
    "Kernel",
    "Offload",
    "Problem",
    "Run",
    "Unavailable",
    "cache_dir",
    "hookimpl",
    "sum_dtype",
    "workspace_allocator",
]

API_VERSION = 1
PRIMITIVES = (
    "segment_matmul",
    "segment_outer",
    "grouped_matmul",
    "grouped_outer",
    "segment_sum",
    "gathered_dot",
    "scan",
    "linear_scan",
    "gated_delta_scan",
    "gated_delta_gradients",
    "chunk_states",
    "check_ptr",
    "check_index",
    "group_by_key",
    "check_edges",
    "coo_to_csr",
    "group_pairs",
    "convert",
    "typed_sum",
    "grouped_add",
    "typed_attention",
    "typed_attention_gradients",
    "grouped_transpose",
    "pad_batch",
)
SCAN_OPS = ("sum", "prod", "max", "min", "logsumexp")
FLOAT_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)

hookimpl = pluggy.HookimplMarker("opsdispatch")

Run = Callable[..., None]
Join = Callable[
    [Sequence[tuple[Run, tuple[Any, ...]]]], tuple[Run, Sequence[Any], Sequence[Any]] | None
]


class Unavailable(RuntimeError):
    """Raised by a probe or a build. `remedy` says how to install what is missing, if anything."""

    def __init__(self, reason: str, *, remedy: str | None = None) -> None:
        super().__init__(f"{reason}; {remedy}" if remedy else reason)
        self.reason = reason
        self.remedy = remedy


class Fault(enum.IntEnum):
    """The kinds of bad entry.

    A kernel reports one by writing `[site, kind, position, value, bound]` to the int64 tensor
    `fault`, unless `fault[0]` is not 0. For a GPU, `fault` may be pinned host memory that is read
    without waiting, so `site` is written last.
    """

    START = 1  # the bound is 0
    FALL = 2  # the bound is the entry before
    END = 3  # the bound is the row count
    RANGE = 4  # the bound is the number of keys or rows


@dataclass(frozen=True, kw_only=True)
class Device:
    """Something that a backend can run on."""

    name: str
    index: int = 0
    features: Collection[str] = ()
    """What kernels may ask for. `auto` never picks a device that has `software`. One that has
    `flushes_subnormals` may take float32's subnormal numbers for zeros in `convert`."""
    torch_device: torch.device | None = None
    """Set when it takes only tensors that live there, as each GPU of several does."""


@dataclass(frozen=True, kw_only=True)
class Problem:
    """A class of calls that share one choice of kernel."""

    op: str
    device: torch.device
    dtype: torch.dtype
    k: int = 0
    """The width of an input row."""
    n: int = 0
    """The width of an output row."""
    heads: int = 1
    rows: int = 0
    """A power of two: more than the number of rows (or positions), and at most twice it."""
    segments: int = 0
    """Likewise for the number of segments."""
    least_rows: int = 0
    """A lower bound on the row count of any call in this class."""
    least_segments: int = 0
    """A lower bound on the number of segments."""
    flags: frozenset[str] = frozenset()
    """The optional tensors that are given (`order`, `bias`, `index`, `weight`, `initial`, `beta`,
    `extra`, `d_final`), a scan's options, `transposed`, `tf32` (allowed, not demanded) and
    `zero_leftover`."""

    @property
    def leftover(self) -> float:
        """The value of leftover rows."""
        return 0.0 if "zero_leftover" in self.flags else math.nan

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{self.op}({dtype}, K={self.k}, N={self.n}, on {self.device})"


def _no_reasons(problem: Problem, device: Device) -> Iterable[str]:
    return ()


@dataclass(frozen=True, kw_only=True)
class Kernel:
    """One way to run one primitive. Give it either `run` or `build`."""

    op: str
    name: str
    run: Run | None = None
    build: Callable[[Problem, Device], Run] | None = None
    """Called once for each problem that it is chosen for. If it raises, the next best is tried."""
    dtypes: Collection[torch.dtype] | None = None
    """None for all."""
    features: Collection[str] = ()
    cannot: Callable[[Problem, Device], Iterable[str]] = _no_reasons
    """Further reasons why it cannot run a problem."""
    should_not: Callable[[Problem, Device], Iterable[str]] = _no_reasons
    """Reasons why `auto` should pass it over, such as the cost of moving the data."""
    rank: int = 10
    """The highest wins. The reference has 0, and the built-in kernels have 50 to 100."""
    fills_leftover: bool = False
    """It writes `Problem.leftover` to leftover rows, which saves a pass on a GPU."""
    extensions: Collection[str] = ()
    """The flags beyond the basic contract that it understands: `index32` and `spare`."""
    join: Join | None = None
    """Lets the backend run consecutive kernels of a program in one call.

    It gets `(run, arguments)` for each kernel that shares it, once for each kind of operands. In
    place of tensors and sizes, the arguments have stand-ins that remember the arithmetic done on
    `.shape`, `.stride()` and `.data_ptr()`, and make workspace with `.new_empty`. A stand-in's
    `.last_use` is the `arguments` after which nothing reads it. It returns a function, the numbers
    to call it with, and that workspace. The numbers may be such stand-ins. If it returns None, the
    core calls the kernels one by one.
    """
    resident: bool = False
    """It works on copies in the device's own memory, and only `Offload.record` calls its `run`."""

    def __post_init__(self) -> None:
        if (self.run is None) == (self.build is None):
            raise TypeError(f"kernel '{self.name}' for {self.op} needs either run or build")


class Offload(Protocol):
    """Runs whole layers for host tensors, on a device with memory of its own.

    The core decides what crosses the bus. A *copy* is any object that stands for a tensor's bytes
    on the device, and frees them when it dies. Each method returns once its work is done. If one
    raises `torch.OutOfMemoryError`, the core runs the layer on kernels that are not `resident`.
    """

    def record(
        self,
        calls: Sequence[tuple[Run, tuple[Any, ...]]],
        inputs: Sequence[Any],
        results: Sequence[Sequence[Any]],
    ) -> tuple[Any, Sequence[Any]]:
        """Returns a program for consecutive `resident` kernels, and the numbers that it needs.

        The calls and the numbers are as for `Kernel.join`. Each stand-in lies `.byte_offset` into
        its `.base`, and has no address. A base is one of `inputs`, one of `results`, or scratch.
        The results come in groups, each of which is freed at about one time.
        """

    def is_worth_it(
        self, programs: Sequence[tuple[Any, Sequence[int]]], up: int, down: int, trains: bool
    ) -> bool:
        """Whether the programs, with their numbers, beat the CPU. Only `auto` asks.

        `up` and `down` are the bytes that would cross the bus. If it `trains`, a backward pass may
        follow, which will run wherever this call does.
        """

    def run(self, program: Any, numbers: Sequence[int], inputs: Sequence[Any]) -> Sequence[Any]:
        """Takes a copy for each input, and gives one for each result, group after group."""

    def upload(self, tensors: Sequence[torch.Tensor]) -> Sequence[Any]:
        """A copy of the `.nbytes` bytes at each `.data_ptr()`. They are freed at about one time."""

    def download(self, copies: Sequence[Any], tensors: Sequence[torch.Tensor]) -> None:
        """Writes each copy to its tensor's memory, without autograd's noticing."""

    def holds(self, copy: Any) -> bool:
        """False once the copy is gone, as after the loss of the device."""


@dataclass(frozen=True, kw_only=True)
class Backend:
    """A named set of kernels, and the way to find the devices that they run on."""

    name: str
    api_version: int
    probe: Callable[[], Sequence[Device]]
    """Called at most once, when first needed. Raises `Unavailable` if there is no device."""
    kernels: Sequence[Kernel]
    device_types: Collection[str] | None = None
    """The types of torch device whose tensors it takes; None for all. Others do not probe it."""
    offload: Callable[[Device], Offload] | None = None
    """For a backend with `resident` kernels. It should not open the device yet."""


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The least that values of `dtype` are summed in."""
    return torch.float32 if dtype.itemsize < 4 else dtype


def workspace_allocator(device: torch.device) -> Callable[[int, torch.dtype], torch.Tensor]:
    """Returns `allocate(count, dtype)`, which gives a kernel a vector of scratch memory."""
    allocate = allocator(device)
    return lambda count, dtype: allocate()((count,), (1,), dtype)
