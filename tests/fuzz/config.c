/* Any text gives settings within their ranges, or one clean line and no change. */
#include <string.h>

#include "common/util/text.h"
#include "config/config.h"
#include "fuzz.h"
#include "proto/limit.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct config defaults;
    config_init(&defaults);
    struct config config = defaults;
    char error[CONFIG_ERROR_SIZE];
    char escaped[CONFIG_ERROR_SIZE];
    if (config_parse(&config, data, size, error)) {
        REQUIRE(config.version == CONFIG_VERSION);
        REQUIRE(config.warn_after_ms && config.warn_after_ms <= LIMIT_TIMEOUT_MS);
        REQUIRE(config.default_timeout_ms && config.default_timeout_ms <= LIMIT_TIMEOUT_MS);
        REQUIRE(config.per_user.connections && config.per_user.barriers);
        REQUIRE(strlen(config.socket) < sizeof config.socket);
    } else {
        REQUIRE(config.warn_after_ms == defaults.warn_after_ms && !config.socket[0]);
        REQUIRE(error[0] >= '1' && error[0] <= '9' && !strchr(error, '\n'));
        REQUIRE(strcmp(error, text_escape(error, escaped, sizeof escaped)) == 0);
    }
    return 0;
}
