/* The broker's state, and what its files do to it.
 *
 * Each turn of the loop first takes in events (signals, messages), which only change state, and
 * then calls every part's `advance`, which looks at the state and does whatever is due. No part
 * remembers that it was asked to do something, so no order of events can make it forget. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/queue.h>
#include <sys/socket.h>
#include <sys/types.h>
#include <sys/un.h>

#include <jansson.h>

#include "base/file_set.h"
#include "base/memory.h"
#include "base/topology.h"
#include "broker/blame.h"
#include "broker/configuration.h"
#include "broker/index.h"
#include "broker/ledger.h"
#include "broker/listen.h"
#include "broker/routing.h"
#include "ipc/wire.h"

TAILQ_HEAD(bh_requests, bh_request);

/* A client's connection. It exists while it has open requests or a backlog. */
struct bh_peer {
    struct bh_buffer identity;
    struct bh_requests requests;
    struct bh_index by_id;          /* its requests, by its own ids */
    STAILQ_HEAD(, bh_held) backlog; /* messages for which its queue had no room */
    size_t backlog_bytes;
    double last_sent;
    bool gone;
};

struct bh_request {
    uint64_t id; /* as workers know it; never used twice */
    uint64_t client_id;
    struct bh_peer *peer;
    struct bh_model *model;
    struct bh_worker *worker; /* NULL while it waits in the broker */
    TAILQ_ENTRY(bh_request) in_broker;
    TAILQ_ENTRY(bh_request) in_peer;
    TAILQ_ENTRY(bh_request) in_place; /* its worker's list, or its model's queue */

    struct bh_buffer name, client, prefix, body, record;
    int32_t priority;
    bool whole; /* as its envelope said */
    bool was_sent;
    double deadline;
    double arrived_at;
    double last_token_at; /* 0 before the first */

    int64_t credits;      /* that the client has left */
    int64_t granted;      /* that the worker has left, once all messages have arrived */
    int64_t unread;       /* bytes sent to the client and not given back */
    double starved_since; /* when the worker ran out, or 0 */

    struct bh_standing standing;
    /* The worker that it was last sent to, and whose cache is worth waiting for until then. */
    struct bh_worker *home;
    double hold_until;
};

enum bh_worker_state {
    BH_WORKER_OFF,
    BH_WORKER_WAITING, /* for its last process to be reaped, its back-off, or the weights */
    BH_WORKER_LOADING,
    BH_WORKER_READY,
    BH_WORKER_LAST_WORDS, /* it exited as unloadable, and the reason is still on its way */
    BH_WORKER_FAILED,
};

/* A counter in the status region, and for how long it has stood still when it should not. */
struct bh_watch {
    uint64_t seen;
    bool expected;
    double still;
};

/* What the watchdog knows of one process. */
struct bh_vitals {
    struct bh_watch stepper, intake, life;
    uint64_t tokens;
    bool stopped;
    bool stalled; /* well on its way to counting as hung */
};

/* The workers of a model that use the same devices and the same packed weights. */
struct bh_group {
    const char *device; /* such as "CPU" or "CUDA0,CUDA1" */
    json_t *gpus;       /* each worker's shares of them, from the layout; NULL on the CPU */
    uint64_t nodes;     /* of its workers' seats */
    size_t worker_count;
    size_t host_bytes; /* of weights, as far as is known before they load */
    bool spares_cpu;   /* its steps run on GPUs alone */
    int weights;
    struct bh_worker *packer; /* while it fills the weights */
};

/* A place in the pool, which one process after another fills. */
struct bh_worker {
    struct bh_model *model;
    struct bh_group *group;
    struct bh_seat seat;
    int threads;
    size_t memory;
    uint64_t gpu_bytes[BH_STATUS_MOST_GPUS]; /* what it takes of its shares, if it `was_ready` */
    int cache;
    struct bh_route *route;
    struct bh_requests requests;
    BH_LIST(uint64_t) discards; /* guilty requests whose pages may still be in its cache */

    enum bh_worker_state state;
    double due; /* when WAITING or LAST_WORDS ends */
    bool was_ready;
    bool is_stale;       /* a reload has yet to replace its process */
    bool cache_is_stale; /* and the next one cannot use its cache */
    bool is_being_replaced;
    double load_seconds; /* of its last start that packed nothing */
    int restarts;
    int failures;      /* in a row, with no work done in between */
    int load_failures; /* weighted by cause */
    char *last_exit;

    /* The process. Outside LOADING and READY, a pid is one that was killed and is not reaped. */
    pid_t pid;
    char routing_id[24];
    const struct bh_status *status;
    struct bh_vitals vitals;
    double started_at;
    int64_t memory_kills; /* the OOM killer's count at its start */
    bool progressed;
};

