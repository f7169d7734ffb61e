/* A row to its bytes: pick the outliers, rotate the rest, then find the finest step that fits. */
#include "row.h"

enum { MAX_LIMITS = 16, MAX_TRIES = 16, MAX_TARGET = 32000 };
#define DEVIATIONS 3.5 /* from here on, a value costs more among the rest than apart */
#define MARGIN                                                                        \
    0.3 /* bits kept spare, by the root of the width, so that few rows need two tries \
         */

typedef struct {
    int above;     /* how many values are past the limit, or are NaN */
    double energy; /* the sum of the others' squares */
} Measure;

INLINE void measure_lanes(const float *x, int32_t limit, int32_t *above, double *energy) {
    EACH_LANE {
        int32_t size = bits_of(x[lane]) & INT32_MAX, past = -(size > limit);
        double kept = float_of(size & ~past);
        above[lane] -= past;
        energy[lane] += kept * kept;
    }
}

INLINE Measure measure(const float *x, int n, float limit) {
    int32_t above[LANES] = {0};
    double energy[LANES] = {0};
    float last[LANES] = {0};
    int whole = n - n % LANES;
    for (int i = 0; i < whole; i += LANES) measure_lanes(x + i, bits_of(limit), above, energy);
    memcpy(last, x + whole, (n - whole) * sizeof(float));
    measure_lanes(last, bits_of(limit), above, energy);
    Measure sum = {0, 0};
    EACH_LANE sum.above += above[lane], sum.energy += energy[lane];
    return sum;
}

typedef struct {
    int exponent; /* the unit is 2 ** (exponent - 127) */
    int count;
    int64_t room; /* the bits that are left for symbols */
} Split;

/* Lists the values past `limit`, as multiples of a power of two near `bound`. */
INLINE Split split_at(const Job *job, const float *x, float limit, float bound, Outlier *outliers) {
    int n = job->width, exponent = (bits_of(bound) + (3 << 20)) >> 23, count = 0;
    exponent = exponent < 1 ? 1 : exponent > 253 ? 253 : exponent;
    for (int start = 0; start < n; start += LANES) {
        uint32_t past = 0;
        if (start + LANES <= n) {
            static const uint32_t flags[LANES] = {1,   2,   4,    8,    16,   32,   64,    128,
                                                  256, 512, 1024, 2048, 4096, 8192, 16384, 32768};
            EACH_LANE past |= -(fabsf(x[start + lane]) > limit) & flags[lane];
        } else {
            for (int i = start; i < n; i++) past |= (fabsf(x[i]) > limit) << (i - start);
        }
        for (; past; past &= past - 1) outliers[count++].index = start + __builtin_ctz(past);
    }
    int low = gap_bits(n, count);
    int64_t bits = gamma_bits(count + 1);
    for (int i = 0, next = 0; i < count; next = outliers[i++].index + 1) {
        Outlier *o = &outliers[i];
        o->value = x[o->index];
        double units = (double)fabsf(o->value) * float_of((254 - exponent) << 23) + 0.5;
        o->multiple = units < 1 << MULTIPLE_BITS ? (int)units : 0;
        bits += ((o->index - next) >> low) + 1 + low;
        bits += o->multiple ? gamma_bits(o->multiple) + 1 : MULTIPLE_BITS + 1 + 32;
    }
    return (Split){exponent, count, 8 * (int64_t)job->row_bytes - HEADER_BITS - bits};
}

/* Lowers the limit to DEVIATIONS of what lies under it, until that changes little. Then takes the
 * lowest of those limits whose outliers leave the rest a bit and a half each. */
INLINE Split split_row(const Job *job, const float *x, Outlier *outliers) {
    int n = job->width, tried = 0;
    float limits[MAX_LIMITS + 1] = {FLT_MAX};
    while (tried < MAX_LIMITS) {
        Measure m = measure(x, n, limits[tried]);
        if (!tried && m.above)
            return (Split){NOT_FINITE, 0, 8 * (int64_t)job->row_bytes - HEADER_BITS - 1};
        if (m.above > most_outliers(n) || m.above == n) break;
        double next = DEVIATIONS * sqrt(m.energy / (n - m.above));
        limits[++tried] = next < FLT_MIN ? FLT_MIN : next > FLT_MAX ? FLT_MAX : next;
        if (limits[tried] >= 0.95 * limits[tried - 1]) break;
    }
    for (;; tried--) {
        Split split = split_at(job, x, limits[tried - 1], limits[tried], outliers);
        if (tried == 1 || 4 * split.room >= (int64_t)FIRST_TABLE * n) return split;
    }
}

/* The row in units, with each outlier replaced by what its rounding left over. */
INLINE void take_rest(const float *restrict x, int n, Split split, const Outlier *outliers,
                      float *restrict rest) {
    if (split.exponent == NOT_FINITE) {
        memset(rest, 0, n * sizeof(float));
        return;
    }
    float inverse = float_of((254 - split.exponent) << 23);
    for (int i = 0; i < n; i++) rest[i] = x[i] * inverse;
    for (const Outlier *o = outliers; o < outliers + split.count; o++)
        rest[o->index] = o->multiple ? rest[o->index] - copysignf(o->multiple, o->value) : 0;
}

