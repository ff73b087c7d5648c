/* TLS under a hiredis connection, by OpenSSL. hiredis_ssl is not used: up to version 1.3 it does
 * not check the name in the server's certificate, and not every package of hiredis has it. */
#include "daemon/cluster/store.h"
#include "daemon/core/log.h"

#if HAVE_TLS

#include <dlfcn.h>
#include <errno.h>
#include <hiredis/sds.h>
#include <netinet/tcp.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <unistd.h>
#include <uv.h>

#include "common/util/clock.h"

#define LIBRARY "libssl.so.3"
#define WHY_SIZE 512
/* The certificates are read at most this often, since reading them stalls the loop. */
#define FILES_FRESH_NS NS_PER_S

/* The functions used from OpenSSL. The library is loaded only for a TLS address, since it is larger
 * than all the rest of the daemon. */
#define FUNCTIONS(EACH)                                                                            \
    EACH(ERR_clear_error)                                                                          \
    EACH(ERR_peek_error)                                                                           \
    EACH(ERR_reason_error_string)                                                                  \
    EACH(SSL_CTX_ctrl)                                                                             \
    EACH(SSL_CTX_free)                                                                             \
    EACH(SSL_CTX_load_verify_file)                                                                 \
    EACH(SSL_CTX_new)                                                                              \
    EACH(SSL_CTX_set_default_passwd_cb_userdata)                                                   \
    EACH(SSL_CTX_set_default_verify_paths)                                                         \
    EACH(SSL_CTX_set_options)                                                                      \
    EACH(SSL_CTX_set_verify)                                                                       \
    EACH(SSL_CTX_check_private_key)                                                                \
    EACH(SSL_CTX_use_PrivateKey_file)                                                              \
    EACH(SSL_CTX_use_certificate_chain_file)                                                       \
    EACH(SSL_connect)                                                                              \
    EACH(SSL_ctrl)                                                                                 \
    EACH(SSL_free)                                                                                 \
    EACH(SSL_get0_param)                                                                           \
    EACH(SSL_get_error)                                                                            \
    EACH(SSL_get_verify_result)                                                                    \
    EACH(SSL_new)                                                                                  \
    EACH(SSL_read)                                                                                 \
    EACH(SSL_set1_host)                                                                            \
    EACH(SSL_set_fd)                                                                               \
    EACH(SSL_set_hostflags)                                                                        \
    EACH(SSL_write)                                                                                \
    EACH(TLS_client_method)                                                                        \
    EACH(X509_VERIFY_PARAM_set1_ip_asc)                                                            \
    EACH(X509_verify_cert_error_string)
#define DECLARE(name) __typeof__(name) *(name);
#define LOAD(name) &&(ssl.name = dlsym(library, #name))

static struct {
    FUNCTIONS(DECLARE)
} ssl;

struct tls {
    const struct config_store *config;
    const char *name; /* What the server's certificate must be for. */
    SSL_CTX *files;
    uint64_t files_read_ns;
    redisContextFuncs funcs; /* hiredis's callbacks, with read and write replaced by TLS ones. */
};

/* One connection's TLS state. hiredis keeps it in the context's privctx. */
struct session {
    const struct tls *tls;
    SSL *link;
    /* Nothing has been read yet, so a TLS 1.3 server may still reject this host's certificate. */
    bool is_unconfirmed;
};

/* Why the last call of OpenSSL failed. */
static const char *last_error(void)
{
    unsigned long error = ssl.ERR_peek_error();
    const char *text = ssl.ERR_reason_error_string(error);
    if (text)
        return text;
    return errno ? strerror(errno) : "the connection was closed";
}

static void errors_clear(void)
{
    ssl.ERR_clear_error();
    errno = 0;
}

/* Checks that a configured path is a readable file. OpenSSL would block on a pipe, and its error
 * for a missing file does not name the file. */
static bool file_check(const char *key, const char *path, char why[WHY_SIZE])
{
    struct stat status;
    if (!path[0])
        return true;
    bool is_readable = stat(path, &status) == 0 && access(path, R_OK) == 0;
    if (is_readable && S_ISREG(status.st_mode))
        return true;
    snprintf(why, WHY_SIZE,
             "store.%s: cannot read %s: %s; let musterd's user read a PEM file there", key, path,
             is_readable ? "it is no file" : strerror(errno));
    return false;
}

static bool file_refuse(const char *key, const char *wanted, char why[WHY_SIZE])
{
    snprintf(why, WHY_SIZE, "store.%s: %s; give a PEM file with %s", key, last_error(), wanted);
    return false;
}

