/* A shaped row to its bytes and back: less its prediction, then on one trellis with a code for
 * each channel's spread. A row that the statistics do not suit goes as a rotated one. */
#include "examples.h"

enum {
    ROTATED = 0,    /* as a row's first byte: the rest of it is a rotated row */
    STEP_BITS = 11, /* of a float32 from 2 ** -15 to 2 */
    STEP_BIAS = 112 << 23,
    STEP_SHIFT = 16,
    SIZE_SHIFT = 18,  /* a row's size is the other 13 bits of the seed: those of a float32 */
    EXCESS_BITS = 24, /* a symbol lies less than 2 ** this past its table's edge */
    MAX_SHIFT = 6,
    MAX_TRIES = 12,
    ENOUGH_TRIES = 4, /* once one has fitted */
};
#define MAX_TARGET 0x1p22f

/* The arrays hold the width rounded up to LANES, and the first is zero past the width. */
typedef struct {
    float *values, *spare;
    int32_t *points;
    int16_t *targets, *nearest;
    uint8_t *tables, *shifts; /* each channel's, and how many low bits of its symbol go uncoded */
    uint8_t *bytes;           /* as many as stream_room */
    void *block;
} Scratch;

/* Past any row, with all that its symbols can make a writer write or a reader read. */
INLINE size_t stream_room(int width) { return 12 * (size_t)width + 64; }

INLINE bool make_scratch(Scratch *s, int width) {
    size_t padded = steps_of(width) * LANES;
    s->block = malloc(64 + 18 * padded + stream_room(width));
    if (!s->block) return false;
    s->values = (float *)((char *)s->block + (-(uintptr_t)s->block & 63));
    s->spare = s->values + padded;
    s->points = (int32_t *)(s->spare + padded);
    s->targets = (int16_t *)(s->points + padded);
    s->nearest = s->targets + padded;
    s->tables = (uint8_t *)(s->nearest + padded);
    s->shifts = s->tables + padded;
    s->bytes = s->shifts + padded;
    memset(s->values, 0, padded * sizeof(float));
    return true;
}

/* The bits that a row has for its symbols. It begins with a set bit, and its matches. */
INLINE int64_t room_of(const Job *job, const Statistics *statistics, int matches) {
    return 8 * (int64_t)job->row_bytes - HEADER_BITS - 2 - matches * match_bits(statistics);
}

/* Adds one level to every spread, so that the tables' own rates add up to `room`. A spread is in
 * sixteenths of a bit, and a table is for so many quarters. */
INLINE void choose_tables(const Scratch *s, const uint8_t *restrict spreads, int64_t n,
                          int64_t room) {
    uint8_t *restrict tables = s->tables, *restrict shifts = s->shifts;
    int64_t rest = 16 * room + 256 * n + n / 2;
    for (int i = 0; i < n; i++) rest -= spreads[i];
    int level = rest / n - 256;
    for (int i = 0; i < n; i++) {
        int quarters = (spreads[i] + level + 2) >> 2;
        quarters = quarters < FIRST_TABLE ? FIRST_TABLE : quarters;
        int shift = quarters > LAST_TABLE ? (quarters - LAST_TABLE + 3) >> 2 : 0;
        tables[i] = quarters - 4 * shift - FIRST_TABLE;
        shifts[i] = shift > MAX_SHIFT ? MAX_SHIFT : shift;
    }
}

/* This part of each table that a sample of the channels uses. */
INLINE void prefetch_tables(const Job *job, const Scratch *s, size_t start, size_t end) {
    uint32_t used = 0;
    for (int i = 0; i < job->width; i += 32) used |= 1u << s->tables[i];
    for (; used; used &= used - 1)
        prefetch((const char *)&job->tables[__builtin_ctz(used)] + start, end - start);
}

INLINE float step_of(uint32_t code) { return float_of((code << STEP_SHIFT) + STEP_BIAS); }

INLINE int step_code(double step) {
    float bounded = fmin(fmax(step, step_of(0)), step_of((1 << STEP_BITS) - 1));
    return (bits_of(bounded) - STEP_BIAS + (1 << (STEP_SHIFT - 1))) >> STEP_SHIFT;
}

