/* The flags of the server as a whole: where it listens, its limits, and the models that it keeps.
 */
#include <stdint.h>

#include "base/check.h"
#include "tools/command/flags/convert.h"
#include "tools/command/flags/tables.h"

#define SECONDS(least) "SECONDS", BH_NUMBER(least, 1e9)

static const struct bh_flag network[] = {
    {"--host", "ADDRESS", BH_FLAG_TEXT, .target = "broker.host", .initial = "127.0.0.1",
     .variables = "LLAMA_ARG_HOST", .convert = bh_convert_host,
     .help = "Where HTTP is served. 0.0.0.0 opens it to other machines."},
    {"--port", "N", BH_INTEGER(-1, 65535), .target = "broker.port", .initial = "8080",
     .variables = "LLAMA_ARG_PORT",
     .help = "The HTTP port. 0 takes a free one, which the log names; -1 serves only --socket."},
    {"--socket", "PATH", BH_FLAG_TEXT, .target = "broker.socket",
     .help = "The native socket. Without it, bulkhead/PORT.sock under XDG_RUNTIME_DIR."},
    {"--socket-group", "GROUP", BH_FLAG_TEXT, .target = "broker.socket_group",
     .help = "This group's members may use --socket too, for all but reloading."},
    {"--tcp", "HOST:PORT", BH_FLAG_TEXT, .target = "broker.tcp",
     .help = "The native protocol over TCP, encrypted with CURVE. It needs the next two."},
    {"--tcp-key", "FILE", BH_FLAG_TEXT, .target = "broker.tcp_key_file",
     .help = "This side's secret key: a NAME.key_secret from `bulkhead keygen`."},
    {"--tcp-allowed-keys", "FILE", BH_FLAG_FILE, .target = "broker.tcp_allowed_keys",
     .convert = bh_convert_public_keys, .adds = true,
     .help =
         "The clients to admit: their NAME.key files, joined into one. A reload reads it again."},
    {"--api-key", "KEY,...", BH_FLAG_LIST, .target = "gateway.api_keys",
     .variables = "LLAMA_API_KEY LLAMA_ARG_API_KEY", .convert = bh_convert_keys, .secret = true,
     .help = "HTTP clients must send one of these keys."},
    {"--api-key-file", "FILE", BH_FLAG_FILE, .target = "gateway.api_keys",
     .variables = "LLAMA_ARG_API_KEY_FILE", .convert = bh_convert_key_lines, .adds = true,
     .secret = true,
     .help = "More keys, one on each line. A line that starts with # is a comment."},
    {"--ssl-key-file", "FILE", BH_FLAG_TEXT, .target = "gateway.tls_key_file",
     .variables = "LLAMA_ARG_SSL_KEY_FILE", .help = "Serves HTTPS with this private key (PEM)."},
    {"--ssl-cert-file", "FILE", BH_FLAG_TEXT, .target = "gateway.tls_certificate_file",
     .variables = "LLAMA_ARG_SSL_CERT_FILE", .help = "That key's certificate (PEM)."},
    {"--cors-origins --cors", "ORIGIN,...", BH_FLAG_LIST, .target = "gateway.cors_origins",
     .initial = "", .variables = "LLAMA_ARG_CORS_ORIGINS",
     .help = "The web pages that may call the server, such as https://chat.example.com, or `*` for "
             "all."},
    {"--allowed-hosts", "NAME,...", BH_FLAG_LIST, .target = "gateway.allowed_hosts", .initial = "",
     .help = "More names that the Host header may hold while the server listens on loopback, as "
             "behind a proxy."},
    {"--api-prefix", "PATH", BH_FLAG_TEXT, .target = "gateway.api_prefix", .initial = "",
     .variables = "LLAMA_ARG_API_PREFIX", .convert = bh_convert_route_prefix,
     .help = "Goes before every route."},
    {"--slots", .negations = "--no-slots", .target = "gateway.slots_route", .initial = "on",
     .variables = "LLAMA_ARG_ENDPOINT_SLOTS", .help = "Serves /slots."},
    {"--metrics", .target = "gateway.metrics_route", .variables = "LLAMA_ARG_ENDPOINT_METRICS",
     .help = "Serves /metrics, for Prometheus."},
    {"--ui --webui", .negations = "--no-ui --no-webui", .target = "gateway.serves_page",
     .initial = "on", .variables = "LLAMA_ARG_UI LLAMA_ARG_WEBUI",
     .help = "Serves the web page at /."},
    {"--ui-config --webui-config", "JSON", BH_FLAG_TEXT, .target = "gateway.page_settings",
     .initial = "{}", .variables = "LLAMA_ARG_UI_CONFIG LLAMA_ARG_WEBUI_CONFIG",
     .convert = bh_convert_json_object,
     .help = "The page's settings until a visitor changes them, such as `systemMessage`, `theme` "
             "and `temperature`."},
    {"--ui-config-file --webui-config-file", "FILE", BH_FLAG_FILE,
     .target = "gateway.page_settings",
     .variables = "LLAMA_ARG_UI_CONFIG_FILE LLAMA_ARG_WEBUI_CONFIG_FILE",
     .convert = bh_convert_json_object, .help = "The same, from a file."},
    {"--path", "FOLDER", BH_FLAG_TEXT, .target = "gateway.page_folder",
     .variables = "LLAMA_ARG_STATIC_PATH",
     .help = "Serves this folder's files in place of the page. They need no API key."},
    {"--sse-ping-interval", SECONDS(-1), .target = "gateway.keepalive_interval", .initial = "15",
     .variables = "LLAMA_ARG_SSE_PING_INTERVAL", .convert = bh_convert_never,
     .help = "A stream that is silent this long gets a comment, which keeps proxies from closing "
             "it. 0 sends none."},
    {"-to --timeout", SECONDS(0.001), .target = "broker.read_timeout", .initial = "600",
     .variables = "LLAMA_ARG_TIMEOUT",
     .help = "How long a client may stall in sending its request or reading its reply."},
    {"--max-request-size", "MIB", BH_INTEGER(1, 2047), .target = "broker.max_request_bytes",
     .initial = "64", .convert = bh_convert_mebibytes, .help = "A larger request is refused."},
    {"--max-waiting", "N", BH_INTEGER(1, INT32_MAX), .target = "broker.max_waiting",
     .initial = "4096", .help = "With this many requests waiting, the next gets a 429."},
    {"--max-waiting-size", "MIB", BH_INTEGER(1, INT32_MAX), .target = "broker.max_waiting_bytes",
     .initial = "1024", .convert = bh_convert_mebibytes,
     .help = "The same limit on the size of all that wait."},
};
const struct bh_flag_table bh_network_flags = {"Network and limits", network, BH_COUNT(network)};

