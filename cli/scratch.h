/* Small files and temporary folders. */
#ifndef CLI_SCRATCH_H
#define CLI_SCRATCH_H

#include <stdbool.h>
#include <stddef.h>

/* Short enough that a socket's path inside the folder still fits. */
#define TEMP_DIR_SIZE 72

/* Makes a fresh 0700 folder, or says on stderr why not. */
bool temp_dir_create(char folder[TEMP_DIR_SIZE]);

/* Removes the folder with all that is in it. Follows no links. */
void temp_dir_remove(const char *folder);

/* Reads the start of a file as text, which is empty after an error. Returns text. */
char *file_read_start(int fd, char *text, size_t size);
char *path_read_start(const char *path, char *text, size_t size);

/* Cuts the text at its first line end. Returns text. */
char *first_line(char *text);

#endif
