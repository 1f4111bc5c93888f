#include <memory>
#include <string>

#include "harness.h"

TEST(cxx_owns_objects_and_passes_a_lambda) {
    sidelane_endpoint *made;
    OK(sidelane_endpoint_new(config, &made));
    const std::unique_ptr<sidelane_endpoint, decltype(&sidelane_endpoint_free)> endpoint(made, sidelane_endpoint_free);
    sidelane_connect_options options{};
    options.wait_for_listener_ns = SIDELANE_SECONDS(1);
    OK(sidelane_connect_with(made, address, &options, sizeof options, nullptr));
    OK(sidelane_accept(server.endpoint, AWAIT(server, REQUEST)->request, &server.conn));
    OK(sidelane_send(server.endpoint, server.conn, "hello", 5));

    std::string received;
    const auto on_event = [](sidelane_endpoint *, const sidelane_event *event, void *text) noexcept {
        if (event->type == SIDELANE_EVENT_MESSAGE) {
            static_cast<std::string *>(text)->append(static_cast<const char *>(event->data), event->size);
        }
    };
    UNTIL(sidelane_poll(made, on_event, &received) >= 0 && received == "hello");
}
