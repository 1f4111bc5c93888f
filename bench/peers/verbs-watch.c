// Preloaded into a verbs program, this counts its calls to the provider. It is C because posting
// and polling are inline functions of the header, which call through a table in the context.
//
//   VERBS_WATCH_FILE        gets the counts, as JSON, when the program ends
//   VERBS_WATCH_STALL       the first poll that finds anything takes this many seconds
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
#include <unistd.h>
#include <valgrind/callgrind.h>

// The program has timers and other threads to attend to, so a wait ends after this long.
#define LONGEST_WAIT_NS 20000000

static struct ibv_context_ops provider;
static unsigned long posts, signalled, reads, read_posts, empty_polls;
// The bytes sent since the peer was last heard from, and the most that those have been.
static unsigned long unanswered, most_unanswered;
static unsigned long empty_in_a_row, free_polls = ULONG_MAX;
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
  read_posts += first->opcode == IBV_WR_RDMA_READ;
  for (struct ibv_send_wr *request = first; request; request = request->next) {
    signalled += (request->send_flags & IBV_SEND_SIGNALED) != 0;
    reads += request->opcode == IBV_WR_RDMA_READ;
    if (request->opcode == IBV_WR_SEND) unanswered += request->sg_list->length;
  }
  if (unanswered > most_unanswered) most_unanswered = unanswered;
  return provider.post_send(qp, first, bad);
}

static int poll_cq(struct ibv_cq *cq, int most, struct ibv_wc *completions) {
  int found = provider.poll_cq(cq, most, completions);
  if (!found && has_traffic && empty_in_a_row >= free_polls)
    for (long long end = now_ns() + LONGEST_WAIT_NS; !found && now_ns() < end;)
      found = provider.poll_cq(cq, most, completions);
  if (found && !has_traffic) {
    const char *stall = getenv("VERBS_WATCH_STALL");
    if (stall) sleep(atoi(stall));
    has_traffic = 1;
    CALLGRIND_START_INSTRUMENTATION;
    CALLGRIND_TOGGLE_COLLECT;
  }
  for (int at = 0; at < found; at++)
    if (completions[at].status == IBV_WC_SUCCESS && completions[at].opcode == IBV_WC_RECV)
      unanswered = 0;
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
  fprintf(file,
          "{\"posts\": %lu, \"signalled\": %lu, \"reads\": %lu, \"read_posts\": %lu, "
          "\"empty_polls\": %lu, \"most_unanswered\": %lu}\n",
          posts, signalled, reads, read_posts, empty_polls, most_unanswered);
  fclose(file);
}