static bool files_load(SSL_CTX *files, const struct config_store *config, char why[WHY_SIZE])
{
    const char *ca = config->tls_ca_file, *cert = config->tls_cert_file;
    const char *key = config->tls_key_file[0] ? config->tls_key_file : cert;
    if (!file_check("tls_ca_file", ca, why) || !file_check("tls_cert_file", cert, why) ||
        !file_check("tls_key_file", key, why))
        return false;
    if (!(ca[0] ? ssl.SSL_CTX_load_verify_file(files, ca)
                : ssl.SSL_CTX_set_default_verify_paths(files)))
        return file_refuse("tls_ca_file", "the certificates of the CAs to trust", why);
    if (!cert[0])
        return true;
    /* An empty passphrase keeps OpenSSL from prompting for one at the terminal. */
    ssl.SSL_CTX_set_default_passwd_cb_userdata(files, "");
    if (!ssl.SSL_CTX_use_certificate_chain_file(files, cert))
        return file_refuse("tls_cert_file", "this host's certificate", why);
    if (!ssl.SSL_CTX_use_PrivateKey_file(files, key, SSL_FILETYPE_PEM) ||
        !ssl.SSL_CTX_check_private_key(files))
        return file_refuse("tls_key_file", "that certificate's key, without a passphrase", why);
    return true;
}

/* Reads the files again, so that a renewed certificate needs no restart. */
static bool files_refresh(struct tls *tls, char why[WHY_SIZE])
{
    if (tls->files && clock_monotonic_ns() - tls->files_read_ns < FILES_FRESH_NS)
        return true;
    errors_clear();
    ssl.SSL_CTX_free(tls->files); /* Open sessions hold their own reference. */
    tls->files = NULL;
    SSL_CTX *files = ssl.SSL_CTX_new(ssl.TLS_client_method());
    if (!files) {
        snprintf(why, WHY_SIZE, "OpenSSL cannot start: %s", last_error());
        return false;
    }
    if (!files_load(files, tls->config, why)) {
        ssl.SSL_CTX_free(files);
        return false;
    }
    ssl.SSL_CTX_set_verify(files, SSL_VERIFY_PEER, NULL);
    /* Without renegotiation a write never has to wait for a read. */
    ssl.SSL_CTX_set_options(files, SSL_OP_NO_RENEGOTIATION);
    if (ssl.SSL_CTX_ctrl(files, SSL_CTRL_GET_MIN_PROTO_VERSION, 0, NULL) < TLS1_2_VERSION)
        ssl.SSL_CTX_ctrl(files, SSL_CTRL_SET_MIN_PROTO_VERSION, TLS1_2_VERSION, NULL);
    /* hiredis's buffer may move and grow between two tries of a write. */
    ssl.SSL_CTX_ctrl(files, SSL_CTRL_MODE,
                     SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER | SSL_MODE_ENABLE_PARTIAL_WRITE, NULL);
    tls->files = files;
    tls->files_read_ns = clock_monotonic_ns();
    return true;
}

struct tls *tls_create(const struct config_store *config, const char *host)
{
    if (config->tls_key_file[0] && !config->tls_cert_file[0]) {
        log_error("store.tls_key_file needs its certificate; set store.tls_cert_file");
        return NULL;
    }
    void *library = dlopen(LIBRARY, RTLD_NOW);
    if (!(library FUNCTIONS(LOAD))) {
        log_error("store.address asks for TLS: %s; install " LIBRARY, dlerror());
        return NULL;
    }
    char why[WHY_SIZE] = "no memory for TLS";
    struct tls *tls = calloc(1, sizeof *tls);
    if (tls) {
        tls->config = config;
        tls->name = config->tls_server_name[0] ? config->tls_server_name : host;
        if (files_refresh(tls, why))
            return tls;
    }
    log_error("%s", why);
    free(tls);
    return NULL;
}

__attribute__((format(printf, 2, 3))) static int context_fail(redisContext *context,
                                                              const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(context->errstr, sizeof context->errstr, format, arguments);
    va_end(arguments);
    context->err = REDIS_ERR_OTHER;
    return -1;
}

/* After an OpenSSL call that did not complete: returns the libuv event to wait for, or -1 with the
 * context's error set. */
