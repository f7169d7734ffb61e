/* A row's bytes to its values. The bytes come from a peer, so nothing in them is trusted. */
#include "row.h"

/* Their count, or -1. The unit is not known yet, so a multiple's value is only its sign. */
INLINE int read_outliers(Reader *r, int n, Outlier *outliers) {
    int count = (int)take_gamma(r, 30) - 1;
    if (count < 0 || count > most_outliers(n)) return -1;
    int low = gap_bits(n, count);
    for (int64_t i = 0, next = 0; i < count; i++) {
        int64_t high = take_unary(r);
        if (high < 0) return -1;
        int64_t index = next + (high << low | take(r, low)), size = take_unary(r);
        if (index >= n || size < 0 || size > MULTIPLE_BITS) return -1;
        Outlier *o = &outliers[i];
        o->index = index, next = index + 1;
        o->multiple = size < MULTIPLE_BITS ? 1 << size | take(r, size) : 0;
        o->value = o->multiple ? 1 - 2 * (int)take(r, 1) : 0;
        if (!o->multiple) o->value = float_of(take(r, 32));
        if (!isfinite(o->value)) return -1;
    }
    return count;
}

/* The encoder's seed, or -1 unless the symbols end just where the row does. */
INLINE int32_t read_symbols(Reader r, int n, const Table *table, int16_t *restrict symbols) {
    size_t even = take(&r, STATE_BITS), odd = take(&r, STATE_BITS);
    ptrdiff_t i = 0;
    for (; i + 4 <= n; i += 4) {
        uint64_t word = peek(&r);
        symbols[i] = pop(&r, &word, table, &even), symbols[i + 1] = pop(&r, &word, table, &odd);
        symbols[i + 2] = pop(&r, &word, table, &even), symbols[i + 3] = pop(&r, &word, table, &odd);
    }
    for (uint64_t word = peek(&r); i < n; i++)
        symbols[i] = pop(&r, &word, table, i & 1 ? &odd : &even);
    for (; i % LANES; i++) symbols[i] = 0;

    int edge = table->edge;
    if (reaches_edge(symbols, n, 0, edge))
        for (i = 0; i < n; i++) {
            if ((symbols[i] ^ symbols[i] >> 15) < edge - 1) continue;
            int excess = (int)take_gamma(&r, 10) - 1;
            if (excess < 0) return -1;
            symbols[i] += symbols[i] < 0 ? -excess : excess;
        }
    return r.at == r.end ? (int32_t)(even + odd * STATES) : -1;
}

INLINE float saturated(float x) {
    uint32_t bits = bits_of(x);
    return float_of(bits - ((bits & INT32_MAX) == 0x7F800000));
}

INLINE bool decode_row(const Job *job, const Work *work, const uint8_t *in, float *restrict x) {
    int n = job->width;
    memcpy(work->bytes, in, job->row_bytes);
    Reader r = {work->bytes, 0, 8 * (int64_t)job->row_bytes};
    int count = read_outliers(&r, n, work->outliers);
    const Table *table = table_for(job, r.end - HEADER_BITS - r.at);
    prefetch(table->states, sizeof table->states);
    if (count < 0 || take_unary(&r) < 0) return false;
    int32_t seed = read_symbols(r, n, table, work->points);
    if (seed < 0 || !(seed & 255)) return false;
    if ((seed & 255) == NOT_FINITE) {
        for (int i = 0; i < n; i++) x[i] = NAN;
        return true;
    }
    float unit = float_of((seed & 255) << 23), *restrict values = work->values;
    float gain = seed >> 8 ? float_of((seed >> 8 << GAIN_SHIFT) + GAIN_BIAS) : 0;
    follow_symbols(work->points, values, steps_of(n));
    rotate_back(values, work->spare, n);
    for (int i = 0; i < n; i++) x[i] = saturated(values[i] * gain * unit);
    for (const Outlier *o = work->outliers; o < work->outliers + count; o++) {
        float units = values[o->index] * gain + o->value * o->multiple;
        x[o->index] = o->multiple ? saturated(units * unit) : o->value;
    }
    return true;
}

INLINE int decode_rows_inline(const Job *job, const uint8_t *payload, float *x) {
    Work work;
    if (!make_work(&work, job->width)) return NO_MEMORY;
    /* A reader overruns by at most the symbols' bits, and a few fields. */
    memset(work.bytes + job->row_bytes, 0, (size_t)job->width * STATE_BITS / 8 + 32);
    ptrdiff_t row = 0;
    while (row < job->rows &&
           decode_row(job, &work, payload + row * job->row_bytes, x + row * job->width))
        row++;
    free(work.block);
    return row < job->rows ? row : DONE;
}

DISPATCH(decode_rows, (const Job *job, const uint8_t *payload, float *x), (job, payload, x))
