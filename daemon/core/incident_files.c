/* Writes and expires incident files, in one folder for each user. A worker thread does the disk's
 * work, so a slow or full disk loses incidents and holds up nothing else. */
#include <dirent.h>
#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <linux/posix_acl.h>
#include <linux/posix_acl_xattr.h>
#include <malloc.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "common/ipc/incident.h"
#include "common/util/clock.h"
#include "daemon/core/core.h"
#include "daemon/core/log.h"

#define NAME_SIZE 64
#define TEMP_SUFFIX ".draft"
#define TEMP_STALE_NS (600 * NS_PER_S) /* A younger draft may be another daemon's. */
#define FILES_PER_USER 1000
#define SUMMARIES_PER_USER 20
#define FOLDER_FLAGS (O_RDONLY | O_DIRECTORY | O_CLOEXEC)

/* Opens the folder `name` in `parent`. If it is missing, makes it with exactly `mode`, whatever the
 * umask. Closes `parent`, and returns a descriptor or -errno. So that calls can be chained, a
 * negative `parent` is returned as the error. */
static int folder_enter(int parent, const char *name, mode_t mode, int flags)
{
    if (parent < 0)
        return parent;
    int err = mkdirat(parent, name, mode) < 0 ? errno : 0;
    int folder = openat(parent, name, FOLDER_FLAGS | flags);
    if (folder < 0)
        folder = err && err != EEXIST ? -err : -errno;
    else if (!err)
        fchmod(folder, mode);
    close(parent);
    return folder;
}

int state_dir_open(const char *state_dir)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s", state_dir);
    for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(path, 0755);
    }
    if (mkdir(path, 0755) == 0)
        chmod(path, 0755);
    else if (errno != EEXIST)
        return -errno;
    int folder = open(path, FOLDER_FLAGS);
    return folder < 0 ? -errno : folder;
}

static struct posix_acl_xattr_entry acl_entry(uint16_t tag, uint16_t rights, uint32_t id)
{
    return (struct posix_acl_xattr_entry){ htole16(tag), htole16(rights), htole32(id) };
}

/* The daemon may not chown() files, so an access list lets the user and the administrators read the
 * folder. They cannot write there. */
static bool folder_grant_access(int folder, uid_t uid, const struct config *config)
{
    const uint16_t read_only = ACL_READ | ACL_EXECUTE;
    const uint32_t nobody = (uint32_t)ACL_UNDEFINED_ID;
    struct {
        struct posix_acl_xattr_header header;
        struct posix_acl_xattr_entry entry[6];
    } acl = { .header = { htole32(POSIX_ACL_XATTR_VERSION) } };
    size_t count = 0;
    acl.entry[count++] = acl_entry(ACL_USER_OBJ, read_only | ACL_WRITE, nobody);
    acl.entry[count++] = acl_entry(ACL_USER, read_only, uid);
    acl.entry[count++] = acl_entry(ACL_GROUP_OBJ, 0, nobody);
    if (config->admin_group[0])
        acl.entry[count++] = acl_entry(ACL_GROUP, read_only, config->admin_gid);
    acl.entry[count++] = acl_entry(ACL_MASK, read_only, nobody);
    acl.entry[count++] = acl_entry(ACL_OTHER, 0, nobody);
    return fsetxattr(folder, "system.posix_acl_access", &acl,
                     sizeof acl.header + count * sizeof *acl.entry, 0) == 0;
}

static int temp_write(int folder, const char *name, const struct incident_file *file)
{
    int fd = openat(folder, name, O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, 0644);
    if (fd < 0)
        return -errno;
    fchmod(fd, 0644); /* The folder decides who may read. */
    int err = 0;
    for (size_t done = 0; done < file->size && !err;) {
        ssize_t written = write(fd, file->bytes + done, file->size - done);
        if (written >= 0)
            done += (size_t)written;
        else if (errno != EINTR)
            err = -errno;
    }
    if (!err && fsync(fd) < 0)
        err = -errno;
    close(fd);
    return err;
}

/* Writes the file whole or not at all. Returns 0 or -errno. Sets *is_private if the file system has
 * no way to let the user read the file. */
static int incident_folder_write(const struct config *config, const struct incident_file *file,
                                 bool *is_private)
{
    static const char *const suffixes[] = { [INCIDENT_OF_VERDICT] = INCIDENT_SUFFIX,
                                            [INCIDENT_OF_ENDING] = INCIDENT_ENDING_SUFFIX,
                                            [INCIDENT_OF_SUMMARY] = INCIDENT_SUMMARY_SUFFIX };
    char user[NAME_SIZE], name[NAME_SIZE], temp[NAME_SIZE];
    snprintf(user, sizeof user, "%u", file->uid);
    snprintf(name, sizeof name, "%" PRIu64 "%s", file->incarnation, suffixes[file->kind]);
    if (!file->bytes) {
        char path[PATH_MAX + 3 * NAME_SIZE];
        snprintf(path, sizeof path, "%s/" INCIDENT_FOLDER "/%s/%s", config->state_dir, user, name);
        unlink(path);
        return 0;
    }
    snprintf(temp, sizeof temp, "%" PRIu64 TEMP_SUFFIX, file->incarnation);
    int all = folder_enter(state_dir_open(config->state_dir), INCIDENT_FOLDER, 0755, O_NOFOLLOW);
    int folder = folder_enter(all, user, 0700, O_NOFOLLOW);
    if (folder < 0)
        return folder;
    *is_private =
        !folder_grant_access(folder, file->uid, config) && file->uid != geteuid() && file->uid;

    int err = 0;
    if (file->replaces || faccessat(folder, name, F_OK, 0) < 0) {
        err = temp_write(folder, temp, file);
        if (!err && renameat(folder, temp, folder, name) < 0)
            err = -errno;
        if (err)
            unlinkat(folder, temp, 0);
        else
            fsync(folder);
    }
    close(folder);
    return err;
}