/* The trellis repeats every four points, so the search sees only a target's place among those. */
INLINE void quantise(const Scratch *s, int n, float step) {
    const float rounder = 0x1.8p23f, scale = FINE / step, *restrict values = s->values;
    int32_t *restrict points = s->points;
    int16_t *restrict targets = s->targets;
    ptrdiff_t padded = steps_of(n) * LANES;
    for (ptrdiff_t i = 0; i < padded; i++) {
        float exact = values[i] * scale;
        exact = exact > -MAX_TARGET ? exact : -MAX_TARGET;
        exact = exact < MAX_TARGET ? exact : MAX_TARGET;
        int32_t target = (int32_t)bits_of(exact + rounder) - (int32_t)bits_of(rounder);
        targets[i] = target & (4 * FINE - 1);
        points[i] = (target & -4 * FINE) / FINE;
    }
    find_points(targets, (uint16_t *)s->spare, s->nearest, steps_of(n));
    for (ptrdiff_t i = 0; i < padded; i++) points[i] += s->nearest[i];
}

/* An odd point goes as its negative, which is an even one. The even points do not lie evenly about
 * zero, and a table that knows on which side they lean saves 0.01 to 0.07 bits a value. */
INLINE int32_t mirrored(int32_t symbol, int32_t is_odd) { return symbol ^ -is_odd; }

/* The two states start out as the 24 bits of `seed`, which so travel for nothing. */
INLINE Writer write_points(const Job *job, const Scratch *s, uint32_t seed) {
    int n = job->width;
    Writer w = {s->bytes + stream_room(n), 0, 0};
    uint8_t *restrict symbols = (uint8_t *)s->spare;
    for (int i = n - 1; i >= 0; i--) {
        int32_t edge = job->tables[s->tables[i]].edge, shift = s->shifts[i];
        int32_t symbol = mirrored(s->points[i] >> 1, s->points[i] & 1);
        int32_t high = symbol >> shift, size = high ^ high >> 31;
        if (shift) prepend(&w, low_bits(symbol, shift), shift);
        if (size >= edge - 1) {
            prepend_gamma(&w, size - edge + 2);
            high = high < 0 ? -edge : edge - 1;
        }
        symbols[i] = high + edge;
    }
    uint32_t even = STATES + seed % STATES, odd = STATES + seed / STATES;
    ptrdiff_t i = n;
    if (i & 1) i--, push(&w, &job->tables[s->tables[i]], &even, symbols[i]);
    for (; i; i -= 2, flush(&w)) {
        push(&w, &job->tables[s->tables[i - 1]], &odd, symbols[i - 1]);
        push(&w, &job->tables[s->tables[i - 2]], &even, symbols[i - 2]);
    }
    prepend(&w, (even - STATES) | (odd - STATES) << STATE_BITS, 2 * STATE_BITS);
    return w;
}

/* The step at which the Gaussians' codes would come to `room` bits. */
INLINE double first_step(const Job *job, const Scratch *s, int64_t room) {
    double bits = room, energy = 0, inverse[TABLES];
    for (int t = 0; t < TABLES; t++) inverse[t] = 1 / job->tables[t].slope;
    for (int i = 0; i < job->width; i++) {
        double value = s->values[i] * float_of((127 - s->shifts[i]) << 23);
        bits -= job->tables[s->tables[i]].base + s->shifts[i];
        energy += value * value * inverse[s->tables[i]];
    }
    return sqrt(energy / fmax(bits, job->width / 8.0));
}

/* Writes the row at the finest step that is found to fit. Returns the squared error, or infinity
 * if it wrote nothing. */
