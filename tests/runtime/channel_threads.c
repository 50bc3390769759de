/* Threads in place of ranks, so that ThreadSanitizer can hold the channel to C11's memory model. */
#include <pthread.h>

#include "channel.h"

enum { SIZE = 3, SUMS = 300 };

static Member members[SIZE];
static float terms[SIZE][2 * CHUNK + 1], sums[SIZE][2 * CHUNK + 1];

static bool keep_waiting(Channel *channel) { return sched_yield() == 0; }

static void *run(void *number) {
    int own = (intptr_t)number;
    Channel channel = {members, SIZE, own, 0, keep_waiting};
    for (int turn = 1; turn <= SUMS; turn++) {
        size_t count = turn % 50 ? 1 + turn % 7 : 2 * CHUNK + 1;
        terms[own][count - 1] = turn * (own + 1);
        Outcome outcome = turn % 11 == own ? exchange(&channel, NULL, 0, NO_TENSOR)
                                           : all_reduce(&channel, terms[own], sums[own], count);
        if (turn % 11 < SIZE ? outcome != ABANDONED : outcome != DONE || sums[own][count - 1] != 6 * turn)
            return members;
    }
    return NULL;
}

int main(void) {
    pthread_t threads[SIZE];
    int failures = 0;
    for (intptr_t own = 0; own < SIZE; own++)
        pthread_create(&threads[own], NULL, run, (void *)own);
    for (int own = 0; own < SIZE; own++) {
        void *failure;
        pthread_join(threads[own], &failure);
        failures += failure != NULL;
    }
    return failures;
}