INLINE void aim(const float *restrict x, int n, float scale, int16_t *restrict targets) {
    const float rounder = 0x1.8p23f; /* the sum's last bits are the nearest integer */
    for (int i = 0; i < n; i++) {
        int32_t target = bits_of(x[i] * scale + rounder) - bits_of(rounder);
        target = target < -MAX_TARGET ? -MAX_TARGET : target;
        targets[i] = target > MAX_TARGET ? MAX_TARGET : target;
    }
    for (int i = n; i % LANES; i++) targets[i] = 0;
}

/* The code of the factor that takes the points, rotated back, to units. It keeps the rest's length,
 * where the factor of least squared error would shrink the row at every cut. */
INLINE uint32_t gain_of(const Work *work, int n, float scale) {
    int64_t wanted = 0, got = 0;
    for (int i = 0; i < n; i++) {
        int16_t target = work->targets[i], point = 2 * work->points[i] + 1;
        wanted += (uint32_t)(target * target), got += (uint32_t)(point * point);
    }
    if (!wanted) return 0;
    float gain = sqrt((double)wanted / got) / (64.0 * scale);
    int32_t code = ((int32_t)bits_of(gain) - GAIN_BIAS + (1 << (GAIN_SHIFT - 1))) >> GAIN_SHIFT;
    return code < 0 ? 0 : code > UINT16_MAX ? UINT16_MAX : code;
}

/* The two states start out as the 24 bits of `seed`, which so travel for nothing. */
INLINE Writer write_symbols(const Work *work, int n, const Table *table, uint32_t seed) {
    Writer w = {work->bytes + byte_room(n), 0, 0};
    const int16_t *restrict points = work->points, edge = table->edge;
    if (reaches_edge(points, n, 1, edge))
        for (int i = n - 1; i >= 0; i--) {
            int size = (points[i] ^ points[i] >> 15) >> 1;
            if (size >= edge - 1) prepend_gamma(&w, size - edge + 2);
        }
    uint8_t *restrict symbols = (uint8_t *)work->spare;
    for (int i = 0; i < n; i++) {
        int16_t symbol = (points[i] >> 1) + edge, last = 2 * edge - 1;
        symbol = symbol < 0 ? 0 : symbol;
        symbols[i] = symbol > last ? last : symbol;
    }
    uint32_t even = STATES + seed % STATES, odd = STATES + seed / STATES;
    ptrdiff_t i = n;
    for (; i % 4; flush(&w)) i--, push(&w, table, i & 1 ? &odd : &even, symbols[i]);
    for (; i; i -= 4, flush(&w)) {
        push(&w, table, &odd, symbols[i - 1]), push(&w, table, &even, symbols[i - 2]);
        push(&w, table, &odd, symbols[i - 3]), push(&w, table, &even, symbols[i - 4]);
    }
    prepend(&w, (even - STATES) | (odd - STATES) << STATE_BITS, 2 * STATE_BITS);
    return w;
}

INLINE void write_outliers(Writer *w, int n, const Outlier *outliers, int count) {
    int low = gap_bits(n, count);
    for (int i = count - 1; i >= 0; i--) {
        const Outlier *o = &outliers[i];
        if (o->multiple) prepend(w, o->value < 0, 1), prepend_gamma(w, o->multiple);
        else prepend(w, bits_of(o->value), 32), prepend_unary(w, MULTIPLE_BITS);
        uint32_t gap = o->index - (i ? o[-1].index + 1 : 0);
        prepend(w, low_bits(gap, low), low), prepend_unary(w, gap >> low);
    }
    prepend_gamma(w, count + 1);
}

INLINE bool encode_row(const Job *job, const Work *work, const float *x, uint8_t *out) {
    int n = job->width;
    Split split = split_row(job, x, work->outliers);
    const Table *table = table_for(job, split.room);
    prefetch(table, offsetof(Table, states));
    take_rest(x, n, split, work->outliers, work->values);
    rotate(work->values, work->spare, n);
    double energy = measure(work->values, n, FLT_MAX).energy;

    /* Under a Gaussian's code, the length depends on little but the energy, which is known. */
    double bits = fmin(split.room - MARGIN * sqrt(n), (LAST_TABLE + 1) / 4.0 * n);
    for (int try = 1; try <= MAX_TRIES; try++) {
        float scale = energy ? FINE * sqrt(table->slope * (bits - table->base * n) / energy) : 0;
        aim(work->values, n, scale, work->targets);
        find_points(work->targets, (uint16_t *)work->spare, work->points, steps_of(n));
        Writer w = write_symbols(work, n, table, gain_of(work, n, scale) << 8 | split.exponent);
        int64_t used = 8 * (work->bytes + byte_room(n) - w.front) + w.count - 2 * STATE_BITS;
        if (used <= split.room) {
            prepend_unary(&w, split.room - used);
            write_outliers(&w, n, work->outliers, split.count);
            memcpy(out, w.front, job->row_bytes);
            return true;
        }
        /* Never by more than half, since a few values past the table's edge can cost a lot. */
        bits -= fmin(used - split.room + try * MARGIN * sqrt(n), (bits - table->base * n) / 2);
    }
    return false;
}

INLINE int encode_rows_inline(const Job *job, const float *x, uint8_t *payload) {
    Work work;
    if (!make_work(&work, job->width)) return NO_MEMORY;
    ptrdiff_t row = 0;
    while (row < job->rows &&
           encode_row(job, &work, x + row * job->width, payload + row * job->row_bytes))
        row++;
    free(work.block);
    return row < job->rows ? row : DONE;
}

DISPATCH(encode_rows, (const Job *job, const float *x, uint8_t *payload), (job, x, payload))
