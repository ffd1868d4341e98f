/* `bulkhead keygen`: makes a pair of CURVE keys, as two certificate files (ipc/keys.h). */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include <zmq.h>

#include "base/memory.h"
#include "ipc/keys.h"
#include "tools/command/command.h"
#include "tools/command/flags/arguments.h"

const struct bh_syntax bh_keygen_syntax = {
    "keygen",
    "NAME",
    "Makes a pair of keys for --tcp, and prints the names of its files. NAME.key_secret stays with "
    "its owner, and NAME.key goes to the other side. No file is replaced.",
    {"Flags"},
    .takes_words = true,
};

static bool write_certificate(const char *path, const struct bh_key *public_key,
                              const struct bh_key *secret_key, struct bh_error *error)
{
    int file = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, secret_key ? 0600 : 0644);
    if (file < 0 && errno == EEXIST)
        return bh_fail(error, BH_ERROR_INVALID, "%s exists; remove it, or give another name", path);
    if (file < 0)
        return bh_fail_errno(error, "cannot make %s", path);
    bool good = dprintf(file,
                        "# A ZeroMQ CURVE certificate. %s\nmetadata\n    version = \"1\"\n"
                        "curve\n    public-key = \"%s\"\n",
                        secret_key ? "Keep it secret." : "It is public.", public_key->text) > 0 &&
                (!secret_key || dprintf(file, "    secret-key = \"%s\"\n", secret_key->text) > 0);
    if (close(file) == 0 && good)
        return true;
    bh_fail_errno(error, "cannot write %s", path);
    unlink(path);
    return false;
}

static bool make_keys(const json_t *words, struct bh_error *error)
{
    if (json_array_size(words) != 1)
        return bh_fail(error, BH_ERROR_INVALID, "give one name, as in `bulkhead keygen server`");
    struct bh_key public_key;
    struct bh_key secret_key;
    if (zmq_curve_keypair(public_key.text, secret_key.text) != 0)
        return bh_fail(error, BH_ERROR_UNSUPPORTED, "this libzmq was built without CURVE");

    char *public_path = bh_format("%s.key", json_string_value(json_array_get(words, 0)));
    char *secret_path = bh_format("%s_secret", public_path);
    bool has_public = write_certificate(public_path, &public_key, NULL, error);
    bool good = has_public && write_certificate(secret_path, &public_key, &secret_key, error);
    if (good)
        printf("%s\n%s\n", public_path, secret_path);
    else if (has_public)
        unlink(public_path);
    free(public_path);
    free(secret_path);
    return good;
}

int bh_command_keygen(int argc, char **argv)
{
    struct bh_error error;
    struct bh_arguments arguments;
    bool good = bh_arguments_parse(&arguments, &bh_keygen_syntax, argc, argv, &error) &&
                make_keys(arguments.words, &error);
    bh_arguments_release(&arguments);
    return good ? EXIT_SUCCESS : bh_command_fail(&error);
}