static const struct bh_flag supervision[] = {
    {"--hang-timeout", SECONDS(0.001), .target = "broker.hang_timeout", .initial = "60",
     .help = "A worker that has work but makes no progress for this long is replaced."},
    {"--drain-timeout", SECONDS(0), .target = "broker.drain_timeout", .initial = "30",
     .help = "How long open requests may take to finish after SIGTERM."},
    {"--drain-delay", SECONDS(0), .target = "broker.drain_delay", .initial = "0",
     .help = "Before that, new requests are still served for this long while /health gives 503, so "
             "that a load balancer can turn away first."},
    {"-lv --verbosity --log-verbosity", "N", BH_INTEGER(INT32_MIN, INT32_MAX),
     .target = "broker.log_level", .initial = "3",
     .variables = "LLAMA_LOG_VERBOSITY LLAMA_ARG_LOG_VERBOSITY", .convert = bh_convert_verbosity,
     .help = "1 logs errors, 2 adds warnings, 3 events, and 4 details, prompts among them."},
    {"-v --verbose --log-verbose", .target = "broker.log_level", .convert = bh_convert_verbose,
     .help = "The same as -lv 4."},
    {"--log-disable", .target = "broker.log_level", .convert = bh_convert_quiet,
     .help = "The same as -lv 1."},
    {"--log-format", "text|json", BH_FLAG_CHOICE, .target = "process.log_format", .initial = "text",
     .help = "With json, every process writes each line of the log as a JSON object."},
    {"--log-timestamps", .negations = "--no-log-timestamps", .target = "process.log_timestamps",
     .variables = "LLAMA_LOG_TIMESTAMPS LLAMA_ARG_LOG_TIMESTAMPS",
     .help = "Starts each line of text with the time, in UTC."},
    {"--log-file", "FILE", BH_FLAG_TEXT, .target = "process.log_file",
     .variables = "LLAMA_LOG_FILE LLAMA_ARG_LOG_FILE",
     .help = "Appends the server's log to this file in place of stderr."},
};
const struct bh_flag_table bh_supervision_flags = {"Supervision and log", supervision,
                                                   BH_COUNT(supervision)};

static const struct bh_flag catalog[] = {
    {"--models-preset", "FILE", BH_FLAG_TEXT, .target = "catalog.preset",
     .variables = "LLAMA_ARG_MODELS_PRESET",
     .help = "An INI file with a section of flags for each model."},
    {"--models-dir", "FOLDER", BH_FLAG_TEXT, .target = "catalog.folder",
     .variables = "LLAMA_ARG_MODELS_DIR",
     .help = "Serves each GGUF file in the folder, and each folder in it that holds a model."},
    {"--models-max", "N", BH_INTEGER(0, INT32_MAX), .target = "broker.models_max", .initial = "4",
     .variables = "LLAMA_ARG_MODELS_MAX",
     .help = "The most models that are loaded at once; an idle one makes room. 0 for no limit."},
    {"--models-autoload", .negations = "--no-models-autoload", .target = "catalog.load_on_use",
     .initial = "on", .variables = "LLAMA_ARG_MODELS_AUTOLOAD",
     .help = "Loads the models of a preset or a folder on first use. Turned off, all are loaded at "
             "the start."},
    {"--load-on-startup", .negations = "--no-load-on-startup", .target = "input.load_at_start",
     .help = "Decides that for one model, as a key in its section."},
    {"--sleep-idle-seconds", SECONDS(-1), .target = "model.idle_unload", .initial = "-1",
     .convert = bh_convert_never,
     .help = "Unloads a model that had no request for this long, until its next one. -1: never."},
};
const struct bh_flag_table bh_catalog_flags = {"Several models", catalog, BH_COUNT(catalog)};
