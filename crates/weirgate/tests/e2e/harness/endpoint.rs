//! Servers that a test makes up, on loopback.

use std::io::BufRead;
use std::net::{TcpListener, TcpStream};

/// Reads the lines of a request that come before its body.
pub fn head_of(input: &mut impl BufRead) -> Vec<String> {
    input.lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect()
}

/// Gives its address. `answer` is given each connection, on a thread of its own.
pub fn serve_connections(answer: impl Fn(TcpStream) + Send + Clone + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        for connection in listener.incoming().flatten() {
            let answer = answer.clone();
            std::thread::spawn(move || answer(connection));
        }
    });
    address
}
