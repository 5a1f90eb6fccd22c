/* Copies a graph's edges with -1 for each bad value, or compares them with such a copy.
 *
 * The edge indices count as one long list, which is cut into parts whatever their own lengths. */
#include "plans/common.h"

enum { SOURCE, TARGET, TYPE, FIELDS };

/* One row of the table that ops/graphs.py makes. Strides are in elements. */
struct edge_index {
    int64_t data, row_stride, column_stride;
    int64_t start, end; /* among all the edges */
    struct {
        int64_t first, count;
    } nodes[2];
};

struct edge_check {
    void *copies[FIELDS];
    const struct edge_index *table;
    const int64_t *edge_type;
    int64_t edge_indices, edges, type_count;
    bool wide, compares;
    bool *found; /* a bad value, or in a comparison a changed one */
};

/* The sources, the targets or the types of one edge index. */
struct field {
    const int64_t *values;
    int64_t stride, first, bound;
};

/* Without `edge_type`, the field of types points at `place` itself. */
static struct field field_of(const struct edge_check *job, const int64_t *place, int kind) {
    const struct edge_index *edges = job->table + *place;
    if (kind != TYPE)
        return (struct field){(const int64_t *)address(edges->data) + kind * edges->row_stride,
                              edges->column_stride, edges->nodes[kind].first,
                              edges->nodes[kind].count};
    if (job->edge_type) return (struct field){job->edge_type + edges->start, 1, 0, job->type_count};
    return (struct field){place, 0, 0, job->type_count};
}

/* By sign bits alone, so that the loops need no branch. */
static inline int64_t checked(struct field field, int64_t column) {
    uint64_t value = field.values[column * field.stride];
    uint64_t is_bad = (uint64_t)sign_of_range(value, field.bound) >> 63;
    return (value + field.first) | -is_bad;
}

INLINE bool copy_finds_bad(bool wide, void *copy, struct field field, int64_t count) {
    int64_t signs = 0;
    for (int64_t column = 0; column < count; column++) {
        int64_t value = checked(field, column);
        put(wide, copy, column, value);
        signs |= value;
    }
    return signs < 0;
}

INLINE bool differs(bool wide, const void *copy, struct field field, int64_t count) {
    int64_t bits = 0;
    for (int64_t column = 0; column < count; column++)
        bits |= checked(field, column) ^ get(wide, copy, column);
    return bits;
}

/* With the usual strides as constants: 1 for a contiguous row, and 0 for one type throughout. */
INLINE bool check_field(const struct edge_check *job, void *copy, struct field field,
                        int64_t stride, int64_t count) {
    field.stride = stride;
    return job->compares ? WITH_CONSTANT_WIDTH(job->wide, differs, copy, field, count)
                         : WITH_CONSTANT_WIDTH(job->wide, copy_finds_bad, copy, field, count);
}

ALSO_FOR_AVX2 static void check_part(const void *shared, int64_t part, void *scratch) {
    const struct edge_check job = *(const struct edge_check *)shared;
    int64_t start = part * KEYS_PER_PART, end = min(job.edges, start + KEYS_PER_PART);
    bool found = false;
    for (int64_t place = 0; start < end; place++) {
        int64_t count = min(end, job.table[place].end) - start;
        if (count <= 0) continue;
        for (int kind = 0; kind < FIELDS && job.copies[kind]; kind++) {
            struct field field = field_of(&job, &place, kind);
            field.values += (start - job.table[place].start) * field.stride;
            void *copy = (char *)job.copies[kind] + start * index_size(job.wide);
            found |= field.stride == 1   ? check_field(&job, copy, field, 1, count)
                     : field.stride == 0 ? check_field(&job, copy, field, 0, count)
                                         : check_field(&job, copy, field, field.stride, count);
        }
        start += count;
    }
    if (found) __atomic_store_n(job.found, true, __ATOMIC_RELAXED);
}

static void report_first(const struct edge_check *job, int64_t *fault, int64_t site) {
    for (int64_t place = 0, edge = 0; place < job->edge_indices; place++)
        for (int64_t column = 0; edge < job->table[place].end; column++, edge++)
            for (int kind = 0; kind < FIELDS && job->copies[kind]; kind++) {
                if (get(job->wide, job->copies[kind], edge) >= 0) continue;
                struct field field = field_of(job, &place, kind);
                int64_t position = (column * job->edge_indices + place) * FIELDS + kind;
                int64_t value = field.values[column * field.stride];
                report_value(fault, site, RANGE, position, value, field.bound);
                return;
            }
}

enum status check_edges(const struct call *call) {
    const int64_t *argument = call->arguments;
    int64_t *changed = address(argument[3]), *fault = address(argument[11]), site = argument[12];
    bool found = false;
    struct edge_check job = {
        .copies = {address(argument[0]), address(argument[1]), address(argument[2])},
        .table = address(argument[4]),
        .edge_type = address(argument[5]),
        .edge_indices = argument[6],
        .edges = argument[7],
        .type_count = argument[8],
        .wide = argument[9],
        .compares = argument[10],
        .found = &found,
    };
    for (int kind = 0; kind < FIELDS && job.copies[kind] && !job.compares; kind++)
        prefer_huge_pages(job.copies[kind], job.edges * index_size(job.wide));
    enum status status = run_parts(call, check_part, &job, job.edges);
    if (status != DONE) return status;
    if (job.compares) {
        if (found) *changed = 1;
    } else {
        *changed = 0;
        if (found && fault) report_first(&job, fault, site);
    }
    return DONE;
}
