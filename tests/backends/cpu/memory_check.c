/* Runs one build's products on tensors that end at a page that may not be touched, and compares
 * them with plain loops. The pages catch masked loads and stores, which a sanitizer does not see;
 * the sanitizer watches the kernels' own scratch. Small integers make the results exact. */
#define _DEFAULT_SOURCE
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "build.h"

static const int64_t PTR[] = {0, 0, 1, 3, 6, 10, 15, 28, 28, 299};
enum { SEGMENTS = sizeof PTR / sizeof *PTR - 1, ROWS = 299 };

static void *guarded(int64_t bytes) {
    int64_t page = sysconf(_SC_PAGESIZE), usable = round_up(bytes, page);
    char *start = mmap(NULL, usable + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED || (usable && mprotect(start + page, usable, PROT_READ | PROT_WRITE)))
        abort();
    return start + page + usable - bytes;
}

static char *tensor(enum dtype dtype, int64_t count) {
    char *data = guarded(count * element_size(dtype));
    for (int64_t i = 0; i < count; i++) store_one(dtype, data, i, rand() % 3 - 1);
    return data;
}

static void expect(bool holds, const char *what, int64_t k, int64_t n) {
    if (holds) return;
    fprintf(stderr, "%s is wrong for K=%d, N=%d\n", what, (int)k, (int)n);
    exit(1);
}

static real *widened(enum dtype dtype, const char *data, int64_t count) {
    real *values = allocate(count, sizeof *values);
    for (int64_t i = 0; i < count; i++) values[i] = load_one(dtype, data, i);
    return values;
}

#define AT(pointer) ((int64_t)(intptr_t)(pointer))

static void check(enum dtype dtype, int64_t k, int64_t n, bool transposed) {
    int64_t *ptr = memcpy(guarded(sizeof PTR), PTR, sizeof PTR);
    int64_t *order = guarded(ROWS * sizeof *order);
    for (int64_t p = 0; p < ROWS; p++) order[p] = p * 7 % ROWS;
    char *inputs = tensor(dtype, ROWS * k), *grads = tensor(dtype, ROWS * n);
    char *other = tensor(dtype, SEGMENTS * k * n), *bias = tensor(dtype, SEGMENTS * n);
    char *out = tensor(dtype, ROWS * n);
    char *outer = tensor(dtype, SEGMENTS * k * n), *sums = tensor(dtype, SEGMENTS * n);

    struct call product = {dtype, 3, {AT(out), AT(inputs), AT(ptr), AT(order), AT(other), AT(bias),
                                      SEGMENTS, k, n, transposed}};
    struct call gradient = {dtype, 3, {AT(outer), AT(sums), AT(inputs), AT(grads), AT(ptr),
                                       AT(order), SEGMENTS, k, n}};
    expect(OPS.segment_matmul(&product) == DONE, "the product's status", k, n);
    expect(OPS.segment_outer(&gradient) == DONE, "the outer product's status", k, n);

    real *x = widened(dtype, inputs, ROWS * k), *g = widened(dtype, grads, ROWS * n);
    real *w = widened(dtype, other, SEGMENTS * k * n);
    for (int64_t s = 0; s < SEGMENTS; s++)
        for (int64_t j = 0; j < n; j++) {
            const real *weight = w + s * k * n;
            for (int64_t p = PTR[s]; p < PTR[s + 1]; p++) {
                real sum = load_one(dtype, bias, s * n + j);
                for (int64_t i = 0; i < k; i++)
                    sum += x[order[p] * k + i] * weight[transposed ? j * k + i : i * n + j];
                expect(load_one(dtype, out, order[p] * n + j) == sum, "the product", k, n);
            }
            for (int64_t i = 0; i <= k; i++) {
                real sum = 0;
                for (int64_t p = PTR[s]; p < PTR[s + 1]; p++)
                    sum += (i < k ? x[order[p] * k + i] : 1) * g[order[p] * n + j];
                real got = i < k ? load_one(dtype, outer, (s * k + i) * n + j)
                                 : load_one(dtype, sums, s * n + j);
                expect(got == sum, "the outer product", k, n);
            }
        }
    free(x), free(g), free(w);
}

int main(void) {
    static const int64_t widths[][2] = {{0, 3},   {1, 1},  {7, 23},   {64, 64}, {17, 45},
                                        {131, 1}, {301, 2}, {288, 19}, {3, 263}, {259, 70}};
    for (int dtype = 0; dtype < DTYPES; dtype++)
        for (size_t i = 0; i < sizeof widths / sizeof *widths; i++)
            if ((dtype == FLOAT64) == (REAL_BYTES == 8))
                for (int transposed = 0; transposed < 2; transposed++)
                    check(dtype, widths[i][0], widths[i][1], transposed);
}
