/* Each test has a server and a client, which one thread polls in turn. Their events are noted, and a
 * test awaits those that it expects. The first failure ends the program. */
#ifndef HARNESS_H
#define HARNESS_H

#include <sidelane.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { LARGE = 1 << 20 };
#define PATIENCE SIDELANE_SECONDS(120)

struct side {
    sidelane_endpoint *endpoint;
    sidelane_conn_id conn;
    /* If it is set and returns true, it has dealt with the event. */
    bool (*hook)(struct side *side, const sidelane_event *event);
    struct note *notes, **last_note;
};

extern struct side server, client;
extern sidelane_config *config;
/* Where the server listens, and a place to listen at that is free. */
extern const char *address, *free_address;
/* LARGE bytes with no short period. */
extern unsigned char pattern[];

void add_test(const char *name, void (*test)(void));
__attribute__((noreturn)) void fail(const char *file, int line, const char *what);
void check_status(int status, int expected, const char *file, int line, const char *call);

#define TEST(name) \
    static void name(void); \
    __attribute__((constructor)) static void add_##name(void) { add_test(#name, name); } \
    static void name(void)
#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define FAILS(status, call) check_status(call, SIDELANE_ERR_##status, __FILE__, __LINE__, #call)
#define OK(call) check_status(call, SIDELANE_OK, __FILE__, __LINE__, #call)
#define SAYS(words) CHECK(strstr(sidelane_last_error(), words))

/* Polls both sides until the condition holds. */
#define UNTIL(condition) \
    for (int64_t deadline = now() + PATIENCE; !(condition); turn()) CHECK(now() < deadline && #condition)
/* The side's oldest event of that type that has not been awaited. It lasts until the test ends. */
#define AWAIT(side, type) await_event(&side, SIDELANE_EVENT_##type, __FILE__, __LINE__)

int64_t now(void);
void turn(void);
const sidelane_event *await_event(struct side *side, int type, const char *file, int line);
bool has_event(const struct side *side, int type);
/* Awaits CONNECTED on both sides, for a client that has begun to connect. */
void finish_connecting(void);
void connect_sides(void);
bool is_over(const char *transport);
bool holds(const sidelane_event *event, const void *bytes, size_t size);
/* A buffer with the start of `pattern`. */
sidelane_buffer *filled(struct side *side, size_t size);

#ifdef __cplusplus
}
#endif

#endif
