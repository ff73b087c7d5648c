/* Queries about marks, and their answers, as one envoy sends them to another. The store only
 * passes them on, so they can get lost. A query is known by its key, which is made of all of it. */
#ifndef DAEMON_CLUSTER_LETTER_H
#define DAEMON_CLUSTER_LETTER_H

#include "daemon/cluster/envoy.h"

/* What a letter's text begins with. */
#define LETTER_QUERY '?'
#define LETTER_FIND '!'

uint64_t letter_key(const struct mark_query *query);

/* False: the link is down or has no room, so try again. */
bool letter_send_query(struct proxy *proxy, const struct host *to, const struct mark_query *query);
void letter_send_find(struct proxy *proxy, const struct host *to, uint64_t key,
                      const struct mark_match *match);

/* These take what follows the first character, and give the sender. NULL: it is not of the roster,
 * or the text is no such letter. */
struct host *letter_read_query(const struct proxy *proxy, const char *text,
                               struct mark_query *query);
struct host *letter_read_find(const struct proxy *proxy, const char *text, uint64_t *key,
                              struct mark_match *match);

#endif
