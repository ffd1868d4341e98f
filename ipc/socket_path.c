/* Tells a dead broker's socket from a live one's by connecting, since a new file may well get the
 * old one's inode. */
#include "ipc/socket_path.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/memory.h"

enum {
    LOCK_ATTEMPTS = 100,
    LOCK_PAUSE_MICROSECONDS = 10000,
};

/* After su, in containers and under WSL, the variable often names a folder that is missing or is
 * another user's. That is no reason to refuse to serve. */
static bool is_usable(const char *folder)
{
    size_t room = BH_SOCKET_PATH_BYTES - sizeof "/bulkhead/65535.sock";
    return folder && folder[0] == '/' && strlen(folder) <= room && access(folder, W_OK | X_OK) == 0;
}

void bh_socket_path_default(int port, char path[BH_SOCKET_PATH_BYTES])
{
    const char *folder = getenv("XDG_RUNTIME_DIR");
    if (is_usable(folder))
        snprintf(path, BH_SOCKET_PATH_BYTES, "%s/bulkhead/%d.sock", folder, port);
    else
        snprintf(path, BH_SOCKET_PATH_BYTES, "/tmp/bulkhead-%u/%d.sock", geteuid(), port);
}

bool bh_socket_path_is_in_default_folder(const char *path)
{
    char usual[BH_SOCKET_PATH_BYTES];
    bh_socket_path_default(0, usual);
    return strncmp(path, usual, strlen(usual) - strlen("0.sock")) == 0;
}

socklen_t bh_socket_path_address(const char *path, struct sockaddr_un *address)
{
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    size_t size = strlen(path);
    if (size >= sizeof address->sun_path)
        return 0;
    memcpy(address->sun_path, path, size);
    if (path[0] == '@')
        address->sun_path[0] = '\0';
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + size);
}

bool bh_socket_path_is_stale(const char *path)
{
    struct stat status;
    if (lstat(path, &status) != 0 || !S_ISSOCK(status.st_mode))
        return false;
    int probe = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (probe < 0)
        return false;
    struct sockaddr_un address;
    socklen_t size = bh_socket_path_address(path, &address);
    bool is_stale = connect(probe, (struct sockaddr *)&address, size) != 0 && errno == ECONNREFUSED;
    close(probe);
    return is_stale;
}

bool bh_socket_path_lock_folder(int folder)
{
    for (int attempt = 0; attempt < LOCK_ATTEMPTS; attempt++) {
        if (flock(folder, LOCK_EX | LOCK_NB) == 0)
            return true;
        if (errno != EWOULDBLOCK)
            break;
        usleep(LOCK_PAUSE_MICROSECONDS);
    }
    return false;
}

void bh_socket_path_remove_if_stale(const char *path)
{
    char *copy = bh_duplicate(path);
    int folder = open(dirname(copy), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    free(copy);
    if (folder < 0)
        return;
    if (bh_socket_path_lock_folder(folder) && bh_socket_path_is_stale(path))
        unlink(path);
    close(folder);
}