INLINE double shape_row(const Job *job, const Statistics *statistics, const Scratch *s,
                        const float *x, uint8_t *out) {
    int n = job->width;
    double rms = sqrt(sum_of_squares(x, NULL, n) / n), error = INFINITY;
    if (!(rms > 0x1p-100 && rms < 0x1p100)) return error;
    uint32_t size_code = (bits_of(rms) + (1 << (SIZE_SHIFT - 1))) >> SIZE_SHIFT;
    float size = float_of(size_code << SIZE_SHIFT), inverse = 1 / size;
    for (int i = 0; i < n; i++)
        s->spare[i] = (x[i] * inverse - statistics->mean[i]) / statistics->deviations[i];
    Matches matches =
        find_matches(statistics, s->spare, s->targets, n, room_of(job, statistics, 0));
    predict(statistics, &matches, s->values, n);
    for (int i = 0; i < n; i++) s->values[i] = x[i] * inverse - s->values[i];

    int64_t room = room_of(job, statistics, matches.count);
    choose_tables(s, statistics->spreads, n, room);
    prefetch_tables(job, s, 0, offsetof(Table, states));
    int too_fine = -1, fits = 1 << STEP_BITS, code = step_code(first_step(job, s, room));
    for (int try = 1; try <= MAX_TRIES; try++) {
        float step = step_of(code);
        quantise(s, n, step);
        Writer w = write_points(job, s, size_code << STEP_BITS | code);
        int64_t used = 8 * (s->bytes + stream_room(n) - w.front) + w.count - 2 * STATE_BITS;
        if (used <= room) {
            prepend_unary(&w, room - used);
            write_matches(&w, statistics, &matches);
            prepend(&w, 1, 1);
            memcpy(out, w.front, job->row_bytes);
            for (int i = 0; i < n; i++) s->spare[i] = (s->points[i] + 0.5f) * step;
            error = sum_of_squares(s->values, s->spare, n) * size * size;
            fits = code;
            if (room - used <= n / 128 || try >= ENOUGH_TRIES) break;
        } else {
            too_fine = code;
        }
        if (fits - too_fine == 1) break;
        /* About 0.72 bits a value go with the square of the values over the step. */
        code = step_code(step * sqrt(fmax(1 + (used - room + n / 256) / (0.72 * n), 0.25)));
        code = code <= too_fine ? too_fine + 1 : code >= fits ? fits - 1 : code;
    }
    return error;
}

INLINE Job one_rotated_row(const Job *job) {
    return (Job){job->tables + TABLES, 1, job->width, job->row_bytes - 1, job->portable};
}

/* Less than the squared error that a rotated row would have. The values' geometric mean, which for
 * a Gaussian is about half of its deviation, says which of them would go apart as outliers. */
INLINE double least_rotated_error(const Job *job, const float *restrict x, float *restrict rest) {
    int n = job->width;
    int64_t logs = 0; /* a float's bits are close to its logarithm */
    for (int i = 0; i < n; i++) logs += bits_of(x[i]) & INT32_MAX;
    float limit = 6 * float_of(logs / n);
    for (int i = 0; i < n; i++) rest[i] = fabsf(x[i]) < limit ? x[i] : 0;
    int64_t halvings = ((int64_t)job->row_bytes << 27) / n; /* two a bit, as an exponent */
    return halvings < 127 << 23 ? sum_of_squares(rest, NULL, n) * float_of((127 << 23) - halvings)
                                : 0;
}

/* Codes the row both ways, unless the first is sure to be the closer, and keeps that. */
INLINE int encode_row(const Job *job, const Statistics *statistics, const Scratch *s,
                      const float *x, uint8_t *out) {
    double error = shape_row(job, statistics, s, x, out);
    if (error < least_rotated_error(job, x, s->spare)) return DONE;
    Job rotated = one_rotated_row(job);
    int result = encode_rows(&rotated, x, s->bytes);
    if (result == DONE) result = decode_rows(&rotated, s->bytes, s->spare);
    if (result == DONE && !(error < sum_of_squares(x, s->spare, job->width))) {
        out[0] = ROTATED;
        memcpy(out + 1, s->bytes, rotated.row_bytes);
    }
    return result;
}

INLINE int encode_shaped_inline(const Job *job, const Statistics *statistics, const float *x,
                                uint8_t *payload) {
    Scratch s;
    if (!make_scratch(&s, job->width)) return NO_MEMORY;
    int result = DONE;
    ptrdiff_t row = 0;
    for (; row < job->rows && result == DONE; row++)
        result =
            encode_row(job, statistics, &s, x + row * job->width, payload + row * job->row_bytes);
    free(s.block);
    return result < 0 ? result : row - 1;
}

/* Leaves each channel's symbol in `points`. Returns the encoder's seed, or -1 unless the symbols
 * end just where the row does. The bytes come from a peer, so nothing in them is trusted. */
