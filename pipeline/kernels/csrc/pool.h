/* A persistent thread pool. Which thread runs a task never changes a result. */
#pragma once

typedef struct Pool Pool;
typedef void Task(void *job, int index, int thread);

Pool *pool_new(int threads); /* counts the caller; NULL if the threads cannot be started */
void pool_free(Pool *pool);

/* Runs task(job, i, thread) for each i in [0, count), and returns when all have ended. */
void pool_run(Pool *pool, int count, Task *task, void *job);
