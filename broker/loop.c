/* The one loop, and the server's own phases:
 *
 *   STARTING -> SERVING -> DRAINING -> STOPPING -> DONE
 *
 * A signal leads from either of the first two to DRAINING (from SERVING, after --drain-delay), and
 * a second one to DONE. Each of the later phases has a deadline, so nothing that a child or a
 * client does can hold up the end. */
#include <math.h>
#include <poll.h>
#include <signal.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/check.h"
#include "base/clock.h"
#include "base/log.h"
#include "broker/admission.h"
#include "broker/broker.h"

enum {
    MESSAGES_IN_A_TURN = 256, /* from each socket, so that a flood on one starves nothing */
    LINGER_MS = 250,          /* at exit, for clients to get their last messages */
};

enum {
    SIGNALS,
    WORKERS,
    CLIENTS,
    ADMISSION,
    WAIT_COUNT,
};

static const double least_stopping_seconds = 3;

void bh_broker_drain(struct bh_broker *broker, double seconds)
{
    if (broker->phase >= BH_PHASE_DRAINING)
        return;
    broker->phase = BH_PHASE_DRAINING;
    broker->phase_ends = broker->now + seconds;
    broker->wake_at = broker->now;
    if (broker->requests_by_id.count && seconds > 0)
        bh_log(BH_LOG_INFO,
               "stopping once %zu open requests have ended, or in %g s; signal again to stop now",
               broker->requests_by_id.count, seconds);
}

static void stop_serving(struct bh_broker *broker)
{
    struct bh_error error;
    bh_fail(&error, BH_ERROR_UNAVAILABLE, "the server was stopped before the request had ended");
    bh_requests_fail_all(broker, NULL, &error);
    for (size_t at = 0; at < broker->models.count; at++)
        bh_model_unload(broker->models.items[at]);
    if (broker->gateway.pid) {
        kill(broker->gateway.pid, SIGTERM);
        kill(broker->gateway.pid, SIGCONT);
    }
    /* Slow clients have the rest of the drain's time to read what has been made for them. */
    broker->phase = BH_PHASE_STOPPING;
    broker->phase_ends = fmax(broker->phase_ends, broker->now + least_stopping_seconds);
}

static void reap(struct bh_broker *broker)
{
    int status = 0;
    pid_t pid = 0;
    while ((pid = waitpid(-1, &status, WNOHANG | WUNTRACED | WCONTINUED)) > 0) {
        /* As a container's first process, the broker also reaps children that are not its own. */
        struct bh_worker *worker = bh_models_find_process(broker, pid);
        if (worker)
            bh_worker_take_wait_status(broker, worker, status);
        else if (pid == broker->probe.pid)
            bh_probe_take_wait_status(broker, status);
        else if (pid == broker->gateway.pid)
            bh_gateway_take_wait_status(broker, status);
    }
}

static void begin_leaving(struct bh_broker *broker)
{
    double delay = broker->configuration.drain_delay;
    if (broker->phase != BH_PHASE_SERVING || delay == 0) {
        bh_broker_drain(broker, broker->configuration.drain_timeout);
        return;
    }
    broker->drains_at = broker->now + delay;
    bh_log(BH_LOG_INFO, "serving for %g s more while /health gives 503; signal again to stop now",
           delay);
}

static void take_signals(struct bh_broker *broker)
{
    struct signalfd_siginfo taken;
    while (read(broker->signals, &taken, sizeof taken) == sizeof taken) {
        if (taken.ssi_signo == SIGCHLD) {
            reap(broker);
        } else if (!bh_broker_is_leaving(broker)) {
            begin_leaving(broker);
        } else {
            stop_serving(broker);
            broker->phase = BH_PHASE_DONE;
        }
    }
}

/* Returns whether it has taken all. */
static bool take_messages(struct bh_broker *broker, void *socket,
                          void (*take)(struct bh_broker *, const struct bh_message *, bool))
{
    bool has_more = true;
    for (int count = 0; has_more && count < MESSAGES_IN_A_TURN; count++) {
        struct bh_message message;
        enum bh_wire_result result = bh_wire_receive(socket, true, &message);
        has_more = result == BH_WIRE_OK || result == BH_WIRE_MALFORMED;
        if (has_more)
            take(broker, &message, result == BH_WIRE_MALFORMED);
        bh_message_release(&message);
    }
    return !has_more;
}

static void log_address(const struct bh_broker *broker)
{
    const char *host = broker->configuration.host;
    bool needs_brackets = strchr(host, ':') && host[0] != '[';
    bool has_tls = json_is_string(json_object_get(broker->configuration.gateway, "tls_key_file"));
    if (broker->port < 0)
        bh_log(BH_LOG_INFO, "listening on %s", broker->socket_file.path);
    else
        bh_log(BH_LOG_INFO, "listening on %s://%s%s%s:%d and %s", has_tls ? "https" : "http",
               needs_brackets ? "[" : "", host, needs_brackets ? "]" : "", broker->port,
               broker->socket_file.path);
    if (broker->tcp_port)
        bh_log(BH_LOG_INFO, "the native protocol is on TCP port %d too, for the allowed keys",
               broker->tcp_port);
}

