/* Predicting a row from a few of the statistics' examples, which matching pursuit picks. */
#pragma once
#include "row.h"
#include "shaped.h"

enum { MAX_MATCHES = 8, WEIGHT_BITS = 4, SHORTLIST = 32 };
#define COARSE_RMS 32           /* of a row in whole numbers, which is all that the search needs */
#define WEIGHT_UNIT (1.0f / 84) /* an example's values have a root mean square of 6 */

typedef struct {
    int count;
    int indices[MAX_MATCHES];
    int weights[MAX_MATCHES]; /* from 1 to 2 ** WEIGHT_BITS */
} Matches;

INLINE int index_bits(const Statistics *statistics) {
    return statistics->count > 1 ? floor_log2(statistics->count - 1) + 1 : 0;
}

/* A match also adds one to their count, which is in unary. */
INLINE int match_bits(const Statistics *statistics) {
    return 1 + index_bits(statistics) + WEIGHT_BITS;
}

INLINE int32_t dot(const int16_t *restrict x, const int8_t *restrict example, ptrdiff_t n) {
    uint32_t sum = 0;
    for (ptrdiff_t i = 0; i < n; i++) sum += x[i] * (int16_t)example[i];
    return sum;
}

INLINE void make_coarse(const float *restrict z, float scale, int16_t *restrict coarse, int n) {
    const float rounder = 0x1.8p23f; /* the sum's last bits are the nearest integer */
    for (int i = 0; i < n; i++) coarse[i] = bits_of(z[i] * scale + rounder);
}

/* Of `x` less `less`, which may be NULL. */
INLINE double sum_of_squares(const float *x, const float *less, int n) {
    double sums[LANES] = {0}, sum = 0;
    int i = 0;
    for (; i + LANES <= n; i += LANES) EACH_LANE {
            double miss = (double)x[i + lane] - (less ? less[i + lane] : 0);
            sums[lane] += miss * miss;
        }
    for (; i < n; i++) {
        double miss = (double)x[i] - (less ? less[i] : 0);
        sum += miss * miss;
    }
    EACH_LANE sum += sums[lane];
    return sum;
}

/* The examples whose signs least often differ from those of the row's larger values. This reads an
 * eighth at most of what comparing the row with every example would. Returns their count. */
INLINE int shortlist(const Statistics *statistics, const int16_t *coarse, int n, int *listed) {
    uint64_t negative[MAX_SIGN_WORDS] = {0}, counted[MAX_SIGN_WORDS] = {0};
    uint16_t misses[MAX_EXAMPLES], tally[64 * MAX_SIGN_WORDS + 1] = {0};
    int words = sign_words(n), count = 0, limit = 0;
    for (int k = 0; k < words; k++) {
        uint64_t below = 0, large = 0;
        for (int i = (n < 64 * k + 64 ? n : 64 * k + 64) - 1; i >= 64 * k; i--) {
            below = 2 * below + (coarse[i] < 0);
            large = 2 * large + (abs(coarse[i]) > 5 * COARSE_RMS / 8);
        }
        negative[k] = below, counted[k] = large;
    }
    const uint8_t *signs = statistics->signs;
    for (int index = 0; index < statistics->count; index++) {
        int missed = 0;
        _Pragma("GCC unroll 4") for (int k = 0; k < words; k++, signs += 8) {
            uint64_t word;
            memcpy(&word, signs, 8);
            missed += __builtin_popcountll((word ^ negative[k]) & counted[k]);
        }
        tally[misses[index] = missed]++;
    }
    int ties = SHORTLIST; /* how many of those at the limit there is room for */
    while (limit < 64 * words && tally[limit] < ties) ties -= tally[limit++];
    for (int index = 0; index < statistics->count; index++)
        if (misses[index] < limit || (misses[index] == limit && ties-- > 0))
            listed[count++] = index;
    return count;
}

INLINE void add_example(const Statistics *statistics, int index, int weight, float *restrict z,
                        ptrdiff_t n) {
    const int8_t *restrict example = statistics->examples + index * n;
    for (ptrdiff_t i = 0; i < n; i++) z[i] += weight * WEIGHT_UNIT * example[i];
}

/* Takes examples off `z`, a row in deviations, for as long as each saves more bits than it costs.
 */
INLINE Matches find_matches(const Statistics *statistics, float *z, int16_t *coarse, int n,
                            int64_t room) {
    Matches found = {0};
    int listed[SHORTLIST], count = 0, cost = match_bits(statistics);
    while (found.count < MAX_MATCHES && (found.count + 1) * cost <= room / 8) {
        double energy = sum_of_squares(z, NULL, n);
        if (energy < 1e-12) break;
        float scale = COARSE_RMS / sqrt(energy / n);
        make_coarse(z, scale, coarse, n);
        if (!found.count) count = shortlist(statistics, coarse, n, listed);
        int32_t most = 0, index = 0;
        for (int k = 0; k < count; k++) {
            int32_t along = dot(coarse, statistics->examples + (ptrdiff_t)listed[k] * n, n);
            if (along > most) most = along, index = listed[k];
        }
        double best = (double)most / scale;
        /* Taking a small share off the energy saves 0.72 bits a value, times that share. */
        double length = 36.0 * n;
        if (!(0.72 * n * best * best > cost * energy * length)) break;
        int weight = fmax(fmin(best / length / WEIGHT_UNIT + 0.5, 1 << WEIGHT_BITS), 1);
        add_example(statistics, index, -weight, z, n);
        found.indices[found.count] = index, found.weights[found.count++] = weight;
    }
    return found;
}

/* The row that the mean and these matches stand for. */
INLINE void predict(const Statistics *statistics, const Matches *matches, float *restrict x,
                    int n) {
    memset(x, 0, n * sizeof(float));
    for (int k = 0; k < matches->count; k++)
        add_example(statistics, matches->indices[k], matches->weights[k], x, n);
    for (int i = 0; i < n; i++) x[i] = x[i] * statistics->deviations[i] + statistics->mean[i];
}

INLINE void write_matches(Writer *w, const Statistics *statistics, const Matches *matches) {
    for (int k = matches->count - 1; k >= 0; k--) {
        prepend(w, matches->weights[k] - 1, WEIGHT_BITS);
        prepend(w, matches->indices[k], index_bits(statistics));
    }
    prepend_unary(w, matches->count);
}

INLINE bool read_matches(Reader *r, const Statistics *statistics, Matches *matches) {
    int64_t count = take_unary(r);
    if (count < 0 || count > MAX_MATCHES) return false;
    matches->count = count;
    for (int k = 0; k < count; k++) {
        matches->indices[k] = take(r, index_bits(statistics));
        matches->weights[k] = take(r, WEIGHT_BITS) + 1;
        if (matches->indices[k] >= statistics->count || r->at > r->end) return false;
    }
    return true;
}
