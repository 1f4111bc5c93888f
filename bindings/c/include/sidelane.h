/* Sidelane: kernel-bypass, zero-copy messaging over shared memory, RDMA, TCP and TLS.
 * For C11 and C++17. docs/c.md is the guide. These rules hold for every function:
 *
 * Errors     A function that returns int gives SIDELANE_OK or a negative SIDELANE_ERR_*, which
 *            sidelane_last_error() explains. One that fails writes no result and takes nothing.
 * Pointers   Results come last. NULL is SIDELANE_ERR_INVALID, except where "or NULL" is written,
 *            for data of size 0, and for `user`. A *_free function accepts NULL.
 * Ownership  Arguments stay yours and are not used after the call, unless it says "takes".
 *            An object that you get through a `T **` is yours, to free once.
 * Ids        They are plain values that need no freeing, and are never used again. All zeros is
 *            none. One that is stale is SIDELANE_ERR_CLOSED.
 * Options    Zero the structure, set what you need, and pass its sizeof. Later versions add fields
 *            at the end, where zero means as before. Structures that you are shown grow likewise.
 * Threads    One thread at a time may use an object, unless it says "any thread". Even then, every
 *            other thread's call must have returned before it is freed.
 * Callbacks  They must return: no longjmp, no exception and no pthread_exit.
 * Times      They are nanoseconds, or SIDELANE_FOREVER.
 */
#ifndef SIDELANE_H
#define SIDELANE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define SIDELANE_VERSION_MAJOR 0
#define SIDELANE_VERSION_MINOR 1
#define SIDELANE_VERSION_PATCH 0

/* That of the library that is loaded, such as "0.1.0". The text is static. */
const char *sidelane_version(void);

#define SIDELANE_FOREVER INT64_C(-1)
#define SIDELANE_MILLISECONDS(n) (INT64_C(1000000) * (n))
#define SIDELANE_SECONDS(n) (INT64_C(1000000000) * (n))

/* ---- Errors. Later versions may add more. ---- */

enum {
    SIDELANE_OK = 0,
    SIDELANE_ERR_INVALID = -1,          /* an argument, an address or a setting is wrong */
    SIDELANE_ERR_CLOSED = -2,           /* what the id names is over, or is another endpoint's */
    SIDELANE_ERR_FULL = -3,             /* try again after WRITABLE or TOPIC_READY */
    SIDELANE_ERR_POOL_EMPTY = -4,       /* try again after POOL_READY */
    SIDELANE_ERR_TOO_LARGE = -5,        /* no waiting would make room for it */
    SIDELANE_ERR_LIMIT = -6,            /* a limit on a count was reached */
    SIDELANE_ERR_OUT_OF_BOUNDS = -7,    /* the range is not inside the window */
    SIDELANE_ERR_DENIED = -8,           /* rights, settings or the peer forbid it */
    SIDELANE_ERR_REVOKED = -9,          /* the window's owner has taken it back */
    SIDELANE_ERR_INTERRUPTED = -10,     /* the connection closed during a one-sided operation */
    SIDELANE_ERR_TIMED_OUT = -11,
    SIDELANE_ERR_ADDRESS_IN_USE = -12,
    SIDELANE_ERR_HOST = -13,            /* the host lacks memory, a device or a permission */
    SIDELANE_ERR_FORKED = -14,          /* the object belongs to the parent process */
    SIDELANE_ERR_INTERNAL = -15,        /* a bug in Sidelane; free the object */
    SIDELANE_ERR_ABORTED = -16,         /* by this side */
    SIDELANE_ERR_PEER_LOST = -17,       /* the peer died or aborted, or its host or link failed */
    SIDELANE_ERR_NO_LISTENER = -18,
    SIDELANE_ERR_NO_SUCH_SERVICE = -19,
    SIDELANE_ERR_UNREACHABLE = -20,
    SIDELANE_ERR_REJECTED = -21,        /* by the server's sidelane_reject */
    SIDELANE_ERR_UNAVAILABLE = -22,     /* the server takes no connections or calls now */
    SIDELANE_ERR_REDIRECTED = -23,      /* and the redirect was not followed */
    SIDELANE_ERR_PROTOCOL = -24,        /* the peer broke the protocol */
    SIDELANE_ERR_CANCELLED = -25,
    SIDELANE_ERR_FAILED = -26,          /* by the server's sidelane_fail */
    SIDELANE_ERR_NO_SUCH_TOPIC = -27,
    SIDELANE_ERR_TOO_SLOW = -28,        /* a subscriber fell behind under SIDELANE_LAG_DISCONNECT */
    SIDELANE_ERR_UNSUPPORTED = -29,     /* the peer, or this library, is too old for it */
    SIDELANE_ERR_OTHER = -30            /* only its message says more */
};