static void advance_start(struct bh_broker *broker)
{
    size_t counts[BH_MODEL_FAILED + 1] = {0};
    for (size_t at = 0; at < broker->models.count; at++)
        counts[broker->models.items[at]->state]++;
    if (counts[BH_MODEL_FAILED] == broker->models.count) {
        /* Each has logged its reason. */
        broker->exit_status = EXIT_FAILURE;
        bh_broker_drain(broker, 0);
    } else if (counts[BH_MODEL_READY] || !counts[BH_MODEL_LOADING]) {
        broker->phase = BH_PHASE_SERVING;
        log_address(broker);
    }
}

static bool has_loose_ends(const struct bh_broker *broker)
{
    for (size_t at = 0; at < broker->models.count; at++)
        if (bh_model_is_settling(broker->models.items[at]))
            return true;
    return broker->gateway.pid || broker->peers.count;
}

static void advance_phase(struct bh_broker *broker)
{
    if (broker->phase == BH_PHASE_STARTING)
        advance_start(broker);
    if (broker->drains_at > 0 && bh_broker_due(broker, broker->drains_at))
        bh_broker_drain(broker, broker->configuration.drain_timeout);
    if (broker->phase == BH_PHASE_DRAINING &&
        (TAILQ_EMPTY(&broker->requests) || bh_broker_due(broker, broker->phase_ends))) {
        stop_serving(broker);
        broker->wake_at = broker->now;
    }
    if (broker->phase == BH_PHASE_STOPPING &&
        (!has_loose_ends(broker) || bh_broker_due(broker, broker->phase_ends))) {
        if (broker->gateway.pid)
            kill(broker->gateway.pid, SIGKILL);
        broker->phase = BH_PHASE_DONE;
    }
}

/* The others act on what the watchdog finds, and it then watches what they have started. */
static void advance(struct bh_broker *broker)
{
    broker->wake_at = INFINITY;
    bh_watchdog_look(broker);
    bh_peers_advance(broker);
    bh_reload_advance(broker);
    bh_models_advance(broker);
    advance_phase(broker);
    bh_gateway_advance(broker);
    bh_notifier_advance(broker);
    bh_watchdog_advance(broker);
}

/* Leaves in `revents` what needs attention. */
static void wait_for_events(struct bh_broker *broker, struct pollfd waits[WAIT_COUNT])
{
    bool has_output = !broker->has_drained_workers && bh_wire_readable(broker->worker_socket);
    bool has_request = bh_wire_readable(broker->client_socket);
    bool has_question = broker->admission_socket && bh_wire_readable(broker->admission_socket);
    double left =
        has_output || has_request || has_question ? 0 : ceil((broker->wake_at - bh_now()) * 1e3);
    int timeout = isinf(left) ? -1 : (int)fmin(fmax(left, 0), INT32_MAX);
    if (poll(waits, WAIT_COUNT, timeout) < 0)
        waits[SIGNALS].revents = POLLIN;
    waits[WORKERS].revents |= has_output;
    waits[CLIENTS].revents |= has_request;
    waits[ADMISSION].revents |= has_question;
}

void bh_broker_run(struct bh_broker *broker)
{
    struct pollfd waits[WAIT_COUNT] = {
        [SIGNALS] = {broker->signals, POLLIN},
        [WORKERS] = {bh_wire_descriptor(broker->worker_socket), POLLIN},
        [CLIENTS] = {bh_wire_descriptor(broker->client_socket), POLLIN},
        [ADMISSION] = {broker->admission_socket ? bh_wire_descriptor(broker->admission_socket) : -1,
                       POLLIN},
    };
    for (advance(broker); broker->phase != BH_PHASE_DONE; advance(broker)) {
        wait_for_events(broker, waits);
        broker->now = bh_now();
        /* What a worker said before it died is taken in before its death. Any that is still on
         * its way is dropped, output and resume record together, and is made again. */
        if (waits[WORKERS].revents)
            broker->has_drained_workers =
                take_messages(broker, broker->worker_socket, bh_workers_take_message);
        if (waits[SIGNALS].revents)
            take_signals(broker);
        if (waits[CLIENTS].revents)
            take_messages(broker, broker->client_socket, bh_peers_take_message);
        if (waits[ADMISSION].revents)
            bh_admission_answer(broker->admission_socket, &broker->configuration);
    }

    int linger = LINGER_MS;
    zmq_setsockopt(broker->client_socket, ZMQ_LINGER, &linger, sizeof linger);
}
