"""Signals, forks, exits and deaths."""

import signal
from pathlib import Path

import pytest

import sidelane
from support import (
    MIB,
    PATIENCE,
    finish,
    present,
    python,
    read_line,
    run,
    started,
    wait_until,
)

WAITS = {
    "accept": "listener.accept()",
    "recv": "connection.recv()",
    "call": "connection.call(1)",
    "send": "[connection.send(bytes(1 << 20)) for _ in range(1000)]",
    "spinning": "sidelane.Endpoint(spin=float('inf')).connect(listener.address).recv()",
    "asyncio": "asyncio.run(asyncio.run(aio.connect(listener.address)).recv())",
}


@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_ends_a_wait_which_lets_other_threads_run(wait: str) -> None:
    code = f"""
        import asyncio
        from sidelane import aio
        signal.signal(signal.SIGINT, signal.default_int_handler)
        listener = sidelane.listen("shm://interrupted")
        connection, server = sidelane.connect(listener.address), listener.accept()
        try:
            threading.Timer(0.3, print, ["waiting"], dict(flush=True)).start()
            {WAITS[wait]}
        except KeyboardInterrupt:
            server.send(b"unharmed")
            print(bytes(connection.recv()).decode())
        connection.abort()
    """
    with started(python(code)) as process:
        assert read_line(process) == "waiting"
        process.send_signal(signal.SIGINT)
        assert finish(process) == "unharmed"


def test_a_wait_goes_on_after_a_handler_that_returns() -> None:
    code = """
        listener = sidelane.listen("shm://handled")
        client, server = sidelane.connect(listener.address), listener.accept()
        def handle(*_):
            client.send(b"first")
            print(bytes(server.recv()).decode())
            client.send(b"second")
        signal.signal(signal.SIGALRM, handle)
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        print(bytes(server.recv()).decode())
    """
    assert run(python(code)).split() == ["first", "second"]


def test_dropping_an_endpoint_lets_other_threads_run() -> None:
    code = """
        import contextlib
        listener = sidelane.listen("tcp://127.0.0.1:0")
        client = sidelane.Endpoint({"timeouts.close": "20s"}).connect(listener.address)
        server, may_read, received = listener.accept(), threading.Event(), []
        # Until the connection is full, so that the close has to wait for the reader.
        with contextlib.suppress(TimeoutError):
            while True:
                client.send(bytes(1 << 20), timeout=1)
        threading.Thread(target=lambda: may_read.wait() and received.extend(map(len, server))).start()
        # From here on, the reader runs only if this thread lets go of the GIL.
        sys.setswitchinterval(1000)
        may_read.set()
        del client
        print(len(received) > 0)
    """
    assert run(python(code)) == "True"


def test_a_wait_sleeps() -> None:
    code = """
        listener = sidelane.listen("shm://asleep")
        print(flush=True)
        listener.accept()
    """
    with started(python(code)) as process:
        read_line(process)

        def states() -> set[str]:
            threads = Path(f"/proc/{process.pid}/task").iterdir()
            return {(thread / "stat").read_text().rpartition(")")[2][1] for thread in threads}

        wait_until(lambda: all(states() == {"S"} for _ in range(20)))


@pytest.mark.parametrize("ending", ["", "sys.exit()"])
def test_exit_delivers_what_was_sent_and_prints_nothing(address: str, ending: str) -> None:
    code = f"""
        import atexit
        atexit.register(lambda: connection.send(bytes(8 << 20)))
        connection = sidelane.connect(sys.argv[1])
        kept = memoryview(connection.recv()), memoryview(connection.alloc(1 << 20))
        for wait in (connection.recv, sidelane.listen("shm://leaving").accept):
            threading.Thread(target=wait, daemon=True).start()
        {ending}
    """
    with sidelane.listen(address) as listener, started(python(code, listener.address)) as process:
        connection = listener.accept(PATIENCE)
        connection.send(bytes(MIB))
        assert list(map(len, connection)) == [8 * MIB]
        finish(process)


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_workers_of_multiprocessing_connect_and_exit_cleanly(method: str, tmp_path: Path) -> None:
    script = tmp_path / "workers.py"
    script.write_text("""if True:
        import multiprocessing, sys, sidelane

        def work(address, number):
            global left_open
            left_open = sidelane.connect(address)
            left_open.send(bytes([number]) * (4 << 20))

        if __name__ == "__main__":
            listener, context = sidelane.listen("tcp://127.0.0.1:0"), multiprocessing.get_context(sys.argv[1])
            for number in range(3):
                context.Process(target=work, args=(listener.address, number)).start()
            print(*sorted(bytes(message)[-1] for _ in range(3) for message in listener.accept(120)))
    """)
    interpreter = python("")[0]
    assert run([interpreter, "-W", "ignore::DeprecationWarning", script, method]) == "0 1 2"


def test_a_worker_that_connects_while_it_is_imported_loses_nothing(tmp_path: Path) -> None:
    script = tmp_path / "workers.py"
    script.write_text("""if True:
        import multiprocessing, os, sidelane

        def work():
            connection.send(bytes(16 << 20))

        if __name__ == "__main__":
            listener, context = sidelane.listen("tcp://127.0.0.1:0"), multiprocessing.get_context("forkserver")
            os.environ["PARENT"] = listener.address
            context.set_forkserver_preload([])
            context.Process(target=work).start()
            print(*map(len, listener.accept(120)))
        else:
            connection = sidelane.connect(os.environ["PARENT"])
    """)
    assert run([python("")[0], script]) == str(16 * MIB)


def test_a_forked_child_gets_errors_and_harms_nothing(address: str) -> None:
    code = """
        import numpy, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        listener = sidelane.listen(sys.argv[1])
        client, server = sidelane.connect(listener.address), listener.accept()
        client.send(sidelane.Array(b"kept" * 10000))
        message, buffer, topic = server.recv(), client.alloc(10), sidelane.topic("news")
        array, window, subscription = message.array(), sidelane.Window(8), client.subscribe("news")
        if os.fork() == 0:
            for use in '''listener.accept() client.recv() client.send(b"") client.call(1) client.alloc(1)
                bytes(message) message.array() bytes(buffer) bytes(array) numpy.asarray(array) array.copy() array.__dlpack__()
                sidelane.Array(array) client.send(message) window.read(0,8) topic.publish(b"") subscription.recv()'''.split():
                try:
                    print(use, "gave", eval(use))
                except RuntimeError as error:
                    assert "forked" in str(error)
            with client, listener, topic, subscription, client.endpoint:
                pass
            sys.exit()
        assert os.wait()[1] == 0
        topic.publish(message)
        print(bytes(subscription.recv().array())[:4].decode())
        sidelane.connect(listener.address)
    """
    assert run(python(code, address)) == "kept"


def test_a_death_is_noticed_though_a_forked_child_lives(address: str) -> None:
    code = """
        connection = sidelane.connect(sys.argv[1])
        connection.send(b"x" * (1 << 20))
        if os.fork():
            print(flush=True)
        time.sleep(1000)
    """
    with sidelane.listen(address) as listener, started(python(code, listener.address)) as process:
        connection = listener.accept(PATIENCE)
        message = present(connection.recv(PATIENCE))
        read_line(process)
        process.kill()
        with pytest.raises(ConnectionResetError):
            connection.recv(PATIENCE)
    assert message == b"x" * MIB
