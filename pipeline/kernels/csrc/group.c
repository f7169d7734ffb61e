#include "group.h"

#include <stdlib.h>
#include <string.h>

enum { LENGTH_BYTES = 4, TAG_BYTES = 16, NONCE_BYTES = 12, LEAST_ROOM = 1 << 16 };

/* Waking from a sleep costs more than a whole exchange on a fast link. This covers a wired
 * network's delay, and the Python between two tokens. */
#define SPIN_SECONDS 2e-3
#define SLEEP_SECONDS 0.05

void group_free(Group *group) {
    for (Link *link = group->links; link < group->links + group->members; link++) {
        free(link->in.data);
        free(link->out.data);
    }
    free(group);
}

static bool fail(Group *group, int member, Trouble trouble) {
    group->report(group, member, trouble, 0);
    return false;
}

/* Contents are padded, so that every message starts at a multiple of 4. */
static size_t padded(size_t bytes) { return (bytes + 3) / 4 * 4; }

static size_t frame_bytes(const Link *link, size_t bytes) {
    return LENGTH_BYTES + padded(bytes) + (link->seal ? TAG_BYTES : 0);
}

/* Makes room for `bytes` from the stream's start on, which keeps its alignment. */
static bool make_room(Stream *s, size_t bytes) {
    size_t gone = s->start / 4 * 4;
    if (gone && (s->start == s->end || s->start + bytes > s->room)) {
        memmove(s->data, s->data + gone, s->end - gone);
        s->start -= gone, s->end -= gone;
    }
    if (s->start + bytes <= s->room) return true;
    size_t room = s->start + bytes + LEAST_ROOM;
    uint8_t *data = realloc(s->data, room);
    if (data) s->data = data, s->room = room;
    return data;
}

static bool has_unsent(const Link *link) { return link->out.start < link->out.end; }

static bool push(Group *group, int member) {
    Stream *out = &group->links[member].out;
    if (!has_unsent(&group->links[member])) return true;
    int64_t sent =
        socket_send(group->links[member].socket, out->data + out->start, out->end - out->start);
    if (sent < 0) return fail(group, member, CLOSED);
    out->start += (size_t)sent;
    return true;
}

typedef struct {
    double began, last;
} Wait;

/* One round of a wait for `member`: for its bytes if `reading`, and else for room to send. */
static bool wait_round(Group *group, int member, bool reading, Wait *wait) {
    Socket unsent[MAX_MEMBERS];
    int count = 0;
    for (int i = 0; i < group->members; i++) {
        if (!push(group, i)) return false;
        if (has_unsent(&group->links[i])) unsent[count++] = group->links[i].socket;
    }
    double now = wall_seconds();
    if (!wait->began) wait->began = wait->last = now;
    if (!reading && !count) return true;
    if (now - wait->began < SPIN_SECONDS) {
        thread_yield(); /* the other member may want this core */
        return true;
    }
    socket_await(reading ? &group->links[member].socket : NULL, unsent, count, SLEEP_SECONDS);
    if (now - wait->last < SLEEP_SECONDS) return true;
    wait->last = now;
    return group->report(group, member, WAITING, now - wait->began);
}

static void end_wait(Group *group, Wait wait) {
    if (wait.began && group->open_gathers) group->waited_s += wall_seconds() - wait.began;
}

uint8_t *group_reserve(Group *group, int member, size_t bytes) {
    Link *link = &group->links[member];
    if (bytes <= MAX_MESSAGE &&
        make_room(&link->out, link->out.end - link->out.start + frame_bytes(link, bytes)))
        return link->out.data + link->out.end + LENGTH_BYTES;
    fail(group, member, OUT_OF_MEMORY);
    return NULL;
}

bool group_send(Group *group, int member, size_t bytes) {
    Link *link = &group->links[member];
    uint8_t *frame = link->out.data + link->out.end, *contents = frame + LENGTH_BYTES;
    uint8_t nonce[NONCE_BYTES] = {0};
    uint32_t length = (uint32_t)bytes;
    memcpy(frame, &length, LENGTH_BYTES);
    memset(contents + bytes, 0, padded(bytes) - bytes);
    memcpy(nonce, &link->out.messages, sizeof link->out.messages);
    link->out.messages++;
    if (link->seal && link->seal(contents, NULL, contents, padded(bytes), frame, LENGTH_BYTES, NULL,
                                 nonce, link->out.key))
        return fail(group, member, DAMAGED);
    link->out.end += frame_bytes(link, bytes);
    group->bytes_sent += bytes;
    return push(group, member);
}

bool group_flush(Group *group) {
    Wait wait = {0};
    for (int i = 0; i < group->members; i++)
        while (has_unsent(&group->links[i]))
            if (!wait_round(group, i, false, &wait)) return false;
    end_wait(group, wait);
    return true;
}

