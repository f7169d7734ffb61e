/* Trellis-coded quantisation. Point v of the lattice stands for v + 1/2. Only the symbol v >> 1 is
 * sent: v's low bit comes from a state machine that the earlier symbols' low bits have driven.
 * Value i belongs to machine i % LANES, so that the search is a loop over vector lanes. */
#pragma once
#include "bits.h"

enum { LANES = 16, NODES = 16, FINE = 16 /* targets come in these parts of the lattice's step */ };
enum { FEEDBACK = 023 >> 1, INPUT = 004 >> 1 }; /* Ungerboeck's 16-state code for one dimension */

/* Left as a loop, which the compiler then vectorises. */
#define EACH_LANE _Pragma("GCC unroll 1") for (int lane = 0; lane < LANES; lane++)
#define UNROLLED_FOR _Pragma("GCC unroll 16") for

INLINE int node_after(int node, int odd) {
    return node >> 1 ^ (-(node & 1) & FEEDBACK) ^ (-odd & INPUT);
}

INLINE int node_before(int node, int odd) {
    int low = node >> 3;
    return (node ^ (-low & FEEDBACK) ^ (-odd & INPUT)) << 1 | low;
}

/* One step of Viterbi's search. Bit k of a choice: the best way into node k has an odd symbol. */
INLINE void advance(const int16_t *restrict targets, int16_t (*restrict before)[LANES],
                    int16_t (*restrict after)[LANES], uint16_t *restrict choices) {
    EACH_LANE {
        int16_t errors[4]; /* to the nearest point of each v % 4, less a sum that keeps all small */
        UNROLLED_FOR (int v = 0; v < 4; v++) {
            int16_t miss = ((targets[lane] + 3 * FINE / 2 - v * FINE) & (4 * FINE - 1)) - 2 * FINE;
            errors[v] = miss * miss - before[0][lane];
        }
        uint16_t choice = 0;
        UNROLLED_FOR (int node = NODES - 1; node >= 0; node--) {
            int16_t even = before[node_before(node, 0)][lane] + errors[node >> 3];
            int16_t odd = before[node_before(node, 1)][lane] + errors[(node >> 3) + 2];
            after[node][lane] = odd < even ? odd : even;
            choice = 2 * choice + (odd < even);
        }
        choices[lane] = choice;
    }
}

/* The allowed points nearest to the targets. Each array holds `steps * LANES`. */
INLINE void find_points(const int16_t *restrict targets, uint16_t *restrict choices,
                        int16_t *restrict points, ptrdiff_t steps) {
    int16_t sums[2][NODES][LANES];
    /* A machine starts at node 0. Four steps, which reach any node, cost at most 4,096. */
    for (int node = 0; node < NODES; node++) EACH_LANE sums[0][node][lane] = node ? 8192 : 0;
    for (ptrdiff_t i = 0; i < steps; i++)
        advance(targets + i * LANES, sums[i & 1], sums[~i & 1], choices + i * LANES);

    int32_t nodes[LANES] = {0}, least[LANES];
    EACH_LANE least[lane] = INT32_MAX;
    for (int node = 0; node < NODES; node++) EACH_LANE {
            int32_t sum = sums[steps & 1][node][lane];
            nodes[lane] = sum < least[lane] ? node : nodes[lane];
            least[lane] = sum < least[lane] ? sum : least[lane];
        }
    for (ptrdiff_t i = (steps - 1) * LANES; i >= 0; i -= LANES) EACH_LANE {
            int32_t odd = (int32_t)choices[i + lane] >> nodes[lane] & 1;
            int16_t v = 2 * odd + (nodes[lane] >> 3);
            int16_t above = targets[i + lane] + 3 * FINE / 2 - v * FINE;
            points[i + lane] = (above >> 4 & ~3) + v;
            nodes[lane] = node_before(nodes[lane], odd);
        }
}

/* What `steps * LANES` symbols stand for, in units of half the lattice's step. */
INLINE void follow_symbols(const int16_t *restrict symbols, float *restrict x, ptrdiff_t steps) {
    int32_t nodes[LANES] = {0};
    for (ptrdiff_t i = 0; i < steps * LANES; i += LANES) EACH_LANE {
            x[i + lane] = 4 * symbols[i + lane] + 2 * (nodes[lane] & 1) + 1;
            nodes[lane] = node_after(nodes[lane], symbols[i + lane] & 1);
        }
}
