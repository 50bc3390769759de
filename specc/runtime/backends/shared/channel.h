/* Summing float32 tensors through memory that the members of a group share.
 *
 * A tensor travels in rounds. In each, a member fills one of its two mailboxes, stores the round's number with release
 * order, and loads the others' numbers with acquire order. So on any processor, a member that sees a number also sees
 * the mailbox. A member fills a mailbox again only two rounds later, and by then every other member has posted the
 * round between, which it does after its last read of that mailbox.
 */
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

_Static_assert(ATOMIC_LLONG_LOCK_FREE == 2, "a lock would belong to one process");

enum {
    CACHE_LINE = 128,  /* the longest in use, on Kunpeng and on Apple's processors */
    CHUNK = 1 << 15,   /* the elements of a round, which stay in a core's own cache */
    YIELDS = 10000,    /* a few milliseconds, before Python takes over the waiting */
    NO_TENSOR = -1,    /* in place of a count, from a member whose call has failed */
};

/* What one member writes and the others read. It starts as zeros. */
typedef struct {
    _Alignas(CACHE_LINE) atomic_ullong round;
    int64_t counts[2]; /* the elements of the whole tensor */
    _Alignas(CACHE_LINE) float mailboxes[2][CHUNK];
} Member;

typedef struct Channel {
    Member *members;
    int size, own;
    unsigned long long round;
    bool (*wait)(struct Channel *); /* returns false if the others will never arrive */
} Channel;

typedef enum { DONE, ABANDONED, MISMATCHED, INTERRUPTED } Outcome;

static bool has_arrived(const Channel *channel) {
    for (int member = 0; member < channel->size; member++)
        if (atomic_load_explicit(&channel->members[member].round, memory_order_acquire) < channel->round)
            return false;
    return true;
}

/* Posts a chunk of a tensor of `count` elements, and waits for the others' chunks. */
static Outcome exchange(Channel *channel, const float *chunk, size_t length, int64_t count) {
    Member *own = &channel->members[channel->own];
    int turn = ++channel->round % 2;
    if (length)
        memcpy(own->mailboxes[turn], chunk, length * sizeof *chunk);
    own->counts[turn] = count;
    atomic_store_explicit(&own->round, channel->round, memory_order_release);

    /* Yielding returns at once unless another process wants this core, such as the member that is awaited. */
    for (int tries = 0; !has_arrived(channel); tries++) {
        if (tries < YIELDS)
            sched_yield();
        else if (!channel->wait(channel))
            return INTERRUPTED;
    }
    Outcome outcome = DONE;
    for (int member = 0; member < channel->size; member++) {
        if (channel->members[member].counts[turn] == NO_TENSOR)
            return ABANDONED;
        if (channel->members[member].counts[turn] != count)
            outcome = MISMATCHED;
    }
    return outcome;
}

/* Adds in the group's order, so that every member gets the same bits. A group has two members or more. */
static void add_mailboxes(const Channel *channel, float *sum, size_t length) {
    int turn = channel->round % 2;
    const float *earlier = channel->members[0].mailboxes[turn];
    for (int member = 1; member < channel->size; member++, earlier = sum) {
        const float *term = channel->members[member].mailboxes[turn];
        for (size_t index = 0; index < length; index++)
            sum[index] = earlier[index] + term[index];
    }
}

/* All members get the same outcome, unless one is interrupted. An empty tensor still takes a round. */
static Outcome all_reduce(Channel *channel, const float *term, float *sum, size_t count) {
    for (size_t left = count;; left -= CHUNK, term += CHUNK, sum += CHUNK) {
        size_t length = left < CHUNK ? left : CHUNK;
        Outcome outcome = exchange(channel, term, length, count);
        if (outcome != DONE)
            return outcome;
        add_mailboxes(channel, sum, length);
        if (left <= CHUNK)
            return DONE;
    }
}
