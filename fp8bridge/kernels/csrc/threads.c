/* Runs tasks on the OpenMP pool that torch has loaded.
 *
 * A pool of our own would fight torch's spinning threads for the cores. GOMP_parallel is the entry point that GNU's,
 * LLVM's and Intel's runtimes all export; looking it up at run time leaves the build without any library to link.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdatomic.h>

#include "kernels.h"

static void (*parallel)(void (*body)(void *), void *argument, unsigned threads, unsigned flags);

typedef struct {
    Task task;
    const void *context;
    int64_t count;
    atomic_llong next;
    atomic_int workers;
} Queue;

bool find_thread_pool(void) {
    *(void **)&parallel = dlsym(RTLD_DEFAULT, "GOMP_parallel");
    return parallel != NULL;
}

static void drain(void *argument) {
    Queue *queue = argument;
    int worker = atomic_fetch_add(&queue->workers, 1);
    for (int64_t index; (index = atomic_fetch_add(&queue->next, 1)) < queue->count;)
        queue->task(queue->context, index, worker);
}

void run_tasks(Task task, const void *context, int64_t count, int threads) {
    Queue queue = {task, context, count, 0, 0};
    /* Always the full team: GNU's runtime ends and restarts threads whenever the size changes. */
    if (parallel && threads > 1 && count > 1)
        parallel(drain, &queue, (unsigned)threads, 0);
    else
        drain(&queue);
}