static int error_classify(redisContext *context, int result)
{
    const struct session *session = context->privctx;
    int kind = ssl.SSL_get_error(session->link, result);
    if (kind == SSL_ERROR_WANT_READ || kind == SSL_ERROR_WANT_WRITE)
        return kind == SSL_ERROR_WANT_READ ? UV_READABLE : UV_WRITABLE;
    long verify_result = ssl.SSL_get_verify_result(session->link);
    if (verify_result == X509_V_ERR_HOSTNAME_MISMATCH ||
        verify_result == X509_V_ERR_IP_ADDRESS_MISMATCH)
        return context_fail(context, "its certificate is not for %.64s; see store.tls_server_name",
                            session->tls->name);
    if (verify_result != X509_V_OK)
        return context_fail(context, "its certificate is not trusted: %s; see store.tls_ca_file",
                            ssl.X509_verify_cert_error_string(verify_result));
    return context_fail(context, "TLS: %s%s", last_error(),
                        session->is_unconfirmed ? "; see store.tls_cert_file" : "");
}

/* hiredis asks for 16 KiB, which holds a whole TLS record. So no data stays buffered in OpenSSL,
 * where polling the socket would miss it. */
static ssize_t session_read(redisContext *context, char *buffer, size_t size)
{
    struct session *session = context->privctx;
    errors_clear();
    int length = ssl.SSL_read(session->link, buffer, (int)size);
    if (length <= 0)
        return error_classify(context, length) < 0 ? -1 : 0;
    session->is_unconfirmed = false;
    return length;
}

static ssize_t session_write(redisContext *context)
{
    const struct session *session = context->privctx;
    errors_clear();
    int length = ssl.SSL_write(session->link, context->obuf,
                               (int)MIN(sdslen(context->obuf), (size_t)INT_MAX));
    if (length <= 0)
        return error_classify(context, length) < 0 ? -1 : 0;
    return length;
}

static void session_free(void *data)
{
    struct session *session = data;
    ssl.SSL_free(session->link);
    free(session);
}

static bool name_require(SSL *link, const char *name)
{
    if (ssl.X509_VERIFY_PARAM_set1_ip_asc(ssl.SSL_get0_param(link), name))
        return true; /* An IP address is not sent as a server name. */
    ssl.SSL_set_hostflags(link, X509_CHECK_FLAG_NO_PARTIAL_WILDCARDS);
    /* OpenSSL would accept any certificate for an empty name, and any subdomain for a leading
     * dot. */
    return name[0] && name[0] != '.' && ssl.SSL_set1_host(link, name) &&
           ssl.SSL_ctrl(link, SSL_CTRL_SET_TLSEXT_HOSTNAME, TLSEXT_NAMETYPE_host_name,
                        (char *)name);
}

static int session_start(struct tls *tls, redisContext *context)
{
    char why[WHY_SIZE];
    if (!files_refresh(tls, why))
        return context_fail(context, "%s", why);
    struct session *session = calloc(1, sizeof *session);
    if (!session)
        return context_fail(context, "%s", strerror(ENOMEM));
    session->tls = tls;
    tls->funcs = *context->funcs;
    tls->funcs.read = session_read;
    tls->funcs.write = session_write;
    tls->funcs.free_privctx = session_free;
    context->funcs = &tls->funcs;
    context->privctx = session;
    session->link = ssl.SSL_new(tls->files);
    if (!session->link || !ssl.SSL_set_fd(session->link, context->fd))
        return context_fail(context, "TLS: %s", last_error());
    if (!name_require(session->link, tls->name))
        return context_fail(context, "\"%.64s\" is no name; see store.tls_server_name", tls->name);
    return 0;
}

int tls_handshake(struct tls *tls, redisContext *context)
{
    if (!context->privctx && session_start(tls, context) < 0)
        return -1;
    struct session *session = context->privctx;
    errors_clear();
    int result = ssl.SSL_connect(session->link);
    if (result != 1)
        return error_classify(context, result);
    session->is_unconfirmed = true;
    /* Without this flag hiredis would check the socket itself, and report a rejected certificate as
     * a mere reset. hiredis also sets TCP_NODELAY in that check, so the option is set here
     * instead. */
    context->flags |= REDIS_CONNECTED;
    setsockopt(context->fd, IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int));
    return 0;
}

#else

struct tls *tls_create(const struct config_store *config, const char *host)
{
    (void)config, (void)host;
    log_error("store.address asks for TLS, but musterd was built without TLS, against hiredis "
              "%d.%d; build it with -Dtls=enabled, which needs hiredis 1.0 or later and OpenSSL 3, "
              "or give the address of a TLS tunnel on this host",
              HIREDIS_MAJOR, HIREDIS_MINOR);
    return NULL;
}

int tls_handshake(struct tls *tls, redisContext *context)
{
    (void)tls, (void)context;
    return -1;
}

#endif