struct stored_file {
    uint64_t written_ns;
    uint64_t size;
    bool is_summary;
    char name[NAME_SIZE];
};

/* Summaries come last, so that none pushes out an incident. */
static int newest_first(const void *left, const void *right)
{
    const struct stored_file *a = left;
    const struct stored_file *b = right;
    if (a->is_summary != b->is_summary)
        return a->is_summary ? 1 : -1;
    if (a->written_ns != b->written_ns)
        return a->written_ns > b->written_ns ? -1 : 1;
    return strcmp(b->name, a->name);
}

/* Lists the incidents, newest first, and removes stale drafts. The caller frees *files. */
static size_t files_list(DIR *folder, uint64_t now_ns, struct stored_file **files)
{
    size_t count = 0;
    for (struct dirent *entry; (entry = readdir(folder));) {
        struct stat about;
        const char *dot = strrchr(entry->d_name, '.');
        if (!dot || strlen(entry->d_name) >= NAME_SIZE ||
            fstatat(dirfd(folder), entry->d_name, &about, AT_SYMLINK_NOFOLLOW) < 0)
            continue;
        struct stored_file file = { .written_ns = (uint64_t)about.st_mtim.tv_sec * NS_PER_S +
                                                  (uint64_t)about.st_mtim.tv_nsec,
                                    .size = (uint64_t)about.st_size };
        if (strcmp(dot, TEMP_SUFFIX) == 0 && file.written_ns + TEMP_STALE_NS < now_ns)
            unlinkat(dirfd(folder), entry->d_name, 0);
        if (!incident_is_file_name(entry->d_name))
            continue;
        struct stored_file *longer = reallocarray(*files, count + 1, sizeof file);
        if (!longer)
            break;
        memcpy(file.name, entry->d_name, strlen(entry->d_name));
        file.is_summary = strstr(file.name, INCIDENT_SUMMARY_SUFFIX) != NULL;
        *files = longer;
        longer[count++] = file;
    }
    if (count)
        qsort(*files, count, sizeof **files, newest_first);
    return count;
}

/* Removes a user's incidents that are too old or too many. Lowers *next_ns to the time that is left
 * until the next of the remaining files is too old. */
static void user_sweep(DIR *folder, const struct config_incidents *keep, uint64_t *next_ns)
{
    uint64_t now_ns = clock_wall_ns();
    struct stored_file *files = NULL;
    size_t count = files_list(folder, now_ns, &files);
    uint64_t bytes = 0;
    for (size_t i = 0, summaries = 0; i < count; i++) {
        uint64_t expires_ns = files[i].written_ns + keep->keep_for_ms * NS_PER_MS;
        bytes += files[i].size;
        summaries += files[i].is_summary;
        if (expires_ns <= now_ns || i >= FILES_PER_USER || summaries > SUMMARIES_PER_USER ||
            (i > 0 && bytes > keep->bytes_per_user))
            unlinkat(dirfd(folder), files[i].name, 0);
        else
            *next_ns = MIN(*next_ns, expires_ns - now_ns);
    }
    free(files);
}

static DIR *listing_open(int parent, const char *name)
{
    int fd = openat(parent, name, FOLDER_FLAGS | O_NOFOLLOW);
    DIR *listing = fd < 0 ? NULL : fdopendir(fd);
    if (fd >= 0 && !listing)
        close(fd);
    return listing;
}

/* Removes every user's incidents that are too old or too many. Returns the milliseconds until the
 * next file is too old, or 0 if no file is left. */
static uint64_t incident_folder_sweep(const struct config *config)
{
    char path[PATH_MAX + sizeof INCIDENT_FOLDER + 1];
    snprintf(path, sizeof path, "%s/" INCIDENT_FOLDER, config->state_dir);
    DIR *all = listing_open(AT_FDCWD, path);
    if (!all)
        return 0;
    uint64_t next_ns = UINT64_MAX;
    for (struct dirent *entry; (entry = readdir(all));) {
        DIR *folder = entry->d_name[0] == '.' ? NULL : listing_open(dirfd(all), entry->d_name);
        if (folder) {
            user_sweep(folder, &config->incidents, &next_ns);
            closedir(folder);
        }
    }
    closedir(all);
    return next_ns == UINT64_MAX ? 0 : next_ns / NS_PER_MS + 1;
}