static int64_t pull(Link *link) {
    Stream *in = &link->in;
    int64_t got = socket_receive(link->socket, in->data + in->end, in->room - in->end);
    if (got > 0) in->end += (size_t)got;
    return got;
}

static bool await_bytes(Group *group, int member, size_t bytes) {
    Link *link = &group->links[member];
    Wait wait = {0};
    if (!make_room(&link->in, bytes)) return fail(group, member, OUT_OF_MEMORY);
    while (link->in.end - link->in.start < bytes) {
        int64_t got = pull(link);
        if (got < 0) return fail(group, member, CLOSED);
        if (!got && !wait_round(group, member, true, &wait)) return false;
    }
    end_wait(group, wait);
    return true;
}

const uint8_t *group_receive(Group *group, int member, size_t *bytes) {
    Link *link = &group->links[member];
    uint32_t length;
    if (!await_bytes(group, member, LENGTH_BYTES)) return NULL;
    memcpy(&length, link->in.data + link->in.start, LENGTH_BYTES);
    if (length > *bytes) return fail(group, member, DAMAGED), NULL;
    if (!await_bytes(group, member, frame_bytes(link, length))) return NULL;
    uint8_t *frame = link->in.data + link->in.start, *contents = frame + LENGTH_BYTES;
    uint8_t nonce[NONCE_BYTES] = {0};
    memcpy(nonce, &link->in.messages, sizeof link->in.messages);
    link->in.messages++;
    link->in.start += frame_bytes(link, length);
    if (link->unseal && link->unseal(contents, NULL, NULL, contents, padded(length) + TAG_BYTES,
                                     frame, LENGTH_BYTES, nonce, link->in.key))
        return fail(group, member, DAMAGED), NULL;
    *bytes = length;
    return contents;
}

bool group_has_message(Group *group, int member, double seconds) {
    Link *link = &group->links[member];
    if (link->in.start < link->in.end || !make_room(&link->in, LENGTH_BYTES)) return true;
    for (double began = wall_seconds(), now = began; !pull(link); now = wall_seconds()) {
        if (now - began >= seconds) return false;
        if (now - began < SPIN_SECONDS) thread_yield();
        else socket_await(&link->socket, NULL, 0, began + seconds - now);
    }
    return true;
}

static size_t width_of(const Columns *array, int member) {
    return (size_t)(array->edges[member + 1] - array->edges[member]);
}

static size_t values_of(const Columns arrays[], int count, int member) {
    size_t values = 0;
    for (int i = 0; i < count; i++) values += arrays[i].rows * width_of(&arrays[i], member);
    return values;
}

static void put_columns(const Group *group, const Columns *array, int member,
                        const float *restrict from) {
    size_t width = width_of(array, member);
    for (size_t row = 0; width && row < array->rows; row++, from += width) {
        float *restrict to =
            array->whole + row * (size_t)array->edges[group->members] + array->edges[member];
        if (!array->accumulate) memcpy(to, from, sizeof(float) * width);
        else
            for (size_t i = 0; i < width; i++) to[i] += from[i];
    }
}

bool gather_begin(Group *group, const Columns arrays[], int count, int to) {
    size_t bytes = sizeof(float) * values_of(arrays, count, group->own);
    group->open_gathers++, group->gathers++;
    /* Each starts with its next neighbour, so that no member's link takes all at once. */
    for (int step = 1; bytes && step < group->members; step++) {
        int member = (group->own + step) % group->members;
        if (to != EVERYONE && to != member) continue;
        uint8_t *next = group_reserve(group, member, bytes);
        if (!next) return false;
        for (const Columns *array = arrays; array < arrays + count; array++) {
            size_t size = sizeof(float) * values_of(array, 1, group->own);
            if (size) memcpy(next, array->own, size);
            next += size;
        }
        if (!group_send(group, member, bytes)) return false;
    }
    return true;
}

bool gather_finish(Group *group, const Columns arrays[], int count, int to) {
    for (int step = 0; (to == EVERYONE || to == group->own) && step < group->members; step++) {
        int member = (group->own + group->members - step) % group->members;
        size_t expected = sizeof(float) * values_of(arrays, count, member), bytes = expected;
        const float *next = NULL;
        if (!expected) continue;
        if (step && !(next = (const float *)group_receive(group, member, &bytes))) return false;
        if (bytes != expected) return fail(group, member, DAMAGED);
        for (const Columns *array = arrays; array < arrays + count; array++) {
            put_columns(group, array, member, step ? next : array->own);
            if (step) next += values_of(array, 1, member);
        }
    }
    bool sent = group->open_gathers > 1 || group_flush(group);
    group->open_gathers--;
    return sent;
}
