/* Returns only once the flag has the wanted value. */
KERNEL spin(volatile GLOBAL int *flag, int wanted) {
    while (*flag != wanted) {}
}
