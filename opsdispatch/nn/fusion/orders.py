"""Chooses between summing first and multiplying first, by the counts where they are known."""

from operator import index

from opsdispatch.nn.fusion import tuning
from opsdispatch.nn.fusion.attention import Method
from opsdispatch.nn.fusion.program import MULTIPLY_FIRST, SUM_FIRST, SUM_ONLY
from opsdispatch.nn.fusion.term import Term


def order_by_widths(term: Term, has_grad: bool) -> int:
    if term.weight is None:
        return SUM_ONLY
    n, k = term.weight.shape
    may_multiply = term.multiplies_first or not has_grad
    return MULTIPLY_FIRST if may_multiply and k >= tuning.NARROWING * n else SUM_FIRST


def cheaper_order(term: Term, pairs: int, edges: int, has_grad: bool) -> int:
    if term.weight is None:
        return SUM_ONLY
    (n, k), source = term.weight.shape, term.source
    sources, device = source.shape[0], "cpu" if source.is_cpu else "gpu"
    keeps_copy = has_grad and not term.multiplies_first  # in place of a row for each target
    if (n >= k and sources >= pairs) or (keeps_copy and sources > 2 * term.targets):
        return SUM_FIRST
    goes_back, gather = has_grad and source.requires_grad, tuning.GATHER_COST[device]
    product = (1 + has_grad + goes_back) * k * n
    summing = (1 + goes_back) * edges * gather * k + pairs * product
    copying = keeps_copy * (1 + goes_back) * gather * k
    saving = summing - (1 + has_grad) * edges * gather * n - sources * (product + copying)
    is_worth_it = saving > tuning.LEAST_SAVING[device] and 3 * saving > summing
    return MULTIPLY_FIRST if is_worth_it else SUM_FIRST


def plain_method(term: Term) -> Method:
    """For where the counts are not known."""
    assert term.attention is not None and term.weight is not None
    return Method(term.attention.form, index(term.weight.shape[0]), False, False, True)


def may_sum_first(term: Term) -> bool:
    """The score must be linear in the sources, and a pair's weights add up to one for a bias."""
    assert term.attention is not None
    form, own, _ = term.attention
    is_linear = form.score == "additive" or (form.score == "dot" and own.edge_attr is None)
    return is_linear and (own.value_bias is None or not form.dropout)


def cheaper_method(term: Term, pairs: int, edges: int, leaves_out: bool) -> Method:
    """Each choice but the plainest takes further steps, which it must be worth."""
    assert term.attention is not None and term.weight is not None
    (form, own, _), (n, k), sources = term.attention, term.weight.shape, term.source.shape[0]
    device = "cpu" if term.source.is_cpu else "gpu"
    gather = tuning.GATHER_COST[device]
    product = k * n * (2 if form.score == "dot" else 1)
    keys = k * gather * (form.score == "additive")

    def is_worth_it(plain: int, other: int, nodes: int) -> bool:
        """Given both costs, and the number of nodes that the plain way makes a row for."""
        spares_memory = nodes * n * term.dtype.itemsize >= tuning.LEAST_SPARED_BYTES
        return plain - other > max(plain // 4, 0 if spares_memory else tuning.LEAST_SAVING[device])

    def with_sources(each: int) -> tuple[int, bool]:
        """The cost of so much work for each source, and whether copying is the cheaper way."""
        whole, copied = sources * each, edges * (each + k * gather)
        copies = not leaves_out and edges < sources and is_worth_it(whole, copied, sources)
        return copied if copies else whole, copies

    cost, copies_sources = with_sources(product + keys + n * gather)
    cost += edges * n * gather
    # Each pair keeps the sources' width for every head, where PyG keeps two messages for each edge.
    if may_sum_first(term) and pairs * form.heads * k <= 2 * edges * n:
        summing, copies = with_sources(keys)
        summing += edges * k * (gather + form.heads) + pairs * (product + form.heads * k * gather)
        if is_worth_it(cost, summing, sources):
            form, copies_sources = form._replace(is_shared=True), copies

    copies_targets = False
    if own.query_weight is not None:
        width = own.query_weight.shape[1]
        each = width * (gather if form.score == "additive" else n)
        copied = pairs * (each + width * gather)
        copies_targets = is_worth_it(term.targets * each, copied, term.targets)
    width = k if form.is_shared else n
    is_cheap = sources * k * term.dtype.itemsize <= tuning.MOST_REPEATED_BYTES[device]
    repeats = is_cheap and form.score == "additive" and own.query_weight is not None
    return Method(form, width, copies_sources, copies_targets, leaves_out, repeats)
