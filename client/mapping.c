#include "client/mapping.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct mapping *mappings;

static void lock_take(void)
{
    pthread_mutex_lock(&lock);
}

static void lock_give(void)
{
    pthread_mutex_unlock(&lock);
}

/* A forked worker must not keep the segments alive. */
static void mappings_forget(void)
{
    while (mappings) {
        struct mapping *mapping = mappings;
        mappings = mapping->next;
        segment_destroy(&mapping->segment);
        free(mapping);
    }
    lock_give();
}

__attribute__((constructor)) static void mappings_init(void)
{
    pthread_atfork(lock_take, lock_give, mappings_forget);
}

static int mapping_add(int fd, ino_t inode, const struct segment_shape *shape, struct mapping **out)
{
    struct mapping *mapping = malloc(sizeof *mapping);
    if (!mapping)
        return -ENOMEM;
    *mapping = (struct mapping){ .inode = inode, .users = 1, .next = mappings };
    int err = segment_adopt(&mapping->segment, fd, shape);
    if (err) {
        free(mapping);
        return err;
    }
    *out = mappings = mapping;
    return 0;
}

int mapping_acquire(int fd, const struct segment_shape *shape, struct mapping **out)
{
    struct stat file;
    if (fstat(fd, &file) < 0) {
        close(fd);
        return -EPROTO;
    }
    lock_take();
    struct mapping *known = mappings;
    while (known && (known->inode != file.st_ino || known->segment.shape.ranks != shape->ranks ||
                     known->segment.shape.channels != shape->channels))
        known = known->next;
    int err = 0;
    if (known) {
        known->users++;
        *out = known;
    } else {
        err = mapping_add(fd, file.st_ino, shape, out);
    }
    lock_give();
    if (known || err)
        close(fd);
    return err;
}

void mapping_retain(struct mapping *mapping)
{
    lock_take();
    mapping->users++;
    lock_give();
}

void mapping_release(struct mapping *mapping)
{
    lock_take();
    if (--mapping->users == 0) {
        struct mapping **link = &mappings;
        while (*link != mapping)
            link = &(*link)->next;
        *link = mapping->next;
        segment_destroy(&mapping->segment);
        free(mapping);
    }
    lock_give();
}