/* A few words for any status. The text is static. */
const char *sidelane_strerror(int status);
/* The cause and the remedy of this thread's last failure, or "". It lasts until the next failure. */
const char *sidelane_last_error(void);
/* Frees a text that came through a `char **`. */
void sidelane_string_free(char *text);

/* ---- Objects and ids ---- */

typedef struct sidelane_config sidelane_config;     /* settings */
typedef struct sidelane_endpoint sidelane_endpoint; /* a pool and its connections */
typedef struct sidelane_runtime sidelane_runtime;   /* pinned workers, each with an endpoint */
typedef struct sidelane_listener sidelane_listener;
typedef struct sidelane_buffer sidelane_buffer;     /* bytes of a pool, or a kept message */
typedef struct sidelane_window sidelane_window;     /* memory of yours that peers can reach */
typedef struct sidelane_remote sidelane_remote;     /* a peer's window */
typedef struct sidelane_stats sidelane_stats;       /* the means to read counters */

typedef uint64_t sidelane_conn_id;
typedef uint64_t sidelane_request_id; /* a client that waits to be accepted */
typedef struct sidelane_call_id { uint64_t bits[2]; } sidelane_call_id;           /* a call of yours */
typedef struct sidelane_responder_id { uint64_t bits[2]; } sidelane_responder_id; /* a peer's call */
typedef struct sidelane_topic_id { uint64_t bits[2]; } sidelane_topic_id;
typedef struct sidelane_subscription_id { uint64_t bits[2]; } sidelane_subscription_id;
typedef struct sidelane_timer_id { uint64_t bits[2]; } sidelane_timer_id;

/* Compares two of those that are structures. It evaluates its arguments twice. */
#define SIDELANE_SAME_ID(a, b) ((a).bits[0] == (b).bits[0] && (a).bits[1] == (b).bits[1])

/* ---- Configuration. docs/configuration.md has the keys. ---- */

/* The defaults. */
int sidelane_config_new(sidelane_config **config);
/* The defaults, overridden by SIDELANE_* variables. */
int sidelane_config_from_env(sidelane_config **config);
/* A TOML file, overridden by those variables. `table` names one table of it, or is NULL for all. */
int sidelane_config_load(const char *path, const char *table, sidelane_config **config);
int sidelane_config_parse(const char *toml, sidelane_config **config);
/* Such as "pool.size" and "1GiB". Ranges, and keys that conflict, are checked when it is used. */
int sidelane_config_set(sidelane_config *config, const char *key, const char *value);
/* The effective settings. Free them with sidelane_string_free. */
int sidelane_config_to_toml(const sidelane_config *config, char **toml);
void sidelane_config_free(sidelane_config *config);

/* ---- Events ---- */

/* Beside each are the fields that it sets. Ignore any that you do not know. A connection has
 * CONNECTED first, unless it fails to open, and CLOSED last, exactly once. */