enum bh_model_state {
    BH_MODEL_UNLOADED,
    BH_MODEL_LOADING,
    BH_MODEL_READY, /* it has loaded; its workers may be restarting */
    BH_MODEL_FAILED,
};

enum bh_model_role {
    BH_ROLE_CURRENT,   /* new requests go to it */
    BH_ROLE_CANDIDATE, /* a reload is trying it */
    BH_ROLE_RETIRED,   /* it is freed once its requests and processes have ended */
};

/* One model under one configuration. */
struct bh_model {
    struct bh_model_options options;
    enum bh_model_role role;
    enum bh_model_state state;
    struct bh_error error; /* why it failed */
    double failed_at;
    json_t *facts;
    struct bh_account *account;
    size_t slots; /* requests that each worker runs at once */

    struct bh_file_set files;
    struct bh_file_set projector; /* empty if there is none */
    struct bh_file_set draft;     /* likewise */
    uint64_t files_stamp;         /* changes if any of them is replaced or written to */
    size_t file_bytes;
    bool announced;

    /* Until a load has its layout, these are the last load's, or only hold its place. */
    bool has_layout;
    bool needs_room; /* on its GPUs, where models that are going have yet to make it */
    json_t *layout;
    struct bh_group *groups;
    size_t group_count;
    struct bh_worker *workers;
    struct bh_route *routes; /* one for each worker */
    size_t worker_count;
    double busy_seconds, busy_tokens; /* for the cost of computing a request again elsewhere */

    struct bh_requests queue;
    size_t open_count; /* requests, in the queue or with workers */
    double last_used;
    bool is_yielding; /* it takes no new request, so that another model can have its place */

    /* During a reload. */
    struct bh_model *predecessor; /* of a candidate: the current model of its name */
    bool inherits_weights;        /* from that */
    bool is_trial;   /* a candidate that only proves its options, for the predecessor to adopt */
    bool is_leaving; /* a current model that retires if the reload succeeds */
};

struct bh_gateway {
    int listener; /* -1 without HTTP */
    char *socket; /* the name under which it reaches the broker */
    pid_t pid;
    double started_at;
    double due;
    struct bh_watch stop; /* expected while it is stopped */
    int restarts;
    int failures;
    char *last_exit;
};

struct bh_probe {
    struct bh_model *model; /* NULL if none runs */
    pid_t pid;
    int answer; /* a memfd */
    double due;
};

struct bh_descriptors {
    int *items;
    size_t count;
    size_t capacity;
};

/* The way to a service manager. */
struct bh_notifier {
    int socket; /* -1 if there is none */
    struct sockaddr_un address;
    socklen_t address_size;
    double beat_seconds; /* 0 without a watchdog */
    double next_beat;
    bool told_ready, told_stopping, has_complained;
};

enum bh_reload_phase {
    BH_RELOAD_NONE,
    BH_RELOAD_TRYING,  /* candidates load beside the current models; nothing has changed yet */
    BH_RELOAD_ROLLING, /* the configuration is in force, and stale workers are being replaced */
};

struct bh_reload {
    enum bh_reload_phase phase;
    struct bh_configuration configuration;
    struct bh_buffer peer;
    uint64_t id;
    json_t *answer;
};

enum bh_phase {
    BH_PHASE_STARTING, /* no model has loaded yet; if none can, the server stops */
    BH_PHASE_SERVING,
    BH_PHASE_DRAINING, /* new requests are refused */
    BH_PHASE_STOPPING, /* no request is open; children are ending */
    BH_PHASE_DONE,
};

struct bh_broker {
    struct bh_configuration configuration;
    enum bh_phase phase;
    double phase_ends; /* for DRAINING and STOPPING */
    double drains_at;  /* once a signal has come while SERVING, and otherwise 0 */
    double started_at;
    int exit_status;
    double now;     /* of this turn */
    double wake_at; /* the earliest time that any part waits for */
    double last_tick;
    double earliest_deadline; /* no open request has an earlier one */

    void *context;
    void *client_socket;
    void *worker_socket;
    void *admission_socket;   /* NULL without TCP */
    bool has_drained_workers; /* and sent nothing since, so that socket's descriptor tells all */
    char *worker_endpoint;
    struct bh_socket_file socket_file;
    int port;
    int tcp_port; /* of the native protocol, or 0 */
    int signals;
    int threads;
    struct bh_topology topology;

    BH_LIST(struct bh_peer *) peers;
    struct bh_index peers_by_identity;
    struct bh_requests requests;
    struct bh_index requests_by_id;
    uint64_t last_request_id;
    size_t request_bytes;
    int64_t unread_bytes;

    BH_LIST(struct bh_model *) models;
    uint64_t last_routing_id;
    struct bh_gateway gateway;
    struct bh_probe probe;
    struct bh_reload reload;
    struct bh_ledger ledger;
    struct bh_notifier notifier;
};

