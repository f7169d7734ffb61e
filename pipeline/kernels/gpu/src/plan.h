/* A batch's plan: a Run for each sequence, and then each layer's block table. */

typedef struct {
    int row;           /* of its first token in the batch */
    int start, tokens; /* its positions */
    int table;         /* where its pages start in an attention layer's table */
} Run;

INLINE Run run_at(GLOBAL const int *plan, int index) {
    Run run = {plan[4 * index], plan[4 * index + 1], plan[4 * index + 2], plan[4 * index + 3]};
    return run;
}

INLINE int run_of_row(GLOBAL const int *plan, int runs, int row) {
    int index = 0;
    while (index + 1 < runs && plan[4 * index + 4] <= row) index++;
    return index;
}