enum {
    SIDELANE_EVENT_MESSAGE = 1,       /* conn, data, header */
    SIDELANE_EVENT_REQUEST = 2,       /* request, peer, data (its hello): a client wants to connect */
    SIDELANE_EVENT_CONNECTED = 3,     /* conn, peer, data (its hello), remote (if the hello has one) */
    SIDELANE_EVENT_CLOSED = 4,        /* conn, status (OK if graceful), successor; if REJECTED, code and data */
    SIDELANE_EVENT_WRITABLE = 5,      /* conn: it has room after SIDELANE_ERR_FULL */
    SIDELANE_EVENT_POOL_READY = 6,    /* the pool has room after SIDELANE_ERR_POOL_EMPTY */
    SIDELANE_EVENT_STALLED = 7,       /* conn: the peer has taken no message for timeouts.stall */
    SIDELANE_EVENT_RESUMED = 8,       /* conn: it takes them again */
    SIDELANE_EVENT_DRAINING = 9,      /* conn: the peer is going away, so finish and close */
    SIDELANE_EVENT_DRAIN_BEGUN = 10,  /* value (the time left): this worker's runtime is draining */
    SIDELANE_EVENT_DRAINED = 11,      /* a drain has ended, and no connection is left */
    SIDELANE_EVENT_CALL = 12,         /* conn, responder, method, data */
    SIDELANE_EVENT_RESPONSE = 13,     /* conn, call, token, status, data, never_sent; if FAILED, code, and its text as data */
    SIDELANE_EVENT_CANCELLED = 14,    /* conn, responder: a hint that the caller waits no more */
    SIDELANE_EVENT_SUBSCRIBED = 15,   /* conn, subscription, sequence (the first), value (the topic's instance) */
    SIDELANE_EVENT_PUBLISHED = 16,    /* conn, subscription, sequence, data */
    SIDELANE_EVENT_MISSED = 17,       /* conn, subscription, sequence (the first), value (how many) */
    SIDELANE_EVENT_UNSUBSCRIBED = 18, /* conn, subscription, status (OK if either side ended it) */
    SIDELANE_EVENT_JOINED = 19,       /* conn, topic: it has a new subscriber */
    SIDELANE_EVENT_LEFT = 20,         /* conn, topic, status */
    SIDELANE_EVENT_TOPIC_READY = 21,  /* topic: it has room after SIDELANE_ERR_FULL */
    SIDELANE_EVENT_WINDOW = 22,       /* conn, remote, header */
    SIDELANE_EVENT_DONE = 23,         /* conn, token, status; a read's data; an atomic's previous value */
    SIDELANE_EVENT_NOTIFIED = 24,     /* conn, value (the notice): the peer's write has landed */
    SIDELANE_EVENT_TRANSFERRED = 25,  /* conn, token, status */
    SIDELANE_EVENT_REVOKED = 26,      /* token, status */
    SIDELANE_EVENT_TIMER = 27,        /* token */
    SIDELANE_EVENT_MAIL = 28          /* mail */
};

/* The other side of a request or a connection. */
typedef struct sidelane_peer {
    const char *address;
    const char *transport;   /* "shm", "rdma", "tcp" or "tls"; in a request it can be "auto" */
    const char *certificate; /* the name that it has proved over TLS, or NULL */
    const char *listener;    /* in a request, the address that it came to; otherwise NULL */
    int64_t pid, uid, gid;   /* known over shared memory, and otherwise -1 */
} sidelane_peer;

/* An event, and all that it points to, is the library's, and lasts until the callback returns.
 * The fields that its type does not set are zero. */
typedef struct sidelane_event {
    int type;
    int status;
    sidelane_conn_id conn;
    const void *data; /* read in place; sidelane_keep makes it last */
    size_t size;
    const void *header;
    size_t header_size;
    const char *reason; /* `status` in words, or "" */
    uint64_t token;     /* as you gave it */
    uint64_t sequence;
    uint64_t value;
    uint32_t method;
    uint32_t code;
    sidelane_request_id request;
    sidelane_conn_id successor; /* the connection that SIDELANE_CONNECT_RECONNECT has begun */
    sidelane_call_id call;
    sidelane_responder_id responder;
    sidelane_topic_id topic;
    sidelane_subscription_id subscription;
    const sidelane_peer *peer;
    const sidelane_remote *remote; /* sidelane_remote_copy makes it last */
    void *mail;
    bool never_sent; /* the server never saw the call, so it is safe to make it again */
} sidelane_event;

/* It may use its endpoint in any way, but not poll it, sleep on it or free it. */
typedef void (*sidelane_event_fn)(sidelane_endpoint *endpoint, const sidelane_event *event, void *user);

/* ---- Endpoints that you poll. Nothing happens between your calls. ---- */

/* Obtains the pool. `config` is the settings, or NULL for the defaults. */
int sidelane_endpoint_new(const sidelane_config *config, sidelane_endpoint **endpoint);
/* Closes its connections gracefully, which blocks for at most timeouts.close, and frees it. It
 * fails only in the endpoint's own callback. Buffers and other objects may outlive it. */