/* An id as a key of an index. */
static inline struct bh_slice bh_key_of(const uint64_t *id)
{
    return (struct bh_slice){(const char *)id, sizeof *id};
}

/* Whether the time has come. If not, the loop wakes then. Only for use in an `advance`. */
static inline bool bh_broker_due(struct bh_broker *broker, double time)
{
    if (time > broker->now && time < broker->wake_at)
        broker->wake_at = time;
    return time <= broker->now;
}

/* It has been told to stop, though it may still take requests. */
static inline bool bh_broker_is_leaving(const struct bh_broker *broker)
{
    return broker->phase >= BH_PHASE_DRAINING || broker->drains_at > 0;
}

static inline bool bh_model_is_loaded(const struct bh_model *model)
{
    return model->state == BH_MODEL_LOADING || model->state == BH_MODEL_READY;
}

static inline bool bh_model_awaits_layout(const struct bh_model *model)
{
    return model->state == BH_MODEL_LOADING && !model->has_layout;
}

static inline bool bh_worker_is_running(const struct bh_worker *worker)
{
    return worker->state == BH_WORKER_LOADING || worker->state == BH_WORKER_READY;
}

static inline bool bh_worker_is_coming(const struct bh_worker *worker)
{
    return worker->state == BH_WORKER_WAITING || worker->state == BH_WORKER_LOADING;
}

static inline bool bh_worker_serves(const struct bh_worker *worker)
{
    return worker->state == BH_WORKER_READY && !worker->vitals.stopped && !worker->vitals.stalled;
}

/* loop.c */

void bh_broker_run(struct bh_broker *broker);
/* Refuses new requests, and gives the open ones this long. */
void bh_broker_drain(struct bh_broker *broker, double seconds);

/* peers.c. Sending never fails and frees nothing: a peer that has left is only marked. */

struct bh_peer *bh_peer_get(struct bh_broker *broker, struct bh_slice identity);
void bh_peer_send(struct bh_broker *broker, struct bh_peer *peer,
                  const struct bh_envelope *envelope, struct bh_slice body);
void bh_peer_send_error(struct bh_broker *broker, struct bh_peer *peer, uint64_t id,
                        const struct bh_error *error);
/* Sends a last output. Takes over the reference to the answer. */
void bh_peer_answer(struct bh_broker *broker, struct bh_peer *peer, uint64_t id, json_t *answer);
void bh_peers_take_message(struct bh_broker *broker, const struct bh_message *message,
                           bool is_malformed);
void bh_peers_advance(struct bh_broker *broker);
void bh_peers_release(struct bh_broker *broker);

/* requests.c */

void bh_request_open(struct bh_broker *broker, struct bh_peer *peer,
                     const struct bh_message *message);
/* Both free the request. */
void bh_request_cancel(struct bh_broker *broker, struct bh_request *request);
void bh_request_fail(struct bh_broker *broker, struct bh_request *request,
                     const struct bh_error *error);
/* Those of one model, or of all if that is NULL. */
void bh_requests_fail_all(struct bh_broker *broker, const struct bh_model *model,
                          const struct bh_error *error);
void bh_request_credit(struct bh_broker *broker, struct bh_request *request, int64_t credits);
/* An output, an error or `cleared`, from the request's worker. It may free the request. */
void bh_request_take_message(struct bh_broker *broker, struct bh_request *request,
                             const struct bh_message *message);
/* Puts it with a worker, or in a model's queue if that is NULL. */
void bh_request_move(struct bh_request *request, struct bh_model *model, struct bh_worker *worker);
/* Sends a request that has been moved to a worker, with its resume record. */
void bh_request_send(struct bh_broker *broker, struct bh_request *request);
void bh_requests_tick(struct bh_broker *broker);

/* queue.c */

/* The model's requests beyond those that its workers run at once. */
size_t bh_queue_waiting(const struct bh_model *model);
BH_MUST_USE bool bh_queue_admit(const struct bh_broker *broker, const struct bh_model *model,
                                size_t bytes, struct bh_error *error);
/* Takes back the requests of a worker whose process has ended, once its next start is set. */
void bh_queue_take_back(struct bh_broker *broker, struct bh_worker *worker);
void bh_queue_advance(struct bh_broker *broker, struct bh_model *model);

/* workers.c */

void bh_worker_send(struct bh_broker *broker, const struct bh_worker *worker,
                    const struct bh_envelope *envelope, struct bh_slice body,
                    struct bh_slice record);
void bh_workers_take_message(struct bh_broker *broker, const struct bh_message *message,
                             bool is_malformed);
/* Kills its process, if it has one, and ignores all that it may yet say. */
void bh_worker_stop(struct bh_worker *worker, enum bh_worker_state next);
/* Stops it for good, because the model cannot be loaded. */
void bh_worker_give_up(struct bh_broker *broker, struct bh_worker *worker,
                       const struct bh_error *error);
