#include "common/ipc/store_file.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "common/ipc/incident.h"

#define BYTES_MOST 65536
#define STALE_S (10L * STORE_FILE_RENEW_S) /* The hosts' clocks may differ. */
#define REMOVE_AFTER_S (30L * 24 * 3600)   /* A job may be suspended for long. */

bool store_files_folder(char path[PATH_MAX])
{
    char state[PATH_MAX];
    return incident_user_state(state) && snprintf(path, PATH_MAX, "%s/stores", state) < PATH_MAX;
}

/* The caller frees the message. */
static Muster__StoreFile *file_read(const char *path)
{
    uint8_t bytes[BYTES_MOST];
    struct stat about;
    ssize_t size = 0;
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    if (fd < 0)
        return NULL;
    if (fstat(fd, &about) == 0 && about.st_uid == geteuid() &&
        !(about.st_mode & (S_IRWXG | S_IRWXO))) {
        if (time(NULL) - about.st_mtime < STALE_S)
            size = read(fd, bytes, sizeof bytes);
        else if (time(NULL) - about.st_mtime > REMOVE_AFTER_S)
            unlink(path);
    }
    close(fd);
    return size > 0 ? muster__store_file__unpack(NULL, (size_t)size, bytes) : NULL;
}

void store_files_visit(store_file_fn *visit, void *context)
{
    char folder[PATH_MAX], path[PATH_MAX];
    /* Opening the folder also makes NFS ask its server, which a look for one name would not. */
    DIR *listing = store_files_folder(folder) ? opendir(folder) : NULL;
    for (const struct dirent *entry; listing && (entry = readdir(listing));) {
        if (entry->d_name[0] == '.' ||
            snprintf(path, sizeof path, "%s/%s", folder, entry->d_name) >= PATH_MAX)
            continue;
        Muster__StoreFile *file = file_read(path);
        if (file && file->n_names)
            visit(context, path, file);
        muster__store_file__free_unpacked(file, NULL);
    }
    if (listing)
        closedir(listing);
}