int sidelane_endpoint_free(sidelane_endpoint *endpoint);

/* Does a bounded amount of work without blocking, and calls `on_event` for each event. Returns how
 * much it did, which is 0 when it is idle, or an error. */
int sidelane_poll(sidelane_endpoint *endpoint, sidelane_event_fn on_event, void *user);
/* Sleeps until there may be something to poll for. It may return early, and a timeout is no error. */
int sidelane_wait(sidelane_endpoint *endpoint, int64_t timeout_ns);
/* Ends a wait, or the next one. Any thread. */
int sidelane_wake(sidelane_endpoint *endpoint);
/* For an event loop of your own: returns 1 if you may now sleep until sidelane_fd is readable,
 * 0 if you must poll again first, or an error. */
int sidelane_prepare_sleep(sidelane_endpoint *endpoint);
/* Returns that descriptor, or an error. It stays the endpoint's: do not read or close it. */
int sidelane_fd(sidelane_endpoint *endpoint);

/* ---- Connections. Addresses are like shm://orders, or rdma, tcp, tls or auto://HOST:PORT. ---- */

#define SIDELANE_MAX_HELLO 24

enum {
    SIDELANE_CONNECT_RECONNECT = 1, /* try without end, and again after each close but your own */
    SIDELANE_CONNECT_REFUSE_REDIRECTS = 2
};

typedef struct sidelane_connect_options {
    uint64_t flags;
    const void *hello; /* up to SIDELANE_MAX_HELLO bytes for the server */
    size_t hello_size;
    const sidelane_window *window; /* opened to the server from the start */
    int64_t wait_for_listener_ns;  /* how long to keep trying while no server can be reached */
    const char *const *fallbacks;  /* further addresses, tried in turn */
    size_t fallback_count;
} sidelane_connect_options;

typedef struct sidelane_accept_options {
    const void *hello; /* up to SIDELANE_MAX_HELLO bytes for the client */
    size_t hello_size;
    const sidelane_window *window; /* opened to the client from the start */
} sidelane_accept_options;

/* Clients arrive as REQUEST. `listener` gets a handle, or is NULL to listen while the endpoint lasts. */
int sidelane_listen(sidelane_endpoint *endpoint, const char *address, sidelane_listener **listener);
/* With the port that was chosen for port 0. It lasts as long as the listener. NULL gives NULL. */
const char *sidelane_listener_address(const sidelane_listener *listener);
/* Stops listening, and frees it. Its connections carry on. */
void sidelane_listener_free(sidelane_listener *listener);

/* Does not block, and ends in CONNECTED or CLOSED. Up to 16 messages can be sent meanwhile.
 * `conn` is for the id, or NULL. */
int sidelane_connect(sidelane_endpoint *endpoint, const char *address, sidelane_conn_id *conn);
int sidelane_connect_with(sidelane_endpoint *endpoint, const char *address,
                          const sidelane_connect_options *options, size_t options_size, sidelane_conn_id *conn);

/* Answer a request with one of these four, in its callback. Otherwise its client is told that the
 * server is unavailable. So it is if the answer fails, unless only for a NULL or an options_size.
 * An accept ends in CONNECTED or CLOSED. `conn` is for the id, or NULL. */
int sidelane_accept(sidelane_endpoint *endpoint, sidelane_request_id request, sidelane_conn_id *conn);
int sidelane_accept_with(sidelane_endpoint *endpoint, sidelane_request_id request,
                         const sidelane_accept_options *options, size_t options_size, sidelane_conn_id *conn);
int sidelane_reject(sidelane_endpoint *endpoint, sidelane_request_id request, uint32_t code, const void *data, size_t size);
int sidelane_redirect(sidelane_endpoint *endpoint, sidelane_request_id request, const char *address);
/* Lets the request outlast its callback. You must then answer it, within timeouts.accept. */
int sidelane_defer(sidelane_endpoint *endpoint, sidelane_request_id request);

/* A pointer of yours for a connection, NULL at first. It can be read until the CLOSED callback
 * returns, and a successor does not inherit it. */
int sidelane_conn_set_user(sidelane_endpoint *endpoint, sidelane_conn_id conn, void *user);
int sidelane_conn_get_user(sidelane_endpoint *endpoint, sidelane_conn_id conn, void **user);

