/* Messages between the ranks that share some layers, over a TCP connection for each pair.
 *
 * A message is its length in four bytes, its contents, and on an encrypted link a tag. The
 * computing thread moves every byte itself, and whenever it waits it also sends what it has queued.
 * So no two members can wait for each other.
 */
#pragma once

#include "system.h"

enum { MAX_MEMBERS = 64, KEY_BYTES = 32, MAX_MESSAGE = 1 << 30 };

/* An AEAD with a nonce of 12 bytes and a tag of 16, as libsodium declares them. */
typedef int Seal(uint8_t *sealed, unsigned long long *sealed_bytes, const uint8_t *plain,
                 unsigned long long bytes, const uint8_t *also, unsigned long long also_bytes,
                 const uint8_t *unused, const uint8_t *nonce, const uint8_t *key);
typedef int Unseal(uint8_t *plain, unsigned long long *bytes, uint8_t *unused,
                   const uint8_t *sealed, unsigned long long sealed_bytes, const uint8_t *also,
                   unsigned long long also_bytes, const uint8_t *nonce, const uint8_t *key);

/* One direction of a link. The bytes from `start` to `end` are yet to be sent, or to be read. */
typedef struct {
    uint8_t *data;
    size_t start, end, room;
    uint64_t messages; /* so far, which is the next one's nonce */
    uint8_t key[KEY_BYTES];
} Stream;

typedef struct {
    Socket socket;
    Seal *seal; /* NULL on a plain link */
    Unseal *unseal;
    Stream in, out;
} Link;

typedef enum { WAITING, CLOSED, DAMAGED, OUT_OF_MEMORY } Trouble;

typedef struct Group {
    int members, own;
    /* Is told of a failure, and now and then of a long wait, which it ends by returning false. */
    bool (*report)(struct Group *group, int member, Trouble trouble, double waited_s);
    void *owner;
    bool is_silent; /* its user goes on after a failure, so that raises nothing */
    int open_gathers;
    uint64_t gathers, bytes_sent;
    double waited_s;
    Link links[]; /* by member; the own one is unused */
} Group;

void group_free(Group *group);

/* Each of the following fails only after a report, and the group is then of no further use. */

/* Room for a message's contents, which `group_send` then sends as far as it can at once. */
uint8_t *group_reserve(Group *group, int member, size_t bytes);
bool group_send(Group *group, int member, size_t bytes);
bool group_flush(Group *group);

/* The contents of a member's next message, of up to `*bytes`, which becomes their size. They are
 * aligned to 4, and stay until the next call. */
const uint8_t *group_receive(Group *group, int member, size_t *bytes);

/* Whether a message has begun to come within so many seconds, or the link has failed. */
bool group_has_message(Group *group, int member, double seconds);

/* Each member has some columns of an array of four-byte values. */
typedef struct {
    const float *own; /* [rows][this member's columns] */
    float *whole;     /* [rows][edges[members]] */
    size_t rows;
    bool accumulate; /* the columns are added to `whole` */
    int edges[MAX_MEMBERS + 1];
} Columns;

enum { EVERYONE = -1 };

/* An all-gather in two halves, between which other work and other gathers may begin. They finish in
 * the order in which they began. With a member as `to`, only that one gets the whole. */
bool gather_begin(Group *group, const Columns arrays[], int count, int to);
bool gather_finish(Group *group, const Columns arrays[], int count, int to);
