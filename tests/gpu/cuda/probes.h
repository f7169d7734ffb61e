/* Small kernels for the tests of the CUDA host and of the emulator. */

#ifdef KERNEL_scale
/* x = x * factor + more[i] + constant */
KERNEL scale(GLOBAL float *x, int count, float factor, GLOBAL const float *more, int constant) {
    int i = GROUP_X * THREADS + THREAD;
    if (i < count) x[i] = x[i] * factor + (more ? more[i] : 0.0f) + (float)constant;
}
#endif

#ifdef KERNEL_mistake
/* Reverses 64 Fours through the group's memory, with the mistake that `which` names, if any. */
KERNEL mistake(GLOBAL Four *x, int which) {
    SHARED Four staged[THREADS];
    copy_to_group(staged + THREAD, x + THREAD);
    if (which != 1) await_copies();
    if (which != 2 && (which != 3 || THREAD)) sync_group();
    Four four = staged[which == 4 ? THREAD + 1 : THREADS - 1 - THREAD];
    if (which == 5) four = *(GLOBAL const Four *)((GLOBAL const u8 *)x + 8);
    if (which == 6) four = x[THREAD + 1 + THREADS];
    if (which == 7 && THREAD % 2) four.x = as_uint(sum16(1.0f, 0));
    if (which == 8) four.x = (int)as_float(0x7F800000 + THREAD);
    if (which == 9) prefetch_line(x + 2 * THREADS);
    x[which == 10 ? 0 : THREAD] = four;
}
#endif

#ifdef KERNEL_arrivals
/* Each thread notes how many of its group came before it. */
KERNEL arrivals(GLOBAL int *out) {
    SHARED int count[1];
    if (THREAD == 0) count[0] = 0;
    sync_group();
    out[THREAD] = count_up(count);
}
#endif
