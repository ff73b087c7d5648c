/* Finds the adapters, and sets the variables by which NCCL, the dynamic linker and Python load
 * them. Nothing of the user's is displaced. */
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/lib/exec.h"

#define NCCL_ADAPTER "adapters/libmuster-nccl.so"
#define MPI_ADAPTER "adapters/libmuster-mpi.so"
#define PYTHON_ADAPTER "adapters/python"
#define PLUGIN_VARIABLE "NCCL_PROFILER_PLUGIN"

static const char *variable_text(const char *name)
{
    const char *text = getenv(name);
    return text ? text : "";
}

/* Adds an entry to a list that is separated by colons, unless the list has it. */
static void list_add(const char *name, const char *entry)
{
    const char *list = variable_text(name);
    size_t length = strlen(entry);
    for (const char *at = list; (at = strstr(at, entry)); at++)
        if ((at == list || at[-1] == ':') && (!at[length] || at[length] == ':'))
            return;
    char *longer;
    if (asprintf(&longer, "%s%s%s", list, *list ? ":" : "", entry) < 0)
        return;
    setenv(name, longer, 1);
    free(longer);
}

/* Whether a line of the file starts with `text`, or with may_be_anywhere contains it. */
static bool file_has_line(const char *path, int line_end, const char *text, bool may_be_anywhere)
{
    FILE *file = fopen(path, "re");
    char *line = NULL;
    size_t room = 0;
    bool has = false;
    while (file && !has && getdelim(&line, &room, line_end, file) > 0) {
        const char *at = strstr(line, text);
        has = at && (may_be_anywhere || at == line + strspn(line, " \t"));
    }
    free(line);
    if (file)
        fclose(file);
    return has;
}

/* Whether dlopen() would find the library. Loading it to find out would run its code. */
static bool library_is_installed(const char *name)
{
    bool is_found = file_has_line("/etc/ld.so.cache", '\0', name, true);
    void *self = dlopen(NULL, RTLD_LAZY);
    Dl_serinfo size;
    if (self && dlinfo(self, RTLD_DI_SERINFOSIZE, &size) == 0) {
        Dl_serinfo *folders = allocate(1, size.dls_size);
        *folders = size;
        const Dl_serpath *folder = folders->dls_serpath;
        bool is_listed = dlinfo(self, RTLD_DI_SERINFO, folders) == 0;
        for (unsigned i = 0; is_listed && i < size.dls_cnt; i++)
            is_found |= access(string_format("%s/%s", folder[i].dls_name, name).text, R_OK) == 0;
        free(folders);
    }
    if (self)
        dlclose(self);
    return is_found;
}

/* What gives NCCL a plugin of the user's, or an empty string. */
static struct string users_plugin_find(void)
{
    static const char *const defaults[] = { "libnccl-profiler.so", "librccl-profiler.so" };
    struct string in_home = string_format("%s/.nccl.conf", variable_text("HOME"));
    const char *own = variable_text("NCCL_CONF_FILE");
    const char *const settings[] = { *own ? own : in_home.text, "/etc/nccl.conf" };
    if (*variable_text(PLUGIN_VARIABLE))
        return string_format(PLUGIN_VARIABLE " is set");
    for (size_t i = 0; i < sizeof settings / sizeof *settings; i++)
        if (file_has_line(settings[i], '\n', PLUGIN_VARIABLE "=", false))
            return string_format("%s sets " PLUGIN_VARIABLE, settings[i]);
    for (size_t i = 0; i < sizeof defaults / sizeof *defaults; i++)
        if (library_is_installed(defaults[i]))
            return string_format("%s is installed", defaults[i]);
    return string_format("%s", "");
}

static void nccl_enable(const char *path, struct string *notice)
{
    const char *given = strrchr(variable_text(PLUGIN_VARIABLE), '/');
    bool is_ours = given && strcmp(given, strrchr(NCCL_ADAPTER, '/')) == 0;
    struct string other = users_plugin_find();
    if (*other.text && !is_ours) {
        unsetenv("MUSTER_WATCHES_NCCL");
        STRING_APPEND(notice,
                      "NCCL is watched only through PyTorch, since it loads one profiler plugin, "
                      "and %s; to use Muster's, set " PLUGIN_VARIABLE "=%s",
                      other.text, path);
        return;
    }
    if (!is_ours)
        setenv(PLUGIN_VARIABLE, path, 1);
    setenv("MUSTER_WATCHES_NCCL", "1", 1);
}

/* A list cannot quote its separators. */
static bool fits_list(const char *path, const char *separators, const char *what,
                      struct string *notice)
{
    if (!strpbrk(path, separators))
        return true;
    STRING_APPEND(notice, "%s%s is not watched, since the path %s has a '%c'; move Muster",
                  *notice->text ? ". " : "", what, path, *strpbrk(path, separators));
    return false;
}

static bool is_mpi_launch(const char *command)
{
    const char *name = basename(command);
    return !strncmp(name, "mpirun", 6) || !strncmp(name, "mpiexec", 7) ||
           getenv("OMPI_COMM_WORLD_RANK") || getenv("PMI_RANK");
}

struct string adapters_enable(const char *command)
{
    struct string notice = { "" };
    char path[PATH_MAX];
    if (installed_find(NCCL_ADAPTER, false, path))
        nccl_enable(path, &notice);
    bool has_mpi = installed_find(MPI_ADAPTER, false, path);
    if (!has_mpi && is_mpi_launch(command))
        STRING_APPEND(&notice,
                      "%sMPI is not watched, since Muster was built without an MPI; "
                      "install your MPI with its headers, and then Muster again",
                      *notice.text ? "; " : "");
    if (has_mpi && fits_list(path, ": ", "MPI", &notice)) {
        list_add("LD_PRELOAD", path);
        /* A program with AddressSanitizer otherwise refuses to start behind a preloaded library. */
        list_add("ASAN_OPTIONS", "verify_asan_link_order=0");
    }
    if (installed_find(PYTHON_ADAPTER, true, path) && fits_list(path, ":", "PyTorch", &notice))
        list_add("PYTHONPATH", path);
    return notice;
}

struct string adapters_lacking(void)
{
    static const struct {
        const char *name, *built;
        bool is_folder;
    } all[] = { { "NCCL", NCCL_ADAPTER, false },
                { "MPI", MPI_ADAPTER, false },
                { "PyTorch", PYTHON_ADAPTER, true } };
    struct string lacking = { "" };
    char path[PATH_MAX];
    for (size_t i = 0; i < sizeof all / sizeof *all; i++)
        if (!installed_find(all[i].built, all[i].is_folder, path))
            STRING_APPEND(&lacking, "%s%s", *lacking.text ? " and " : "", all[i].name);
    return lacking;
}
