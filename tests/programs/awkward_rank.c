/* Rank 0 of 2 in a program that does what a puppet cannot, since that needs its streams and its
 * main thread. It takes the deed as its argument, and gives 1 if a call fails. */
#include <muster.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static muster_barrier *barrier;

/* Prints as if it had its streams, tells so by a mark, and never arrives. */
static int print_and_stay(void)
{
    char junk[4096];
    memset(junk, 0x1f, sizeof junk);
    for (int i = 0; i < 256; i++)
        for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
            (void)!write(fd, junk, sizeof junk);
    muster_mark(barrier, "done", NULL);
    pause();
    return 1;
}

/* The next files that it opens get the library's numbers. */
static int close_descriptors_and_wait(void)
{
    for (int fd = STDERR_FILENO + 1; fd < 1024; fd++)
        close(fd);
    FILE *files[8];
    for (size_t i = 0; i < sizeof files / sizeof(FILE *); i++)
        files[i] = tmpfile();
    muster_mark(barrier, "done", NULL);
    int has_failed = muster_wait(barrier, NULL, NULL) != MUSTER_OK;
    muster_close(barrier);
    for (size_t i = 0; i < sizeof files / sizeof(FILE *); i++)
        has_failed |= !files[i] || lseek(fileno(files[i]), 0, SEEK_END) != 0 || fclose(files[i]);
    return has_failed;
}

static void *wait_once(void *unused)
{
    if (muster_wait(barrier, NULL, NULL) != MUSTER_OK)
        _exit(1);
    return unused;
}

int main(int argc, char **argv)
{
    muster_options options = MUSTER_OPTIONS_INIT;
    options.job = "awkward";
    options.rank = 0;
    options.ranks = 2;
    if (argc != 2 || muster_open(&options, &barrier) != MUSTER_OK)
        return 1;
    if (!strcmp(argv[1], "print"))
        return print_and_stay();
    if (!strcmp(argv[1], "closefrom"))
        return close_descriptors_and_wait();
    pthread_t thread;
    if (strcmp(argv[1], "pthread_exit") != 0 || pthread_create(&thread, NULL, wait_once, NULL))
        return 1;
    pthread_exit(NULL);
}
