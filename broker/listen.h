/* The sockets that the broker listens on. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

#include "broker/configuration.h"

/* A TCP socket for the gateway, or -1. A *port of 0 becomes the one that was given. */
BH_MUST_USE int bh_listen_http(const char *host, int *port, struct bh_error *error);

/* A socket's file, known by its inode so that another server's is never removed. */
struct bh_socket_file {
    char *path;
    dev_t device;
    ino_t inode;
};

/* The ROUTER for clients, which only the owner can reach, and `group` unless that is NULL. It takes
 * the place of a socket that a dead broker left at file->path, and of nothing else. */
BH_MUST_USE void *bh_listen_clients(void *context, struct bh_socket_file *file, const char *group,
                                    struct bh_error *error);
void bh_socket_file_remove(const struct bh_socket_file *file);

/* Gives the clients' ROUTER a second name, which needs no file. Release it with free(). */
BH_MUST_USE char *bh_listen_gateway(void *clients, struct bh_error *error);

/* Gives it a TCP address too. This comes last, since CURVE then holds for every further name. */
BH_MUST_USE bool bh_listen_tcp(void *clients, const struct bh_configuration *configuration,
                               int *port, struct bh_error *error);

/* The ROUTER for workers. Release *endpoint with free(). */
BH_MUST_USE void *bh_listen_workers(void *context, char **endpoint, struct bh_error *error);