/* Stops delivering what arrives on it, which holds its sender back. */
int sidelane_pause(sidelane_endpoint *endpoint, sidelane_conn_id conn);
int sidelane_resume(sidelane_endpoint *endpoint, sidelane_conn_id conn);
/* Delivers all that was sent, and ends in CLOSED within timeouts.close. */
int sidelane_close(sidelane_endpoint *endpoint, sidelane_conn_id conn);
/* Closes at once, whatever is on its way. CLOSED follows. */
int sidelane_abort(sidelane_endpoint *endpoint, sidelane_conn_id conn);
/* Stops listening, and tells the peers to finish and close. It ends in DRAINED, within that time. */
int sidelane_drain(sidelane_endpoint *endpoint, int64_t within_ns);

/* ---- Messages ---- */

#define SIDELANE_MAX_HEADER 64

/* Sends a copy. It will arrive whole, once and in order, or the connection will close with a
 * reason. Behind another message, it may wait for the next poll, flush, sleep or close. */
int sidelane_send(sidelane_endpoint *endpoint, sidelane_conn_id conn, const void *data, size_t size);
int sidelane_send_with_header(sidelane_endpoint *endpoint, sidelane_conn_id conn,
                              const void *header, size_t header_size, const void *data, size_t size);
/* Every *_buffer function takes the buffer if it succeeds, and leaves it yours if it fails.
 * A large one is not copied. One that another endpoint has allocated is refused. */
int sidelane_send_buffer(sidelane_endpoint *endpoint, sidelane_conn_id conn, sidelane_buffer *buffer);
int sidelane_send_buffer_with_header(sidelane_endpoint *endpoint, sidelane_conn_id conn,
                                     const void *header, size_t header_size, sidelane_buffer *buffer);
/* Lets go of sends that were held back for batching. */
int sidelane_flush(sidelane_endpoint *endpoint);

/* ---- Buffers. They can move to any thread, and be freed there. ---- */

/* Writable bytes of the pool, which hold whatever was last written there. */
int sidelane_alloc(sidelane_endpoint *endpoint, size_t size, sidelane_buffer **buffer);
/* In the callback of a MESSAGE, CALL, RESPONSE, PUBLISHED or a read's DONE, makes its data a
 * read-only buffer, once. A large one is not copied. Use the buffer from then on, not event->data.
 * A connection with too much kept holds its sender back. */
int sidelane_keep(sidelane_endpoint *endpoint, const sidelane_event *event, sidelane_buffer **buffer);
/* The bytes last until the buffer is freed or taken. NULL gives NULL, or 0. */
const void *sidelane_buffer_data(const sidelane_buffer *buffer);
size_t sidelane_buffer_size(const sidelane_buffer *buffer);
/* The same bytes, or NULL if the buffer is read-only. */
void *sidelane_buffer_mutable_data(sidelane_buffer *buffer);
/* Shortens a writable buffer to at most `size` bytes. */
int sidelane_buffer_truncate(sidelane_buffer *buffer, size_t size);
/* Another handle to the bytes of sidelane_alloc, to send elsewhere too. Both are then read-only. */
int sidelane_buffer_share(sidelane_buffer *buffer, sidelane_buffer **other);
void sidelane_buffer_free(sidelane_buffer *buffer);

/* ---- Calls ---- */

/* The peer gets CALL. It ends in exactly one RESPONSE with `token`: by the answer, the timeout,
 * a cancel or the connection's close. `call` is for the id, or NULL. */
int sidelane_call(sidelane_endpoint *endpoint, sidelane_conn_id conn, uint32_t method, const void *data, size_t size,
                  int64_t timeout_ns, uint64_t token, sidelane_call_id *call);
int sidelane_call_buffer(sidelane_endpoint *endpoint, sidelane_conn_id conn, uint32_t method, sidelane_buffer *buffer,
                         int64_t timeout_ns, uint64_t token, sidelane_call_id *call);
int sidelane_cancel(sidelane_endpoint *endpoint, sidelane_call_id call);

/* Answers a call, at any time and in any order. Its caller takes the first answer and ignores any
 * other. After SIDELANE_ERR_POOL_EMPTY, try again or fail it. */
