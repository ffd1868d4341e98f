/* The native socket's name, and the file that a killed broker leaves under it. */
#pragma once

#include <stdbool.h>
#include <sys/socket.h>
#include <sys/un.h>

enum {
    BH_SOCKET_PATH_BYTES = sizeof((struct sockaddr_un){0}.sun_path)
};

/* Where the broker of an HTTP port listens by default. */
void bh_socket_path_default(int port, char path[BH_SOCKET_PATH_BYTES]);
/* Whether it lies in the folder of those, which is for this user alone. */
bool bh_socket_path_is_in_default_folder(const char *path);

/* As in ZeroMQ, a leading @ makes the name abstract. Returns the address's size, or 0 if the path
 * is too long. */
socklen_t bh_socket_path_address(const char *path, struct sockaddr_un *address);

/* Whether it is a socket on which nobody listens. */
bool bh_socket_path_is_stale(const char *path);

/* Programs take turns from their look at a path to removing it or listening on it. The folder
 * itself is the lock, which leaves no file behind; closing it unlocks. None of ours holds it for
 * long, so this gives up after a second. */
bool bh_socket_path_lock_folder(int folder);

/* Safe even while a new broker starts on the same path. */
void bh_socket_path_remove_if_stale(const char *path);
