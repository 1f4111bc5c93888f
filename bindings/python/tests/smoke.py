"""One of each kind of traffic at the address given, quickly enough for an emulated RDMA guest."""

import sys
import threading

import sidelane

PATIENCE = 120
BODIES = [b"small", bytes(range(251)) * 1000]

with sidelane.listen(sys.argv[1]) as listener, sidelane.connect(listener.address) as client:
    server, news = listener.accept(PATIENCE), sidelane.topic("news")
    subscription = client.subscribe("news", timeout=PATIENCE)
    window = sidelane.Window(len(BODIES[-1]), write=True)
    server.send_window(window)
    remote = client.recv_window(PATIENCE)
    assert remote is not None and sys.argv[1].startswith(client.peer.transport)

    def serve() -> None:
        for call in server.calls():
            call.respond(call.request)

    threading.Thread(target=serve, daemon=True).start()
    for body in BODIES:
        client.send(body)
        news.publish(body)
        remote.write(0, body)
        assert server.recv(PATIENCE) == subscription.recv(PATIENCE) == body
        assert client.call(1, body, PATIENCE) == remote.read(0, len(body)) == body