int sidelane_respond(sidelane_endpoint *endpoint, sidelane_responder_id responder, const void *data, size_t size);
int sidelane_respond_buffer(sidelane_endpoint *endpoint, sidelane_responder_id responder, sidelane_buffer *buffer);
/* The caller gets SIDELANE_ERR_FAILED, the code and the first KiB of the text. The highest codes are
 * the library's own. */
int sidelane_fail(sidelane_endpoint *endpoint, sidelane_responder_id responder, uint32_t code, const char *text);

/* ---- Topics ---- */

enum {
    SIDELANE_TOPIC_REFUSE_HOLD = 1,   /* so that no subscriber can slow it */
    SIDELANE_TOPIC_ACROSS_WORKERS = 2 /* one topic for all of a runtime's workers */
};

typedef struct sidelane_topic_options {
    uint64_t flags;
    size_t backlog; /* how many messages a subscriber may be behind; 0 means 4,096 */
    size_t history; /* how many it keeps for subscribers that start in the past */
} sidelane_topic_options;

/* What happens when a subscriber falls a whole backlog behind. */
enum {
    SIDELANE_LAG_HOLD = 0,       /* the publisher is held back, so nothing is lost */
    SIDELANE_LAG_SKIP = 1,       /* it goes on from the newest message, after MISSED */
    SIDELANE_LAG_DISCONNECT = 2, /* its connection is closed */
    SIDELANE_LAG_LATEST = 3      /* it has no backlog, and is always sent the newest */
};

enum {
    SIDELANE_SUBSCRIBE_WAIT_FOR_TOPIC = 1, /* if it is not open yet */
    SIDELANE_SUBSCRIBE_START_AT_LATEST = 2 /* with the newest message of its history */
};

typedef struct sidelane_subscribe_options {
    uint64_t flags;
    uint64_t start_at; /* a sequence number; 0 means the next message */
    uint64_t instance; /* from SUBSCRIBED: if the topic has been opened anew since, it starts at 1 */
} sidelane_subscribe_options;

/* Any peer of the endpoint can subscribe to it. A name has up to 64 bytes. */
int sidelane_topic_open(sidelane_endpoint *endpoint, const char *name, sidelane_topic_id *topic);
int sidelane_topic_open_with(sidelane_endpoint *endpoint, const char *name,
                             const sidelane_topic_options *options, size_t options_size, sidelane_topic_id *topic);
/* Its subscribers still get what was published. */
int sidelane_topic_close(sidelane_endpoint *endpoint, sidelane_topic_id topic);
/* `sequence` is for the message's number, which counts from 1, or NULL. */
int sidelane_publish(sidelane_endpoint *endpoint, sidelane_topic_id topic, const void *data, size_t size, uint64_t *sequence);
int sidelane_publish_buffer(sidelane_endpoint *endpoint, sidelane_topic_id topic, sidelane_buffer *buffer, uint64_t *sequence);

/* It begins with SUBSCRIBED unless it is refused, and ends in exactly one UNSUBSCRIBED.
 * `subscription` is for the id, or NULL. */
int sidelane_subscribe(sidelane_endpoint *endpoint, sidelane_conn_id conn, const char *name, int lag,
                       sidelane_subscription_id *subscription);
int sidelane_subscribe_with(sidelane_endpoint *endpoint, sidelane_conn_id conn, const char *name, int lag,
                            const sidelane_subscribe_options *options, size_t options_size,
                            sidelane_subscription_id *subscription);
int sidelane_unsubscribe(sidelane_endpoint *endpoint, sidelane_subscription_id subscription);

/* ---- Your windows. Any thread may use one, and several at once. ---- */

enum {
    SIDELANE_RIGHT_READ = 1,
    SIDELANE_RIGHT_WRITE = 2,
    SIDELANE_RIGHT_ATOMIC = 4
};

typedef void (*sidelane_release_fn)(void *user);

/* Zeroed memory outside any pool. `rights` says what peers may do. It makes system calls. */
int sidelane_window_new(size_t size, uint32_t rights, sidelane_window **window);
/* Takes memory that you have already, until `release` is called: on any thread, once the window is
 * freed and nothing can touch it. That must not block or use Sidelane, and is NULL for memory that
 * lasts for ever. Until then, touch it yourself only where no peer or transfer is at work.
 * The window cannot be opened over shared memory, but can be your end of sidelane_read_many
 * and sidelane_write_many on any transport. */
