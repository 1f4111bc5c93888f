// Preloaded into a verbs program, this counts its calls to the provider. It is C because posting
// and polling are inline functions of the header, which call through a table in the context.
//
//   VERBS_WATCH_FILE        gets [posts, signalled requests, empty polls] when the program ends
//   VERBS_WATCH_FREE_POLLS  after this many empty polls with no post between them, a poll waits
//                           here for a completion, so that the program runs no code while it waits
//
// Under callgrind, it has only the polling thread counted, from its first completion until a queue
// pair is destroyed. Before and after, that thread may spin with no queue to wait on.
//
// It expects one provider, and one thread that posts and polls.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <valgrind/callgrind.h>

// The program has timers and other threads to attend to, so a wait ends after this long.
#define LONGEST_WAIT_NS 20000000

static struct ibv_context_ops provider;
static unsigned long posts, signalled, empty_polls, empty_in_a_row, free_polls = ULONG_MAX;
// Waiting any earlier would hold up the connection's set-up.
static int has_traffic;

static long long now_ns(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *first, struct ibv_send_wr **bad) {
  posts++;
  empty_in_a_row = 0;
  for (struct ibv_send_wr *request = first; request; request = request->next)
    signalled += (request->send_flags & IBV_SEND_SIGNALED) != 0;
  return provider.post_send(qp, first, bad);
}

static int poll_cq(struct ibv_cq *cq, int most, struct ibv_wc *completions) {
  int found = provider.poll_cq(cq, most, completions);
  if (!found && has_traffic && empty_in_a_row >= free_polls)
    for (long long end = now_ns() + LONGEST_WAIT_NS; !found && now_ns() < end;)
      found = provider.poll_cq(cq, most, completions);
  if (found && !has_traffic) {
    has_traffic = 1;
    CALLGRIND_START_INSTRUMENTATION;
    CALLGRIND_TOGGLE_COLLECT;
  }
  empty_polls += !found;
  empty_in_a_row = found ? 0 : empty_in_a_row + 1;
  return found;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int entries, void *owner,
                             struct ibv_comp_channel *channel, int vector) {
  if (context->ops.post_send != post_send) {
    const char *setting = getenv("VERBS_WATCH_FREE_POLLS");
    if (setting) free_polls = strtoul(setting, NULL, 10);
    provider = context->ops;
    context->ops.post_send = post_send;
    context->ops.poll_cq = poll_cq;
  }
  __typeof__(ibv_create_cq) *create = dlvsym(RTLD_NEXT, "ibv_create_cq", "IBVERBS_1.1");
  return create(context, entries, owner, channel, vector);
}

int ibv_destroy_qp(struct ibv_qp *qp) {
  if (has_traffic) CALLGRIND_STOP_INSTRUMENTATION;
  __typeof__(ibv_destroy_qp) *destroy = dlvsym(RTLD_NEXT, "ibv_destroy_qp", "IBVERBS_1.1");
  return destroy(qp);
}

__attribute__((destructor)) static void report(void) {
  const char *path = getenv("VERBS_WATCH_FILE");
  FILE *file = path && posts ? fopen(path, "w") : NULL;
  if (!file) return;
  fprintf(file, "[%lu, %lu, %lu]\n", posts, signalled, empty_polls);
  fclose(file);
}