void bh_worker_advance(struct bh_broker *broker, struct bh_worker *worker);

/* recovery.c */

/* The OOM killer's count of victims, or -1. */
int64_t bh_memory_kills(void);
/* Seconds to wait after this many failures in a row. */
double bh_back_off(int failures);
/* Takes a report from waitpid(): an exit, a stop or a continuation. */
void bh_worker_take_wait_status(struct bh_broker *broker, struct bh_worker *worker, int status);
/* Ends a running worker's process for a fault, settles the blame, and sets its restart. */
void bh_worker_recover(struct bh_broker *broker, struct bh_worker *worker, enum bh_ending ending);
/* For when no process could be started. */
void bh_worker_retry_start(struct bh_broker *broker, struct bh_worker *worker,
                           const struct bh_error *error);

/* watchdog.c */

/* Deadlines, hangs and whatever else only shows with time. */
void bh_watchdog_look(struct bh_broker *broker);
/* Sets the time of the next look. An idle server has none. */
void bh_watchdog_advance(struct bh_broker *broker);

/* models.c */

/* Takes over the options, and adds the model to the broker's list. */
struct bh_model *bh_model_create(struct bh_broker *broker, struct bh_model_options options,
                                 enum bh_model_role role);
/* A load is opened and begun, and bh_layouts_advance() does the rest. A model that cannot be opened
 * has failed. */
bool bh_model_open(struct bh_broker *broker, struct bh_model *model);
void bh_model_begin(struct bh_model *model);
/* Makes its workers wait for their first start. */
void bh_model_call_workers(struct bh_model *model);
/* Adds its open files to what a child inherits. */
void bh_model_list_files(const struct bh_model *model, struct bh_descriptors *descriptors);
void bh_model_unload(struct bh_model *model);
void bh_model_fail(struct bh_broker *broker, struct bh_model *model, const struct bh_error *error);
/* Whether a worker has yet to load for the first time, or to give its memory back. */
bool bh_model_is_settling(const struct bh_model *model);
/* The model for a new request. */
BH_MUST_USE struct bh_model *bh_models_choose(struct bh_broker *broker, struct bh_slice name,
                                              struct bh_error *error);
struct bh_worker *bh_models_find_process(const struct bh_broker *broker, pid_t pid);
void bh_models_advance(struct bh_broker *broker);
void bh_models_release(struct bh_broker *broker);

/* layout.c */

bool bh_model_may_use_gpu(const struct bh_model *model);
bool bh_model_has_gpu(const struct bh_model *model);
json_t *bh_layout_of_one(const struct bh_model *model, const char *device);
/* Both take over the layout. The model must have no process and no region. The first only makes
 * groups and workers; the second lets the load go on with them. */
void bh_layout_apply(const struct bh_broker *broker, struct bh_model *model, json_t *layout);
void bh_layout_settle(struct bh_broker *broker, struct bh_model *model, json_t *layout);
void bh_layout_release(struct bh_model *model);
void bh_layouts_advance(struct bh_broker *broker);

/* probe.c */

void bh_probe_start(struct bh_broker *broker, struct bh_model *model);
void bh_probe_stop(struct bh_broker *broker);
void bh_probe_take_wait_status(struct bh_broker *broker, int status);
void bh_probe_advance(struct bh_broker *broker);
/* Bytes for each of its GPUs; empty until it has loaded. */
json_t *bh_worker_describe_gpu_use(const struct bh_worker *worker);
/* False while models that are going hold the memory that the worker was promised. */
bool bh_probe_has_room(const struct bh_broker *broker, const struct bh_worker *worker);

/* budget.c */

/* Gives shares of the machine to the workers that have begun to load and have none. */
void bh_budget_divide(struct bh_broker *broker);
/* Whether a request could yet load another model beside those that are loaded. */
bool bh_budget_expects_company(const struct bh_broker *broker, bool on_gpu);
int bh_budget_threads(const struct bh_broker *broker, const struct bh_worker *worker);

/* gateway.c */

void bh_gateway_take_wait_status(struct bh_broker *broker, int status);
void bh_gateway_tick(struct bh_broker *broker, double seconds);
void bh_gateway_advance(struct bh_broker *broker);

/* reload.c */

void bh_reload_begin(struct bh_broker *broker, struct bh_peer *peer,
                     const struct bh_message *message);
void bh_reload_advance(struct bh_broker *broker);

/* notify.c */

/* Takes the manager's variables out of the environment, so that no child speaks for the service. */
void bh_notifier_open(struct bh_broker *broker);
void bh_notifier_close(struct bh_broker *broker);
void bh_notifier_advance(struct bh_broker *broker);

/* status.c */

json_t *bh_status_describe(const struct bh_broker *broker);