int sidelane_window_adopt(void *memory, size_t size, uint32_t rights, sidelane_release_fn release, void *user,
                          sidelane_window **window);
/* Frees the handle. A peer keeps its access until a revocation, or until its connection closes. */
void sidelane_window_free(sidelane_window *window);
/* NULL gives 0. */
size_t sidelane_window_size(const sidelane_window *window);
/* A copy that races with a peer's write can be torn, unless both are of one aligned 8-byte word.
 * Your memory must not overlap the window's. */
int sidelane_window_read(const sidelane_window *window, size_t offset, void *into, size_t size);
int sidelane_window_write(const sidelane_window *window, size_t offset, const void *data, size_t size);
/* On an aligned 8-byte word. `previous` is for what it held, or NULL. A window takes atomics from
 * CPUs or from one RDMA card, never both. */
int sidelane_window_fetch_add(const sidelane_window *window, size_t offset, uint64_t add, uint64_t *previous);
int sidelane_window_compare_swap(const sidelane_window *window, size_t offset, uint64_t expected, uint64_t desired,
                                 uint64_t *previous);

/* Opens it to the peer of a connection that is CONNECTED, who gets WINDOW. */
int sidelane_send_window(sidelane_endpoint *endpoint, sidelane_conn_id conn, const sidelane_window *window,
                         const void *header, size_t header_size);
/* Closes it to all of the endpoint's peers, and ends in REVOKED. Do not write to it until then. */
int sidelane_revoke(sidelane_endpoint *endpoint, const sidelane_window *window, uint64_t token);

/* ---- A peer's windows. Over TCP and TLS, the peer must be polling. ---- */

int sidelane_remote_copy(const sidelane_remote *remote, sidelane_remote **copy);
void sidelane_remote_free(sidelane_remote *remote);
/* NULL gives 0. */
size_t sidelane_remote_size(const sidelane_remote *remote);
uint32_t sidelane_remote_rights(const sidelane_remote *remote);

/* Each ends in exactly one DONE with `token`. A write lands before any later operation or message. */
int sidelane_read(sidelane_endpoint *endpoint, const sidelane_remote *remote, size_t offset, size_t size, uint64_t token);
int sidelane_write(sidelane_endpoint *endpoint, const sidelane_remote *remote, size_t offset,
                   const void *data, size_t size, uint64_t token);
int sidelane_write_buffer(sidelane_endpoint *endpoint, const sidelane_remote *remote, size_t offset,
                          sidelane_buffer *buffer, uint64_t token);
/* Once every byte has landed, the peer gets NOTIFIED. */
int sidelane_write_buffer_with_notice(sidelane_endpoint *endpoint, const sidelane_remote *remote, size_t offset,
                                      sidelane_buffer *buffer, uint32_t notice, uint64_t token);
int sidelane_fetch_add(sidelane_endpoint *endpoint, const sidelane_remote *remote, size_t offset, uint64_t add, uint64_t token);
int sidelane_compare_swap(sidelane_endpoint *endpoint, const sidelane_remote *remote, size_t offset,
                          uint64_t expected, uint64_t desired, uint64_t token);

/* One run of bytes, by its offset in each window. Since it is used in arrays, it will never grow. */
typedef struct sidelane_piece {
    size_t local;
    size_t remote;
    size_t size;
} sidelane_piece;

/* Moves pieces straight between the two windows, and ends in exactly one TRANSFERRED. */
int sidelane_read_many(sidelane_endpoint *endpoint, const sidelane_remote *remote, const sidelane_window *local,
                       const sidelane_piece *pieces, size_t count, uint64_t token);
int sidelane_write_many(sidelane_endpoint *endpoint, const sidelane_remote *remote, const sidelane_window *local,
                        const sidelane_piece *pieces, size_t count, uint64_t token);

/* ---- Pinned workers, as the [workers] settings place them ---- */

/* What a worker really got. It lasts until `start` returns. */
typedef struct sidelane_worker {
    size_t index;
    size_t count; /* of the runtime's workers */
    const char *name;
    int64_t core;         /* or -1 if it is not pinned */
    const char *warnings; /* a line for each thing that was preferred and not obtained, or "" */
} sidelane_worker;

