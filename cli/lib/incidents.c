/* Reading incident files. Each file that cannot be read gets a line on stderr. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/lib/analysis.h"
#include "common/ipc/incident.h"

/* Reads until end of file instead of asking for the size, so that the path may be a pipe. Returns 0
 * or an errno. The caller frees *bytes. */
static int file_read_all(const char *path, uint8_t **bytes, size_t *size)
{
    FILE *file = fopen(path, "re");
    if (!file)
        return errno;
    for (size_t room = 1U << 16; *size <= INCIDENT_BYTES_MAX; room *= 2) {
        *bytes = allocated(realloc(*bytes, room));
        *size += fread(*bytes + *size, 1, room - *size, file);
        if (*size < room)
            break;
    }
    int err = ferror(file) ? errno : 0;
    fclose(file);
    return err;
}

static bool incident_is_valid(const Muster__Incident *incident)
{
    if (incident->watched_job)
        return job_part_is_valid(incident->watched_job);
    for (size_t i = 0; i < incident->n_related; i++)
        if (!barrier_is_valid(incident->related[i]))
            return false;
    return barrier_is_valid(incident->barrier) && incident->barrier->verdict;
}

/* Prints an error and returns NULL if the file is not a valid incident. With may_be_gone, a missing
 * file prints nothing: the daemon may have removed it since the folder was listed. */
static Muster__Incident *incident_read(const char *path, bool may_be_gone)
{
    uint8_t *bytes = NULL;
    size_t size = 0;
    const char *error = NULL;
    int err = file_read_all(path, &bytes, &size);
    Muster__Incident *incident = err ? NULL : incident_unpack(bytes, size, &error);
    free(bytes);
    if (incident && incident_is_valid(incident))
        return incident;
    if (!err)
        print_stderr("%s %s", path, error ? error : "contradicts itself");
    else if (err != ENOENT || !may_be_gone)
        print_stderr("cannot read %s: %s", path, strerror(err));
    muster__incident__free_unpacked(incident, NULL);
    return NULL;
}

static void incident_keep(struct incidents *incidents, Muster__Incident *message, const char *path)
{
    struct incident **list = message->watched_job ? &incidents->watched : &incidents->all;
    size_t *count = message->watched_job ? &incidents->watched_count : &incidents->count;
    *list = reallocate(*list, *count + 1, sizeof **list);
    (*list)[(*count)++] = (struct incident){ message, allocated(strdup(path)) };
}

static bool incident_is_wanted(const Muster__Incident *incident, const char *wanted)
{
    const Muster__WatchedJob *job = incident->watched_job;
    return job ? job_is_wanted(wanted, job->job, job->slurm_job)
               : job_is_wanted(wanted, incident->barrier->job, incident->barrier->slurm_job);
}

bool incidents_add_file(struct incidents *incidents, const char *path)
{
    Muster__Incident *incident = incident_read(path, false);
    if (incident)
        incident_keep(incidents, incident, path);
    return incident;
}

/* Returns false if the path is not a regular file, since reading a FIFO or a device could block.
 * Also returns false if the file's first bytes show that it belongs to another job. */
static bool is_worth_reading(const char *path, const char *job)
{
    uint8_t start[INCIDENT_START_BYTES];
    struct stat about;
    if (stat(path, &about) == 0 && !S_ISREG(about.st_mode)) {
        print_stderr("%s is no plain file, so it is no incident", path);
        return false;
    }
    bool may_be_of_slurm = !job[strspn(job, "0123456789_")]; /* The start does not show that. */
    int fd = !may_be_of_slurm ? open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK) : -1;
    if (fd < 0)
        return true;
    ssize_t size = read(fd, start, sizeof start);
    close(fd);
    return size < 0 || !incident_is_of_other_job(start, (size_t)size, job);
}

static void incidents_add_user(struct incidents *incidents, const char *folder, const char *job)
{
    DIR *listing = opendir(folder); /* Fails for other users' folders. */
    if (!listing)
        return;
    for (struct dirent *entry; (entry = readdir(listing));) {
        char path[PATH_MAX];
        if (!incident_is_file_name(entry->d_name) ||
            snprintf(path, sizeof path, "%s/%s", folder, entry->d_name) >= PATH_MAX ||
            !is_worth_reading(path, job))
            continue;
        Muster__Incident *incident = incident_read(path, true);
        if (incident && incident_is_wanted(incident, job))
            incident_keep(incidents, incident, path);
        else
            muster__incident__free_unpacked(incident, NULL);
    }
    closedir(listing);
}

void incidents_add_state(struct incidents *incidents, const char *state_dir, const char *job)
{
    char all[PATH_MAX], user[PATH_MAX];
    snprintf(all, sizeof all, "%s/" INCIDENT_FOLDER, state_dir);
    DIR *listing = opendir(all);
    if (!listing) {
        if (errno != ENOENT)
            print_stderr("cannot read the incidents in %s: %s", all, strerror(errno));
        return;
    }
    for (struct dirent *entry; (entry = readdir(listing));)
        if (entry->d_name[0] != '.' &&
            snprintf(user, sizeof user, "%s/%s", all, entry->d_name) < PATH_MAX)
            incidents_add_user(incidents, user, job);
    closedir(listing);
}

static void list_free(struct incident *list, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        muster__incident__free_unpacked(list[i].message, NULL);
        free(list[i].path);
    }
    free(list);
}

void incidents_free(struct incidents *incidents)
{
    list_free(incidents->all, incidents->count);
    list_free(incidents->watched, incidents->watched_count);
}
