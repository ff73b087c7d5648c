#include "cli/scratch.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/print.h"

#define PATTERN "/muster-XXXXXX"

bool scratch_create(char folder[SCRATCH_FOLDER_SIZE])
{
    const char *parent = getenv("TMPDIR");
    if (!parent || parent[0] != '/' || strlen(parent) + sizeof PATTERN > SCRATCH_FOLDER_SIZE)
        parent = "/tmp";
    snprintf(folder, SCRATCH_FOLDER_SIZE, "%s" PATTERN, parent);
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

void scratch_remove(const char *folder)
{
    nftw(folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

char *scratch_read(int fd, char *text, size_t size)
{
    ssize_t length = fd < 0 ? 0 : pread(fd, text, size - 1, 0);
    text[length < 0 ? 0 : length] = '\0';
    return text;
}

char *scratch_read_path(const char *path, char *text, size_t size)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    scratch_read(fd, text, size);
    if (fd >= 0)
        close(fd);
    return text;
}

char *scratch_first_line(char *text)
{
    text[strcspn(text, "\n")] = '\0';
    return text;
}
