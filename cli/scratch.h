/* Small files and temporary folders. */
#ifndef CLI_SCRATCH_H
#define CLI_SCRATCH_H

#include <stdbool.h>
#include <stddef.h>

/* Short enough that a socket's path inside the folder still fits. */
#define SCRATCH_FOLDER_SIZE 72

/* Makes a fresh 0700 folder, or says on stderr why not. */
bool scratch_create(char folder[SCRATCH_FOLDER_SIZE]);

/* Removes the folder with all that is in it. Follows no links. */
void scratch_remove(const char *folder);

/* Reads the start of a file as text, which is empty after an error. Returns text. */
char *scratch_read(int fd, char *text, size_t size);
char *scratch_read_path(const char *path, char *text, size_t size);

/* Cuts the text at its first line end. Returns text. */
char *scratch_first_line(char *text);

#endif