#define WAITING_BYTES_PER_USER (16U << 20)
#define WAITING_BYTES_EXTRA (4U << 10) /* Charged for each queued incident, besides its size. */

struct incident_job {
    STAILQ_ENTRY(incident_job) link;
    struct incident_file file;
    int err;
    bool is_private;
};

static void batch_take(struct incident_writer *writer)
{
    writer->settings = *writer->config;
    STAILQ_CONCAT(&writer->batch, &writer->waiting);
}

static void batch_write(uv_work_t *work)
{
    struct incident_writer *writer = work->data;
    for (struct incident_job *job = STAILQ_FIRST(&writer->batch); job; job = STAILQ_NEXT(job, link))
        job->err = incident_folder_write(&writer->settings, &job->file, &job->is_private);
    writer->next_expiry_ms = incident_folder_sweep(&writer->settings);
    uv_sem_post(&writer->done);
}

static void batch_end(struct incident_writer *writer)
{
    uv_sem_wait(&writer->done);
    for (struct incident_job *job; (job = STAILQ_FIRST(&writer->batch));) {
        STAILQ_REMOVE_HEAD(&writer->batch, link);
        if (job->err)
            log_error("uid %u: cannot write an incident to %s: %s; make room there, or choose "
                      "another state_dir",
                      job->file.uid, writer->settings.state_dir, strerror(-job->err));
        if (job->is_private && !writer->has_warned_of_privacy)
            log_error("users cannot read their incidents in %s; choose a state_dir on a file "
                      "system with POSIX access lists",
                      writer->settings.state_dir);
        writer->has_warned_of_privacy |= job->is_private;
        free(job->file.bytes);
        free(job);
    }
    writer->is_busy = false;
}

static void on_written(uv_work_t *work, int status);

static void batch_start(struct incident_writer *writer)
{
    if (writer->is_busy)
        return;
    writer->is_busy = true;
    batch_take(writer);
    uv_queue_work(writer->expiry.loop, &writer->work, batch_write, on_written);
}

static void on_expiry(uv_timer_t *timer)
{
    batch_start(timer->data);
}

static void on_written(uv_work_t *work, int status)
{
    (void)status;
    struct incident_writer *writer = work->data;
    batch_end(writer);
    if (writer->next_expiry_ms)
        uv_timer_start(&writer->expiry, on_expiry, writer->next_expiry_ms, 0);
    if (!STAILQ_EMPTY(&writer->waiting))
        batch_start(writer);
}

void incident_writer_init(struct incident_writer *writer, uv_loop_t *loop,
                          const struct config *config)
{
    *writer =
        (struct incident_writer){ .config = config, .expiry.data = writer, .work.data = writer };
    STAILQ_INIT(&writer->waiting);
    STAILQ_INIT(&writer->batch);
    mallopt(M_ARENA_MAX, 1); /* Without this, each worker thread would keep a heap. */
    uv_sem_init(&writer->done, 0);
    uv_timer_init(loop, &writer->expiry);

    /* An empty batch expires old incidents. It is skipped if there is no incident folder, since it
     * would start libuv's worker threads for nothing. */
    char path[PATH_MAX + sizeof INCIDENT_FOLDER + 1];
    snprintf(path, sizeof path, "%s/" INCIDENT_FOLDER, config->state_dir);
    if (config->state_dir[0] && access(path, F_OK) == 0)
        batch_start(writer);
}

bool incident_writer_has_room(const struct incident_writer *writer, uid_t uid)
{
    if (!writer->config->state_dir[0])
        return false;
    size_t bytes = 0;
    for (const struct incident_job *job = STAILQ_FIRST(&writer->waiting); job;
         job = STAILQ_NEXT(job, link))
        bytes += job->file.uid == uid ? WAITING_BYTES_EXTRA + job->file.size : 0;
    if (bytes >= WAITING_BYTES_PER_USER)
        log_error("uid %u: an incident is not kept, since the disk of %s is too far behind", uid,
                  writer->config->state_dir);
    return bytes < WAITING_BYTES_PER_USER;
}

void incident_writer_add(struct incident_writer *writer, struct incident_file file)
{
    if (!writer->config->state_dir[0]) {
        free(file.bytes);
        return;
    }
    struct incident_job *job =
        file.bytes || file.kind != INCIDENT_OF_VERDICT ? malloc(sizeof *job) : NULL;
    if (!job) {
        log_error("uid %u: an incident is not kept, for lack of memory", file.uid);
        free(file.bytes);
        return;
    }
    *job = (struct incident_job){ .file = file };
    STAILQ_INSERT_TAIL(&writer->waiting, job, link);
    batch_start(writer);
}

void incident_writer_finish(struct incident_writer *writer)
{
    if (writer->is_busy)
        batch_end(writer);
    if (STAILQ_EMPTY(&writer->waiting))
        return;
    batch_take(writer);
    batch_write(&writer->work);
    batch_end(writer);
}
