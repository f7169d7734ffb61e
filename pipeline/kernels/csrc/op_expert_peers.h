/* A few tokens' experts, run by a rank and its peers at once, over a group of two for each peer.
 *
 * A job is its header, the routes' ids and weights, the rows, and a byte for each use that is 1 if
 * the peer runs it. The answer is the peer's seconds as a float, and a row for each largest subtree
 * of a token's uses that are all the peer's. So the bits are those of a rank that runs them all.
 */
#pragma once

#include "group.h"
#include "op_experts.h"

enum { MAX_JOB_TOKENS = 32, MAX_PEERS = 64 };

typedef struct {
    uint32_t layer, tokens, used;
} JobHeader;

/* Seconds, for batches of about one size. All are 0 until they have been measured. */
typedef struct {
    double own, peer;  /* for one expert */
    double lag;        /* of a round trip, beyond the peer's computing */
    unsigned left_out; /* times in a row, since it would not have paid */
} Pace;

typedef struct {
    Group *group; /* NULL while the peer takes no jobs */
    bool failed;  /* the group is of no further use */
    uint64_t jobs, bytes;
    Pace paces[6];
} ExpertPeer;

typedef struct {
    ExpertPeer *peer;
    Span held;
} Holding;

/* As op_experts, for a rank that holds every expert. It runs those of a peer that fails itself. */
bool op_shared_experts(Context *context, const float *x, int tokens, const Mlp *experts, int count,
                       Activation activation, Choices choices, int layer, const Holding peers[],
                       int peer_count, float *add_to);

/* The peer's side. Returns the bytes of the answer, for which a row for each use is enough room;
 * 0 if the job does not fit these experts, and -1 if memory is short. */
int64_t op_answer_job(Context *context, const uint8_t *job, size_t bytes, const Mlp *experts,
                      int count, Activation activation, float *answer);
