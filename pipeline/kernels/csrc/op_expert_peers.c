#include "op_expert_peers.h"

#include <string.h>

enum { MAX_USES = MAX_JOB_TOKENS * MAX_USED, PEER = 1 /* in its group */, RETRY_EVERY = 256 };

/* What one peer is to do. */
typedef struct {
    Pace *pace;  /* NULL if it takes no job */
    int experts; /* that it runs */
    int from;    /* those are the chosen ones that it holds, from this id on */
    double sent_at;
} Order;

static size_t job_bytes(size_t tokens, size_t used, size_t width) {
    return sizeof(JobHeader) + tokens * (9 * used + sizeof(float) * width);
}

/* The highest chosen id in [first, below), or -1. */
static int next_down(const int32_t *ids, int uses, int first, int below) {
    int found = -1;
    for (int i = 0; i < uses; i++)
        if (ids[i] >= first && ids[i] < below) found = most(found, ids[i]);
    return found;
}

/* Hands experts over one by one, each to the peer that would end soonest, for as long as that is
 * sooner than this rank would. Returns how many are left to it. */
static int deal(const int32_t *ids, int uses, const Holding peers[], int count, Order orders[],
                uint8_t *runners) {
    int own = 0;
    for (int id = MAX_EXPERTS; (id = next_down(ids, uses, 0, id)) >= 0;) own++;
    for (;; own--) {
        int best = -1, best_id = 0;
        double soonest = 0;
        for (int p = 0; p < count; p++) {
            const Order *order = &orders[p];
            int id = order->pace ? next_down(ids, uses, peers[p].held.first, order->from) : -1;
            if (id < 0) continue;
            Pace pace = order->pace->own && order->pace->peer ? *order->pace
                                                              : (Pace){.own = 1, .peer = 0.99};
            double ends = ((order->experts + 1) * pace.peer + pace.lag) / pace.own; /* in experts */
            if (!order->experts && pace.left_out >= RETRY_EVERY) ends = 0;
            if (ends < own && (best < 0 || ends < soonest)) best = p, best_id = id, soonest = ends;
        }
        if (best < 0) return own;
        orders[best].experts++, orders[best].from = best_id;
        for (int i = 0; i < uses; i++)
            if (ids[i] == best_id) runners[i] = (uint8_t)(best + 1);
    }
}

static bool send_job(ExpertPeer *peer, JobHeader header, Choices choices, const float *x,
                     size_t width, const uint8_t *runners, int runner) {
    size_t uses = header.tokens * header.used, bytes = job_bytes(header.tokens, header.used, width);
    uint8_t *to = group_reserve(peer->group, PEER, bytes);
    if (!to) return false;
    const void *parts[] = {&header, choices.ids, choices.weights, x};
    size_t sizes[] = {sizeof header, 4 * uses, 4 * uses, sizeof(float) * header.tokens * width};
    for (int i = 0; i < 4; to += sizes[i++]) memcpy(to, parts[i], sizes[i]);
    for (size_t i = 0; i < uses; i++) to[i] = runners[i] == runner;
    peer->bytes += sizes[3];
    return group_send(peer->group, PEER, bytes) && group_flush(peer->group);
}

/* One slow round, as when a core is taken away, must not end the sharing. */
static void blend(double *mean, double sample) {
    double most = 2 * *mean + 20e-6;
    *mean = *mean ? 0.9 * *mean + 0.1 * (sample < most ? sample : most) : sample;
}

static bool receive_answer(Context *context, ExpertPeer *peer, const Order *order, size_t width,
                           const uint8_t *runners, int runner) {
    size_t expected = sizeof(float) * (1 + width * mixture_parts(context, runners, runner));
    size_t bytes = expected;
    bool was_ready = group_has_message(peer->group, PEER, 0);
    const float *answer = (const float *)group_receive(peer->group, PEER, &bytes);
    if (!answer || bytes != expected) return false;
    Pace *pace = order->pace;
    double computed = answer[0], lag = wall_seconds() - order->sent_at - computed;
    if (computed > 0 && lag > 0) {
        if (pace->left_out >= RETRY_EVERY) pace->peer = pace->lag = 0; /* they are out of date */
        blend(&pace->peer, computed / order->experts);
        blend(&pace->lag, was_ready ? pace->lag / 2 : lag); /* if it was, `lag` is only a bound */
    }
    pace->left_out = 0, peer->jobs++;
    mixture_put(context, runners, runner, answer + 1);
    return true;
}