/* `*user` begins as the runtime's, and can be replaced for this worker. A status other than
 * SIDELANE_OK stops all the workers, and is what sidelane_runtime_start returns. */
typedef int (*sidelane_start_fn)(sidelane_endpoint *endpoint, const sidelane_worker *worker, void **user);
/* Returns how much work it did. The worker idles only when that is 0. */
typedef size_t (*sidelane_turn_fn)(sidelane_endpoint *endpoint, void *user);
typedef void (*sidelane_stop_fn)(sidelane_endpoint *endpoint, void *user);

/* They run on each worker's thread, and should not block. Its endpoint is the library's, and can be
 * used only in them. All but `event` may be NULL. */
typedef struct sidelane_handler {
    sidelane_start_fn start; /* once, before any worker takes a turn */
    sidelane_event_fn event;
    sidelane_turn_fn turn;   /* after every poll */
    sidelane_stop_fn stop;   /* once after the last turn, unless its `start` failed */
} sidelane_handler;

/* Returns when every worker has started, so callbacks can run before `*runtime` is set.
 * `config` is the settings, or NULL for the defaults. */
int sidelane_runtime_start(const sidelane_config *config, const sidelane_handler *handler, size_t handler_size,
                           void *user, sidelane_runtime **runtime);
/* Stops the workers, waits for them, and frees it. It fails only on a worker's thread. */
int sidelane_runtime_free(sidelane_runtime *runtime);

/* Any thread may call these three, and several at once. */
/* As sidelane_listen. The workers get requests in turn. */
int sidelane_runtime_listen(sidelane_runtime *runtime, const char *address, sidelane_listener **listener);
/* The worker gets MAIL with the pointer. Mail that races with the stop may go unread. */
int sidelane_runtime_mail(sidelane_runtime *runtime, size_t worker, void *mail);
/* Has each worker stop after its current turn, and does not wait. */
int sidelane_runtime_stop(sidelane_runtime *runtime);

/* One of these two can be called, once, and not on a worker's thread. The runtime must still be
 * freed, and it cannot listen any more. */
/* Waits until the workers have been stopped. */
int sidelane_runtime_join(sidelane_runtime *runtime);
/* Drains every worker's endpoint, and then stops the workers and waits for them. */
int sidelane_runtime_drain(sidelane_runtime *runtime, int64_t within_ns);

/* These take a worker's endpoint. */
/* It gets TIMER once. `timer` is for the id, or NULL. */
int sidelane_worker_set_timer(sidelane_endpoint *endpoint, int64_t delay_ns, uint64_t token, sidelane_timer_id *timer);
int sidelane_worker_cancel_timer(sidelane_endpoint *endpoint, sidelane_timer_id timer);
/* Keeps it awake while your descriptor is readable, so that `turn` can read it. */
int sidelane_worker_watch(sidelane_endpoint *endpoint, int fd);
int sidelane_worker_unwatch(sidelane_endpoint *endpoint, int fd);
/* Passes a request to another worker, which gets it as its own. */
int sidelane_worker_hand_off(sidelane_endpoint *endpoint, sidelane_request_id request, size_t worker);
/* As sidelane_runtime_stop. */
int sidelane_worker_stop_all(sidelane_endpoint *endpoint);

/* ---- Counters. docs/counters.md lists them. ---- */

int sidelane_endpoint_stats(sidelane_endpoint *endpoint, sidelane_stats **stats);
int sidelane_runtime_stats(sidelane_runtime *runtime, sidelane_stats **stats);
void sidelane_stats_free(sidelane_stats *stats);
/* Any thread may read them, and no worker waits for that. Each call takes a new snapshot. */
/* One whole number of a worker, by its key in the JSON, such as "messages_sent".
 * An endpoint is worker 0. */
int sidelane_stats_get(const sidelane_stats *stats, size_t worker, const char *key, uint64_t *value);
/* All of them. Free the text with sidelane_string_free. */
int sidelane_stats_to_json(const sidelane_stats *stats, char **text);
int sidelane_stats_to_prometheus(const sidelane_stats *stats, char **text);

#ifdef __cplusplus
}
#endif

#endif
