#include "cli/scratch.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/print.h"

#define TEMP_DIR_PATTERN "/muster-XXXXXX"

bool temp_dir_create(char folder[TEMP_DIR_SIZE])
{
    const char *parent = getenv("TMPDIR");
    if (!parent || parent[0] != '/' || strlen(parent) + sizeof TEMP_DIR_PATTERN > TEMP_DIR_SIZE)
        parent = "/tmp";
    snprintf(folder, TEMP_DIR_SIZE, "%s" TEMP_DIR_PATTERN, parent);
    if (mkdtemp(folder))
        return true;
    print_error("cannot make a folder in %s: %s; set TMPDIR to another", parent, strerror(errno));
    return false;
}

static int remove_entry(const char *path, const struct stat *about, int kind, struct FTW *place)
{
    (void)about, (void)kind, (void)place;
    remove(path);
    return 0;
}

void temp_dir_remove(const char *folder)
{
    nftw(folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

char *file_read_start(int fd, char *text, size_t size)
{
    ssize_t length = fd < 0 ? 0 : pread(fd, text, size - 1, 0);
    text[length < 0 ? 0 : length] = '\0';
    return text;
}

char *path_read_start(const char *path, char *text, size_t size)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    file_read_start(fd, text, size);
    if (fd >= 0)
        close(fd);
    return text;
}

char *first_line(char *text)
{
    text[strcspn(text, "\n")] = '\0';
    return text;
}