bool op_shared_experts(Context *context, const float *x, int tokens, const Mlp *experts, int count,
                       Activation activation, Choices choices, int layer, const Holding peers[],
                       int peer_count, float *add_to) {
    const Mlp *like = first_held(experts, count);
    size_t width = (size_t)like->matrices[DOWN]->rows;
    uint8_t runners[MAX_USES];
    Order orders[MAX_PEERS];
    memset(runners, 0, (size_t)tokens * choices.used);
    for (int p = 0; p < peer_count; p++) {
        ExpertPeer *peer = peers[p].peer;
        Pace *pace = &peer->paces[31 - __builtin_clz((unsigned)tokens)];
        orders[p] = (Order){peer->group && !peer->failed ? pace : NULL, 0, peers[p].held.stop, 0};
    }
    int own = deal(choices.ids, tokens * choices.used, peers, peer_count, orders, runners);
    JobHeader header = {(uint32_t)layer, (uint32_t)tokens, (uint32_t)choices.used};
    for (int p = 0; p < peer_count; p++) {
        if (orders[p].pace && !orders[p].experts) orders[p].pace->left_out++;
        orders[p].sent_at = wall_seconds();
        if (orders[p].experts &&
            !send_job(peers[p].peer, header, choices, x, width, runners, p + 1))
            peers[p].peer->failed = true;
    }
    double began = wall_seconds();
    bool done = mixture_begin(context, x, tokens, like, choices) &&
                mixture_add(context, experts, count, activation, runners, 0);
    double took = wall_seconds() - began;
    for (int p = 0; p < peer_count; p++) {
        ExpertPeer *peer = peers[p].peer;
        Pace *pace = orders[p].pace;
        if (pace && own) blend(&pace->own, took / own);
        if (!orders[p].experts) continue;
        if (!done || peer->failed ||
            !receive_answer(context, peer, &orders[p], width, runners, p + 1))
            peer->failed = true;
        if (!own) pace->own = pace->own && pace->own < pace->peer ? pace->own : pace->peer;
    }
    if (!done || !mixture_add(context, experts, count, activation, NULL, 0)) return false;
    mixture_finish(context, add_to);
    return true;
}

int64_t op_answer_job(Context *context, const uint8_t *job, size_t bytes, const Mlp *experts,
                      int count, Activation activation, float *answer) {
    double began = wall_seconds();
    const Mlp *like = first_held(experts, count);
    size_t width = (size_t)like->matrices[DOWN]->rows;
    JobHeader header;
    if (bytes < sizeof header) return 0;
    memcpy(&header, job, sizeof header);
    if (header.tokens - 1 >= MAX_JOB_TOKENS || header.used - 1 >= MAX_USED ||
        bytes != job_bytes(header.tokens, header.used, width))
        return 0;
    int used = (int)header.used, uses = (int)header.tokens * used;
    const int32_t *ids = (const int32_t *)(job + sizeof header);
    const float *weights = (const float *)(ids + uses);
    const uint8_t *runners = job + bytes - uses;
    for (int i = 0; i < uses; i++)
        if (ids[i] <= (i % used ? ids[i - 1] : -1) || ids[i] >= count ||
            (runners[i] == PEER && !experts[ids[i]].matrices[GATE]))
            return 0;
    Choices choices = {used, ids, weights, {0, count}};
    if (!mixture_begin(context, weights + uses, (int)header.tokens, like, choices) ||
        !mixture_add(context, experts, count, activation, runners, PEER))
        return -1;
    size_t rows = mixture_take(context, runners, PEER, answer + 1);
    answer[0] = (float)(wall_seconds() - began);
    return (int64_t)(sizeof(float) * (1 + rows * width));
}
