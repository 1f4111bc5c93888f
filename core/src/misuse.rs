//! Misuses that must not compile. Each has a twin that differs in one line and does compile, which
//! shows that the misuse is what the compiler objects to.

macro_rules! misuses {
    ($($name:ident: $good:literal, $bad:literal;)*) => {$(
        #[doc = misuses!(@block "no_run", $good)]
        #[doc = misuses!(@block "compile_fail", $bad)]
        mod $name {}
    )*};
    (@block $mode:literal, $line:literal) => {
        concat!(
            "```", $mode, "\nuse sidelane::*;\n",
            "fn case(mut ep: Endpoint, conn: ConnId, mut buf: Buf, remote: RemoteWindow, request: Request, window: Window) {\n",
            $line, "\n}\n```"
        )
    };
}

misuses! {
    a_sent_buffer_cannot_be_written:
        "buf[0] = 1; ep.send_buf(conn, buf);",
        "ep.send_buf(conn, buf); buf[0] = 1;";
    a_buffer_cannot_be_read_while_a_read_fills_it:
        "let _first = buf[0]; ep.read(&remote, 0, buf, 0);",
        "ep.read(&remote, 0, buf, 0); let _first = buf[0];";
    a_frozen_buffer_cannot_be_written:
        "let mut shared = buf; shared[0] = 1;",
        "let mut shared = buf.freeze(); shared[0] = 1;";
    a_buffer_cannot_be_cloned:
        "fn twice<T: Clone>(_: T) {} twice(buf.freeze());",
        "fn twice<T: Clone>(_: T) {} twice(buf);";
    borrowed_bytes_cannot_be_written_from:
        "ep.write(&remote, 0, buf, 0);",
        "ep.write(&remote, 0, &buf[..], 0);";
    a_message_cannot_outlive_its_handler:
        "let mut all = vec![]; ep.poll(|ep, event| if let Event::Message(m) = event { all.push(ep.keep(m)) });",
        "let mut all = vec![]; ep.poll(|ep, event| if let Event::Message(m) = event { all.push(m) });";
    a_messages_bytes_cannot_outlive_keeping_it:
        "ep.poll(|ep, event| if let Event::Message(m) = event { let b = &m[..]; b.len(); drop(ep.keep(m)); });",
        "ep.poll(|ep, event| if let Event::Message(m) = event { let b = &m[..]; drop(ep.keep(m)); b.len(); });";
    claimed_space_cannot_outlive_its_encoder:
        "let mut out = None; ep.send_with(conn, 8, |space| { out = Some(space.len()); 8 });",
        "let mut out = None; ep.send_with(conn, 8, |space| { out = Some(space); 8 });";
    a_window_gives_no_reference_to_its_bytes:
        "let _bytes: &[u8] = &buf;",
        "let _bytes: &[u8] = &window;";
    an_endpoint_moves_between_threads_but_is_not_shared:
        "std::thread::scope(|s| { s.spawn(move || ep.backing()); });",
        "std::thread::scope(|s| { s.spawn(|| ep.backing()); });";
    a_request_is_answered_once:
        "ep.accept(request);",
        "ep.accept(request); request.reject(0, &[]);";
}