INLINE int32_t read_points(const Job *job, const Scratch *s, Reader r) {
    int32_t *restrict symbols = s->points, n = job->width;
    if (take_unary(&r) < 0) return -1;
    size_t even = take(&r, STATE_BITS), odd = take(&r, STATE_BITS);
    for (int i = 0; i < n; i += 2) {
        uint64_t word = peek(&r);
        symbols[i] = pop(&r, &word, &job->tables[s->tables[i]], &even);
        if (i + 1 < n) symbols[i + 1] = pop(&r, &word, &job->tables[s->tables[i + 1]], &odd);
    }
    for (int i = 0; i < n; i++) {
        int32_t high = symbols[i], shift = s->shifts[i];
        if ((high ^ high >> 31) >= job->tables[s->tables[i]].edge - 1) {
            int32_t excess = (int32_t)take_gamma(&r, EXCESS_BITS) - 1;
            if (excess < 0) return -1;
            symbols[i] = high += high < 0 ? -excess : excess;
        }
        if (shift) symbols[i] = high * (1 << shift) + (int32_t)take(&r, shift);
    }
    return r.at == r.end ? (int32_t)(even + odd * STATES) : -1;
}

INLINE bool unshape_row(const Job *job, const Statistics *statistics, const Scratch *s,
                        const uint8_t *in, float *restrict x) {
    int n = job->width;
    memcpy(s->bytes, in, job->row_bytes);
    Reader r = {s->bytes, 0, 8 * (int64_t)job->row_bytes};
    Matches matches;
    if (!take(&r, 1) || !read_matches(&r, statistics, &matches)) return false;
    int64_t room = room_of(job, statistics, matches.count);
    if (room < 0) return false;
    choose_tables(s, statistics->spreads, n, room);
    prefetch_tables(job, s, offsetof(Table, states), sizeof(Table));
    int32_t seed = read_points(job, s, r);
    if (seed < 0) return false;
    float step = step_of(low_bits(seed, STEP_BITS)), *restrict values = s->values;
    float size = float_of((uint32_t)seed >> STEP_BITS << SIZE_SHIFT);
    int32_t nodes[LANES] = {0}, *restrict symbols = s->points, finite = 1;
    for (int i = n; i % LANES; i++) symbols[i] = 0;
    for (int i = 0; i < n; i += LANES) EACH_LANE {
            int32_t symbol = mirrored(symbols[i + lane], nodes[lane] & 1);
            values[i + lane] = (2.0f * symbol + ((nodes[lane] & 1) + 0.5f)) * step;
            nodes[lane] = node_after(nodes[lane], symbol & 1);
        }
    /* Rounding adds to a channel's variance, and its gain takes that off again. */
    float gains[TABLES];
    for (int t = 0; t < TABLES; t++) gains[t] = 1 - 0.1875 / job->tables[t].slope;
    predict(statistics, &matches, x, n);
    for (int i = 0; i < n; i++) {
        x[i] = (x[i] + values[i] * gains[s->tables[i]]) * size;
        finite &= fabsf(x[i]) <= FLT_MAX;
    }
    return finite;
}

INLINE int decode_shaped_inline(const Job *job, const Statistics *statistics,
                                const uint8_t *payload, float *x) {
    Scratch s;
    if (!make_scratch(&s, job->width)) return NO_MEMORY;
    /* A reader overruns by at most the symbols' bits, their low bits, and a few fields. */
    memset(s.bytes + job->row_bytes, 0, 3 * (size_t)job->width + 32);
    Job rotated = one_rotated_row(job);
    int result = DONE;
    ptrdiff_t row = 0;
    for (; row < job->rows && result == DONE; row++) {
        const uint8_t *in = payload + row * job->row_bytes;
        float *out = x + row * job->width;
        if (in[0] == ROTATED) result = decode_rows(&rotated, in + 1, out);
        else if (!unshape_row(job, statistics, &s, in, out)) result = 0;
    }
    free(s.block);
    return result < 0 ? result : row - 1;
}

DISPATCH(encode_shaped,
         (const Job *job, const Statistics *statistics, const float *x, uint8_t *out),
         (job, statistics, x, out))
DISPATCH(decode_shaped, (const Job *job, const Statistics *statistics, const uint8_t *in, float *x),
         (job, statistics, in, x))
