#include <unistd.h>

#include "harness.h"

static bool has_line(sidelane_config *settings, const char *line) {
    char *toml;
    OK(sidelane_config_to_toml(settings, &toml));
    bool is_there = strstr(toml, line);
    sidelane_string_free(toml);
    return is_there;
}

TEST(the_library_has_the_headers_version) {
    char version[20];
    sprintf(version, "%d.%d.%d", SIDELANE_VERSION_MAJOR, SIDELANE_VERSION_MINOR, SIDELANE_VERSION_PATCH);
    CHECK(strcmp(sidelane_version(), version) == 0);
}

TEST(a_wrong_setting_is_explained_and_loses_no_other) {
    sidelane_config *settings;
    sidelane_endpoint *endpoint = NULL;
    OK(sidelane_config_new(&settings));
    OK(sidelane_config_set(settings, "pool.size", "3MiB"));
    FAILS(INVALID, sidelane_config_set(settings, "pool.sise", "1MiB"));
    SAYS("size");
    FAILS(INVALID, sidelane_config_set(settings, "pool.size", "\xff"));
    SAYS("UTF-8");
    CHECK(has_line(settings, "size = \"3MiB\""));
    OK(sidelane_config_set(settings, "pool.size", "1"));
    FAILS(INVALID, sidelane_endpoint_new(settings, &endpoint));
    SAYS("pool.size");
    CHECK(endpoint == NULL);
    sidelane_config_free(settings);
    FAILS(INVALID, sidelane_config_parse("[pool", &settings));
}

TEST(settings_come_from_a_table_of_a_file_and_from_variables) {
    char path[] = "/tmp/sidelane-XXXXXX";
    FILE *file = fdopen(mkstemp(path), "w");
    CHECK(file && fputs("port = 1\n[lane.pool]\nsize = '5MiB'\n", file) >= 0 && fclose(file) == 0);
    sidelane_config *loaded, *from_env;
    setenv("SIDELANE_WORKERS_MAILBOX", "77", 1);
    FAILS(INVALID, sidelane_config_load(path, NULL, &loaded));
    OK(sidelane_config_load(path, "lane", &loaded));
    OK(sidelane_config_from_env(&from_env));
    unsetenv("SIDELANE_WORKERS_MAILBOX");
    unlink(path);
    CHECK(has_line(loaded, "size = \"5MiB\"") && has_line(loaded, "mailbox = 77") && has_line(from_env, "mailbox = 77"));
    sidelane_config_free(loaded);
    sidelane_config_free(from_env);
}

TEST(counters_count_and_outlive_their_endpoint) {
    sidelane_stats *stats;
    uint64_t count = 0;
    char *json, *page;
    connect_sides();
    OK(sidelane_endpoint_stats(client.endpoint, &stats));
    OK(sidelane_send(client.endpoint, client.conn, "four", 4));
    UNTIL(sidelane_stats_get(stats, 0, "bytes_sent", &count) == SIDELANE_OK && count == 4);
    FAILS(INVALID, sidelane_stats_get(stats, 1, "bytes_sent", &count));
    FAILS(INVALID, sidelane_stats_get(stats, 0, "bites_sent", &count));
    SAYS("bites_sent");
    AWAIT(server, MESSAGE);
    OK(sidelane_endpoint_free(client.endpoint));
    client.endpoint = NULL;
    OK(sidelane_stats_to_json(stats, &json));
    OK(sidelane_stats_to_prometheus(stats, &page));
    CHECK(strstr(json, "\"messages_sent\":1") && strstr(page, "sidelane_messages_sent_total"));
    sidelane_string_free(json);
    sidelane_string_free(page);
    sidelane_stats_free(stats);
}
