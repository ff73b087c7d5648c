/* Store files. A job's first host writes one into the user's state folder, which the hosts share,
 * to tell the others where its private store is. Only the user can read it, since it has the
 * password.
 */
#ifndef COMMON_IPC_STORE_FILE_H
#define COMMON_IPC_STORE_FILE_H

#include <limits.h>
#include <stdbool.h>

#include "proto/muster.pb-c.h"

/* The writer renews the file's time this often. A file that is much older was left by a kill. */
#define STORE_FILE_RENEW_S 30

#define STORE_ENDED "the job's first host has ended its store, since its command has ended"
#define STORE_INSTALL_LINE "conda install -c conda-forge valkey-server"

/* False if the user has no home. */
bool store_files_folder(char path[PATH_MAX]);

/* Calls visit() for each file that is the user's alone and still in use, and removes very old ones.
 */
typedef void store_file_fn(void *context, const char *path, const Muster__StoreFile *file);
void store_files_visit(store_file_fn *visit, void *context);

#endif
